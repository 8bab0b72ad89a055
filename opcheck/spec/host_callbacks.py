"""Running a host op's NumPy forward and rules under JAX transforms, through `jax.pure_callback`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.spec.custom_derivatives import FlatRules


class HostCallbacks:
    """The `FlatRules` that run `host_rules` in callbacks. `output_type` is a pytree of `jax.ShapeDtypeStruct`."""

    def __init__(self, host_rules: FlatRules, output_type: Any, has_reverse_rule: bool) -> None:
        self._host_rules = host_rules
        self._output_type = output_type
        self._has_reverse_rule = has_reverse_rule

    def compute_output(self, *arrays: Any) -> Any:
        def compute_leaves(arrays: Sequence[Any]) -> list[Any]:
            return jax.tree.leaves(self._host_rules.compute_output(*arrays))

        leaf_types, tree = jax.tree.flatten(self._output_type)
        return tree.unflatten(_call_on_host(compute_leaves, leaf_types, arrays))

    def compute_output_and_residuals(self, arrays: Sequence[Any], forward: Callable[..., Any]) -> tuple[Any, None]:
        # Host residuals can be any Python object, which a callback cannot return. `compute_vjp` recomputes them.
        return forward(*arrays), None

    def compute_vjp(self, arrays: Sequence[Any], cotangent: Any, output: Any, saved: None) -> list[Any]:
        def compute_gradients(arrays: Any, cotangent: Any, output: Any) -> list[Any]:
            if not self._has_reverse_rule:
                return _transpose_jvp(self._host_rules, arrays, cotangent, output)
            rule_output, saved = self._host_rules.compute_output_and_residuals(arrays, lambda *_: output)
            return self._host_rules.compute_vjp(arrays, cotangent, rule_output, saved)

        def replace_float0(cotangent_leaf: Any, output_leaf: Any) -> Any:
            return cotangent_leaf if is_inexact(output_leaf.dtype) else jnp.zeros_like(output_leaf)

        cotangent = jax.tree.map(replace_float0, cotangent, output)
        return _call_on_host(compute_gradients, _mask_nondifferentiable(arrays), arrays, cotangent, output)

    def compute_jvp(self, arrays: Sequence[Any], tangents: Sequence[Any], output: Any) -> list[Any]:
        tangents = [tangent if is_inexact(array.dtype) else None for array, tangent in zip(arrays, tangents)]
        templates = _mask_nondifferentiable(jax.tree.leaves(output))
        return _call_on_host(self._host_rules.compute_jvp, templates, arrays, tangents, output)


def _mask_nondifferentiable(arrays: Sequence[Any]) -> list[Any]:
    return [array if is_inexact(array.dtype) else None for array in arrays]


def _call_on_host(fn: Callable[..., list[Any]], templates: Sequence[Any], *operands: Any) -> list[Any]:
    """Call `fn` on writable NumPy copies of `operands`, and cast its results to the dtypes of `templates`."""
    result_types = [
        None if template is None else jax.ShapeDtypeStruct(template.shape, template.dtype) for template in templates
    ]

    def cast_result(result: Any, result_type: jax.ShapeDtypeStruct | None) -> np.ndarray | None:
        if result_type is None:
            return None
        if result is None:
            return np.zeros(result_type.shape, result_type.dtype)
        return np.asarray(result, result_type.dtype)

    def run_callback(*operands: Any) -> list[Any]:
        results = fn(*jax.tree.map(np.array, operands))
        return [cast_result(result, result_type) for result, result_type in zip(results, result_types, strict=True)]

    return jax.pure_callback(run_callback, result_types, *operands, vmap_method="sequential")


def _transpose_jvp(rules: FlatRules, arrays: Sequence[Any], cotangent: Any, output: Any) -> list[Any]:
    """Compute the gradients of a host op that has only `@op.jvp`, with one call for each real input component."""
    cotangents = jax.tree.leaves(cotangent)
    gradients = [np.zeros_like(array) if is_inexact(array.dtype) else None for array in arrays]
    for input_index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        directions = (1, 1j) if np.iscomplexobj(gradient) else (1,)
        for element_index in np.ndindex(gradient.shape):
            for direction in directions:
                tangents = [np.zeros_like(array) for array in arrays]
                tangents[input_index][element_index] = direction
                output_tangents = rules.compute_jvp(arrays, tangents, output)
                directional_derivative = sum(
                    np.sum(cotangent_leaf * tangent).real
                    for cotangent_leaf, tangent in zip(cotangents, output_tangents)
                    if tangent is not None
                )
                gradient[element_index] += directional_derivative * np.conj(direction)
    return gradients
