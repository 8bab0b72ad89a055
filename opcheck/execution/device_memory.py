"""The memory that a device has, and the memory that a program needs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from opcheck import cgroups
from opcheck.execution.device_context import Device, is_accelerator


def read_device_bytes(device: Device) -> int:
    """Return the memory that JAX may allocate on `device`. For a CPU, that is the host's or the container's."""
    if is_accelerator(device) and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        return int(limit)
    memory = psutil.virtual_memory()
    total_bytes, _ = cgroups.limit_memory(memory.total, memory.available)
    return total_bytes


def read_memory_limit(device: Device, worker_limit_gb: float | None) -> int:
    """Return the bytes that the checks of one point may use. On a CPU, a worker that uses more is stopped."""
    device_bytes = read_device_bytes(device)
    if is_accelerator(device):
        return device_bytes
    return min(int(worker_limit_gb * 1e9), device_bytes) if worker_limit_gb else device_bytes // 2


def count_bytes(types: Iterable[Any]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in types)


def measure_program_bytes(executable: Callable[..., Any]) -> int:
    """Return what one call allocates: the results, and the intermediates that are live at once after XLA's fusion."""
    analysis = executable.memory_analysis()  # type: ignore[attr-defined]
    return int(analysis.output_size_in_bytes + analysis.temp_size_in_bytes)


def format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.3g} MB"
