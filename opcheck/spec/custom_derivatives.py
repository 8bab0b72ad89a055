"""Wrapping an op's declared rules in `jax.custom_vjp` or `jax.custom_jvp`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import is_array, is_inexact
from opcheck.ir.linear_map import apply_linear_map


class FlatRules(Protocol):
    """An op's forward and rules, as functions of the array leaves of its inputs."""

    def compute_output(self, *arrays: Any) -> Any: ...

    def compute_output_and_residuals(self, arrays: Sequence[Any], forward: Callable[..., Any]) -> tuple[Any, Any]:
        """Return the result of `@op.fwd`, or else the output of `forward` and None."""

    def compute_vjp(self, arrays: Sequence[Any], cotangent: Any, output: Any, saved: Any) -> list[Any]:
        """Return the gradient, or None, for each of `arrays`."""

    def compute_jvp(self, arrays: Sequence[Any], tangents: Sequence[Any], output: Any) -> list[Any]:
        """Return the tangent, or None, for each leaf of `output`."""


def build_custom_vjp(rules: FlatRules, name: str) -> Callable[..., Any]:
    function = jax.custom_vjp(_rename_function(rules.compute_output, name))

    def run_forward(*arrays: Any) -> tuple[Any, Any]:
        output, saved = rules.compute_output_and_residuals(arrays, function)
        return output, (arrays, output, saved)

    def run_backward(residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        arrays, output, saved = residuals
        arrays, output, cotangent = _convert_to_arrays((arrays, output, cotangent))
        return tuple(rules.compute_vjp(arrays, cotangent, output, saved))

    function.defvjp(run_forward, run_backward)
    return function


def build_custom_jvp(rules: FlatRules, name: str, has_transpose: bool) -> Callable[..., Any]:
    """With `has_transpose`, reverse mode calls `rules.compute_vjp`. Otherwise JAX transposes `rules.compute_jvp`."""
    function = jax.custom_jvp(_rename_function(rules.compute_output, name))

    @function.defjvp
    def run_jvp(arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        arrays, tangents = _convert_to_arrays((arrays, tangents))
        output, saved = rules.compute_output_and_residuals(arrays, function)
        output = _convert_to_arrays(output)
        output_leaves, output_tree = jax.tree.flatten(output)

        def apply_jvp(residuals: Any, tangents: Sequence[Any]) -> list[Any]:
            arrays, output, _ = residuals
            return _instantiate_zeros(rules.compute_jvp(arrays, tangents, output), jax.tree.leaves(output))

        def apply_transpose(residuals: Any, cotangents: Sequence[Any]) -> list[Any]:
            arrays, output, saved = residuals
            gradients = rules.compute_vjp(arrays, output_tree.unflatten(cotangents), output, saved)
            return _instantiate_zeros(gradients, arrays)

        residuals = (arrays, output, saved)
        if has_transpose:
            output_tangents = apply_linear_map(apply_jvp, apply_transpose, residuals, tangents, output_leaves)
        else:
            output_tangents = apply_jvp(residuals, tangents)
        return output, output_tree.unflatten(output_tangents)

    return function


def _rename_function(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a wrapper of `fn` that appears as `name` in jaxprs and in JAX's error messages."""

    def call_function(*arrays: Any) -> Any:
        return fn(*arrays)

    call_function.__name__ = call_function.__qualname__ = name
    return call_function


def _instantiate_zeros(derivatives: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
    """Replace each None in `derivatives` with zeros of its primal's tangent type."""

    def create_zeros(primal: Any) -> Any:
        return jnp.zeros_like(primal) if is_inexact(primal.dtype) else np.zeros(primal.shape, jax.dtypes.float0)

    return [
        create_zeros(primal) if derivative is None else derivative for derivative, primal in zip(derivatives, primals)
    ]


def _convert_to_arrays(tree: Any) -> Any:
    """JAX passes Python scalars to a custom rule unconverted, but declared rules expect arrays."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else jnp.asarray(leaf), tree)
