"""Arrays by name. Axis 0 of every array indexes the points of a batch.

An input has the name of its leaf, such as `params['w']`, and an output is `out` or `out[0]`. The functions below derive
the names of cotangents, tangents and gradients. Those contain a space, so they cannot collide with a parameter's name.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.ir.promotion import promote_dtype
from opcheck.numerics.arrays import cast_array, compute_max_magnitudes

type NamedArrays = frozendict[str, np.ndarray]
type NamedTypes = frozendict[str, jax.ShapeDtypeStruct]  # The shape and dtype at one point, without the batch axis.
type Program = Callable[[NamedArrays], NamedArrays]  # It ignores arrays that are not among its inputs.


def get_gradient_name(input_name: str) -> str:
    return f"grad {input_name}"


def get_cotangent_name(output_name: str) -> str:
    return f"cotangent {output_name}"


def get_tangent_name(name: str) -> str:
    return f"tangent {name}"


def select_names[T](values: Mapping[str, T], names: Iterable[str]) -> frozendict[str, T]:
    return frozendict({name: values[name] for name in names})


def map_arrays(function: Callable[[np.ndarray], np.ndarray], arrays: NamedArrays) -> NamedArrays:
    return frozendict({name: function(array) for name, array in arrays.items()})


def select_rows(arrays: NamedArrays, rows: Any) -> NamedArrays:
    return map_arrays(lambda array: array[rows], arrays)


def select_point(arrays: NamedArrays, row: int) -> NamedArrays:
    """Return one row as a batch of one point."""
    return select_rows(arrays, slice(row, row + 1))


def count_rows(arrays: NamedArrays) -> int:
    return len(next(iter(arrays.values())))


def get_types(arrays: NamedArrays) -> NamedTypes:
    return frozendict({name: jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for name, array in arrays.items()})


def promote_types(types: NamedTypes) -> NamedTypes:
    """Return `types` with every floating dtype replaced by float64 or complex128."""
    return frozendict(
        {name: jax.ShapeDtypeStruct(aval.shape, promote_dtype(aval.dtype)) for name, aval in types.items()}
    )


def fill_arrays(types: NamedTypes, row_count: int, value: float) -> NamedArrays:
    return frozendict({name: np.full((row_count, *aval.shape), value, aval.dtype) for name, aval in types.items()})


def cast_arrays(arrays: NamedArrays, types: NamedTypes) -> NamedArrays:
    """Return the arrays that `types` names, in its order and with its dtypes."""
    return frozendict({name: cast_array(arrays[name], aval.dtype) for name, aval in types.items()})


def is_finite(arrays: NamedArrays) -> np.ndarray:
    """Return for each row whether every element is finite."""
    masks = [np.isfinite(array).all(axis=tuple(range(1, array.ndim))) for array in arrays.values()]
    return np.all(masks, axis=0)


def is_representable(arrays: NamedArrays, types: NamedTypes) -> np.ndarray:
    """Return for each row whether its finite elements are below half the maximum of their dtype in `types`."""
    masks = []
    for name, aval in types.items():
        limit = float(jnp.finfo(aval.dtype).max) / 2 if is_inexact(aval.dtype) else np.inf
        masks.append(compute_max_magnitudes(arrays[name]) <= limit)
    return np.all(masks, axis=0)
