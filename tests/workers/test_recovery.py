"""A crash or a timeout fails only its own op, and an interrupted run leaves no process running."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import run_specs, write_spec


@pytest.mark.quick
def test_a_crash_or_timeout_fails_only_its_op(tmp_path):
    spec = """
        import ctypes
        def dereference_null(g, x):
            ctypes.string_at(0)
        def flood_stdout(x):
            os.write(1, b"noise" * 20000)
            return 2 * x
        def allocate_memory(x):
            return [time.sleep(0.02) or np.ones(10**7) for _ in range(50)]
        first = doubling()
        crashes = doubling(rule=dereference_null)
        exits = doubling(lambda x: os._exit(0))
        quits = doubling(lambda x: exit(3))
        hangs = doubling(lambda x: time.sleep(600), timeout=1)
        floods = doubling(flood_stdout)
        grows = doubling(allocate_memory)
        last = doubling()
    """
    process = run_specs(write_spec(tmp_path / "spec.py", spec), "--memory", 0.6, "--device", "cpu")
    expected_verdicts = ["passed", "Crash", "Crash", "OpError", "Timeout", "passed", "Crash", "passed"]
    assert (process.returncode, list(process.verdicts.values())) == (1, expected_verdicts)
    crash, hang = (process.ops[name]["findings"][0] for name in ("crashes", "hangs"))
    assert (crash["signal"], crash["stage"], list(crash["inputs"])) == ("SIGSEGV", "backward", ["x"])
    assert any("in dereference_null" in line for line in crash["evidence"]) and "spec.py" in hang["evidence"][0]
    assert "memory" in process.ops["grows"]["findings"][0]["message"] and "noise" not in process.stdout


def test_timeout_stack_omits_idle_threads(tmp_path):
    spec = """
        compiled = doubling(host=False)
        hangs = doubling(lambda x: time.sleep(600), timeout=1)
    """
    process = run_specs(write_spec(tmp_path / "spec.py", spec), "--jobs", 1)
    assert "spec.py" in process.ops["hangs"]["findings"][0]["evidence"][0]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_keeps_what_finished(tmp_path, signal_number):
    spec = """
        import subprocess
        first = doubling()
        stuck = doubling(lambda x: subprocess.run("touch stuck; sleep 600", shell=True))
    """
    write_spec(tmp_path / "spec.py", spec)
    command = [sys.executable, "-m", "opcheck", "run", "spec.py", "--jobs", "1", "--json", "report.json"]
    parent = psutil.Popen(command, stdout=subprocess.DEVNULL)
    wait_until(Path("stuck").exists)
    descendants = parent.children(recursive=True)
    parent.send_signal(signal_number)
    status = parent.wait(20)
    wait_until(lambda: all(map(has_exited, descendants)), 20)
    if signal_number != signal.SIGKILL:
        report = json.loads(Path("report.json").read_text())
        assert (status, report["interrupted"], [op["name"] for op in report["ops"]]) == (
            128 + signal_number,
            True,
            ["first"],
        )


def test_a_spec_that_does_not_load_hides_no_other(tmp_path):
    write_spec(tmp_path / "s/a.py", "import no_such_module")
    write_spec(tmp_path / "s/b.py", "import ctypes; ctypes.string_at(0)")
    write_spec(tmp_path / "s/c.py", "def broken(:")
    write_spec(tmp_path / "s/d.py", "a = doubling(name='duplicate'); b = doubling(name='duplicate')")
    write_spec(tmp_path / "s/e.py", "right = doubling(); wrong = doubling(rule=lambda g, x: g)")
    process = run_specs("s")
    assert (process.returncode, process.verdicts) == (2, {"right": "passed", "wrong": "BadGradient"})
    expected_messages = ["no_such_module", "SIGSEGV", "SyntaxError", "Two ops are named"]
    assert [expected in error["message"] for expected, error in zip(expected_messages, process.report["errors"])] == [
        True
    ] * 4
    assert "Traceback" not in process.stdout + process.stderr


def test_memory_is_bounded_over_many_ops(tmp_path):
    spec = """
        import psutil
        def create_op(i):
            op = opcheck.op(lambda x: jnp.sin(x * i), examples=[(1.0,)])
            op.property(lambda out, x: open("memory", "a").write(f"{psutil.Process().memory_info().rss}\\n"))
            return op
        ops = [create_op(i) for i in range(150)]
    """
    process = run_specs(write_spec(tmp_path / "spec.py", spec), "--checks", "gradient,properties", "--no-cache")
    memory = list(map(int, Path("memory").read_text().split()))
    third = len(memory) // 3
    assert list(process.verdicts.values()) == ["passed"] * 150
    assert max(memory[-third:]) < 1.15 * max(memory[:third])


def test_a_slow_op_gets_fewer_points_and_says_so(tmp_path):
    spec = "slow = doubling(lambda x: time.sleep(0.02) or 2 * x, points=None)"
    op = run_specs(write_spec(tmp_path / "spec.py", spec), "--checks", "gradient").ops["slow"]
    assert op["status"] == "passed" and op["points"] < 100 and "fewer points" in op["budget"]
