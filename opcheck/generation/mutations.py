"""Mutations that insert edge cases, such as zeros, ties and constant rows, into sampled arrays."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from opcheck.generation.distributions import get_per_point_shape

_SUBSET_PROBABILITY = 0.4  # Most arrays then mix special and ordinary elements.
_TIE_GROUP_SIZE = 3  # The mean number of elements that share a value.


class Mutation(IntEnum):
    """A recipe refers to a member by value. Renumbering changes the points of every seed."""

    NONE = 0
    FILL_ELEMENT = 1
    FILL_SUBSET = 2
    FILL_ALL = 3
    FILL_ROW = 4
    FILL_COLUMN = 5
    TIES = 6
    CONSTANT_ROWS = 7
    IDENTICAL_ROWS = 8
    DIAGONAL = 9


def apply_mutations(array: np.ndarray, seed: int, mutations: np.ndarray, fill_values: np.ndarray) -> np.ndarray:
    """Apply `mutations[i]` with `fill_values[i]` to `array[i]`, in place, and return `array`.

    Arrays of one shape that get the same `seed` and `mutations` are mutated at the same indices.
    """
    fill_values = fill_values.reshape(get_per_point_shape(array.shape))
    rng = np.random.default_rng(seed)
    for mutation in np.unique(mutations[mutations != Mutation.NONE]):
        rows = mutations == mutation
        array[rows] = _mutate_points(rng, Mutation(mutation), array[rows], fill_values[rows])
    return array


def _mutate_points(rng: Generator, mutation: Mutation, array: np.ndarray, fill_values: np.ndarray) -> np.ndarray:
    """Axis 0 of `array` indexes points. A mutation that needs more axes than a point has leaves it unchanged."""
    axes = range(1, array.ndim)
    match mutation:
        case Mutation.FILL_ELEMENT:
            return np.where(_draw_slice_mask(rng, array, axes), fill_values, array)
        case Mutation.FILL_SUBSET:
            return np.where(rng.random(array.shape) < _SUBSET_PROBABILITY, fill_values, array)
        case Mutation.FILL_ALL:
            return np.broadcast_to(fill_values, array.shape)
        case Mutation.FILL_ROW:
            return np.where(_draw_slice_mask(rng, array, axes[:-1]), fill_values, array)
        case Mutation.FILL_COLUMN:
            return np.where(_draw_slice_mask(rng, array, axes[-1:]), fill_values, array)
        case Mutation.TIES:
            return _create_ties(rng, array)
        case Mutation.CONSTANT_ROWS if axes:
            return np.broadcast_to(array[..., :1], array.shape)
        case Mutation.IDENTICAL_ROWS if axes:
            return np.broadcast_to(array[:, :1], array.shape)
        case Mutation.DIAGONAL if len(axes) > 1:
            return np.where(np.eye(array.shape[-2], array.shape[-1], dtype=bool), fill_values, 0)
        case Mutation.DIAGONAL if axes:  # A vector has no diagonal, so it is sorted instead.
            return np.sort(array)
    return array


def _draw_slice_mask(rng: Generator, array: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Return a mask that selects, for each point, one random index along each of `axes`."""
    per_point_shape = get_per_point_shape(array.shape)
    mask = np.ones(per_point_shape, bool)
    for axis in axes:
        length = array.shape[axis]
        indices = np.arange(length).reshape([-1 if i == axis else 1 for i in range(array.ndim)])
        mask = mask & (indices == rng.integers(length, size=per_point_shape))
    return mask


def _create_ties(rng: Generator, array: np.ndarray) -> np.ndarray:
    flat = array.reshape(len(array), -1)
    distinct_count = (flat.shape[1] + _TIE_GROUP_SIZE - 1) // _TIE_GROUP_SIZE
    indices = rng.integers(distinct_count, size=flat.shape)
    return np.take_along_axis(flat, indices, axis=1).reshape(array.shape)
