"""Conversions and reductions over batches of arrays. Axis 0 is the batch, and a reduction returns one number a row.

`flatten_rows`, `promote_to_float64` and `compute_row_dots` also accept JAX arrays and tracers.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Arrays = list[np.ndarray]

_BLOCK_SIZE = 2**15  # Elements. The temporaries of a block fit the CPU cache.
_XLA_ALIGNMENT_BYTES = 64


def flatten_rows(array: np.ndarray) -> np.ndarray:
    # The row size is explicit because reshape cannot infer -1 for an empty batch.
    return array.reshape(len(array), math.prod(array.shape[1:]))


def promote_to_float64(array: np.ndarray) -> np.ndarray:
    """Return `array` as float64, or as complex128 if it is complex."""
    return cast_array(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def cast_array(array: np.ndarray, dtype: Any) -> np.ndarray:
    """Like `array.astype(dtype, copy=False)`, but a large copy is aligned for XLA."""
    if array.size <= _BLOCK_SIZE or array.dtype == dtype or not isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    result = allocate_aligned(array.shape, np.dtype(dtype))
    np.copyto(result, array, casting="unsafe")
    return result


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.zeros`, but at an address from which XLA on a CPU reads an argument without copying it."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + _XLA_ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _XLA_ALIGNMENT_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def has_large_rows(array: np.ndarray) -> bool:
    return math.prod(array.shape[1:]) > _BLOCK_SIZE


def iterate_blocks(*arrays: np.ndarray) -> Iterator[Arrays]:
    """Yield the same columns of the flattened `arrays`, so that a reduction over large rows has small temporaries."""
    matrices = list(map(flatten_rows, arrays))
    if not has_large_rows(arrays[0]):
        yield matrices
        return
    for start in range(0, matrices[0].shape[1], _BLOCK_SIZE):
        yield [matrix[:, start : start + _BLOCK_SIZE] for matrix in matrices]


def to_real_vectors(array: np.ndarray) -> np.ndarray:
    """Return each row as a float64 vector, with the real and imaginary parts of complex elements interleaved."""
    vectors = flatten_rows(promote_to_float64(array))
    return np.ascontiguousarray(vectors).view(np.float64) if vectors.dtype.kind == "c" else vectors


def from_real_vectors(vectors: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Invert `to_real_vectors`. The rows get the shape of `template`'s, and are complex if `template` is."""
    elements = np.ascontiguousarray(vectors).view(np.complex128) if template.dtype.kind == "c" else vectors
    return elements.reshape(-1, *template.shape[1:])


def take_rows(arrays: Iterable[np.ndarray], rows: Any) -> Arrays:
    """Index axis 0 of each array. The results must not be modified, since they may be views."""
    return [_take_large_rows(array, rows) if has_large_rows(array) else array[rows] for array in arrays]


def _take_large_rows(array: np.ndarray, rows: Any) -> np.ndarray:
    """Return a view if `rows` are consecutive, or repeat one row."""
    indices = np.arange(len(array))[rows]
    if indices.ndim != 1 or not len(indices):
        return array[rows]
    if (np.diff(indices) == 1).all():
        return array[indices[0] : indices[-1] + 1]
    if (indices == indices[0]).all() or not array.strides[0]:
        return np.broadcast_to(array[indices[0]], (len(indices), *array.shape[1:]))
    return array[indices]


def compute_row_dots(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `Re(sum(values * weights))`: JAX's pairing of a tangent and a cotangent, which does not conjugate.

    An element with a weight of zero is ignored, even if its value is NaN or infinite.
    """
    if isinstance(values, np.ndarray) and isinstance(weights, np.ndarray) and has_large_rows(values):
        return np.sum([compute_row_dots(*blocks) for blocks in iterate_blocks(values, weights)], axis=0)
    values = flatten_rows(promote_to_float64(values))
    weights = flatten_rows(promote_to_float64(weights))
    xp = values.__array_namespace__()
    if xp is np:
        # Several times faster than masking, and equivalent if every sum is finite.
        sums = np.einsum("ij,ij->i", values, weights).real
        if np.isfinite(sums).all():
            return sums
    masked_values = xp.where(weights == 0, 0, values)
    return (masked_values * weights).sum(1).real


def compute_row_norms(array: np.ndarray) -> np.ndarray:
    vectors = to_real_vectors(array)
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def compute_max_magnitudes(array: np.ndarray) -> np.ndarray:
    """Return each row's largest finite magnitude, or zero. Real and imaginary parts count separately."""
    # Neither promoting nor `np.abs` is needed yet, and each would allocate a copy.
    vectors = flatten_rows(array) if array.dtype == np.float32 else to_real_vectors(array)
    maxima = np.maximum(vectors.max(1, initial=0), -vectors.min(1, initial=0))
    if not np.isfinite(maxima).all():
        maxima = np.abs(vectors).max(1, initial=0, where=np.isfinite(vectors))
    return promote_to_float64(maxima)


def compute_joint_max_magnitudes(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return each row's largest finite magnitude in any of `arrays`."""
    return np.max([compute_max_magnitudes(array) for array in arrays], axis=0)


def compute_finite_magnitudes(array: np.ndarray) -> np.ndarray:
    """Return the elementwise absolute value, with zero for an element that is not finite."""
    return np.nan_to_num(np.abs(array), posinf=0)


def find_finite_rows(arrays: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return a mask of the rows that are finite in all of `arrays`, which may be empty."""
    array_masks = [np.isfinite(flatten_rows(array)).all(1) for array in arrays]
    return np.all([np.ones(row_count, bool), *array_masks], axis=0)


def compute_positive_median(values: np.ndarray) -> float:
    """Return the upper median of the positive, finite `values`, or zero if there are none."""
    positive_values = np.sort(values[(values > 0) & np.isfinite(values)])
    return float(positive_values[len(positive_values) // 2]) if len(positive_values) else 0.0
