"""Finding the custom rules that an op has but that its checks do not reach."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_floating, is_inexact
from opcheck.execution.named_arrays import NamedArrays
from opcheck.generation.signature import Constant, Leaf, Signature
from opcheck.ir import compat
from opcheck.ir.graph import list_subjaxprs
from opcheck.journal import UserCodeError, track_stage
from opcheck.spec import rules
from opcheck.spec.op import Op

type _Dependencies = dict[Any, frozenset[int]]  # For each variable, the indices of the inputs that it depends on.


def calls_custom_rule(op: Op, signature: Signature, sample: NamedArrays) -> bool:
    """Whether the host op calls a function that has a JAX custom rule. It is called on NumPy arrays, as always."""

    def call_forward() -> None:
        # A traced result cannot be converted to NumPy, but the calls up to that error are in the jaxpr.
        with suppress(UserCodeError), track_stage("forward"):
            signature.binding.call_function(op, _build_arguments(signature, sample))

    return any(map(_contains_custom_rule, jax.make_jaxpr(call_forward)().eqns))


def has_gradient_rule(op: Op, signature: Signature, sample: NamedArrays, slot: Leaf | Constant) -> bool:
    """Whether a custom rule computes a gradient for the integer input `slot`."""
    try:
        if op.host:
            with track_stage("backward"):
                return "grad" in op.rules and _has_host_gradient(op, signature, sample, slot)
        with track_stage("trace"):
            return _has_traced_gradient(op, signature, sample, slot)
    except UserCodeError:  # The input must be an integer, as an index or an axis must.
        return False


def _build_arguments(signature: Signature, sample: NamedArrays) -> tuple[Any, ...]:
    return signature.build_arguments([sample[name][0, ...].copy() for name in signature.names])


def _has_host_gradient(op: Op, signature: Signature, sample: NamedArrays, slot: Leaf | Constant) -> bool:
    binding, arguments = signature.binding, _build_arguments(signature, sample)
    if "fwd" in op.rules:
        output, saved = rules.call_fwd_rule(op, binding, arguments)
    else:
        output, saved = binding.call_function(op, _build_arguments(signature, sample)), None
    cotangent = jax.tree.map(np.ones_like, output)
    gradients = tuple(rules.compute_input_gradients(op, binding, arguments, cotangent, output, saved))
    # None may stand for a whole subtree.
    leaf_gradients = jax.tree.broadcast(gradients, arguments, is_leaf=lambda node: node is None)
    gradient = signature.tree.flatten_up_to(leaf_gradients)[signature.slots.index(slot)]
    return gradient is not None and is_inexact(np.asarray(gradient).dtype)


def _has_traced_gradient(op: Op, signature: Signature, sample: NamedArrays, slot: Leaf | Constant) -> bool:
    """Trace the op with floats in place of the integers, so that JAX does not discard their gradient."""
    values = jax.tree.leaves(_build_arguments(signature, sample))
    slot_index = signature.slots.index(slot)
    wrt_indices = [index for index, other in enumerate(signature.slots) if isinstance(other, Leaf) and other.wrt]
    wrt_values = [values[index] for index in wrt_indices]
    # The dtype of the other inputs, since a rule's gradient usually has that dtype.
    dtype = jnp.result_type(float, *wrt_values)
    primal = jnp.zeros(np.shape(values[slot_index]), dtype)

    def call_op(*arrays: Any) -> list[Any]:
        replacements = dict(zip([slot_index, *wrt_indices], arrays))
        leaves = [replacements.get(index, value) for index, value in enumerate(values)]
        output = signature.binding.call_function(op, signature.tree.unflatten(leaves))
        return list(filter(is_floating, jax.tree.leaves(output)))

    # The gradient for an operand that also depends on a differentiated input is checked through that input.
    jaxpr = jax.make_jaxpr(call_op)(primal, *wrt_values)
    dependencies = _initialize_dependencies(jaxpr)
    is_rule_operand = any(
        _contains_custom_rule(eqn) and {0} in _get_dependencies(dependencies, eqn.invars)
        for eqn in _propagate_dependencies(jaxpr, dependencies)
    )
    is_forward_mode = op.mode == "forward" or ("jvp" in op.rules and "grad" not in op.rules)
    return is_rule_operand and _has_nonzero_derivative(lambda x: call_op(x, *wrt_values), primal, is_forward_mode)


def _has_nonzero_derivative(function: Callable[[Any], list[Any]], primal: Any, is_forward_mode: bool) -> bool:
    """Whether the derivative depends on its tangent or cotangents, as that of a rule that returns None does not."""
    if is_forward_mode:
        jaxpr = jax.make_jaxpr(lambda tangent: jax.jvp(function, [primal], [tangent])[1])(primal)
    else:
        output_types = jax.eval_shape(function, primal)
        jaxpr = jax.make_jaxpr(lambda cotangents: jax.vjp(function, primal)[1](cotangents))(output_types)
    dependencies = _initialize_dependencies(jaxpr)
    list(_propagate_dependencies(jaxpr, dependencies))
    return any(_get_dependencies(dependencies, jaxpr.outvars))


def _contains_custom_rule(eqn: core.JaxprEqn) -> bool:
    if compat.get_custom_rule_primal(eqn) is not None:
        return True
    return any(_contains_custom_rule(inner_eqn) for jaxpr in list_subjaxprs(eqn) for inner_eqn in jaxpr.eqns)


def _initialize_dependencies(jaxpr: Any) -> _Dependencies:
    return {variable: frozenset([index]) for index, variable in enumerate(jaxpr.invars)}


def _get_dependencies(dependencies: _Dependencies, variables: Sequence[Any]) -> list[frozenset[int]]:
    return [
        frozenset() if isinstance(variable, core.Literal) else dependencies.get(variable, frozenset())
        for variable in variables
    ]


def _propagate_dependencies(jaxpr: Any, dependencies: _Dependencies) -> Iterator[core.JaxprEqn]:
    """Add each variable of `jaxpr` to `dependencies`, and yield each equation, with those of a `jit` inlined."""
    for eqn in jaxpr.eqns:
        operand_dependencies = _get_dependencies(dependencies, eqn.invars)
        if eqn.primitive.name in compat.PLAIN_CALLS:
            [body] = list_subjaxprs(eqn)
            dependencies.update(zip(body.invars, operand_dependencies))
            yield from _propagate_dependencies(body, dependencies)
            dependencies.update(zip(eqn.outvars, _get_dependencies(dependencies, body.outvars)))
        else:
            yield eqn
            dependencies.update(dict.fromkeys(eqn.outvars, frozenset().union(*operand_dependencies)))
