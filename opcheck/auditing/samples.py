"""Keeping a bounded number of the calls at one call site: the extreme ones, and a random choice of the rest."""

import math
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_RANDOM_SLOT_COUNT = 12
_MAX_SLOT_COUNT = 48
_MAX_STORE_BYTES = 2**25  # A store keeps one sample even if that is larger.
_SPREAD_ROW_COUNT = 8  # The rows of a `vmap` that compete for the random slots.


@dataclass(frozen=True, eq=False)
class Sample:
    arrays: list[np.ndarray]
    origin: str  # The test that made the call, if there is one.


class SampleStore:
    """Each slot keeps the call with the lowest score, so the order of the calls does not matter."""

    def __init__(self, sample_bytes: int, available_bytes: int) -> None:
        affordable_count = min(_MAX_STORE_BYTES, available_bytes) // max(sample_bytes, 1)
        self.capacity = min(max(affordable_count, 1), _MAX_SLOT_COUNT)
        self._slots: dict[Hashable, tuple[float, Sample]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._slots

    @property
    def samples(self) -> list[Sample]:
        samples = (sample for _, sample in self._slots.values())
        return list({_compute_checksum(sample.arrays): sample for sample in samples}.values())

    def add_calls(self, arrays: Sequence[np.ndarray], batch_rank: int, origin: str) -> None:
        """The first `batch_rank` axes of `arrays` index the calls, and are broadcast against each other."""
        batch_shape = np.broadcast_shapes(*(array.shape[:batch_rank] for array in arrays)) if batch_rank else ()
        if not math.prod(batch_shape):
            return
        samples: dict[tuple[int, ...], Sample] = {}
        for slot, score, row in _iterate_candidates(arrays, batch_shape):
            is_better = score < self._slots[slot][0] if slot in self._slots else len(self._slots) < self.capacity
            if is_better and score < math.inf:
                if row not in samples:
                    samples[row] = Sample([array.copy() for array in _select_row(arrays, row)], origin)
                self._slots[slot] = score, samples[row]


def _iterate_candidates(
    arrays: Sequence[np.ndarray], batch_shape: tuple[int, ...]
) -> Iterator[tuple[Hashable, float, tuple[int, ...]]]:
    """Yield a slot, a score and a row. The extremes come first, since a store of large samples has few slots."""
    batch_rank = len(batch_shape)
    for index, array in enumerate(arrays):
        if not array.size:
            continue
        values = array if array.dtype in (np.float32, np.float64) else array.real.astype(np.float64)
        for name, scores in (("max", -values), ("min", values), ("nearest zero", np.abs(values))):
            position = scores.argmin()
            if not math.isfinite(scores.flat[position]):
                scores = np.where(np.isfinite(scores), scores, np.inf)
                position = scores.argmin()
            row = tuple(map(int, np.unravel_index(position, array.shape)[:batch_rank])) if batch_rank else ()
            yield (name, index), scores.flat[position], row
    row_count = math.prod(batch_shape)
    for position in range(0, row_count, math.ceil(row_count / _SPREAD_ROW_COUNT)):
        row = tuple(map(int, np.unravel_index(position, batch_shape))) if batch_rank else ()
        checksum = _compute_checksum(_select_row(arrays, row))
        yield checksum % _RANDOM_SLOT_COUNT, checksum, row


def _select_row(arrays: Sequence[np.ndarray], row: tuple[int, ...]) -> list[np.ndarray]:
    return [array[*(index % size for index, size in zip(row, array.shape)), ...] for array in arrays]


def _compute_checksum(arrays: Sequence[np.ndarray]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))
