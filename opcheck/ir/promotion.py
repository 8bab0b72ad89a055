"""Evaluating a jaxpr with every floating value promoted to 64 bits.

Tracing the op again with x64 enabled is not equivalent: ops cast internally, random masks change, and kernels raise.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_inexact
from opcheck.ir.graph import Eqn, Graph, Jaxpr, list_subjaxprs
from opcheck.ir.interpreter import CseInterpreter, bind_equation
from opcheck.ir.native_constants import NativeConstants

# These must run at their original dtypes. In float64, `random_gamma` would draw other numbers.
WIDTH_DEPENDENT_PRIMITIVES = ("bitcast_convert_type", "nextafter", "random_gamma")
_HASH_FREQUENCY = 1e4  # sin(seed * _HASH_FREQUENCY * mantissa) is uncorrelated between nearby mantissas.


def promote_dtype(dtype: Any) -> Any:
    """Return float64 or complex128 for a floating `dtype`, and any other `dtype` unchanged."""
    if not is_inexact(dtype):
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


class PromotingInterpreter(CseInterpreter):
    """Takes 64-bit arguments, promotes constants and dtype parameters, and removes casts to lower precision."""

    def __init__(self) -> None:
        super().__init__()
        self._native_constants = NativeConstants()

    def convert_constant(self, value: Any, aval: Any) -> Any:
        value = super().convert_constant(value, aval)
        if not is_inexact(aval.dtype):
            return value
        return self._native_constants.register_copy(self.promote_constant(value), value)

    def promote_constant(self, value: Any) -> Any:
        return value.astype(promote_dtype(value.dtype))

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        evaluate_promoted = partial(super().evaluate_equation, eqn, args)
        if list_subjaxprs(eqn) or eqn.effects:
            return evaluate_promoted()
        return self._native_constants.evaluate_equation(eqn, args, evaluate_promoted)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        is_redundant_cast = name == "convert_element_type" and args[0].dtype == promote_dtype(eqn.outvars[0].aval.dtype)
        if is_redundant_cast or name == "reduce_precision":
            return args
        if name in WIDTH_DEPENDENT_PRIMITIVES:
            native_args = [
                jnp.asarray(arg, var.aval.dtype) if is_inexact(var.aval.dtype) else arg
                for arg, var in zip(args, eqn.invars)
            ]
            (result,) = bind_equation(eqn, native_args)
            return [result.astype(promote_dtype(result.dtype))]
        params = {key: _promote_param(value) for key, value in eqn.params.items()}
        if "precision" in params:  # A dot algorithm would round the operands to its own dtypes.
            params["precision"] = None
        return bind_equation(eqn, args, params)


def _promote_param(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return promote_dtype(value)
    if isinstance(value, core.Jaxpr):  # The combining function of a scatter or a reduction.
        return _promote_jaxpr(value)
    return value


def _promote_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    inputs = [jax.ShapeDtypeStruct(aval.shape, promote_dtype(aval.dtype)) for aval in jaxpr.in_avals]
    return jax.make_jaxpr(lambda *args: PromotingInterpreter().evaluate_jaxpr(jaxpr, *args))(*inputs)


class PerturbingInterpreter(PromotingInterpreter):
    """Also perturbs each constant by up to its rounding error, which promotion cannot undo.

    The uint64 `seed` selects the perturbations, and `eps / 2` bounds their relative size. Equal constants get equal
    perturbations. A constant that uses at most half of its mantissa bits, such as 0.5 or 3, is assumed exact.
    """

    def __init__(self, seed: Any, eps: float) -> None:
        super().__init__()
        self.seed = seed
        self.eps = eps

    def promote_constant(self, value: Any) -> Any:
        dtype_info = jnp.finfo(value.dtype)
        value = super().promote_constant(value)
        mantissa, is_rounded = _find_rounded_elements(value, dtype_info.nmant)
        if not is_rounded.any():
            return value
        max_relative_error = min(float(dtype_info.eps), self.eps) / 2 * is_rounded
        return value * (1 + max_relative_error * jnp.sin((1 + self.seed / 2.0**64) * _HASH_FREQUENCY * mantissa))


def has_rounded_constants(graphs: Sequence[Graph]) -> bool:
    """Whether `PerturbingInterpreter` changes any constant of `graphs`."""
    equations = [*graph.equations for graph in graphs]
    jaxprs = [*(graph.jaxpr for graph in graphs), *[*list_subjaxprs(eqn) for eqn in equations]]
    variables = [*[*eqn.invars for eqn in equations], *[*jaxpr.outvars for jaxpr in jaxprs]]
    constants = [(var, var.val) for var in variables if isinstance(var, core.Literal)]
    constants += [*zip(jaxpr.constvars, jaxpr.consts) for jaxpr in jaxprs]
    for var, value in constants:
        if type(var.aval) is jax.core.ShapedArray and is_inexact(dtype := var.aval.dtype):
            promoted = np.asarray(value, dtype).astype(promote_dtype(dtype))
            if _find_rounded_elements(promoted, jnp.finfo(dtype).nmant)[1].any():
                return True
    return False


def _find_rounded_elements(value: np.ndarray, mantissa_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mantissas of `value`, and a mask of those that use more than half of `mantissa_bits`."""
    mantissa, _ = np.frexp(np.nan_to_num(np.abs(value), posinf=0))
    return mantissa, mantissa * 2.0 ** (mantissa_bits // 2) % 1 != 0
