"""Input descriptions: the shapes, dtypes and ranges of the values that an op accepts."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from opcheck.array_types import get_dtype_range, is_array, is_floating, is_inexact
from opcheck.settings import SpecError, validate_choices
from opcheck.spec import shapes
from opcheck.spec.sharding import validate_partition_spec

DEFAULT_FLOAT_BOUND = 100.0  # Large enough to overflow an unguarded exp in float32.
DEFAULT_INT_BOUND = 9  # Small enough for exponents and loop counts.
_NARROW_FLOAT_DTYPES = tuple(name for name in dir(jnp) if name.startswith(("float4_", "float6_", "float8_")))
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128", *_NARROW_FLOAT_DTYPES)
INT_DTYPES = tuple(f"{kind}{bit_count}" for kind in ("int", "uint") for bit_count in (2, 4, 8, 16, 32, 64))


@dataclass(frozen=True)
class Array:
    """The description of one array. The fields are the options of `floats` and `ints`."""

    kind: Literal["floats", "ints", "bools", "keys"]
    shape: shapes.Shape
    dtypes: tuple[np.dtype, ...]
    min: float | None = None
    max: float | None = None
    below: str | None = None
    via: Callable[[Any], Any] | None = None
    also: tuple[Any, ...] = ()
    sharding: PartitionSpec | None = None

    def __post_init__(self) -> None:
        validate_partition_spec(self.sharding, self.shape)
        if self.via is not None and not callable(self.via):
            raise SpecError(f"via must be a JAX function from the drawn array to the input, not {self.via!r}.")

    def compute_bounds(self, sizes: shapes.Sizes) -> tuple[Any, Any]:
        """Return the inclusive range to draw from, with a default for each missing bound."""
        low, high = self._compute_float_bounds() if self.kind == "floats" else self._compute_integer_bounds(sizes)
        if self.kind not in ("floats", "ints"):
            return low, high
        # A default may exceed the range of a narrow dtype. A declared bound that does so is an error.
        for dtype_low, dtype_high in map(get_dtype_range, self.dtypes):
            low = max(low, dtype_low) if self.min is None else low
            high = min(high, dtype_high) if self.max is None else high
        return low, high

    def _compute_float_bounds(self) -> tuple[float, float]:
        low, high = self.min, self.max
        if low is None:
            low = -DEFAULT_FLOAT_BOUND if high is None or high > -DEFAULT_FLOAT_BOUND else high - DEFAULT_FLOAT_BOUND
        if high is None:
            high = DEFAULT_FLOAT_BOUND if low < DEFAULT_FLOAT_BOUND else low + DEFAULT_FLOAT_BOUND
        return low, high

    def _compute_integer_bounds(self, sizes: shapes.Sizes) -> tuple[float, float]:
        low = self.min or 0
        if self.below and self.below in sizes:
            last_index = sizes[self.below] - 1
            return low, last_index if self.max is None else min(self.max, last_index)
        if self.max is not None:
            return low, self.max
        if self.kind == "bools":
            return low, 1
        return low, DEFAULT_INT_BOUND if low <= DEFAULT_INT_BOUND else low + DEFAULT_INT_BOUND


@dataclass(frozen=True, eq=False)
class Static:
    """The description of a Python value that is fixed at compile time."""

    choices: tuple[Any, ...]
    is_implicit: bool = False  # Whether `like` created it for a leaf that is not a floating array.


@dataclass(frozen=True, eq=False)
class Drawn:
    """An array in an example, to which `via` is still to be applied."""

    array: np.ndarray


def _validate_arguments[**P, T](constructor: Callable[P, T]) -> Callable[P, T]:
    """Decorate `constructor` to raise a SpecError with a suggestion where Python would raise a TypeError."""
    option_names = list(inspect.signature(constructor).parameters)

    @functools.wraps(constructor)
    def call_constructor(*args: P.args, **kwargs: P.kwargs) -> T:
        validate_choices(f"{constructor.__name__}() option", kwargs, option_names)
        if len(args) > 1:
            raise SpecError(
                f'{constructor.__name__}() takes one shape, such as (2, 3) or "b n", '
                "and the other options by keyword, such as min=0."
            )
        return constructor(*args, **kwargs)

    return call_constructor


def _get_dtype_name(dtype: Any) -> Any:
    """Return the name of a dtype, of a scalar type such as `jnp.float32`, or of an array's dtype."""
    numpy_dtype = getattr(dtype, "dtype", dtype)
    return getattr(numpy_dtype, "name", None) or getattr(dtype, "__name__", dtype)


def _parse_dtypes(option: Any, allowed_names: tuple[str, ...]) -> tuple[np.dtype, ...]:
    dtypes = option if isinstance(option, list | tuple) and option else [option]
    names = [_get_dtype_name(dtype) for dtype in dtypes]
    validate_choices("dtype", names, allowed_names)
    return tuple(jnp.dtype(name) for name in names)


