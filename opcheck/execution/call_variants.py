"""Other ways to call an op. Each variant computes some results of `instance.vjp_or_forward`, and must agree with it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opcheck import wording
from opcheck.execution.differentiation import compute_host_vjp, compute_vjp
from opcheck.execution.evaluator import NamedFunction
from opcheck.execution.named_arrays import get_cotangent_name, get_gradient_name
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.mechanisms import Mechanism, find_mechanisms

type Arrays = Mapping[str, Any]

_MAX_SINGLED_OUT = 4  # Inputs or outputs that each get a variant of their own, at one compile each.


@dataclass(frozen=True)
class Variant:
    label: str  # Starts a sentence, as in "Under jax.checkpoint".
    function: NamedFunction  # It may also read a second valid point, under the names from `get_other_name`.
    baseline: NamedFunction | None = None  # What it must agree with, if that is not `instance.vjp_or_forward`.
    is_eager: bool = False  # Whether it is called on concrete arrays.


def get_other_name(name: str) -> str:
    return f"other {name}"


def get_mechanisms(instance: OpInstance) -> Mechanism:
    """Return those of the forward and of its reverse rule."""

    def find_all_mechanisms() -> Mechanism:
        mechanisms = Mechanism.NONE
        for evaluator in instance.forward_and_vjp:
            if isinstance(evaluator, TracedEvaluator):
                mechanisms |= find_mechanisms(evaluator.graph)
        return mechanisms

    return instance.get_cached(get_mechanisms, find_all_mechanisms)


# Calls that differ in what Python sees.


def list_eager_calls(instance: OpInstance) -> Iterator[Variant]:
    yield Variant("Without jit", instance.vjp_or_forward.function, is_eager=True)
    if instance.vjp:  # Under differentiation the op receives tracers, even without `jit`.
        yield Variant("Without jit", instance.call, is_eager=True)


def list_interleaved_calls(instance: OpInstance) -> Iterator[Variant]:
    def compute_results(arrays: Arrays) -> dict[str, Any]:
        other_point = _select_other_point(arrays)
        if instance.is_host:
            return compute_host_vjp(instance, arrays, other_point)
        inputs, outputs = instance.differentiated_inputs, instance.differentiable_outputs
        return compute_vjp(instance.call, inputs, outputs, arrays, other_point=other_point)

    # XLA may drop or reorder a call of foreign code, so only eager execution fixes their order.
    is_eager = bool(get_mechanisms(instance) & (Mechanism.CALLBACK | Mechanism.OPAQUE_PRIMITIVE))
    yield Variant("With a second forward before the backward", compute_results, is_eager=is_eager)


def list_aliased_calls(instance: OpInstance) -> Iterator[Variant]:
    """Pass one array for all inputs that have the same type and bounds. The baseline passes copies of it."""
    names_by_domain = defaultdict(list)
    for leaf in instance.signature.leaves:
        if leaf.name in instance.differentiated_inputs and not leaf.via:
            names_by_domain[leaf.shape, leaf.dtype, leaf.low, leaf.high].append(leaf.name)
    groups = [names for names in names_by_domain.values() if len(names) > 1]
    if not groups or instance.op.assume:
        return

    def build_function(pass_array: Callable[[Any], Any]) -> NamedFunction:
        def alias_inputs(arrays: Arrays) -> Arrays:
            return {**arrays, **{name: pass_array(arrays[first]) for first, *others in groups for name in others}}

        if instance.is_host:
            return lambda arrays: compute_host_vjp(instance, alias_inputs(arrays))
        return _differentiate(instance, lambda arrays: instance.call(alias_inputs(arrays)))

    label = "With " + "; ".join(
        f"{first} also passed as {wording.format_name_list(others)}" for first, *others in groups[:_MAX_SINGLED_OUT]
    )
    yield Variant(label, build_function(lambda array: array), baseline=build_function(lambda array: array.copy()))


# Calls that differ in which derivatives JAX asks for.


def list_frozen_input_calls(instance: OpInstance) -> Iterator[Variant]:
    for names in _list_subsets(instance.differentiated_inputs):
        function = partial(compute_vjp, instance.call, names, instance.differentiable_outputs)
        yield Variant(f"With only {wording.format_name_list(names)} differentiated", function)


def list_unused_output_calls(instance: OpInstance) -> Iterator[Variant]:
    """The cotangent of an unused output is a symbolic zero. The baseline passes an array of zeros."""
    for names in _list_subsets(instance.differentiable_outputs):
        unused_names = [name for name in instance.differentiable_outputs if name not in names]
        yield Variant(
            f"With {wording.format_name_list(unused_names)} unused",
            partial(compute_vjp, instance.call, instance.differentiated_inputs, names),
            baseline=partial(_call_with_zeros, instance, list(map(get_cotangent_name, unused_names))),
        )


def list_checkpointed_calls(instance: OpInstance) -> Iterator[Variant]:
    def call_with_checkpoint(arrays: Arrays) -> dict[str, Any]:
        return jax.checkpoint(lambda: instance.call(arrays))()

    yield Variant("Under jax.checkpoint", _differentiate(instance, call_with_checkpoint))


def list_linearized_calls(instance: OpInstance) -> Iterator[Variant]:
    """A hijax primitive has a linearization rule beside its VJP and JVP."""
    inputs, outputs = instance.differentiated_inputs, instance.differentiable_outputs

    def transpose_linearization(arrays: Arrays) -> dict[str, Any]:
        def call_function(*primals: Any) -> list[Any]:
            results = instance.call({**arrays, **dict(zip(inputs, primals))})
            return [results[name] for name in outputs]

        primals = [arrays[name] for name in inputs]
        _, linear_map = jax.linearize(call_function, *primals)
        gradients = jax.linear_transpose(linear_map, *primals)([arrays[get_cotangent_name(name)] for name in outputs])
        return dict(zip(map(get_gradient_name, inputs), gradients))

    yield Variant("Under jax.linearize", transpose_linearization)


# Calls under `vmap`. Each returns one member of the batch.


def list_batch_axis_calls(instance: OpInstance) -> Iterator[Variant]:
    evaluator = instance.vjp_or_forward
    names = list(evaluator.input_types)
    yield Variant("With in_axes=-1", _vectorize(evaluator.function, dict.fromkeys(names, -1), is_varied=True))
    mixed_axes = {name: (index + 1) % 2 if evaluator.input_types[name].ndim else 0 for index, name in enumerate(names)}
    yield Variant("With in_axes of both 1 and 0", _vectorize(evaluator.function, mixed_axes, is_varied=True))
    for name in _list_single_inputs(instance):
        yield Variant(f"With only {name} batched, on its last axis", _vectorize(evaluator.function, {name: -1}))


def list_nested_vmap_calls(instance: OpInstance) -> Iterator[Variant]:
    evaluator = instance.vjp_or_forward
    axes = dict.fromkeys(evaluator.input_types, 0)
    inner = _vectorize(evaluator.function, axes, is_varied=True)
    yield Variant("Under vmap of vmap", _vectorize(inner, axes, is_varied=True, axis_size=2, member_index=0))


def list_grad_of_vmap_calls(instance: OpInstance) -> Iterator[Variant]:
    vectorized = _vectorize(instance.call, dict.fromkeys(instance.signature.names, 0), is_varied=True)
    yield Variant("Under grad of vmap", _differentiate(instance, vectorized))
    for name in _list_single_inputs(instance):
        vectorized = _vectorize(instance.call, {name: 0})
        yield Variant(f"Under grad of vmap with only {name} batched", _differentiate(instance, vectorized))


def _vectorize(
    function: NamedFunction,
    in_axes: Mapping[str, int],
    *,
    is_varied: bool = False,
    axis_size: int = 3,
    member_index: int = 1,
) -> NamedFunction:
    """Return `function` as one member of a batch.

    The other members are the other point if `is_varied`, which needs every input batched: inputs that are taken from
    different points may not form a valid point. Otherwise they are copies.
    """

    def call_vectorized(arrays: Arrays) -> dict[str, Any]:
        other_point = _select_other_point(arrays) if is_varied else arrays
        members = [arrays if index == member_index else other_point for index in range(axis_size)]
        batched_arrays = [jnp.stack([member[name] for member in members], axis) for name, axis in in_axes.items()]

        def call_member(*member: Any) -> dict[str, Any]:
            return function({**arrays, **dict(zip(in_axes, member))})

        results = jax.vmap(call_member, list(in_axes.values()))(*batched_arrays)
        return {name: result[member_index] for name, result in results.items()}

    return call_vectorized


def _differentiate(instance: OpInstance, function: NamedFunction) -> NamedFunction:
    return partial(compute_vjp, function, instance.differentiated_inputs, instance.differentiable_outputs)


def _call_with_zeros(instance: OpInstance, zero_names: Sequence[str], arrays: Arrays) -> dict[str, Any]:
    return instance.vjp_or_forward.function({**arrays, **{name: jnp.zeros_like(arrays[name]) for name in zero_names}})


def _select_other_point(arrays: Arrays) -> Arrays:
    return {name: arrays[get_other_name(name)] for name in arrays if get_other_name(name) in arrays}


def _list_single_inputs(instance: OpInstance) -> Sequence[str]:
    names = instance.signature.names
    return names[:_MAX_SINGLED_OUT] if len(names) > 1 else []


def _list_subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each name alone and its complement. For up to three names, those are all the proper subsets."""
    if len(names) < 2:
        return []
    singled_out = names[:_MAX_SINGLED_OUT]
    complements = [tuple(other for other in names if other != name) for name in singled_out]
    return list(dict.fromkeys([*zip(singled_out), *complements]))
