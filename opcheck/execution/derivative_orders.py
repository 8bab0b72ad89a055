"""An op's derivative of any order and in either mode. Each differentiates the rule of the order below it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from opcheck import wording
from opcheck.execution.derivative import Derivative
from opcheck.execution.differentiation import compute_jvp, compute_vjp
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import get_cotangent_name, get_gradient_name, get_tangent_name
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir import compat_rules
from opcheck.journal import UserCodeError


def get_derivative(instance: OpInstance, order: int, is_reverse: bool) -> Derivative:
    """Return a derivative that is known to exist."""
    derivative = trace_derivative(instance, order, is_reverse)
    assert isinstance(derivative, Derivative)
    return derivative


def trace_derivative(instance: OpInstance, order: int, is_reverse: bool) -> Derivative | str:
    """Return the derivative, or why JAX cannot compute it. Unless the op declares it, there must be a traced `vjp`."""
    for derivative in instance.derivatives if order == 1 else ():
        if derivative.is_reverse == is_reverse:
            return derivative

    def build_derivative() -> Derivative | str:
        try:
            return _build_derivative(instance, order, is_reverse)
        except UserCodeError as raised:
            return wording.summarize_exception(raised.error)

    return instance.get_cached((__name__, order, is_reverse), build_derivative)


def select_derivative(instance: OpInstance, order: int) -> Derivative | str:
    """Like `trace_derivative`, in reverse mode if possible. A rule that holds a `while_loop` has only forward mode."""
    reverse = trace_derivative(instance, order, is_reverse=True)
    if isinstance(reverse, Derivative):
        return reverse
    forward = trace_derivative(instance, order, is_reverse=False)
    return forward if isinstance(forward, Derivative) else reverse


def _build_derivative(instance: OpInstance, order: int, is_reverse: bool) -> Derivative | str:
    input_names = instance.differentiated_inputs
    output_names = list(map(get_gradient_name, input_names))
    if order == 1:
        function, output_names = instance.forward, instance.differentiable_outputs
    elif order == 2:
        function, input_names = instance.vjp_or_forward, [*input_names, *instance.cotangent_types]
    else:
        function = _convert_rule_to_function(instance, order - 1)

    if is_reverse:
        seed_types = {get_cotangent_name(name): function.output_types[name] for name in output_names}
        compute_rule = partial(compute_vjp, function.function, input_names, output_names, returns_outputs=False)
    else:
        seed_types = {get_tangent_name(name): function.input_types[name] for name in input_names}
        compute_tangents = partial(compute_jvp, function.function, input_names, output_names, returns_outputs=False)
        # The gradient of a `custom_vjp` has a tangent even if its output has none, so unused tangents are removed.
        compute_rule = partial(compat_rules.call_without_dead_code, compute_tangents)
    rule = TracedEvaluator(compute_rule, function.input_types | seed_types, instance.placement, "backward")
    if compat_rules.CUSTOM_VJP_TANGENT in rule.graph.primitives:
        return "a custom_vjp has no forward mode"
    function_program = instance.evaluate_vjp_or_forward if order == 2 else None
    return Derivative(function, rule, input_names, output_names, is_reverse, function_program)


def _convert_rule_to_function(instance: OpInstance, order: int) -> Evaluator:
    """Return the rule of `order`, with its results named as gradients and its seeds renamed to free their names."""
    derivative = select_derivative(instance, order)
    assert isinstance(derivative, Derivative)
    rule = derivative.rule
    seed_names = [name for name in rule.input_types if name not in derivative.function.input_types]
    new_names = {name: f"{name} (order {order})" for name in seed_names}

    def compute_results(arrays: Mapping[str, Any]) -> dict[str, Any]:
        results = rule.function({name: arrays[new_names.get(name, name)] for name in rule.input_types})
        return {
            name: results[name if derivative.is_reverse else get_tangent_name(name)] for name in derivative.output_names
        }

    input_types = frozendict({new_names.get(name, name): aval for name, aval in rule.input_types.items()})
    return TracedEvaluator(compute_results, input_types, instance.placement, "backward")
