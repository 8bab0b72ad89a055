"""Generating the candidates for shrinking: points that are simpler than a failing one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.generation.signature import Leaf, Points, Signature
from opcheck.generation.values import is_allowed
from opcheck.numerics.arrays import Arrays

_MAX_CHUNKS = 12  # More elements or arrays are simplified in this many chunks, not one by one.
_MAX_CANDIDATES = 64  # One batch, which the check runs in a single call.
_SIMPLEST_VALUES = (0, 1)
_DIGIT_COUNTS = (0, 1, 2, 4)  # Significant digits to round to. 0 means the nearest integer.


def crop_point(point: Points, signature: Signature) -> Points | None:
    """Slice `point` to the shapes in `signature`. Return None if it is too small, or its values are not allowed."""
    cropped_arrays = []
    arrays_by_name = dict(zip(point.signature.names, point.parameters))
    for leaf in signature.leaves:
        if leaf.name not in arrays_by_name:  # Another alternative of a union can have other leaves.
            return None
        array = arrays_by_name[leaf.name]
        dropped_axis_count = array.ndim - 1 - len(leaf.shape)
        cropped = array
        if dropped_axis_count >= 0 and array.size:
            index: Any = (slice(None), *[0] * dropped_axis_count, *map(slice, leaf.shape))
            cropped = array[index]
        if cropped.shape[1:] != leaf.shape:
            return None
        cropped = cropped.astype(leaf.dtype)
        if not is_allowed(cropped, leaf).all():
            return None
        cropped_arrays.append(cropped)
    return Points(signature, cropped_arrays)


def generate_simpler_points(point: Points) -> Points | None:
    """Return points that each replace some elements of `point` by a constant or round them, the simplest first.

    The elements of all arrays are numbered together, so that one step can simplify many arrays.
    """
    leaves, originals = point.signature.leaves, [array[0, ...] for array in point.parameters]
    if not leaves:
        return None
    leaf_indices = np.repeat(np.arange(len(leaves)), [original.size for original in originals])
    original_complexity = np.concatenate([*map(_compute_complexity, originals)])

    candidates = []
    for replacements in zip(*map(_list_replacements, originals, leaves)):
        gains = original_complexity - np.concatenate([*map(_compute_complexity, replacements)])
        for indices in _generate_subsets(np.flatnonzero(gains > 0), leaf_indices):
            candidates.append((gains[indices].sum(), replacements, indices))
    candidates.sort(key=lambda candidate: candidate[0], reverse=True)

    rows: dict[bytes, Arrays] = {}  # Keyed by content, to drop duplicates.
    for _, replacements, indices in candidates:
        row = _replace_elements(originals, replacements, indices)
        rows.setdefault(b"".join(array.tobytes() for array in row), row)
    if not rows:
        return None
    # The simplest candidates may all pass, so a limited batch must hold small changes too.
    selected = list(rows.values())[:: math.ceil(len(rows) / _MAX_CANDIDATES)]
    return replace(point, parameters=list(map(np.stack, zip(*selected))))


def _list_replacements(original: np.ndarray, leaf: Leaf) -> Arrays:
    """Return one array for each of `_SIMPLEST_VALUES` and `_DIGIT_COUNTS`. It keeps the elements that cannot change."""
    if leaf.key_impl:
        return [original] * (len(_SIMPLEST_VALUES) + len(_DIGIT_COUNTS))
    arrays = [np.full_like(original, np.clip(value, leaf.low, leaf.high)) for value in _SIMPLEST_VALUES]
    arrays += [_round_to_digits(original, count) if leaf.is_floating else original for count in _DIGIT_COUNTS]
    return [np.where(is_allowed(array, leaf), array, original).astype(original.dtype) for array in arrays]


def _generate_subsets(indices: np.ndarray, leaf_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield all of `indices`, and each chunk and its complement. Chunks are taken by element and by array."""
    if not len(indices):
        return
    yield indices
    for groups in (indices, leaf_indices[indices]):
        distinct_groups = np.unique(groups)
        for chunk in np.array_split(distinct_groups, min(len(distinct_groups), _MAX_CHUNKS)):
            is_in_chunk = np.isin(groups, chunk)
            if not is_in_chunk.all():
                yield from (indices[is_in_chunk], indices[~is_in_chunk])


def _replace_elements(originals: Arrays, replacements: Sequence[np.ndarray], indices: np.ndarray) -> Arrays:
    boundaries = np.cumsum([original.size for original in originals])
    is_replaced = np.zeros(boundaries[-1], bool)
    is_replaced[indices] = True
    return [
        np.where(mask.reshape(original.shape), replacement, original)
        for mask, replacement, original in zip(np.split(is_replaced, boundaries), replacements, originals)
    ]


def _round_to_digits(array: np.ndarray, digit_count: int) -> np.ndarray:
    """Round to `digit_count` significant digits, or to an integer if it is 0."""
    promoted = array.astype(complex if array.dtype.kind == "c" else float)
    magnitude = np.where(np.isfinite(promoted) & (promoted != 0), np.abs(promoted), 1)
    unit = 10.0 ** (np.floor(np.log10(magnitude)) + 1 - digit_count) if digit_count else 1
    return np.asarray(np.round(promoted / unit) * unit + 0.0).astype(array.dtype)  # Adding 0 turns -0 into 0.


def _compute_complexity(array: np.ndarray) -> np.ndarray:
    """Score each element. An integer scores its magnitude, and a float 1 for each simplification that changes it."""
    values = array.ravel()
    if values.dtype.kind in "iub":
        return np.abs(values.astype(float))
    is_unrounded = [_round_to_digits(values, digit_count) != values for digit_count in _DIGIT_COUNTS]
    return np.sum([values != 0, ~np.isin(values, _SIMPLEST_VALUES), *is_unrounded], axis=0, dtype=float)
