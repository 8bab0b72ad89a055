"""Two float64 interpreters that separate what a graph means from what rounding makes of it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_inexact
from opcheck.ir.flat_jaxpr import FlatJaxpr
from opcheck.ir.graph import CALL_PRIMITIVES, CONTROL_FLOW_PRIMITIVES, Eqn, Jaxpr, list_subjaxprs
from opcheck.ir.interpreter import bind_equation
from opcheck.ir.promotion import PromotingInterpreter

_MAX_MAGNITUDE = 2.0**50  # A float64 sum absorbs a term that is about this many times smaller than another.
_MIN_RELATIVE_DIFFERENCE = 2.0**-26  # A smaller difference keeps fewer than half of the digits of float64.
# These reach zero or infinity in one step from a moderate operand, and the sigmoids also reach 1 or -1.
_UNBOUNDED_PRIMITIVES = ("exp", "exp2", "pow", "integer_pow", "sinh", "cosh", "cumprod")
_SIGMOID_PRIMITIVES = ("logistic", "tanh", "erf", "erfc", "expm1")


def count_explicit_roundings(jaxpr: Jaxpr) -> Counter[int]:
    """Count the live equations that round to a narrower floating format, by the mantissa bits of that format."""
    counts: Counter[int] = Counter()
    for eqn in FlatJaxpr(jaxpr).eqns:
        if (mantissa_bits := _get_rounded_mantissa_bits(eqn)) is not None:
            counts[mantissa_bits] += 1
        for subjaxpr in list_subjaxprs(eqn):
            counts += count_explicit_roundings(subjaxpr)
    return counts


def _get_rounded_mantissa_bits(eqn: Eqn) -> int | None:
    if eqn.primitive.name == "reduce_precision":
        return int(eqn.params["mantissa_bits"])
    if eqn.primitive.name != "convert_element_type":
        return None
    source, target = eqn.invars[0].aval, eqn.outvars[0].aval
    if source.weak_type or not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (source, target)):
        return None  # The cast of a Python number is implicit.
    source_info, target_info = jnp.finfo(source.dtype), jnp.finfo(target.dtype)
    is_narrower = target_info.nmant < source_info.nmant or target_info.nexp < source_info.nexp
    return int(target_info.nmant) if is_narrower else None


class CastPreservingInterpreter(PromotingInterpreter):
    """Rounds at explicit casts, and nowhere else."""

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if _get_rounded_mantissa_bits(eqn) is None:
            return super().evaluate_primitive(eqn, args)
        (rounded,) = bind_equation(eqn, args)
        return [jax.lax.optimization_barrier(rounded).astype(np.float64)]  # XLA may remove a pair of casts too.


def detect_precision_loss(jaxpr: Jaxpr, *point: Any) -> list[Any]:
    """Return whether a value at the float64 `point` is near a limit of float64, and whether a difference cancels."""
    interpreter = _SaturationInterpreter()
    interpreter.evaluate_jaxpr(FlatJaxpr(jaxpr), *point)
    # A difference of exactly zero, as in `1 - p`, has lost digits only if `p` was rounded to 1.
    has_cancellation = interpreter.has_tiny_difference | (interpreter.equals_constant & interpreter.is_saturated)
    return [interpreter.is_saturated, has_cancellation]


class _SaturationInterpreter(PromotingInterpreter):
    def __init__(self) -> None:
        super().__init__()
        self.is_saturated: Any = jnp.asarray(False)
        self.has_tiny_difference: Any = jnp.asarray(False)
        self.equals_constant: Any = jnp.asarray(False)

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in CALL_PRIMITIVES:
            return super().evaluate_equation(eqn, args)
        results = PromotingInterpreter().evaluate_equation(eqn, args)
        for magnitude in (jnp.abs(result) for result in results if is_inexact(result.dtype)):
            is_zero_or_infinite = (magnitude == 0) | jnp.isinf(magnitude)
            is_extreme = (magnitude < 1 / _MAX_MAGNITUDE) | (magnitude > _MAX_MAGNITUDE)
            is_saturated = is_extreme & ~is_zero_or_infinite
            if name in (*CONTROL_FLOW_PRIMITIVES, "reduce_prod"):  # Any step inside may have overflowed.
                is_saturated |= (is_zero_or_infinite | jnp.isnan(magnitude)) & _are_all_finite(args)
            elif name in (*_UNBOUNDED_PRIMITIVES, *_SIGMOID_PRIMITIVES):
                is_at_limit = magnitude == 1 if name in _SIGMOID_PRIMITIVES else False
                is_saturated |= (is_zero_or_infinite | is_at_limit) & jnp.isfinite(args[0]) & (args[0] != 0)
            self.is_saturated |= is_saturated.any()
            if name in ("add", "sub"):
                self._record_cancellation(eqn, magnitude, jnp.abs(args[0]))
        return results

    def _record_cancellation(self, eqn: Eqn, magnitude: Any, operand_magnitude: Any) -> None:
        is_canceled = magnitude < _MIN_RELATIVE_DIFFERENCE * operand_magnitude
        self.has_tiny_difference |= (is_canceled & (magnitude != 0)).any()
        if any(isinstance(atom, core.Literal) for atom in eqn.invars):
            self.equals_constant |= is_canceled.any()


def _are_all_finite(arrays: Sequence[Any]) -> Any:
    return jnp.array([jnp.isfinite(array).all() for array in arrays if is_inexact(array.dtype)]).all()
