"""Run opcheck's command line for the benchmarks."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).parent.resolve()
CASES_DIRECTORY = BENCHMARKS_DIRECTORY / "cases"


def run_opcheck(spec_path, seed, subcommand="run"):
    """Return the JSON report for the specs at `spec_path`.

    The working directory is empty, so that no pyproject.toml or saved failure changes the result.
    """
    command = [sys.executable, "-m", "opcheck", subcommand, spec_path.resolve()]
    options = ["--seed", str(seed), "--no-cache", "--json", "report.json"]
    with tempfile.TemporaryDirectory() as working_directory:
        subprocess.run([*command, *options], cwd=working_directory, stdout=subprocess.DEVNULL, check=False)
        return json.loads(Path(working_directory, "report.json").read_text())
