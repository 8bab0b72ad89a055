"""Three ways to call a function on a batch of points: sequentially, asynchronously, and in vectorized chunks.

Arrays are positional here, as executables take them. Every call is recorded in the journal, so that it has its own
timeout, and an exception from the user's code is raised as `UserCodeError`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from opcheck import journal
from opcheck.execution.call_threads import dispatch_to_threads
from opcheck.execution.compile_tasks import CompileTask
from opcheck.execution.device_context import DeviceContext
from opcheck.journal import UserCodeError, track_stage
from opcheck.numerics.arrays import Arrays, take_rows

type FlatFunction = Callable[..., Sequence[Any]]


def call_each_point[T](function: Callable[..., T], arrays: Sequence[np.ndarray], stage_name: str) -> Iterator[T]:
    """Yield `function` at each point. The journal holds the point, so that a crash or a timeout has known inputs."""
    point_bytes = sum(array[:1].nbytes for array in arrays)
    rows_per_record = journal.BUFFER_BYTES // 2 // max(point_bytes, 1)  # Zero if one point is too large to record.
    for row in range(len(arrays[0])):
        if not rows_per_record:
            journal.current.record_batch(())
        elif row % rows_per_record == 0:
            journal.current.record_batch([array[row : row + rows_per_record] for array in arrays])
        point = [array[row, ...] for array in arrays]
        journal.current.begin_stage(stage_name, row % rows_per_record if rows_per_record else -1)
        try:
            result = function(*point)
        except (Exception, SystemExit) as error:
            raise UserCodeError(stage_name, error, point) from error
        finally:
            journal.current.begin_stage("checking")
        yield result


def call_sequentially(function: FlatFunction, arrays: Sequence[np.ndarray], stage_name: str) -> Arrays:
    """Wait for the results of each point before calling the next."""

    def call_and_wait(*point: np.ndarray) -> Arrays:
        return _fetch_point(function(*point))

    return _concatenate_batches(call_each_point(call_and_wait, arrays, stage_name))


def start_call(executable: FlatFunction, *arguments: Any) -> Sequence[Any]:
    """Return pending results, but wait for a sharded program: in JAX 0.11, many queued collectives deadlock a CPU."""
    results = executable(*arguments)
    is_sharded = isinstance(results, Sequence) and any(
        isinstance(result, jax.Array) and result.sharding.num_devices > 1 for result in results
    )
    return jax.block_until_ready(results) if is_sharded else results


def call_asynchronously(executable: FlatFunction, arrays: Sequence[np.ndarray], stage_name: str) -> Arrays:
    """Dispatch every point before waiting, which is three times faster. Only for code that cannot crash or hang."""
    try:
        pending_results = list(call_each_point(partial(start_call, executable), arrays, stage_name))
        with track_stage(stage_name):
            jax.copy_to_host_async(pending_results)  # Otherwise each array costs a round trip to the device.
        return _concatenate_batches(map(track_stage(stage_name)(_fetch_point), pending_results))
    except UserCodeError as raised:
        if not is_out_of_memory(raised):
            raise
    return call_sequentially(executable, arrays, stage_name)  # The device then holds the results of one point.


class ChunkedExecutable:
    """A vectorized program. When the device runs out of memory, it runs one chunk at a time, and then smaller ones."""

    def __init__(
        self, start_compile: Callable[[int], CompileTask], chunk_rows: int, thread_context: DeviceContext | None = None
    ) -> None:
        """With `thread_context`, chunks run concurrently in that context."""
        self._start_compile = start_compile
        self._thread_context = thread_context
        self._chunk_rows = chunk_rows
        self._task = start_compile(chunk_rows)

    def call_batch(self, arrays: Sequence[np.ndarray], stage_name: str) -> Arrays:
        while True:
            try:
                with dispatch_to_threads(self._task.executable, self._thread_context) as executable:
                    return call_in_chunks(executable, arrays, self._chunk_rows, stage_name)
            except UserCodeError as raised:
                if not is_out_of_memory(raised) or (self._chunk_rows == 1 and not self._thread_context):
                    raise
            if self._thread_context:
                self._thread_context = None
            else:
                self._chunk_rows //= 2
                self._task = self._start_compile(self._chunk_rows)


def is_out_of_memory(raised: UserCodeError) -> bool:
    return "RESOURCE_EXHAUSTED" in str(raised.error)


def call_in_chunks(executable: FlatFunction, arrays: Sequence[np.ndarray], chunk_rows: int, stage_name: str) -> Arrays:
    """Call an executable that was compiled for exactly `chunk_rows` points."""
    row_count = len(arrays[0])
    pending_results = []
    for rows in list_padded_chunks(row_count, chunk_rows):
        with track_stage(stage_name):
            pending_results.append(start_call(executable, *take_rows(arrays, rows)))
    fetch_chunk = track_stage(stage_name)(_fetch_chunk)
    padded_results = _concatenate_batches(map(fetch_chunk, pending_results))
    return take_rows(padded_results, slice(row_count))


def list_padded_chunks(row_count: int, chunk_rows: int) -> Iterator[slice | np.ndarray]:
    """Yield indices of `chunk_rows` rows each. The last row is repeated to fill the last chunk."""
    for start in range(0, row_count, chunk_rows):
        stop = start + chunk_rows
        yield slice(start, stop) if stop <= row_count else np.minimum(np.arange(start, stop), row_count - 1)


def _fetch_chunk(results: Iterable[Any]) -> Arrays:
    return [np.asarray(result) for result in results]


def _fetch_point(results: Iterable[Any]) -> Arrays:
    return [np.asarray(result)[None] for result in results]


def _concatenate_batches(batches: Iterable[Arrays]) -> Arrays:
    return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*batches)]
