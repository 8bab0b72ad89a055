"""The directory of JAX's persistent compilation cache.

JAX keys an entry by the whole lowered program, its options and JAX's version, so edited code never hits a stale entry.
Entries are executable code, so the directory is used only if no other user can write to it.
"""

import functools
import os
import platform
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

_MAX_ENTRIES = 5000  # Bounds the time that pruning adds to each run.
_MAX_BYTES = 2**29  # Bounds the disk usage.


@functools.cache
def prepare_cache_directory() -> Path | None:
    """Create and prune the directory. Return None if it cannot be created or is not private."""
    # Executables are specific to a processor, and machines may share a home directory.
    directory = platformdirs.user_cache_path("opcheck") / f"xla-{platform.node()}"
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(directory):
            _prune_oldest_entries(directory)
            return directory
    return None


def _is_private(directory: Path) -> bool:
    status = directory.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _prune_oldest_entries(directory: Path) -> None:
    with suppress(FileNotFoundError):  # A concurrent run is pruning too.
        # On a GPU, XLA keeps its autotuning results in a subdirectory.
        statuses = {path: path.stat() for path in directory.rglob("*") if path.is_file()}
        newest_first = sorted(statuses, key=lambda path: -statuses[path].st_mtime)
        total_bytes = 0
        for index, path in enumerate(newest_first):
            total_bytes += statuses[path].st_size
            if total_bytes > _MAX_BYTES or index >= _MAX_ENTRIES:
                path.unlink()
