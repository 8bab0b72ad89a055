"""What workers do differently on an accelerator. These tests simulate one."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import psutil
import pytest
from helpers import run_cli, run_specs, write_spec

import opcheck
from opcheck.execution import device_context, placement
from opcheck.execution.dispatch import ChunkedExecutable
from opcheck.findings import OpError, Result
from opcheck.ir import compat_devices
from opcheck.journal import UserCodeError
from opcheck.workers import compile_cache, gpus, worker
from opcheck.workers.environment import Environment
from opcheck.workers.messages import Job, OpInfo, SpecInfo
from opcheck.workers.spec_config import load_spec_config


@pytest.mark.parametrize(
    ("accelerator_count", "findings", "expected_process_count"),
    [(1, [OpError("CUDA_ERROR_ILLEGAL_ADDRESS")], 2), (1, [], 1), (0, [OpError("ValueError")], 1)],
)
def test_process_is_replaced_after_a_failure(monkeypatch, accelerator_count, findings, expected_process_count):
    op = OpInfo("op", 1, "op", None, None, None)
    result = Result("op").apply_findings(findings)

    def create_process(*args):
        replies = [SpecInfo([op], "gpu", accelerator_count, "0.12", {}), result, result]
        return Mock(receive_reply=Mock(side_effect=replies), measure_memory=lambda: 0)

    monkeypatch.setattr(worker, "WorkerProcess", Mock(side_effect=create_process))
    handle = worker.Worker(Job("spec.py", load_spec_config("spec.py", Path.cwd(), {}, Environment()), None))
    handle.check_op(op)
    handle.check_op(op)
    assert worker.WorkerProcess.call_count == expected_process_count


def test_cache_is_pruned_inside_the_autotuning_directory(monkeypatch):
    prepare_directory = compile_cache.prepare_cache_directory.__wrapped__
    directory = prepare_directory()
    (directory / "autotune").mkdir()
    for mtime, name in enumerate(["autotune/old", "old", "autotune/new", "new"], start=1):
        (directory / name).touch()
        os.utime(directory / name, (mtime, mtime))
    os.utime(directory / "autotune", (0, 0))
    monkeypatch.setattr(compile_cache, "_MAX_ENTRIES", 2)
    assert prepare_directory() == directory
    assert {str(path.relative_to(directory)) for path in directory.rglob("*")} == {"autotune", "autotune/new", "new"}


def simulate_gpus(monkeypatch, mode="Default"):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus.subprocess, "check_output", lambda *_, **__: f"GPU-a, {mode}\nGPU-b, {mode}\n")
    monkeypatch.setattr(gpus, "_query_compute_modes", gpus._query_compute_modes.__wrapped__)


def test_workers_are_spread_over_the_visible_gpus(monkeypatch):
    simulate_gpus(monkeypatch, "Exclusive_Process")
    assert [gpus.select_gpu(slot, {}) for slot in range(3)] == ["GPU-a", "GPU-b", "GPU-a"]
    assert gpus.select_gpu(1, {"CUDA_VISIBLE_DEVICES": "5,3"}) == "3"
    assert gpus.select_gpu(1, {"CUDA_VISIBLE_DEVICES": ""}) is None
    assert gpus.count_workers_per_gpu() == 1


@pytest.mark.parametrize(("uses_mesh", "expected_gpu_ids"), [(False, ["GPU-b"]), (True, ["GPU-b", None])])
def test_only_a_spec_with_a_mesh_opens_every_gpu(monkeypatch, uses_mesh, expected_gpu_ids):
    simulate_gpus(monkeypatch)
    reply = SpecInfo([], "gpu", 1, "0.12", {}, uses_mesh)
    monkeypatch.setattr(worker, "WorkerProcess", Mock(return_value=Mock(receive_reply=lambda timeout: reply)))
    worker.Worker(Job("spec.py", load_spec_config("spec.py", Path.cwd(), {}, Environment()), None, slot=1)).load_spec()
    assert [call.args[2] for call in worker.WorkerProcess.call_args_list] == expected_gpu_ids


@pytest.mark.quick
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without a GPU")
def test_broken_cuda_installation_is_an_error(monkeypatch):
    plugin = Mock(initialize=Mock(side_effect=RuntimeError("Unable to load cuDNN")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(compat_devices, "entry_points", lambda group: [Mock(value="xla_cuda13", load=lambda: plugin)])
    assert placement.list_devices("auto")[0].platform == "cpu"  # The machine has no GPU to use.
    monkeypatch.setattr(compat_devices, "has_nvidia_driver", lambda: True)
    with pytest.raises(opcheck.SpecError, match="Unable to load cuDNN"):
        placement.list_devices("auto")
    assert placement.list_devices("cpu")


def test_op_is_checked_without_a_cpu_backend(monkeypatch):
    list_local_devices = jax.local_devices

    def reject_cpu_backend(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return list_local_devices()

    monkeypatch.setattr(jax, "local_devices", reject_cpu_backend)
    monkeypatch.setattr(device_context, "is_accelerator", lambda device: True)
    result = opcheck.check(lambda x: 2 * x, inputs={"x": opcheck.floats(2)}, checks="devices,gradient", points=4)
    assert (result.status, result.skipped["devices"]) == ("passed", "JAX has no CPU")


def test_out_of_memory_halves_the_batch():
    def start_compile(chunk_rows):
        error = RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return Mock(executable=Mock(side_effect=error if chunk_rows > max_rows else lambda x: [2 * x]))

    max_rows = 2
    (result,) = ChunkedExecutable(start_compile, 16).call_batch([np.arange(5)], "forward")
    assert result.tolist() == [0, 2, 4, 6, 8]
    max_rows = 0
    with pytest.raises(UserCodeError, match="Out of memory"):
        ChunkedExecutable(start_compile, 16).call_batch([np.arange(5)], "forward")


@pytest.mark.quick
def test_damaged_cache_entry_is_replaced(tmp_path):
    spec_path = write_spec(tmp_path / "spec.py", 'op = opcheck.op(jnp.sin, inputs={"x": floats(2)}, points=4)')
    run_specs(spec_path, "--checks", "values")
    entries = list(tmp_path.glob(".cache/opcheck/*/*-cache"))
    for entry in entries:
        entry.write_bytes(b"damaged")
    assert run_specs(spec_path, "--checks", "values").verdicts == {"op": "passed"}
    assert entries and all(entry.read_bytes() != b"damaged" for entry in entries)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize("ending", ["os.abort()", "os.kill(multiprocessing.parent_process().pid, 9)"])
def test_child_in_a_new_session_ends_with_the_run(tmp_path, ending):
    spec = f"""
        import multiprocessing, subprocess
        def start_daemon(x):
            command = "sleep 60 >/dev/null 2>&1 & echo $! > daemon.pid"
            subprocess.run(command, shell=True, start_new_session=True, env={{}})
            {ending}
            time.sleep(60)
        op = doubling(start_daemon)
    """
    run_cli("run", write_spec(tmp_path / "spec.py", spec))
    with suppress(psutil.NoSuchProcess):
        daemon = psutil.Process(int(Path("daemon.pid").read_text()))
        deadline = time.monotonic() + 20
        while daemon.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
