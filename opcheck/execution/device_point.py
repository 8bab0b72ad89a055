"""A large point, whose arrays stay on the device, and the steps that programs take from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.execution.device_reductions import measure_magnitude
from opcheck.generation.device_values import draw_device_weights
from opcheck.generation.signature import Leaf, Signature
from opcheck.generation.values import get_input_range
from opcheck.ir.graph import Graph
from opcheck.ir.promotion import PromotingInterpreter
from opcheck.numerics.arrays import promote_to_float64
from opcheck.numerics.directions import MAX_STEP_WITH_MARGIN, InputRange, compute_direction_scale
from opcheck.numerics.probes import compute_steps_to_bound

DIRECTION_COUNT = 2  # Along one line, a function may look differentiable at a kink, as `median` does at a tie.
_MIN_PERTURBED_MAGNITUDE = 1e-6  # Relative to the input's unit, so that an element of zero moves too.


class DevicePoint(NamedTuple):
    parameters: list[Any]  # One for each leaf, at its own dtype and before any `via`.
    # By the index of each floating leaf. A direction is its weights times the leaf's scale, and points into its bounds.
    weights: dict[int, list[Any]]
    scales: dict[int, Any]
    cotangents: list[Any]  # One for each differentiable output.


def get_point_type(signature: Signature, cotangent_types: Sequence[Any]) -> DevicePoint:
    leaves = _select_floating_leaves(signature)
    return DevicePoint(
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in signature.leaves],
        {
            i: [jax.ShapeDtypeStruct(leaf.shape, _get_weight_dtype(leaf))] * DIRECTION_COUNT
            for i, leaf in leaves.items()
        },
        dict.fromkeys(leaves, jax.ShapeDtypeStruct((), np.float64)),
        list(cotangent_types),
    )


def build_device_point(
    signature: Signature, parameters: list[Any], cotangent_types: Sequence[Any], rng: np.random.Generator
) -> DevicePoint:
    """Draw the directions and the cotangents for `parameters`."""
    weights, scales = {}, {}
    for index, leaf in _select_floating_leaves(signature).items():
        x, bounds = parameters[index], get_input_range(leaf)
        scales[index] = compute_direction_scale(np.asarray(measure_magnitude(x).maximum), bounds)
        drawn = (draw_device_weights(rng, leaf.shape, _get_weight_dtype(leaf)) for _ in range(DIRECTION_COUNT))
        weights[index] = [_orient_weights(item, x, scales[index], bounds.low, bounds.high) for item in drawn]
    cotangents = [draw_device_weights(rng, aval.shape, aval.dtype) for aval in cotangent_types]
    return DevicePoint(parameters, weights, scales, cotangents)


def step_parameters(point: DevicePoint, steps: Any) -> list[Any]:
    """Return the float64 parameters, moved by `steps[leaf, direction]`."""
    parameters = list(point.parameters)
    for index, weights in point.weights.items():
        offset = _combine_weights(weights, point.scales[index] * steps[index])
        parameters[index] = promote_to_float64(parameters[index]) + offset
    return parameters


def perturb_parameters(signature: Signature, point: DevicePoint, relative_steps: Any) -> list[Any]:
    """Return the float64 parameters, with each element moved by `relative_steps[direction]` times its magnitude."""
    parameters = list(point.parameters)
    for index, weights in point.weights.items():
        x = promote_to_float64(parameters[index])
        min_magnitude = _MIN_PERTURBED_MAGNITUDE * signature.leaves[index].typical_scale
        magnitudes = jnp.where(jnp.isfinite(x), jnp.maximum(jnp.abs(x), min_magnitude), 0)
        parameters[index] = x + magnitudes * _combine_weights(weights, relative_steps)
    return parameters


def apply_via(leaf: Leaf, parameter: Any) -> Any:
    """Return the op's argument for the float64 `parameter`."""
    if not leaf.via:
        return parameter
    graph = Graph(lambda x: [leaf.via(x)], [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)])
    (argument,) = PromotingInterpreter().evaluate_jaxpr(graph.jaxpr, parameter)
    return argument


def select_element(point: DevicePoint, input_index: int, flat_index: int) -> DevicePoint:
    """Return `point` with a first direction that moves only one element of the input."""
    first, *others = point.weights[input_index]
    return point._replace(weights=point.weights | {input_index: [_keep_element(first, flat_index), *others]})


@jax.jit
def measure_backward_step(weights: Any, x: Any, scale: float, low: float, high: float) -> Any:
    """Return the longest step against the direction that stays in bounds."""
    direction = scale * _stack_components(weights)
    return compute_steps_to_bound(_stack_components(x), -direction, InputRange(low, high)).min(initial=jnp.inf)


@jax.jit
def _orient_weights(weights: Any, x: Any, scale: float, low: float, high: float) -> Any:
    """Like `build_direction`, point inward near a bound, and do not move a sentinel."""
    bounds, start, components = InputRange(low, high), _stack_components(x), _stack_components(weights)
    end = start + MAX_STEP_WITH_MARGIN * scale * components
    components = jnp.where(bounds.find_values_out_of_bounds(end), -components, components)
    components = jnp.where(bounds.find_values_out_of_bounds(start), 0, components)
    return (jax.lax.complex(*components) if len(components) > 1 else components[0]).astype(weights.dtype)


@jax.jit
def _keep_element(weights: Any, flat_index: int) -> Any:
    return jnp.where(jnp.arange(weights.size).reshape(weights.shape) == flat_index, weights, 0)


def _stack_components(array: Any) -> Any:
    array = promote_to_float64(array)
    return jnp.stack([array.real, array.imag]) if array.dtype.kind == "c" else array[None]


def _combine_weights(weights: list[Any], factors: Any) -> Any:
    return sum(factor * promote_to_float64(item) for factor, item in zip(factors, weights))


def _select_floating_leaves(signature: Signature) -> dict[int, Leaf]:
    return {index: leaf for index, leaf in enumerate(signature.leaves) if leaf.is_floating}


def _get_weight_dtype(leaf: Leaf) -> Any:
    """A random weight needs few bits."""
    return jnp.complex64 if leaf.dtype.kind == "c" else jnp.bfloat16
