"""Reading the tolerance of an iterative or adaptive solver from its jaxpr.

A tolerance is a small constant that reaches a comparison inside an adaptive loop, as a bound or as a scale:

    norm(residual) > 1e-6                      error / (1e-6 + 1e-3 * abs(y)) <= 1

A step size or a regularizer is small too, but it is first added to a term that holds no such constant.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from opcheck.array_types import is_inexact
from opcheck.ir import compat, compat_rules
from opcheck.ir.flat_jaxpr import FlatJaxpr
from opcheck.ir.graph import Eqn, Jaxpr, get_scan_counts, list_subjaxprs

_MAX_TOLERANCE = 1e-2
_COMPARISONS = ("lt", "le", "gt", "ge")
_SELECTIONS = ("select_n", "cond", "select_if_vmap")  # The last is Equinox's.
_SUMS = ("add", "add_any", "sub")


class SolverTolerance(NamedTuple):
    value: float = 0.0
    is_scale: bool = False  # Whether an error is divided by it, as in the control of a step size.


_NONE = SolverTolerance()


def find_solver_tolerance(jaxpr: Jaxpr) -> SolverTolerance:
    """Return the largest tolerance in `jaxpr`. Its value is zero if there is none."""
    tolerances = [_NONE]

    def propagate_constants(jaxpr: Jaxpr, inputs: list[SolverTolerance], is_in_loop: bool) -> list[SolverTolerance]:
        """Map the small constant that each input carries to that of each output."""
        constants = dict(zip(jaxpr.constvars, map(_read_constant, jaxpr.consts))) | dict(zip(jaxpr.invars, inputs))

        def read_variable(var: Any) -> SolverTolerance:
            return _read_constant(var.val) if isinstance(var, core.Literal) else constants.get(var, _NONE)

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, list(map(read_variable, eqn.invars))
            if name in _COMPARISONS and is_in_loop and not _is_sign_test(eqn):
                tolerances.append(min((operand for operand in operands if operand.value), default=_NONE))
            is_loop = name in ("while", "scan")
            results = [_combine_constants(name, operands)] * len(eqn.outvars)
            for subjaxpr, subjaxpr_inputs in _list_calls(eqn, operands):
                results = propagate_constants(subjaxpr, subjaxpr_inputs, is_in_loop or _is_adaptive_loop(eqn))
            if not is_loop:
                constants |= {var: result for var, result in zip(eqn.outvars, results) if _is_floating_variable(var)}
        return list(map(read_variable, jaxpr.outvars))

    propagate_constants(jaxpr, [], is_in_loop=False)
    return max(tolerances)


def _is_adaptive_loop(eqn: Eqn) -> bool:
    """Whether `eqn` is a loop that can stop early or reject a step. A `scan` does that by keeping its state."""
    if eqn.primitive.name != "scan":
        return eqn.primitive.name == "while"
    constant_count, carry_count = get_scan_counts(eqn)
    body = FlatJaxpr(eqn.params["jaxpr"])
    carry_ids = set(map(id, body.invars[constant_count : constant_count + carry_count]))
    selections = (equation for equation in body.eqns if equation.primitive.name in _SELECTIONS)
    return any(id(operand) in carry_ids for equation in selections for operand in equation.invars[1:])


def _is_sign_test(eqn: Eqn) -> bool:
    """A comparison with zero ignores any scale, such as the temperature in `relu(x / 0.01)`."""
    return any(isinstance(atom, core.Literal) and not np.any(atom.val) for atom in eqn.invars)


def _combine_constants(primitive_name: str, operands: list[SolverTolerance]) -> SolverTolerance:
    if primitive_name in _SUMS and _NONE in operands:
        return _NONE
    if primitive_name == "div" and operands[1].value:
        return SolverTolerance(operands[1].value, is_scale=True)
    return max(operands, default=_NONE)


def _list_calls[T](eqn: Eqn, operands: list[T]) -> Iterator[tuple[Jaxpr, list[T]]]:
    """Yield each jaxpr that `eqn` runs, with its leading inputs. The state of a loop carries no constant."""
    name, subjaxprs = eqn.primitive.name, list_subjaxprs(eqn)
    if compat_rules.is_equinox_vprim(eqn.primitive):
        subjaxprs = [compat_rules.trace_implementation(eqn)]
    if name == "while":
        condition_constants, body_constants, _ = compat.split_while_operands(eqn, operands)
        yield eqn.params["cond_jaxpr"], condition_constants
        yield eqn.params["body_jaxpr"], body_constants
        return
    if name == "scan":
        operands = operands[: get_scan_counts(eqn)[0]]
    elif name == "cond":
        operands = operands[1:]
    elif name == compat.LINEAR_SOLVE:
        operands = compat.select_solve_operands(eqn, operands)
    for subjaxpr in subjaxprs:
        yield subjaxpr, operands


def _is_floating_variable(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and is_inexact(var.aval.dtype)


def _read_constant(value: Any) -> SolverTolerance:
    is_scalar = not isinstance(value, jax.core.Tracer) and getattr(value, "shape", ()) == ()
    is_real = is_scalar and jnp.issubdtype(getattr(value, "dtype", type(value)), np.floating)
    return SolverTolerance(float(value)) if is_real and 0 < float(value) <= _MAX_TOLERANCE else _NONE
