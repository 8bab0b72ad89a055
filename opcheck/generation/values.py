"""Generating values for a signature's arrays.

A recipe is a row of three indices: a distribution, a mutation, and the kind of fill value that the mutation inserts.
NumPy expands it, which is about 1,000 times faster than drawing each element with Hypothesis.

Each point has a case index. `ORDINARY_CASE` is the default recipe. The indices from 0 are the signature's required
points, then the fixed recipes, then the required points again with the other inputs uniform over their whole range,
then random recipes.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from opcheck.generation.distributions import DISTRIBUTIONS, get_per_point_shape, sample_uniform
from opcheck.generation.mutations import Mutation, apply_mutations
from opcheck.generation.required_points import RequiredPoint, list_required_points
from opcheck.generation.signature import IndexedPoints, Leaf, Signature
from opcheck.numerics.arrays import allocate_aligned, iterate_blocks
from opcheck.numerics.directions import InputRange

ORDINARY_CASE = -1
BLOCK_SIZE = 256
_MAX_BLOCK_ELEMENTS = 2**20  # Bounds the memory of a block: 8 MB in float64.
_ROUND_NUMBERS = (0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 4.0, 6.0, 10.0, 20.0)  # Breakpoints of activations and losses.
_SPECIAL_VALUE_PROBABILITY = 0.25  # The user listed the values of `also=`, so they replace other fill values too.

_DISTRIBUTION_COLUMN = 0
_MUTATION_COLUMN = 1
_FILL_COLUMN = 2


class _Fill(IntEnum):
    ZERO = 0
    ONE = 1
    LOWER_BOUND = 2
    UPPER_BOUND = 3
    MINUS_ONE = 4
    SPECIAL_VALUE = 5
    ROUND_NUMBER = 6


RECIPE_OPTION_COUNTS = (len(DISTRIBUTIONS), len(Mutation), len(_Fill))  # Every combination is a recipe.

_EDGE_CASES = (
    (Mutation.FILL_ALL, _Fill.ZERO),
    (Mutation.FILL_SUBSET, _Fill.ZERO),
    (Mutation.TIES, _Fill.ZERO),
    (Mutation.FILL_ROW, _Fill.ZERO),
    (Mutation.FILL_ELEMENT, _Fill.ZERO),
    (Mutation.FILL_COLUMN, _Fill.ZERO),
    (Mutation.CONSTANT_ROWS, _Fill.ZERO),
    (Mutation.IDENTICAL_ROWS, _Fill.ZERO),
    (Mutation.DIAGONAL, _Fill.ONE),
    (Mutation.FILL_ALL, _Fill.ONE),
    (Mutation.FILL_SUBSET, _Fill.ONE),
    (Mutation.FILL_SUBSET, _Fill.MINUS_ONE),
    *itertools.product((Mutation.FILL_ALL, Mutation.FILL_SUBSET), (_Fill.LOWER_BOUND, _Fill.UPPER_BOUND)),
)


def _build_fixed_recipes() -> np.ndarray:
    """Alternate distributions and edge cases, so that an op that gets few points still gets some of each."""
    recipes: list[tuple[int, int, int]] = []
    distributions = [*range(1, len(DISTRIBUTIONS)), 0]  # The ordinary points already use the default.
    for distribution, (mutation, fill) in zip(distributions, _EDGE_CASES, strict=True):
        recipes.append((0, mutation, fill))
        recipes.append((distribution, Mutation.NONE, _Fill.ZERO))
    return np.array(recipes)


_FIXED_RECIPES = _build_fixed_recipes()


def get_max_block_size(signature: Signature) -> int:
    return max(1, _MAX_BLOCK_ELEMENTS // max(signature.size, 1))


def generate_blocks(signature: Signature, seed: Sequence[int], first_block_size: int) -> Iterator[IndexedPoints]:
    """Yield an infinite sequence of blocks of points with their case indices, which depends only on the arguments.

    The first block sets the scale of every comparison, so row 1 and its even rows are ordinary: more than half of any
    prefix. Later blocks omit the required points, which the runner generates separately if it still needs them.
    """
    max_block_size = get_max_block_size(signature)
    cases = np.full(min(first_block_size, max_block_size), ORDINARY_CASE)
    cases[3::2] = np.arange(len(cases[3::2]))
    next_case = len(list_required_points(signature))
    for block_index in itertools.count():
        yield generate_cases(signature, (*seed, block_index), cases)
        next_case = max(next_case, cases.max() + 1)
        cases = next_case + np.arange(min(BLOCK_SIZE * 4 ** min(block_index, 5), max_block_size))


def generate_cases(signature: Signature, seed: Sequence[int], cases: np.ndarray) -> IndexedPoints:
    """Return one point for each case index. A fixed recipe applies to all inputs, and random ones differ by input."""
    rng = np.random.default_rng([signature.digest, *seed])
    required_points = list_required_points(signature)
    recipe_indices = cases - len(required_points)  # Negative where the inputs start from the default recipe.
    is_default = recipe_indices < 0
    uniform_indices = recipe_indices - len(_FIXED_RECIPES)
    is_random = uniform_indices >= len(required_points)
    is_uniform = (uniform_indices >= 0) & ~is_random
    required_indices = np.select([is_default, is_uniform], [cases, uniform_indices], ORDINARY_CASE)
    fixed_recipes = _FIXED_RECIPES[recipe_indices % len(_FIXED_RECIPES)]
    shared_recipes = np.where(is_random[:, None], sample_recipes(rng, len(cases)), fixed_recipes)
    shared_recipes[is_default] = 0
    shared_recipes[is_uniform] = (DISTRIBUTIONS.index(sample_uniform), Mutation.NONE, _Fill.ZERO)
    default_recipes = np.zeros_like(shared_recipes)
    mutation_seed = int(rng.integers(2**63))  # Shared, so that edge cases in different inputs coincide.

    arrays: list[np.ndarray] = []
    for leaf in signature.leaves:
        selector = np.where(is_random, rng.integers(3, size=len(cases)), 0)
        recipes = np.choose(selector[:, None], [shared_recipes, default_recipes, sample_recipes(rng, len(cases))])
        if not leaf.is_floating:
            recipes = _sample_integer_recipes(rng, is_default)
        array = expand_recipes(rng, mutation_seed, recipes, leaf)
        for row in np.flatnonzero(required_indices != ORDINARY_CASE):
            _insert_required_value(rng, array[row, ...], required_points[required_indices[row]], leaf)
        if leaf.is_floating:
            array = _tie_to_earlier_input(rng, array, arrays, recipe_indices, leaf)
        arrays.append(array)
    return IndexedPoints(signature, arrays, cases)


def is_allowed(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Return, for each element, whether it is within the bounds of `leaf` or is one of its special values."""
    components = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    float64_components = np.stack(components).astype(float)
    is_in_bounds = ((float64_components >= leaf.low) & (float64_components <= leaf.high)).all(axis=0)
    return np.isin(array, np.array(leaf.special_values, leaf.dtype)) | is_in_bounds


