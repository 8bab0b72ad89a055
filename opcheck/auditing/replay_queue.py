"""Keeping the arguments of sampled runs of compiled programs, and replaying those runs so that their markers record."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_key
from opcheck.ir.compat_jit import Replay

_MAX_QUEUED_BYTES = 2**28
_MAX_QUEUED_RUNS = 1024  # Each keeps its program alive.


class ReplayQueue:
    """A replay needs a compile, which is deferred so that it does not slow down the user's loop."""

    def __init__(self) -> None:
        self._runs: list[tuple[Replay, Sequence[Any]]] = []
        self._queued_bytes = 0

    def add_run(self, replay: Replay, args: Sequence[Any]) -> None:
        self._queued_bytes += sum(getattr(arg, "nbytes", 0) for arg in args)
        if self._queued_bytes > _MAX_QUEUED_BYTES or len(self._runs) >= _MAX_QUEUED_RUNS:
            self._runs.append((replay, args))
            self.replay_runs()
            return
        with suppress(RuntimeError):  # An argument has been deleted, which the run itself reports.
            self._runs.append((replay, list(map(_copy_array, args))))

    def replay_runs(self) -> None:
        runs, self._runs, self._queued_bytes = self._runs, [], 0
        for replay, args in runs:
            # If the program raises, the original run has reported that. A pure callback may print.
            with suppress(Exception), redirect_stdout(io.StringIO()):
                replay(args)


def _copy_array(array: Any) -> Any:
    """The program may donate or overwrite the original."""
    if isinstance(array, jax.Array) and (is_key(array) or array.committed):  # It must keep its type and devices.
        return jax.device_put(array, may_alias=False)
    return np.array(array) if isinstance(array, jax.Array | np.ndarray) else array
