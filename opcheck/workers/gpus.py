"""Assigning NVIDIA GPUs to workers. JAX opens every visible GPU, so each worker is shown only its own."""

import functools
import os
import subprocess
from collections.abc import Mapping

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_WORKERS_PER_GPU = 4  # Each has its own device context, of several hundred megabytes.
_QUERY_TIMEOUT_SECONDS = 30


def select_gpu(slot: int, variables: Mapping[str, str]) -> str | None:
    """Return the id of the GPU for the worker `slot`, or None if there is no choice."""
    gpu_ids = list_gpu_ids(variables)
    return gpu_ids[slot % len(gpu_ids)] if len(gpu_ids) > 1 else None


def list_gpu_ids(variables: Mapping[str, str]) -> list[str]:
    """Return the GPUs that are visible to a process with `variables` added to its environment."""
    visible_ids = variables.get(VISIBLE_DEVICES_VARIABLE, os.environ.get(VISIBLE_DEVICES_VARIABLE))
    if visible_ids is None or not _query_compute_modes():
        return list(_query_compute_modes())
    return visible_ids.replace(",", " ").split()


def count_workers_per_gpu() -> int:
    return 1 if "Exclusive_Process" in _query_compute_modes().values() else _WORKERS_PER_GPU


@functools.cache
def _query_compute_modes() -> dict[str, str]:
    """Return the compute mode of each GPU, by its UUID."""
    command = ["nvidia-smi", "--query-gpu=uuid,compute_mode", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=_QUERY_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:  # There is no GPU, or the worker will report JAX's own error.
        return {}
    return dict(line.split(", ", 1) for line in output.splitlines() if line.startswith("GPU-"))