def round_within_bounds(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Cast to the real dtype of `leaf`, flush subnormals and clip to its bounds. NaNs and special values are kept."""
    low, high, smallest_normal = np.array([leaf.low, leaf.high, jnp.finfo(leaf.dtype).tiny]).astype(leaf.dtype)
    # The cast may have rounded a bound outward.
    if float(low) < leaf.low:
        low = np.nextafter(low, high)
    if float(high) > leaf.high:
        high = np.nextafter(high, low)
    excludes_zero = leaf.low * leaf.high > 0
    flush_value = np.sign(leaf.low) * float(smallest_normal) if excludes_zero else np.float64(0)
    flushed = np.where(np.abs(array) < float(smallest_normal), flush_value, array)
    clipped = np.clip(flushed, float(low), float(high))
    is_kept = np.isin(array, leaf.special_values) | np.isnan(array)
    return np.where(is_kept, array, clipped).astype(leaf.dtype)


def get_input_range(leaf: Leaf) -> InputRange:
    """Return bounds that the leaf's dtype represents exactly, so that no step is rounded past one."""
    if not np.isfinite([leaf.low, leaf.high]).all() or leaf.dtype.kind == "c":
        return InputRange(leaf.low, leaf.high, leaf.typical_scale)
    low, high = round_within_bounds(np.array([leaf.low, leaf.high], float), leaf).astype(float)
    return InputRange(low, high, leaf.typical_scale)


def sample_recipes(rng: Generator, count: int) -> np.ndarray:
    recipes = rng.integers(RECIPE_OPTION_COUNTS, size=(count, len(RECIPE_OPTION_COUNTS)))
    selector = rng.random(count)
    recipes[selector < 0.5, _DISTRIBUTION_COLUMN] = 0  # Half use the default, the normal at unit scale.
    # Most distributions stay near the center, so a further share covers every part of the declared range.
    recipes[selector < 0.125] = (DISTRIBUTIONS.index(sample_uniform), Mutation.NONE, _Fill.ZERO)
    return recipes


def _sample_integer_recipes(rng: Generator, is_default: np.ndarray) -> np.ndarray:
    """Integers and masks share no recipe: they often select elements, so they must vary when the floats do not."""
    recipes = sample_recipes(rng, len(is_default))
    recipes[is_default | (rng.random(len(recipes)) < 0.5), _MUTATION_COLUMN] = Mutation.NONE
    return recipes


def _insert_required_value(rng: Generator, array: np.ndarray, required_point: RequiredPoint, leaf: Leaf) -> None:
    """Write the value that `required_point` has for `leaf`, if any, into `array`, which is one point."""
    if (value := required_point.values.get(leaf.name)) is None:
        return
    if required_point.is_special:
        element_count = rng.integers(leaf.size // 4 + 1) + 1
        array.flat[rng.integers(leaf.size, size=element_count)] = value
    elif not leaf.is_floating:
        array[...] = value
    else:
        bound = round_within_bounds(np.array(float(value)), replace(leaf, dtype=array.real.dtype))
        array[...] = bound * (1 + 1j) if leaf.dtype.kind == "c" else bound


def _tie_to_earlier_input(
    rng: Generator, array: np.ndarray, earlier_arrays: Sequence[np.ndarray], recipe_indices: np.ndarray, leaf: Leaf
) -> np.ndarray:
    """Copy elements from another input: all of them in one point out of 16, and half of them in another."""
    candidates = [other for other in earlier_arrays if other.shape == array.shape and other.dtype == array.dtype]
    if not candidates:
        return array
    other = candidates[rng.integers(len(candidates))]
    copy_probability = np.select([recipe_indices < 0, recipe_indices % 16 == 5, recipe_indices % 16 == 11], [0, 1, 0.5])
    is_copied = rng.random(array.shape) < copy_probability.reshape(get_per_point_shape(array.shape))
    return np.where(is_copied & is_allowed(other, leaf), other, array)


def expand_recipes(rng: Generator, mutation_seed: int, recipes: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Return one value of `leaf` for each row of `recipes`."""
    if leaf.key_impl or not leaf.size:
        return rng.integers(2**32, size=(len(recipes), *leaf.shape)).astype(leaf.dtype)
    if not leaf.is_floating:
        return _generate_integers(rng, mutation_seed, recipes[:, _MUTATION_COLUMN], leaf)
    if leaf.dtype.kind == "c":
        return _generate_complex(rng, mutation_seed, recipes, leaf)
    return _generate_reals(rng, mutation_seed, recipes, leaf)


def _generate_complex(rng: Generator, mutation_seed: int, recipes: np.ndarray, leaf: Leaf) -> np.ndarray:
    real_leaf = replace(leaf, dtype=np.finfo(leaf.dtype).dtype)
    imaginary_recipes = recipes.copy()
    imaginary_recipes[recipes[:, _FILL_COLUMN] == _Fill.ONE, _FILL_COLUMN] = _Fill.ZERO  # The edge case is 1, not 1+1j.
    array = _generate_reals(rng, mutation_seed, recipes, real_leaf).astype(leaf.dtype)
    imaginary_part = _generate_reals(rng, mutation_seed, imaginary_recipes, real_leaf)
    array.imag = np.nan_to_num(imaginary_part, posinf=0, neginf=0)
    return array


def _generate_reals(rng: Generator, mutation_seed: int, recipes: np.ndarray, leaf: Leaf) -> np.ndarray:
    array = np.empty((len(recipes), *leaf.shape))
    distributions = recipes[:, _DISTRIBUTION_COLUMN]
    for distribution in np.unique(distributions):
        rows = distributions == distribution
        array[rows] = DISTRIBUTIONS[distribution](rng, (rows.sum(), *leaf.shape), leaf)

    # Clipping would put many samples on a bound, so reflect them, and resample those that remain outside.
    is_above, is_below = array > leaf.high, array < leaf.low
    np.subtract(2 * leaf.high, array, out=array, where=is_above)
    np.subtract(2 * leaf.low, array, out=array, where=is_below)
    is_outside = (array < leaf.low) | (array > leaf.high)
    array[is_outside] = sample_uniform(rng, (int(is_outside.sum()),), leaf)

    fill_values = _draw_fill_values(rng, recipes[:, _FILL_COLUMN], leaf)
    array = apply_mutations(array, mutation_seed, recipes[:, _MUTATION_COLUMN], fill_values)
    rounded = allocate_aligned(array.shape, leaf.dtype)
    for block, rounded_block in iterate_blocks(array, rounded):
        rounded_block[...] = round_within_bounds(block, leaf)
    return rounded


def _draw_fill_values(rng: Generator, fills: np.ndarray, leaf: Leaf) -> np.ndarray:
    count = len(fills)
    constants = {_Fill.ONE: 1, _Fill.LOWER_BOUND: leaf.low, _Fill.UPPER_BOUND: leaf.high, _Fill.MINUS_ONE: -1}
    values = np.array([constants.get(fill, 0) for fill in _Fill], float)[fills]
    values = np.where(fills == _Fill.ROUND_NUMBER, rng.choice(_ROUND_NUMBERS, count), values)
    values = np.clip(values, leaf.low, leaf.high)
    if not leaf.special_values:
        return values
    is_special = (fills == _Fill.SPECIAL_VALUE) | (rng.random(count) < _SPECIAL_VALUE_PROBABILITY)
    return np.where(is_special, rng.choice(leaf.special_values, count), values)


def _generate_integers(rng: Generator, mutation_seed: int, mutations: np.ndarray, leaf: Leaf) -> np.ndarray:
    point_count = len(mutations)
    dtype: Any = np.uint64 if leaf.dtype == np.uint64 else np.int64
    array = rng.integers(leaf.low, leaf.high, (point_count, *leaf.shape), dtype, endpoint=True)
    candidates = [leaf.low, leaf.high, *leaf.special_values * 3]  # A special value is 3 times as likely as a bound.
    fill_values = rng.choice(np.array(candidates, dtype), point_count)
    # DIAGONAL is excluded, because the zeros that it inserts may be out of bounds.
    mutations = np.where(mutations == Mutation.DIAGONAL, Mutation.NONE, mutations)
    return apply_mutations(array, mutation_seed, mutations, fill_values).astype(leaf.dtype)
