"""The VJP and JVP of a function of named arrays, through JAX's transforms or through a host op's declared rules."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from opcheck.array_types import is_floating
from opcheck.execution.evaluator import NamedFunction
from opcheck.execution.named_arrays import get_cotangent_name, get_gradient_name, get_tangent_name
from opcheck.spec import rules

if TYPE_CHECKING:
    from opcheck.execution.bound_function import BoundFunction


def compute_vjp(
    function: NamedFunction,
    input_names: Sequence[str],
    output_names: Sequence[str],
    arrays: Mapping[str, Any],
    *,
    returns_outputs: bool = True,
    other_point: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the outputs and the gradients. `arrays` holds the inputs, and a cotangent for each of `output_names`.

    With `other_point`, a second forward runs at those inputs between the forward and the backward.
    """
    returned_names: list[str] = []

    def call_function(point: Mapping[str, Any], *primals: Any) -> tuple[list[Any], list[Any]]:
        outputs = function({**point, **dict(zip(input_names, primals))})
        returned_names[:] = outputs if returns_outputs else []
        return [outputs[name] for name in output_names], [outputs[name] for name in returned_names]

    def run_forward(point: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        return jax.vjp(partial(call_function, point), *(point[name] for name in input_names), has_aux=True)

    _, pull_back, outputs = run_forward(arrays)
    if other_point:
        run_forward(other_point)
    gradients = pull_back([arrays[get_cotangent_name(name)] for name in output_names])
    return dict(zip(returned_names, outputs)) | dict(zip(map(get_gradient_name, input_names), gradients))


def compute_jvp(
    function: NamedFunction,
    input_names: Sequence[str],
    output_names: Sequence[str],
    arrays: Mapping[str, Any],
    *,
    returns_outputs: bool = True,
) -> dict[str, Any]:
    """Return the outputs and their tangents. `arrays` holds the inputs, and a tangent for each of `input_names`."""
    returned_names: list[str] = []

    def call_function(*primals: Any) -> list[Any]:
        outputs = function({**arrays, **dict(zip(input_names, primals))})
        returned_names[:] = outputs
        return list(outputs.values())

    primals = [arrays[name] for name in input_names]
    input_tangents = [arrays[get_tangent_name(name)] for name in input_names]
    outputs, output_tangents = jax.jvp(call_function, primals, input_tangents)
    tangents = dict(zip(returned_names, output_tangents))
    results = dict(zip(returned_names, outputs)) if returns_outputs else {}
    return results | {get_tangent_name(name): tangents[name] for name in output_names}


def compute_host_vjp(
    bound: BoundFunction, arrays: Mapping[str, Any], other_point: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Like `compute_vjp`, but call the op's `@grad` rule directly, on NumPy arrays."""
    outputs, saved = _call_host_forward(bound, arrays)
    cotangents = [arrays.get(get_cotangent_name(name), np.zeros_like(output)) for name, output in outputs.items()]
    results = {name: output.copy() for name, output in outputs.items()}  # The rule may overwrite its `out`.
    if other_point:
        _call_host_forward(bound, other_point)
    inputs = bound.unflatten_inputs(arrays)
    cotangent_tree = bound.output_tree.unflatten(cotangents)
    output_tree = bound.output_tree.unflatten(outputs.values())
    gradients = rules.call_grad_rule(bound.op, bound.signature.binding, inputs, cotangent_tree, output_tree, saved)

    # The leaves of `inputs` include static values, so each array finds its gradient by identity.
    gradients_by_id = defaultdict(list)  # An array that is passed twice has two.
    for leaf, gradient in zip(jax.tree.leaves(inputs), gradients):
        gradients_by_id[id(leaf)].append(gradient)
    for name in bound.differentiated_inputs:
        results[get_gradient_name(name)] = _instantiate_zeros(gradients_by_id[id(arrays[name])].pop(0), arrays[name])
    return results


def compute_host_jvp(bound: BoundFunction, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Like `compute_jvp`, but call the op's `@jvp` rule directly, on NumPy arrays."""
    outputs, _ = _call_host_forward(bound, arrays)
    inputs = bound.unflatten_inputs(arrays)
    tangents_by_id = {id(arrays[name]): arrays[get_tangent_name(name)] for name in bound.differentiated_inputs}
    input_tangents = [
        tangents_by_id.get(id(leaf), np.zeros_like(leaf) if is_floating(leaf) else None)
        for leaf in jax.tree.leaves(inputs)
    ]
    output_tree = bound.output_tree.unflatten([output.copy() for output in outputs.values()])
    output_tangents = rules.call_jvp_rule(bound.op, bound.signature.binding, inputs, input_tangents, output_tree)

    tangents = dict(zip(outputs, output_tangents))
    return outputs | {
        get_tangent_name(name): _instantiate_zeros(tangents[name], outputs[name])
        for name in bound.differentiable_outputs
    }


def _call_host_forward(bound: BoundFunction, arrays: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the outputs, and what `@fwd` saves if the op declares it."""
    if "fwd" not in bound.op.rules:
        return bound.call(copy.deepcopy({name: arrays[name] for name in bound.signature.names})), None
    output, saved = rules.call_fwd_rule(bound.op, bound.signature.binding, bound.unflatten_inputs(arrays))
    return bound.validate_rule_outputs(bound.flatten_outputs(output)), saved


def _instantiate_zeros(derivative: Any, primal: np.ndarray) -> np.ndarray:
    """Return `derivative` as an array at least as wide as `primal`. A rule returns None for zero."""
    if derivative is None:
        return np.zeros_like(primal)
    return np.asarray(derivative, np.promote_types(derivative.dtype, primal.dtype))
