"""Activity analysis: the values in a jaxpr that a gradient can reach. A rule may ignore an inactive input.

Each function maps the activity of inputs to the activity of outputs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from opcheck.array_types import is_inexact
from opcheck.ir import compat
from opcheck.ir.compat_marker import marker_primitive
from opcheck.ir.graph import CALL_PRIMITIVES, CUSTOM_RULE_PRIMITIVES, Eqn, Jaxpr, get_scan_counts, list_subjaxprs


def mark_active_call_sites(jaxpr: Jaxpr, active_inputs: Sequence[bool], is_inside_rule: bool = False) -> list[bool]:
    """Tell the observer of each marker in `jaxpr` which of its operands depend on `active_inputs` or on weights."""
    # A captured array may be a weight that is trained elsewhere. A captured scalar is taken to be a constant.
    activity = {var: bool(getattr(var.aval, "ndim", 0)) for var in jaxpr.constvars}
    activity.update(zip(jaxpr.invars, active_inputs))

    def is_active(atom: Any) -> bool:
        if isinstance(atom, core.Literal):
            return False
        return activity[atom] and is_inexact(getattr(atom.aval, "dtype", bool))

    for eqn in jaxpr.eqns:
        activity.update(zip(eqn.outvars, _analyze_equation(eqn, list(map(is_active, eqn.invars)), is_inside_rule)))
    return list(map(is_active, jaxpr.outvars))


def _analyze_equation(eqn: Eqn, active_inputs: list[bool], is_inside_rule: bool) -> list[bool]:
    params = eqn.params
    match eqn.primitive.name:
        case marker_primitive.name:
            params["observer"].mark_active_inputs(active_inputs)
        case name if name in CALL_PRIMITIVES or name == "shard_map":
            return _analyze_call(eqn, active_inputs, is_inside_rule)
        case "scan":
            return _analyze_loop(params["jaxpr"], active_inputs, *get_scan_counts(eqn), is_inside_rule)
        case "while":
            body_inputs = active_inputs[params["cond_nconsts"] :]
            constant_count, carry_count = params["body_nconsts"], len(eqn.outvars)
            return _analyze_loop(params["body_jaxpr"], body_inputs, constant_count, carry_count, is_inside_rule)
        case "cond":
            operands = active_inputs[1:]
            branch_outputs = [mark_active_call_sites(branch, operands, is_inside_rule) for branch in params["branches"]]
            return list(np.any(branch_outputs, axis=0))
        case "stop_gradient" if not is_inside_rule:
            return [False] * len(eqn.outvars)
        case _:
            for subjaxpr in list_subjaxprs(eqn):
                mark_active_call_sites(subjaxpr, [any(active_inputs)] * len(subjaxpr.invars), is_inside_rule)
    return [any(active_inputs)] * len(eqn.outvars)


def _analyze_call(eqn: Eqn, active_inputs: list[bool], is_inside_rule: bool) -> list[bool]:
    has_rule = eqn.primitive.name in (*CUSTOM_RULE_PRIMITIVES, compat.HI_PRIMITIVE_CALL)
    active_outputs = mark_active_call_sites(list_subjaxprs(eqn)[0], active_inputs, is_inside_rule or has_rule)
    # A custom rule can connect any output to any input, whatever the data flow of its primal function.
    return [any(active_inputs)] * len(active_outputs) if has_rule else active_outputs


def _analyze_loop(
    body: Jaxpr, active_inputs: list[bool], constant_count: int, carry_count: int, is_inside_rule: bool
) -> list[bool]:
    """Iterate until the activity of the carry reaches a fixed point."""
    carry_slice = slice(constant_count, constant_count + carry_count)
    active_inputs = list(active_inputs)
    while True:
        active_outputs = mark_active_call_sites(body, active_inputs, is_inside_rule)
        carry = active_inputs[carry_slice]
        next_carry = [before or after for before, after in zip(carry, active_outputs)]
        if next_carry == carry:
            return carry + active_outputs[carry_count:]
        active_inputs[carry_slice] = next_carry
