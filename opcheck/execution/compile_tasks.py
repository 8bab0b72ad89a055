"""Compiling in background threads. XLA releases the GIL, so a compile can overlap with the checks."""

import ctypes
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakSet

from opcheck.journal import track_stage
from opcheck.settings import get_cpu_count

_MAX_THREAD_COUNT = 4  # The single thread that traces cannot supply more.
_CPU_COUNT = get_cpu_count()

# With every core busy, threads cost more than they save. A worker replaces this with a flag in shared memory.
all_cores_busy = ctypes.c_bool(_CPU_COUNT == 1)
_executor = ThreadPoolExecutor(min(max(_CPU_COUNT - 1, 1), _MAX_THREAD_COUNT))
_futures: WeakSet[Future[Any]] = WeakSet()


class CompileTask:
    """A compile that starts in a thread if a core is idle, and otherwise when its executable is first needed."""

    # The number of executables that were needed. Unlike the number of compiles started, it does not depend on threads.
    used_count: ClassVar[int] = 0
    accelerator_count: ClassVar[int] = 0  # The number of compiles that were requested for an accelerator.

    def __init__(self, compile_program: Callable[[], Any], is_for_accelerator: bool = False) -> None:
        CompileTask.accelerator_count += is_for_accelerator
        self._compile_program = compile_program
        self._future: Future[Any] = Future() if all_cores_busy.value else _executor.submit(compile_program)
        _futures.add(self._future)

    @cached_property
    def executable(self) -> Callable[..., Any]:
        with track_stage("compile"):
            # A queued compile runs on this thread, so that its timeout does not include the compiles ahead of it.
            was_queued = self._future.cancel()
            executable = self._compile_program() if was_queued else self._future.result()
        CompileTask.used_count += 1
        del self._compile_program  # It holds the lowered program, which takes megabytes.
        return executable


def defer_queued_compiles() -> None:
    """Remove queued compiles from the thread pool. Each still runs if its executable is needed."""
    for future in list(_futures):
        future.cancel()
