"""Drawing the points of one signature that `assume` and `via` accept."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import numpy as np

from opcheck.execution.named_arrays import NamedArrays, select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.generation.plan import PointSource
from opcheck.generation.signature import IndexedPoints
from opcheck.generation.values import BLOCK_SIZE, ORDINARY_CASE, generate_cases, get_max_block_size
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS

SMALL_BLOCK_SIZE = 8
REJECTION_REASON = "assume= is false or via= is not finite"
_MIN_FILTERED_ROWS = 64  # Rows of a block that are passed to `assume`, however few points are still needed.
_MAX_DRAWS_PER_POINT = 20  # When `assume` rules out most points.
_MAX_REJECTED_ELEMENTS = 2**24  # Bounds the time to give up on a large signature.
_MAX_REQUIRED_ATTEMPTS = 32  # `assume` may reject a required point because of the other inputs, which are random.
_REQUIRED_STREAM = 2**32 - 1  # Distinct from every block index.


@dataclass(frozen=True)
class ValidPoints:
    points: IndexedPoints
    arguments: NamedArrays  # What the op is called with.

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> ValidPoints:
        return ValidPoints(self.points[rows], select_rows(self.arguments, rows))

    def __add__(self, other: ValidPoints) -> ValidPoints:
        merged = self.points + other.points
        indices = np.concatenate([self.points.indices, other.points.indices])
        arguments = {  # Without `via`, an argument is its parameter.
            name: np.concatenate([array, other.arguments[name]]) if leaf.via else parameter
            for (name, array), leaf, parameter in zip(
                self.arguments.items(), merged.signature.leaves, merged.parameters
            )
        }
        return ValidPoints(IndexedPoints(merged.signature, merged.parameters, indices), frozendict(arguments))

    def split_rows(self, max_row_count: int) -> Iterator[ValidPoints]:
        return (self[start : start + max_row_count] for start in range(0, len(self), max_row_count))


def create_empty_points(instance: OpInstance) -> ValidPoints:
    """Return no points, for code that only traces a signature."""
    parameters = [np.empty((0, *leaf.shape), leaf.dtype) for leaf in instance.signature.leaves]
    return ValidPoints(
        IndexedPoints(instance.signature, parameters, np.arange(0)), select_rows(instance.sample, slice(0))
    )


class PointSampler:
    def __init__(self, instance: OpInstance, source: PointSource) -> None:
        self.instance = instance
        self.source = source
        self.rejected_count = 0
        self._may_reject = bool(instance.op.assume) or any(leaf.via for leaf in source.signature.leaves)

    def find_valid_points(self, max_draw_count: int | None = None) -> ValidPoints | None:
        """Return the first valid points, or None if the signature is ruled out. This does not trace or call the op."""
        max_draw_count = max_draw_count or _MAX_DRAWS_PER_POINT * max(self.source.point_count, SMALL_BLOCK_SIZE)
        return next(self._draw_blocks(SMALL_BLOCK_SIZE, max_draw_count, max_draw_count), None)

    def draw_points(self, first_block_size: int, point_count: int) -> tuple[ValidPoints | None, Iterator[ValidPoints]]:
        """Return the first batch and the later blocks, which hold about `point_count` points together.

        The first batch has at most `first_block_size` rows, and is None if no point is valid.
        """
        self.rejected_count = 0
        max_draw_count = _MAX_DRAWS_PER_POINT * max(point_count, SMALL_BLOCK_SIZE)
        # A larger block leaves enough ordinary points for the first batch if most are rejected.
        blocks = self._draw_blocks(BLOCK_SIZE if self._may_reject else first_block_size, point_count, max_draw_count)
        if not (block := next(blocks, None)):
            return None, blocks
        block, row_count = _interleave_ordinary_rows(block)
        row_count = min(row_count, first_block_size, point_count)
        return block[:row_count], filter(len, chain([block[row_count:]], blocks))

    def draw_required_points(self, cases: np.ndarray) -> Iterator[ValidPoints]:
        """Yield one valid point for each of the case indices `cases`, except where every attempt is rejected."""
        signature = self.source.signature
        # A batch of two points can use two cores.
        block_size = max(get_max_block_size(signature), 2 if signature.size < MAX_CHUNK_ELEMENTS else 1)
        for attempt in range(_MAX_REQUIRED_ATTEMPTS):
            chunks = [cases[start : start + block_size] for start in range(0, len(cases), block_size)]
            for chunk_index, chunk in enumerate(chunks):
                seed = (*self.source.seed, _REQUIRED_STREAM, attempt, chunk_index)
                if valid := self._filter_points(generate_cases(signature, seed, chunk)):
                    cases = np.setdiff1d(cases, valid.points.indices)
                    yield valid
            if (attempt + 1) * len(cases) * signature.size > _MAX_REJECTED_ELEMENTS:
                return

    def _draw_blocks(self, first_block_size: int, point_count: int, max_draw_count: int) -> Iterator[ValidPoints]:
        """Yield non-empty blocks until they hold `point_count` points, or `max_draw_count` points were rejected."""
        signature = self.source.signature
        max_draw_count = min(max_draw_count, max(_MAX_REJECTED_ELEMENTS // max(signature.size, 1), SMALL_BLOCK_SIZE))
        for block in self.source.generate_indexed_blocks(first_block_size):
            if self.source.given_points is None:
                block = block[: max(point_count, _MIN_FILTERED_ROWS) if self._may_reject else point_count]
            valid = self._filter_points(block)
            self.rejected_count += len(block) - len(valid)
            if valid:
                yield valid
            point_count -= len(valid)
            if point_count <= 0 or self.rejected_count >= max_draw_count:
                return

    def _filter_points(self, points: IndexedPoints) -> ValidPoints:
        valid_points, arguments = self.instance.filter_valid_points(points)
        return ValidPoints(cast(IndexedPoints, valid_points), arguments)


def _interleave_ordinary_rows(block: ValidPoints) -> tuple[ValidPoints, int]:
    """Restore the layout of a first block after rejections. Also return how many leading rows have that layout."""
    is_ordinary = block.points.indices == ORDINARY_CASE
    ordinary_count = int(is_ordinary.sum())
    if ordinary_count in (0, len(block)):
        return block, len(block)
    ranks = np.arange(ordinary_count)
    positions = np.empty(len(block), int)
    positions[is_ordinary] = np.maximum(ranks, 2 * ranks - 2)  # 0, 1, 2, 4, 6 and so on.
    positions[~is_ordinary] = 3 + 2 * np.arange(len(block) - ordinary_count)
    other_count = min(len(block) - ordinary_count, max(ordinary_count - 2, 0))
    return block[np.argsort(positions)], ordinary_count + other_count
