"""Workers start in unusual environments, and leave the user's own processes as they would be outside opcheck."""

import os
import tempfile
from pathlib import Path

import pytest
from helpers import run_specs, write_spec


def test_working_directory_does_not_shadow_the_standard_library(tmp_path):
    for name in ("signal.py", "selectors.py"):
        Path(name).write_text("raise SystemExit('shadowed')")
    source = "assert 'PYTHONSAFEPATH' not in os.environ\nop = doubling()"
    process = run_specs(write_spec(tmp_path / "spec.py", source), "--checks", "signature")
    assert process.verdicts == {"op": "passed"}


def test_global_lazy_imports(tmp_path):
    process = run_specs(
        write_spec(tmp_path / "spec.py", "op = doubling()"), env=os.environ | {"PYTHON_LAZY_IMPORTS": "all"}
    )
    assert process.verdicts == {"op": "passed"}


@pytest.mark.parametrize("length", [76, 79])
def test_long_temporary_directory(tmp_path, length):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        directory = f"{parent}/".ljust(length, "x")
        os.mkdir(directory)
        spec_path = write_spec(tmp_path / "spec.py", "op = doubling()")
        process = run_specs(spec_path, "--checks", "signature", env=os.environ | {"TMPDIR": directory})
    assert process.verdicts == {"op": "passed"}


def test_user_pool_has_the_default_start_method_and_jax_preloaded(tmp_path):
    Path("tasks.py").write_text("import sys\ndef has_jax(): return 'jax' in sys.modules")
    source = """
        import multiprocessing, tasks
        assert multiprocessing.get_start_method() == multiprocessing.get_all_start_methods()[0]
        with multiprocessing.Pool(1) as pool:
            assert pool.apply(tasks.has_jax)
        op = doubling()
    """
    process = run_specs(write_spec(tmp_path / "spec.py", source), "--checks", "signature")
    assert process.verdicts == {"op": "passed"}
