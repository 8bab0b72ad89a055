"""Deciding whether two computations of the same arrays differ by more than rounding.

A fixed tolerance cannot decide this, because the rounding error of a correct computation depends on its conditioning
at each point. So each expected array is an `Estimate`, whose error is the sum of two terms:

- the rounding error of a well-conditioned op, relative to the array's magnitude;
- a multiple of its largest deviation in *samples*: the same array, computed with other rounding errors.

Samples cost evaluations, so they are drawn only at the points where the first term alone is exceeded.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opcheck.numerics.arrays import (
    Arrays,
    compute_max_magnitudes,
    flatten_rows,
    iterate_blocks,
    promote_to_float64,
    take_rows,
)
from opcheck.numerics.estimate import Estimate
from opcheck.numerics.precision import GROSS_ERROR, compute_rounding_tolerance, get_backward_error_ulps

_MAX_INTEGER_MAGNITUDE = 2**10  # Integers are not rounded, so a difference of 1 must count however large they are.


@dataclass(frozen=True)
class Difference:
    """The element with the largest error, in the first row and array that differ."""

    row: int
    array_index: int
    element_index: tuple[int, ...]
    actual: complex
    expected: complex


@dataclass(frozen=True)
class Tolerance:
    """How closely two results must agree where they are well-conditioned."""

    eps: float
    is_float64: bool = False  # Both results were computed in float64, so their own rounding is negligible.
    min_error: float = 0.0  # A relative error that is accepted whatever `eps` is.
    # Whether the expected outputs round intentionally, as `(x + 2**23) - 2**23` does. Greater accuracy is then a
    # difference too, and they must stay finite even at the edge of the domain.
    is_rounding_intended: bool = False

    @property
    def relative_error(self) -> float:
        return max(compute_rounding_tolerance(self.eps), self.min_error)


@dataclass(frozen=True)
class ArrayComparison:
    """Actual and expected arrays at some rows of a batch. The matrices are indexed `[array, row]`."""

    rows: np.ndarray
    actual: Arrays
    expected: Arrays
    magnitudes: np.ndarray
    deviations: (
        np.ndarray
    )  # The largest in any sample. Elements share it, since one element's samples miss rare events.
    eps: float
    relative_error: float
    is_output: np.ndarray  # For each array. The others are derivatives.
    is_rounding_intended: bool

    def __getitem__(self, indices: Any) -> ArrayComparison:
        return replace(
            self,
            rows=self.rows[indices],
            actual=take_rows(self.actual, indices),
            expected=take_rows(self.expected, indices),
            magnitudes=self.magnitudes[:, indices],
            deviations=self.deviations[:, indices],
        )

    def add_deviations(self, deviations: np.ndarray) -> ArrayComparison:
        return replace(self, deviations=np.maximum(self.deviations, deviations))

    def add_samples(self, samples: Iterable[Arrays]) -> ArrayComparison:
        deviations = [compute_max_errors(sample, self.expected) for sample in samples]
        return self.add_deviations(np.max(deviations, axis=0)) if deviations else self

    def select_mismatches(self) -> ArrayComparison:
        return self[np.any(list(self._find_mismatched_rows()), axis=0)]

    @property
    def differs_at_discontinuity(self) -> bool:
        """Whether an array differs grossly, and a sample of it does too."""
        errors = np.minimum(compute_max_errors(self.actual, self.expected), self.deviations)
        return bool((errors > GROSS_ERROR * self.magnitudes).any())

    def locate_difference(self) -> Difference:
        """Return the worst element of the first row, which must be a mismatch."""
        first = self[:1]
        array_index = next(index for index, mask in enumerate(first._find_mismatched_rows()) if mask.any())
        actual = promote_to_float64(first.actual[array_index])
        expected = promote_to_float64(first.expected[array_index])
        flat_index = _compute_absolute_errors(actual, expected).argmax()
        element_index = tuple(map(int, np.unravel_index(flat_index, expected.shape[1:])))
        return Difference(
            int(self.rows[0]), array_index, element_index, actual.item(flat_index), expected.item(flat_index)
        )

    def _find_mismatched_rows(self) -> Iterator[np.ndarray]:
        """Yield a mask for each array."""
        sampled_errors = get_backward_error_ulps(self.eps) * self.deviations
        errors = self.relative_error * self.magnitudes + sampled_errors
        is_nonsmooth = sampled_errors > self.magnitudes
        # Where rounding decides an output, as in a chaotic op, it decides the derivatives too.
        is_nonsmooth[~self.is_output] |= is_nonsmooth[self.is_output].any(axis=0)
        for index, is_output in enumerate(self.is_output):
            has_mismatch = np.zeros(len(self.rows), bool)
            for expected_block, actual_block in iterate_blocks(self.expected[index], self.actual[index]):
                actual = Estimate(promote_to_float64(actual_block))
                expected_value = promote_to_float64(expected_block)
                expected = Estimate(expected_value, errors[index, :, None], is_nonsmooth[index, :, None])
                is_mismatch = expected.refutes(actual)
                if self.is_rounding_intended and is_output:
                    is_mismatch |= np.isfinite(expected.value) & ~np.isfinite(actual.value)
                has_mismatch |= is_mismatch.any(axis=1)
            yield has_mismatch


def compute_magnitudes(arrays: Arrays, min_magnitudes: Sequence[np.ndarray | float]) -> np.ndarray:
    """Return the scale of errors in each `[array, row]`: its largest element, or `min_magnitudes` if that is larger."""
    magnitudes = []
    for array, min_magnitude in zip(arrays, min_magnitudes):
        magnitude = np.maximum(compute_max_magnitudes(array), min_magnitude)
        magnitudes.append(np.minimum(magnitude, _MAX_INTEGER_MAGNITUDE) if array.dtype.kind in "iu" else magnitude)
    return np.maximum(magnitudes, np.finfo(float).tiny)


def compute_max_errors(actual: Arrays, expected: Arrays) -> np.ndarray:
    """Return the largest absolute error in each `[array, row]`."""
    return np.array([_compute_max_error(*pair) for pair in zip(actual, expected)])


def _compute_max_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    block_errors = [_compute_absolute_errors(*blocks).max(1, initial=0) for blocks in iterate_blocks(actual, expected)]
    return np.max(block_errors, axis=0)


def compute_relative_errors(
    actual: Arrays, expected: Arrays, min_magnitudes: Sequence[np.ndarray | float]
) -> np.ndarray:
    return compute_max_errors(actual, expected) / compute_magnitudes(expected, min_magnitudes)


def _compute_absolute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return flattened errors: zero where `expected` is not finite, and otherwise infinite where `actual` is not."""
    expected = flatten_rows(promote_to_float64(expected))
    error = np.abs(flatten_rows(promote_to_float64(actual)) - expected)
    if np.isfinite(error.sum()):
        return error
    return np.where(np.isfinite(expected), np.nan_to_num(error, nan=np.inf, posinf=np.inf), 0)
