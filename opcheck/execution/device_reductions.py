"""Reductions of the arrays of a large point. They run on the device, in float64, and return a few numbers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opcheck.numerics.arrays import promote_to_float64


class Magnitude(NamedTuple):
    maximum: Any
    norm: Any  # Euclidean, of the finite elements.


class ErrorLocation(NamedTuple):
    flat_index: Any  # Of the largest error.
    actual: Any
    expected: Any
    wrong_count: Any
    wrong_indices: list[Any]  # For each axis, a mask of the indices at which an element is wrong.


@jax.jit
def measure_magnitude(array: Any) -> Magnitude:
    """Elements that are not finite are ignored."""
    magnitudes = _zero_nonfinite(jnp.abs(promote_to_float64(array)))
    return Magnitude(magnitudes.max(initial=0), _compute_norm(magnitudes))


@jax.jit
def measure_error(actual: Any, expected: Any) -> Magnitude:
    """The maximum is infinite if an element of `actual` is not finite where that of `expected` is."""
    errors = _compute_absolute_errors(actual, expected)
    return Magnitude(errors.max(initial=0), _compute_norm(_zero_nonfinite(errors)))


@jax.jit
def locate_error(actual: Any, expected: Any, max_error: float) -> ErrorLocation:
    """An element is wrong if its error exceeds `max_error`. Without any error, the largest element is located."""
    errors = _compute_absolute_errors(actual, expected)
    flat_index = jnp.where(errors.any(), errors, _zero_nonfinite(jnp.abs(promote_to_float64(expected)))).argmax()
    is_wrong = errors > max_error
    axes = set(range(errors.ndim))
    wrong_indices = [is_wrong.any(tuple(axes - {axis})) for axis in range(errors.ndim)]
    actual_value, expected_value = (promote_to_float64(array.ravel()[flat_index]) for array in (actual, expected))
    return ErrorLocation(flat_index, actual_value, expected_value, is_wrong.sum(), wrong_indices)


@jax.jit
def count_nonfinite(array: Any) -> tuple[Any, Any]:
    """Return how many elements are not finite, and how many of those are -inf."""
    return (~jnp.isfinite(array)).sum(), (array == -jnp.inf).sum()


def _compute_absolute_errors(actual: Any, expected: Any) -> Any:
    errors = jnp.abs(promote_to_float64(actual) - promote_to_float64(expected))
    return jnp.where(jnp.isfinite(expected), jnp.where(jnp.isnan(errors), jnp.inf, errors), 0)


def _zero_nonfinite(array: Any) -> Any:
    return jnp.where(jnp.isfinite(array), array, 0)


def _compute_norm(magnitudes: Any) -> Any:
    return jnp.sqrt(jnp.square(magnitudes).sum())
