"""Killing the descendants of a worker that have left its session and outlived their parents. Linux only.

They are recognized by the value of `RLIMIT_LOCKS`, which Linux does not enforce. Unlike a process group, a file
descriptor or an environment variable, it survives `setsid`, `fork` and `exec` alike.
"""

import os
import resource
import signal
import sys
from contextlib import suppress

import psutil


def create_marker() -> int:
    """Return a random number that no process has as a real limit."""
    return 2**61 + int.from_bytes(os.urandom(7))


def mark_process(marker: int) -> None:
    """Mark this process, and so every process that it starts."""
    if sys.platform == "linux":
        with suppress(ValueError):  # The hard limit is lower than `marker`.
            resource.setrlimit(psutil.RLIMIT_LOCKS, (marker, resource.getrlimit(psutil.RLIMIT_LOCKS)[1]))


def kill_marked_processes(marker: int) -> None:
    if sys.platform == "linux":
        for pid in psutil.pids():
            with suppress(OSError):
                if resource.prlimit(pid, psutil.RLIMIT_LOCKS)[0] == marker:
                    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":  # The watchdog runs this when the worker's parent has been killed.
    kill_marked_processes(int(sys.argv[1]))
