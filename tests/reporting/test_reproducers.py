"""`--repro`, and findings that outlive an interrupted run."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from helpers import get_finding, run_cli, write_spec

from opcheck import Op, floats, keys
from opcheck.reporting.reproducer import format_reproducer

LIBRARY = """
import jax
square = jax.custom_vjp(lambda x: x * x)
square.defvjp(lambda x: (x * x, x), lambda x, g: (FACTOR * g * x,))
FACTOR = 1
"""
# Runs a script in a process that cannot import opcheck.
RUN_WITHOUT_OPCHECK = "import runpy, sys; sys.modules['opcheck'] = None; runpy.run_path(sys.argv[1])"


def run_script(path):
    return subprocess.run([sys.executable, "-B", "-c", RUN_WITHOUT_OPCHECK, path], capture_output=True, text=True)


def test_reproducer_fails_without_opcheck_until_the_rule_is_fixed():
    library = Path("library.py")
    library.write_text(LIBRARY)
    spec = write_spec(
        Path("spec.py"),
        """
        import library
        square = opcheck.op(library.square, inputs={"x": floats(5000, dtype="bfloat16")})
        ops = [doubling(rule=lambda g, x: library.FACTOR * g)]
        """,
    )
    Path("out").mkdir()
    Path("out/repro_square.py").write_text("existing")
    assert run_cli("run", spec, "--checks", "gradient", "--jobs", 1, "--repro", "out").returncode == 1
    assert Path("out/repro_square.py").read_text() == "existing"
    scripts = ["out/repro_square_2.py", "out/repro_ops_0.py"]
    for process in map(run_script, scripts):
        assert (process.returncode, process.stdout.splitlines()[-1]) == (1, "The fault is present.")
    library.write_text(LIBRARY.replace("FACTOR = 1", "FACTOR = 2.0"))
    assert [run_script(script).returncode for script in scripts] == [0, 0]


@jax.custom_batching.custom_vmap
def multiply(x, w):
    return x * w


multiply.def_vmap(lambda size, is_batched, x, w: (x * w + (0 if all(is_batched) else 1), True))


def multiply_vectors(x, w):
    return multiply(x, w)


def test_vmap_reproducer_batches_only_the_inputs_that_show_the_fault():
    op = Op(multiply_vectors, inputs={"x": floats(2), "w": floats(2)}, wrt=[])
    Path("script.py").write_bytes(format_reproducer(get_finding(op, checks="batching"), "script")["script.py"])
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stdout.splitlines()[-1] == "The fault is present."


def round_down(x, key):
    return jnp.floor(x)


def test_biased_mean_has_no_reproducer():
    """A script that compared one key with the reference would still fail once the bias is fixed."""
    op = Op(round_down, inputs={"x": floats(), "key": keys()}, unbiased_over="key", reference=lambda x, key: x, wrt=[])
    finding = get_finding(op, checks="values")
    assert (finding.kind, finding.reproducer) == ("BadOutput", None)


def test_repro_path_that_is_a_file_is_refused_before_the_run():
    spec = write_spec(Path("spec.py"), "op = doubling()")
    process = run_cli("run", spec, "--repro", spec)
    assert process.returncode == 2
    assert "cannot be written as a directory" in process.stderr


def test_interrupt_during_shrinking_reports_the_finding():
    spec = write_spec(
        Path("spec.py"),
        """
        from opcheck.diagnostics.shrinking import Shrinker
        Shrinker.shrink_failure = lambda self: (open("shrinking", "w").close(), time.sleep(100))
        op = doubling(rule=lambda g, x: g)
        """,
    )
    command = [sys.executable, "-m", "opcheck", "run", spec, "--json", "report.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not Path("shrinking").exists():
            time.sleep(0.1)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    report = json.loads(Path("report.json").read_text())
    assert process.returncode == 130
    assert "FAIL op  BadGradient" in output
    assert (report["interrupted"], report["ops"][0]["findings"][0]["kind"]) == (True, "BadGradient")
