"""The command line and pytest find the same ops, settings and JAX configuration."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from helpers import run_specs, write_spec


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:jaxtyping", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=300).stdout


def test_both_check_the_same_ops_with_the_same_configuration(tmp_path):
    Path("pyproject.toml").write_text("[tool.pytest]\npythonpath = ['.lib']\n[tool.opcheck]\nchecks = ['values']")
    Path("conftest.py").write_text("import jax\njax.config.update('jax_enable_x64', True)")
    write_spec(tmp_path / ".lib/shared.py", "bare = opcheck.op(lambda x: 2 * x, inputs={'x': floats(2)}, host=True)")
    write_spec(tmp_path / "specs/package/_src/ops.py", "assert jax.enable_x64.value\nprivate = doubling()")
    Path("specs/package/pyproject.toml").write_text("[tool.opcheck]\nchecks = ['gradient']\npoints = 8")
    Path("specs/package/cycle").symlink_to("..")
    Path("specs/package/reexport.py").write_text("from _src.ops import private")
    for name, factor in {"correct": 2, "faulty": 3}.items():
        source = f"from shared import bare as {name}\n{name}.grad(lambda g, x: {factor} * g)"
        Path(f"specs/package/{name}.py").write_text(source)
    write_spec(tmp_path / ".external/ops.py", "linked = doubling(rule=lambda g, x: g)")
    Path("specs/link").symlink_to("../.external")

    process = run_specs(".", "-v")
    assert process.verdicts == {"linked": "passed", "private": "passed", "correct": "passed", "faulty": "BadGradient"}
    assert len(process.report["ops"]) == 4
    assert "From conftest.py:2: jax_enable_x64=True" in process.stdout and "Check gradient: " in process.stdout
    expected = [(op["file"], op["name"], op["status"].upper()) for op in process.report["ops"]]
    assert re.findall(r"^(\S+)::(\w+) (PASSED|FAILED)", run_pytest(), re.MULTILINE) == expected


def test_pytest_does_not_execute_a_script_that_declares_an_op(tmp_path):
    write_spec(tmp_path / "experiment.py", "op = doubling()\nopen('checkpoint', 'w')")
    assert "experiment" not in run_pytest()
    assert not Path("checkpoint").exists()


def test_replay_command_has_the_configuration_that_conftest_computes(tmp_path):
    conftest = """
        import os, sys, jax
        sys.path.insert(0, os.path.abspath(".lib"))
        os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={2}"
        jax.config.update("jax_numpy_rank_promotion", "RAISE".lower())
    """
    write_spec(tmp_path / "conftest.py", conftest)
    write_spec(tmp_path / ".lib/kernels.py", "add_bias = lambda x: x + jnp.ones(2)")
    spec = """
        from kernels import add_bias
        assert jax.device_count("cpu") == 2
        biased = opcheck.op(add_bias, inputs={"x": floats((3, 2))})
    """
    write_spec(tmp_path / "ops_spec.py", spec)
    output = run_pytest()
    assert "1 failed" in output and "OpError" in output
    replay = run_specs(*shlex.split(re.search(r"Replay: (.*)", output)[1])[2:])
    assert replay.verdicts == {"biased": "OpError"}
    assert "rank_promotion" in replay.ops["biased"]["findings"][0]["message"]


def test_node_id_does_not_hide_an_op_of_another_argument(tmp_path):
    write_spec(tmp_path / "a_spec.py", "first = doubling(); second = doubling()")
    Path("b_spec.py").write_text("from a_spec import second")
    output = run_pytest("--collect-only", "-qq", "a_spec.py::first", "b_spec.py")
    assert re.findall(r"\S+::\w+", output) == ["a_spec.py::first", "b_spec.py::second"]
