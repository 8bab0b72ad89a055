"""Running calls on several cores. XLA runs one thread's calls in order, and cannot divide a loop of small steps."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from opcheck.execution import compile_tasks
from opcheck.execution.device_context import DeviceContext
from opcheck.ir import compat_sharding
from opcheck.ir.graph import Graph
from opcheck.settings import get_cpu_count

_MAX_THREAD_COUNT = 4  # Each running call holds its own intermediates.
_MIN_COST = 10**6  # Of one call. Below this, starting it takes about as long as running it.

_executor = ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREAD_COUNT))


def benefits_from_threads(graphs: Sequence[Graph], context: DeviceContext, rows_per_call: int = 1) -> bool:
    # Concurrent collectives may deadlock.
    is_sharded = context.mesh is not None or any(compat_sharding.SHARD_MAP in graph.primitives for graph in graphs)
    has_loops = any(graph.kernels or graph.has_loops for graph in graphs)
    is_costly = rows_per_call * sum(graph.estimated_cost for graph in graphs) >= _MIN_COST
    return has_loops and is_costly and not (is_sharded or context.is_accelerator)


@contextmanager
def dispatch_to_threads(executable: Callable[..., Any], context: DeviceContext | None) -> Iterator[Callable[..., Any]]:
    """Yield a function that starts a call in `context`, and returns an iterator that waits for its results.

    Without a `context` or an idle core, yield `executable` itself.
    """
    if context is None or compile_tasks.all_cores_busy.value:
        yield executable
        return

    def call_and_wait(*arrays: Any) -> Any:
        with context.activate():
            return jax.block_until_ready(executable(*arrays))

    def start_call(*arrays: Any) -> Iterator[Any]:
        future = _executor.submit(call_and_wait, *arrays)
        pending_calls.callback(future.cancel)  # So that an error or Ctrl-C does not wait for the queued calls.
        return _iterate_results(future)

    with ExitStack() as pending_calls:
        yield start_call


def _iterate_results(future: Future[Any]) -> Iterator[Any]:
    yield from future.result()
