"""Random directions in which to move an input.

A dense direction moves every element, so one probe tests the whole gradient, but it is useless if any element is at a
kink. A sparse direction moves one element, or one group of equal elements, and so avoids most kinks. Every direction
`v` is oriented so that `x + t * v` stays in the input's range for `0 <= t <= MAX_STEP`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opcheck.numerics.arrays import (
    compute_max_magnitudes,
    compute_row_norms,
    from_real_vectors,
    iterate_blocks,
    to_real_vectors,
)

Directions = dict[int, np.ndarray]  # By input index. An input that is absent does not move.

MAX_STEP = 0.5
MAX_STEP_WITH_MARGIN = 1.01 * MAX_STEP  # Keeps the rounding of the longest step from crossing a bound.
MIN_WEIGHT = 0.5  # Of an element in a random vector. An error in an element with a weight near zero would not show.
STANDARD_DEVIATIONS = 3  # A sum of independent errors rarely exceeds this many.

_INPUT_TO_DIRECTION_RATIO = 32  # Directions grow with a large input, so that rounding does not absorb the step.
_RANGE_TO_DIRECTION_RATIO = 2.5  # Keeps the longest step under half of the range, so that one orientation fits.
_TIE_GROUP_PROBABILITY = 0.5  # That a sparse direction also moves the elements equal to the chosen one.


@dataclass(frozen=True)
class InputRange:
    """The bounds of an input's elements."""

    low: float = -np.inf
    high: float = np.inf
    unit: float = 1.0  # The typical magnitude of an element.

    @property
    def is_bounded(self) -> bool:
        """Whether at least one bound is finite."""
        return bool(np.isfinite([self.low, self.high]).any())

    def find_values_in_bounds(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.low) & (values <= self.high)

    def find_values_out_of_bounds(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` beyond a bound. NaN is neither in bounds nor out of bounds."""
        return (values < self.low) | (values > self.high)


def compute_direction_weight(direction: np.ndarray) -> np.ndarray:
    """Return how much errors of size 1 in a gradient's elements can change its product with `direction`.

    The 1-norm is the worst case, but is too pessimistic for many elements, whose errors partly cancel.
    """
    statistical_bound = STANDARD_DEVIATIONS * compute_row_norms(direction)
    worst_case_bound = sum(np.abs(block).sum(1) for (block,) in iterate_blocks(to_real_vectors(direction)))
    return np.minimum(worst_case_bound, statistical_bound)


def draw_signed_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw numbers with random signs and magnitudes from 0.5 to 1.5."""
    weights = rng.uniform(-1, 1, shape)
    for (block,) in iterate_blocks(weights.reshape(1, -1)):
        block += np.copysign(MIN_WEIGHT, block)
    return weights


def compute_direction_scale(max_magnitudes: np.ndarray, input_range: InputRange) -> np.ndarray:
    """Return the factor from weights to directions, for inputs whose largest elements are `max_magnitudes`."""
    preferred_scale = np.maximum(input_range.unit, max_magnitudes / _INPUT_TO_DIRECTION_RATIO)
    max_scale = max(input_range.unit, (input_range.high - input_range.low) / _RANGE_TO_DIRECTION_RATIO)
    return np.minimum(preferred_scale, max_scale)


def build_direction(weights: np.ndarray, x: np.ndarray, input_range: InputRange) -> np.ndarray:
    """Convert the real vectors `weights` to directions from `x`: scaled to `x`, and pointing inward near a bound."""
    direction = weights * compute_direction_scale(compute_max_magnitudes(x), input_range)[:, None]
    if input_range.is_bounded:
        for start, block in iterate_blocks(to_real_vectors(x), direction):
            end = start + MAX_STEP_WITH_MARGIN * block
            np.negative(block, out=block, where=input_range.find_values_out_of_bounds(end))
            # A finite value out of bounds is a sentinel, such as a padding value, and must not change.
            block[np.isfinite(start) & input_range.find_values_out_of_bounds(start)] = 0
    return from_real_vectors(direction, x)


def draw_dense_direction(rng: np.random.Generator, x: np.ndarray, input_range: InputRange) -> np.ndarray:
    return build_direction(draw_signed_weights(rng, to_real_vectors(x).shape), x, input_range)


def draw_ascent_direction(
    rng: np.random.Generator, x: np.ndarray, gradient: np.ndarray, input_range: InputRange
) -> np.ndarray:
    """Draw a dense direction along which the terms of `gradient` add up, so that it best shows a constant factor."""
    signs = to_real_vectors(gradient.conj())
    weights = draw_signed_weights(rng, signs.shape)
    return build_direction(np.copysign(weights, signs, out=weights), x, input_range)


def draw_sparse_direction(rng: np.random.Generator, x: np.ndarray, input_range: InputRange) -> np.ndarray:
    """Draw directions of which half move one element, and half move it together with every element equal to it."""
    vectors = to_real_vectors(x)
    row_count, element_count = vectors.shape
    chosen_indices = rng.integers(element_count, size=(row_count, 1))
    is_chosen = np.arange(element_count) == chosen_indices
    is_tied = vectors == np.take_along_axis(vectors, chosen_indices, 1)
    moves_ties = rng.random((row_count, 1)) < _TIE_GROUP_PROBABILITY
    is_moved = is_chosen | (is_tied & moves_ties)
    return build_direction(is_moved * draw_signed_weights(rng, (row_count, 1)), x, input_range)


def draw_tied_directions(
    rng: np.random.Generator, inputs: Mapping[int, np.ndarray], ranges: Mapping[int, InputRange]
) -> Directions:
    """Draw one direction for both of two `inputs`. It moves only the elements where they are equal, keeping the tie."""
    (first_index, first), (second_index, second) = inputs.items()
    is_tied = to_real_vectors(first) == to_real_vectors(second)
    weights = draw_signed_weights(rng, is_tied.shape) * is_tied
    first_direction = to_real_vectors(build_direction(weights, first, ranges[first_index]))
    second_direction = to_real_vectors(build_direction(weights, second, ranges[second_index]))
    # Where both ranges allow the same sign, the shorter of the two directions stays within both.
    has_same_sign = first_direction * second_direction > 0
    shorter_direction = np.sign(first_direction) * np.minimum(np.abs(first_direction), np.abs(second_direction))
    return dict.fromkeys(inputs, from_real_vectors(np.where(has_same_sign, shorter_direction, 0), first))
