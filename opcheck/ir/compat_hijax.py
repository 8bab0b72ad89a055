"""The private JAX names for hijax types, which are values that JAX lowers to several arrays."""

from jax._src import core
from jax._src.interpreters import partial_eval


def has_hijax_types(jaxpr: core.Jaxpr) -> bool:
    if not jaxpr.is_high:
        return False
    has_hijax_value = any(var.aval.is_high for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars))
    return has_hijax_value or any(map(has_hijax_types, core.subjaxprs(jaxpr)))


def lower_hijax_types(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Return `jaxpr` on arrays alone, with each hijax primitive expanded, as `jit` does."""
    return partial_eval.lower_jaxpr2(jaxpr)
