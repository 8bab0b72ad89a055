"""The manual's examples run, and behave as documented."""

import re
import traceback

import pytest
from helpers import PROJECT_ROOT, run_cli

import opcheck
from opcheck.checks.registry import Check
from opcheck.runner import check_runner

PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
README = PAGES[0].read_text()
EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def normalize_report(text):
    """Normalize whitespace and numbers, since another platform may shrink to another counterexample."""
    return " ".join(re.sub(r"-?\d[\d.e-]*", "0", text).split())


# The README's spec runs through the command line, in a test of its own.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "README-0"])
def test_manual_example_passes_or_fails_as_documented(name):
    namespace = {}
    exec(compile(EXAMPLES[name], name, "exec"), namespace)
    ops = [value for value in namespace.values() if isinstance(value, opcheck.Op)]
    for op in ops:
        if "fails on purpose" in EXAMPLES[name]:
            with pytest.raises(opcheck.Finding):
                opcheck.check(op)
        else:
            assert opcheck.check(op).status == "passed"


def test_design_page_check_passes_correct_op_and_fails_faulty_op(monkeypatch):
    exec(EXAMPLES["design-0"], names := {})
    monkeypatch.setattr(check_runner, "CHECKS", [Check("optimization", names["check_batch"])])
    inputs = {"x": opcheck.floats(3), "power": opcheck.static(2)}
    assert opcheck.check(lambda x, power: x ** int(power), inputs=inputs).checks["optimization"]
    is_inside_remat = lambda: any(frame.name == "fun_remat" for frame in traceback.extract_stack())
    with pytest.raises(opcheck.BadOptimization, match="checkpoint changes"):
        opcheck.check(lambda x, power: x + is_inside_remat(), inputs=inputs)


def test_readme_matches_example_spec_and_its_report():
    assert EXAMPLES["README-0"] == (PROJECT_ROOT / "examples/wrong_variance.py").read_text()
    report = run_cli("run", "examples/wrong_variance.py", "--no-cache", cwd=PROJECT_ROOT).stdout
    assert normalize_report(report.rpartition("1 failed")[0]) in normalize_report(README)


def test_readme_matches_report_for_example_script():
    process = run_cli("exec", "examples/train.py", cwd=PROJECT_ROOT)
    assert normalize_report(process.stdout + process.stderr.rpartition("1 failed")[0]) in normalize_report(README)


def test_ci_runs_readme_test_command():
    (command,) = [line for line in README.splitlines() if ".venv/bin/pytest" in line]
    assert command in (PROJECT_ROOT / ".ci/run").read_text().splitlines()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, PROJECT_ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), (path, anchor)
