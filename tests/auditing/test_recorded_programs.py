"""`pytest --opcheck` and `opcheck exec`, on projects that do not import opcheck."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, get_verdict, run_cli

from opcheck.findings import BadGradient, Result
from opcheck.pytest_plugin.recording import _merge_results

SUITE = """
import os
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # JAX reads this when it is imported.
import optax
from jax.sharding import PartitionSpec as P
from recorded_rules import *

X = jnp.array([0.3, -1.2])
differentiate = lambda function: jax.jit(jax.grad(lambda *args: function(*args).sum()))

def test_transforms():
    layer = jax.checkpoint(lambda x: correct(optax.scale_gradient(x, 0.5), jax.random.key(0), 2.0))
    differentiate(jax.vmap(layer))(jnp.stack([X, 2 * X]).astype("bfloat16"))

def test_loop():
    differentiate(lambda x: jax.lax.scan(lambda x, _: (x + 1, wrong_late(x)), x, length=500)[1])(0.0)

def test_estimators():
    wrong_clip(wrong_rounding(X))
    wrong_cotangent(X, X[::-1])

def test_mesh():
    mesh = jax.make_mesh((2,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    differentiate(jax.shard_map(wrong_collective, mesh=mesh, in_specs=P("devices"), out_specs=P()))(X)

def test_wrappers():
    differentiate(lambda x: wrong_nnx(wrong_equinox(x, X)) + apply_mask(x, jax.lax.stop_gradient(x)))(X)
    differentiate(LinenModel().apply)({"params": {"Dense_0": {"kernel": jnp.eye(2), "bias": X}}}, X)
"""
SCRIPT = """
import sys, jax
@jax.custom_jvp
def square(x):
    print("traced")
    return x * x
square.defjvps(lambda t, out, x: t * jax.numpy.where(x > 850, x, 2 * x))
step = jax.jit(lambda x: x + 1 + 0 * jax.grad(square)(x), donate_argnums=0)
x = jax.numpy.float32(0)
for _ in range(1000):
    x = step(x)
print(x, sys.argv[1:])
"""


def read_results():
    return {result["name"]: result for result in json.loads(Path("report.json").read_text())["ops"]}


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "-q", "--opcheck", "--opcheck-json", "report.json", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.quick
def test_passing_suite_fails_for_each_wrong_rule():
    shutil.copy(PROJECT_ROOT / "tests/auditing/recorded_rules.py", ".")
    Path("test_model.py").write_text(SUITE)
    process = run_pytest()
    assert process.returncode == 1 and "5 passed, 9 failed by opcheck" in process.stdout, process.stdout
    results = read_results()
    assert "installed package" in results.pop("_scale_gradient")["notes"][0]
    assert results["correct"]["undifferentiated"] == ["scale"]
    assert get_verdict(results.pop("correct")) == "passed"
    assert all(name.startswith("wrong_") and get_verdict(result) == "BadGradient" for name, result in results.items())
    assert (results["wrong_late"]["file"], results["wrong_late"]["line"]) == ("recorded_rules.py", 21)

    findings = {name: str(result["findings"][0]) for name, result in results.items()}
    assert "test_model.py::test_loop" in findings["wrong_late"] and "looks like" not in findings["wrong_late"]
    assert "straight-through" in findings["wrong_rounding"] and "gradient clip" in findings["wrong_clip"]
    assert 'ignore = ["wrong_clip"]' in findings["wrong_clip"]


def test_xdist_worker_sends_its_results_to_the_controller():
    Path("test_model.py").write_text(SCRIPT.replace("for _", "def test_steps(x=x):\n  for _"))
    process = run_pytest("-n", "1")
    assert process.returncode == 1, process.stdout
    assert "test_model.py::test_steps" in str(read_results()["square"]["findings"])


def test_failure_in_any_worker_decides():
    passed = Result("rule", points=3, checks={"gradient": 3}, signatures=["x: float32[2]"])
    failed = passed.apply_findings([BadGradient("wrong")])
    assert _merge_results([passed, failed, passed]) == [failed]
    assert [(result.points, result.shapes) for result in _merge_results([passed, replace(passed)])] == [(6, 1)]


@pytest.mark.quick
def test_script_keeps_its_output_and_late_steps_are_checked():
    Path("train.py").write_text(SCRIPT)
    process = run_cli("exec", "--json", "report.json", "--repro", "repro", "train.py", "--json", "-v")
    plain = subprocess.run([sys.executable, "train.py", "--json", "-v"], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, plain.stdout)
    assert float(read_results()["square"]["findings"][0]["inputs"]["x"]) > 850
    assert "Reproducer for square: repro/repro_square.py" in process.stderr


def test_module_that_raises_is_checked_until_then():
    Path("train.py").write_text(SCRIPT.replace("1000", "3") + "raise KeyError('diverged')")
    process = run_cli("exec", "-m", "train")
    assert process.returncode == 1 and "KeyError: 'diverged'" in process.stderr and "PASS square" in process.stderr


@pytest.mark.parametrize(
    ("args", "exit_status", "message"),
    [
        (["missing.py"], 2, "There is no file missing.py"),
        (["-m", "missing"], 2, "There is no module missing"),
        (["empty.py"], 2, "reached no custom rule"),
        (["exits.py"], 7, "reached no custom rule"),
        (["--source", "missing", "empty.py"], 2, "neither a package"),
        (["--ignore", "sqare", "train.py"], 2, "Did you mean 'square'?"),
        (["--ignore", "square", "train.py"], 0, "SKIP square ignored"),
    ],
)
def test_exit_status_and_message(args, exit_status, message):
    Path("empty.py").touch()
    Path("exits.py").write_text("raise SystemExit(7)")
    Path("train.py").write_text(SCRIPT.replace("1000", "1"))
    process = run_cli("exec", *args)
    assert process.returncode == exit_status and message in " ".join(process.stderr.split())
