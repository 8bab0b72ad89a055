"""Record the outcome of each labeled case, and compare two records.

usage: python benchmarks/baseline.py record OUTPUT.json [--seed N]... [DIRECTORY...]
       python benchmarks/baseline.py compare BEFORE.json AFTER.json

A refactoring must leave the record unchanged. `compare` lists each difference, and exits with 1 if there is one.
"""

import json
import sys
from pathlib import Path

import click
from opcheck_process import CASES_DIRECTORY, run_opcheck


def summarize_result(result):
    finding = result["findings"][0] if result["findings"] else {}
    reason = finding.get("reason")
    return {
        "status": result["status"],
        "kind": finding.get("kind"),
        "reason": reason and reason.partition(" (")[0],  # Without the path, which depends on the checkout.
        "resolution": result["resolution"],
        "compile_count": result["compile_count"],
    }


@click.group(help=__doc__)
def main():
    pass


@main.command("record")
@click.argument("output_path", type=Path)
@click.argument("directories", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", "seeds", multiple=True, default=[0, 1])
def record_outcomes(output_path, directories, seeds):
    directories = directories or sorted(path.parent for path in CASES_DIRECTORY.glob("*/labels.json"))
    outcomes = {}
    for directory in directories:
        subcommand = "audit" if directory.name == "audit" else "run"
        for seed in seeds:
            for result in run_opcheck(directory, seed, subcommand)["ops"]:
                outcomes[f"{directory.name}/{result['name']} at seed {seed}"] = summarize_result(result)
            output_path.write_text(json.dumps(outcomes, indent=1) + "\n")


@main.command("compare")
@click.argument("before_file", type=click.File())
@click.argument("after_file", type=click.File())
def compare_outcomes(before_file, after_file):
    before, after = json.load(before_file), json.load(after_file)
    cases = sorted(before.keys() | after.keys())
    changed_cases = [case for case in cases if before.get(case) != after.get(case)]
    for case in changed_cases:
        print(f"{case}\n  before {before.get(case)}\n  after  {after.get(case)}")
    print(f"{len(changed_cases)} of {len(cases)} outcomes differ")
    sys.exit(bool(changed_cases))


if __name__ == "__main__":
    main()
