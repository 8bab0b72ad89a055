"""Recognizing the rules that are written to differ from the derivative."""

from typing import Any

import jax
import numpy as np

from opcheck.auditing.flat_call import bind_inputs
from opcheck.auditing.isolation import IsolatedRule

_QUANTIZING_PRIMITIVES = {"round", "floor", "ceil", "sign", "argmax", "argmin"}
_SELECTING_PRIMITIVES = {"clamp", "max", "min", "gt", "ge", "lt", "le"}
_RELATIVE_STEP = 1e-3
_MIN_FLAT_FRACTION = 0.75  # The other elements cross a step of the function.
_MIN_JUMP_STEPS = 4  # A smaller change is a slope, as in the few nonzero outputs of a sparse projection.
_LARGE_COTANGENT = 2.0**14  # Above any likely clipping threshold, and finite in float16.


def recognize_intent(rule: IsolatedRule) -> str | None:
    """Return a noun phrase with the evidence for it, or None if the rule looks like an attempt at the derivative."""
    if not rule.variant.function or not (graph := rule.trace_forward()):
        return None
    arrays = rule.recorded[0].arrays
    index = rule.is_differentiated.index(True)
    function, x = bind_inputs(rule.call_function, arrays, [index]), arrays[index]
    step = _RELATIVE_STEP * float(np.abs(x).max())

    @jax.jit
    def evaluate_rule(x: Any, cotangent_value: Any) -> tuple[Any, Any]:
        outputs, pull_back = jax.vjp(function, x)
        return outputs[0], pull_back([jax.numpy.full_like(output, cotangent_value) for output in outputs])[0]

    try:
        output, gradient = map(np.asarray, evaluate_rule(x, 1.0))
        large_gradient = np.asarray(evaluate_rule(x, _LARGE_COTANGENT)[1])
        offsets = step * np.random.default_rng(0).uniform(0.5, 1, x.shape)
        nearby_output = np.asarray(evaluate_rule((x + offsets).astype(x.dtype), 1.0)[0])
    except Exception:  # The finding stands without this hint.
        return None

    is_linear = np.allclose(large_gradient.astype(complex) / _LARGE_COTANGENT, gradient.astype(complex), 1e-2, 0)
    if not graph.arithmetic_primitives:
        if not is_linear:
            return "a gradient clip: the function is the identity, and the rule limits the cotangent"
        return "a gradient mask or scale: the function is the identity, and the rule multiplies the cotangent"
    changes = np.abs(nearby_output - output)
    is_flat = (changes == 0).mean() >= _MIN_FLAT_FRACTION and (changes[changes != 0] > _MIN_JUMP_STEPS * step).all()
    is_passed_through = np.isin(gradient, (0, 1)).all()
    is_step_function = is_flat and not graph.primitives.isdisjoint(_QUANTIZING_PRIMITIVES | _SELECTING_PRIMITIVES)
    is_quantizer = is_passed_through and not graph.primitives.isdisjoint(_QUANTIZING_PRIMITIVES)
    if gradient.any() and (is_step_function or is_quantizer):
        return "a straight-through estimator: the function is piecewise constant, and the rule passes a gradient on"
    return None
