"""Keys that identify an equation by what it computes. Each trace creates new jaxprs, which JAX compares by identity."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend import core

from opcheck.ir import compat


def compute_structure_key(eqn: Any) -> Hashable:
    """Return a key that two equations share only if they compute the same results from the same operands."""
    primal = compat.get_custom_rule_primal(eqn)  # The rules are new closures in each trace, and are not run.
    params = eqn.params.items() if primal is None else [("primal", primal)]
    return (
        eqn.primitive,
        compat.get_equation_context(eqn),
        tuple(var.aval for var in eqn.invars),
        tuple((name, _compute_param_key(value)) for name, value in params),
    )


def _compute_param_key(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr):
        return _compute_jaxpr_key(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # A kernel's index maps are inside these.
        return type(value), *(_compute_param_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, tuple | list):
        return tuple(map(_compute_param_key, value))
    return value if isinstance(value, Hashable) else object()


def _compute_jaxpr_key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def number_variables(variables: Any) -> Hashable:
        return tuple(
            _compute_constant_key(var.val) if isinstance(var, core.Literal) else numbers.setdefault(var, len(numbers))
            for var in variables
        )

    return (
        tuple(map(_compute_constant_key, jaxpr.consts)),
        number_variables([*jaxpr.constvars, *jaxpr.invars]),
        tuple((compute_structure_key(eqn), number_variables([*eqn.invars, *eqn.outvars])) for eqn in jaxpr.eqns),
        number_variables(jaxpr.outvars),
    )


def _compute_constant_key(value: Any) -> Hashable:
    try:
        array = np.asarray(value)
    except TypeError:  # A PRNG key, a tracer or a ref.
        return object()
    return array.dtype, array.tobytes()
