"""Type predicates for the user's arrays, shared by all layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class MalformedOutputError(TypeError):
    """An output or a gradient has the wrong pytree structure, shape or dtype."""

    def __init__(self, message: str, input: str | None = None, summable: bool = False) -> None:
        super().__init__(message)
        self.input = input  # The name of the input whose gradient is malformed.
        self.is_summable = summable  # Whether summing over broadcast axes would give the expected shape.


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.cache
def get_dtype_range(dtype: Any) -> tuple[float, float]:
    """Return the least and the greatest finite value of a floating or integer `dtype`."""
    if is_inexact(dtype):
        return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max


def is_storage_format(dtype: Any) -> bool:
    """Whether `dtype` is a float of at most 8 bits. An input of such a type is exact, and has no rounding error."""
    return is_inexact(dtype) and dtype.itemsize == 1


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_array(value: Any) -> bool:
    """Whether `value` is a JAX array, an abstract array, or a NumPy array that holds neither objects nor strings."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OUS"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_floating(value: Any) -> bool:
    """Whether `value` is an array with a real or complex floating-point dtype."""
    return is_array(value) and is_inexact(value.dtype)


def format_array_type(value: Any) -> str:
    """Return the dtype and shape in jaxpr notation, such as `float32[2,3]`."""
    dtype = getattr(value, "dtype", type(value).__name__)
    shape = ",".join(map(str, np.shape(value)))
    return f"{dtype}[{shape}]"
