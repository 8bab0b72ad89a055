import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import write_spec

SPEC = """
    right = doubling()
    wrong = doubling(rule=lambda g, x: -2 * g)
    crashes = doubling(lambda x: os.abort())
    known = doubling(rule=lambda g, x: g, xfail="not fixed yet")
    tpu_only = doubling(devices=["tpu"])
"""


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "-q", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=300).stdout


@pytest.mark.parametrize("args", [pytest.param((), marks=pytest.mark.quick), ("-n", "2"), ("ops_spec.py", "specs")])
def test_each_op_is_a_test(tmp_path, args):
    write_spec(tmp_path / "ops_spec.py", SPEC)
    write_spec(tmp_path / "specs/more.py", "from ops_spec import right\nanother = doubling()")
    Path("specs/notes.py").write_text("raise SystemExit('not a spec')")
    output = run_pytest("--junitxml=junit.xml", *args)
    assert "2 failed, 2 passed, 1 skipped, 1 xfailed" in output
    assert "The sign is flipped." in output and "SIGABRT" in output
    assert len(ElementTree.parse("junit.xml").findall(".//testcase/failure")) == 2


def test_pytests_options_work(tmp_path):
    write_spec(tmp_path / "ops_spec.py", SPEC)
    assert "1 failed, 1 passed in" in run_pytest("-x")
    last_line = run_pytest("--lf", "--opcheck-no-cache").splitlines()[-1]
    assert last_line.startswith("1 failed") and "passed" not in last_line
    assert "1 passed, 4 deselected" in run_pytest("-k", "wrong", "--opcheck-checks", "values")
    assert "--seed 7" in run_pytest("ops_spec.py::wrong", "--opcheck-seed", "7")


def test_a_spec_that_does_not_load_hides_no_other(tmp_path):
    write_spec(tmp_path / "a_spec.py", "import no_such_module")
    write_spec(tmp_path / "b_spec.py", "right = doubling()")
    output = run_pytest()
    assert "1 failed, 1 passed" in output and "no_such_module" in output


def test_a_project_without_specs_imports_no_jax():
    Path("test_plain.py").write_text("import sys\ndef test(): assert 'jax' not in sys.modules")
    assert "1 passed in" in run_pytest("-p", "no:jaxtyping")


def test_plain_tests_run_and_unrelated_specs_are_skipped(tmp_path):
    write_spec(tmp_path / "mixed_spec.py", "right = doubling()\ndef test_plain(): assert False")
    write_spec(tmp_path / "optional_spec.py", "import pytest; pytest.importorskip('no_such_module')")
    Path("api_spec.py").write_text("raise SystemExit('not ours')")
    assert "1 failed, 1 passed in" in run_pytest("mixed_spec.py")
    assert "1 passed, 2 skipped in" in run_pytest()


@pytest.mark.parametrize("args", [("--collect-only",), ("-n", "1")])
def test_unrelated_spec_file_is_named_and_not_executed(args):
    Path("openapi_spec.py").write_text("open('openapi.json', 'w')")
    assert "opcheck did not load openapi_spec.py" in run_pytest(*args)
    assert not Path("openapi.json").exists()


def test_file_on_the_command_line_is_always_loaded(tmp_path):
    write_spec(tmp_path / "kernels.py", "op = doubling()")
    Path("dynamic_spec.py").write_text("op = __import__('kernels').op")
    assert "dynamic_spec.py::op" in run_pytest("--collect-only", "dynamic_spec.py")
    assert "kernels.py::op" in run_pytest("--collect-only", "kernels.py")
