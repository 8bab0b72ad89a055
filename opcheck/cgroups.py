"""The CPU and memory limits of a Linux container. The host's totals, which Python and psutil report, ignore them."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def read_cpu_limit() -> int:
    """Return the smallest CPU quota, rounded up to whole CPUs, or `sys.maxsize` if there is none."""
    limit = sys.maxsize
    for directory in _list_directories("cpu"):
        fields = _read_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdigit():  # No quota is "max" in version 2, and -1 in version 1.
            limit = min(limit, math.ceil(int(fields[0]) / int(fields[1])))
    return limit


def limit_memory(total_bytes: int, available_bytes: int) -> tuple[int, int]:
    """Reduce the host's total and available memory to those of this process's cgroups."""
    for directory in _list_directories("memory"):
        fields = _read_fields(directory, "memory.max", "memory.limit_in_bytes")
        if fields and fields[0].isdigit():
            statistics = _read_fields(directory, "memory.stat")
            counters = dict(zip(statistics[::2], statistics[1::2]))
            used_bytes = int(counters.get("anon") or counters.get("total_rss", "0"))  # Page cache is reclaimable.
            total_bytes = min(total_bytes, int(fields[0]))
            available_bytes = min(available_bytes, int(fields[0]) - used_bytes)
    return total_bytes, available_bytes


def _list_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, each of which may set a limit."""
    for line in _read_fields(_MEMBERSHIP_PATH.parent, _MEMBERSHIP_PATH.name):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # Version 2 has one hierarchy, with no name.
            path = Path(name.lstrip("/"))
            yield from (_ROOT / controllers / ancestor for ancestor in (path, *path.parents))


def _read_fields(directory: Path, *file_names: str) -> list[str]:
    """Return the whitespace-separated fields of those files that exist."""
    fields = []
    for file_name in file_names:
        with suppress(OSError):
            fields += (directory / file_name).read_text().split()
    return fields