def _parse_special_values(also: Any) -> tuple[Any, ...]:
    if np.ndim(also) != 1 or np.asarray(also).dtype.kind not in "iuf":
        raise SpecError(f"also= takes a list of real numbers, such as also=[-np.inf], not {also!r}.")
    return tuple(also)


def _is_finite_real(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _validate_bounds(array: Array) -> None:
    for name, bound in (("min", array.min), ("max", array.max)):
        if bound is not None and not _is_finite_real(bound):
            raise SpecError(f"{name} must be a finite number, not {bound!r}. Add infinities with also=[...].")
    low, high = array.compute_bounds({})
    for dtype in array.dtypes:
        dtype_low, dtype_high = get_dtype_range(dtype)
        for value in filter(_is_finite_real, (low, high, *array.also)):
            if not dtype_low <= float(value) <= float(dtype_high):
                raise SpecError(f"{value} does not fit in {dtype}.")
        for value in array.also if is_inexact(dtype) else ():
            if math.isinf(value) and not np.isinf(np.array(value, dtype)):
                raise SpecError(f"also= holds {value}, but {dtype} has no infinity.")
    if low > high:
        raise SpecError(f"min={low} is above max={high}.")


@_validate_arguments
def floats(
    shape: Any = "",
    *,
    min: float | None = None,
    max: float | None = None,
    dtype: Any = "float32",
    via: Callable[[Any], Any] | None = None,
    also: Iterable[float] = (),
    sharding: PartitionSpec | None = None,
) -> Array:
    """Describe real or complex numbers: mostly of unit scale, with tails up to `min` and `max`, and edge values.

    `via` maps the drawn array onto a constrained set, and derivatives are taken through it. `also` adds special values.
    """
    axes = shapes.parse_shape(shape)
    dtypes = _parse_dtypes(dtype, FLOAT_DTYPES)
    array = Array("floats", axes, dtypes, min, max, via=via, also=_parse_special_values(also), sharding=sharding)
    _validate_bounds(array)
    return array


@_validate_arguments
def ints(
    shape: Any = "",
    *,
    min: int | None = None,
    max: int | None = None,
    below: str | None = None,
    dtype: Any = "int32",
    via: Callable[[Any], Any] | None = None,
    also: Iterable[int] = (),
    sharding: PartitionSpec | None = None,
) -> Array:
    """Describe integers from `min` (0 by default) to `max` (9 by default) inclusive, or below the dimension `below`.

    `via` maps the drawn array onto a constrained set, such as sorted ids or a permutation.
    """
    if below is not None and not isinstance(below, str):
        raise SpecError(f'below= names a dimension, such as below="n". For a fixed limit write max={below!r} - 1.')
    axes = shapes.parse_shape(shape)
    dtypes = _parse_dtypes(dtype, INT_DTYPES)
    array = Array(
        "ints", axes, dtypes, min, max, below=below, via=via, also=_parse_special_values(also), sharding=sharding
    )
    _validate_bounds(array)
    return array


@_validate_arguments
def bools(shape: Any = "", *, sharding: PartitionSpec | None = None) -> Array:
    """Describe a Boolean array."""
    return Array("bools", shapes.parse_shape(shape), (np.dtype(bool),), sharding=sharding)


@_validate_arguments
def keys(shape: Any = "") -> Array:
    """Describe an array of JAX PRNG keys."""
    return Array("keys", shapes.parse_shape(shape), (np.dtype(np.uint32),))


def static(*choices: Any) -> Static:
    """Describe a Python value that is one of `choices`, and is fixed at compile time."""
    if not choices:
        raise SpecError("static() needs at least one choice, such as static(0.0, 0.1).")
    return Static(choices)


def like(pytree: Any, **options: Any) -> Any:
    """Describe floating arrays shaped like those in `pytree`, with the `options` of `floats`.

    A leaf that is a description already is kept. The other leaves of `pytree` are passed unchanged.
    """
    if not any(is_array(leaf) or isinstance(leaf, Array) for leaf in jax.tree.leaves(pytree)):
        raise SpecError(
            f"like() found no array in {pytree!r:.60}. If this {type(pytree).__name__} holds arrays, register it as a "
            "pytree. Otherwise write floats() for a scalar, or static(value) for a fixed value."
        )

    def describe_leaf(leaf: Any) -> Array | Static:
        if isinstance(leaf, Array | Static):
            return leaf
        if is_floating(leaf):
            return floats(leaf.shape, **{"dtype": leaf.dtype, **options})
        return Static((leaf,), is_implicit=True)

    return jax.tree.map(describe_leaf, pytree)


def drawn(array: Any) -> Drawn:
    """Mark an array in `examples` as the argument of `via`, so that gradients are checked through `via` there."""
    return Drawn(np.asarray(array))
