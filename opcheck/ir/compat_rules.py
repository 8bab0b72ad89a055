"""The private JAX names with which users attach their own rules to a function. Review this when JAX is upgraded."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from opcheck.authorship import is_framework_file, is_opcheck_file
from opcheck.ir import compat

LINEAR_CALL = "linear_call"
CUSTOM_VJP_TANGENT = "custom_lin"  # The tangent of a `custom_vjp`. It can be traced and transposed, but not evaluated.
CALLBACKS = ("pure_callback", "io_callback", "buffer_callback", "ffi_call")
# Equinox's primitives are identities that raise on purpose under some transforms.
_FRAMEWORK_MODULES = ("jax.", "opcheck.", "equinox.")


def has_symbolic_zeros(eqn: core.JaxprEqn) -> bool:
    """Whether a custom rule, other than one of JAX's, is told which of its tangents or cotangents are zero."""
    return bool(eqn.params.get("symbolic_zeros")) and _is_user_rule(eqn)


def is_user_custom_jvp(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and _is_user_rule(eqn)


def is_user_primitive(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` applies a `Primitive` or a hijax primitive whose every rule is written outside JAX."""
    if eqn.primitive.name != compat.HI_PRIMITIVE_CALL:
        return not compat.is_builtin_primitive(eqn.primitive) and not _is_module_attribute(
            eqn.primitive, _FRAMEWORK_MODULES
        )
    hi_primitive = eqn.params["_prim"]
    while hasattr(hi_primitive, "prim"):  # Each `vmap` adds a wrapper.
        hi_primitive = hi_primitive.prim
    return not type(hi_primitive).__module__.startswith(_FRAMEWORK_MODULES)


def is_equinox_equation(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is one of Equinox's identity primitives, or the callback with which `error_if` raises."""
    if eqn.primitive.name == "pure_callback":
        callback = getattr(eqn.params["callback"], "callback_func", None)
        return getattr(callback, "__module__", None) == "equinox._errors"
    return _is_module_attribute(eqn.primitive, ("equinox.",))


def is_equinox_vprim(primitive: core.Primitive) -> bool:
    """Whether Equinox derives the lowering and the batching rule of `primitive` from one function, as for Lineax."""
    return primitive in getattr(sys.modules.get("equinox.internal._primitive"), "_vprim_impl_registry", ())


def trace_implementation(eqn: Any) -> Any:
    """Return the jaxpr of the function that implements `eqn`, whose primitive must be an Equinox vprim."""
    return jax.make_jaxpr(functools.partial(eqn.primitive.impl, **eqn.params))(*(var.aval for var in eqn.invars))


def call_without_dead_code(function: Callable[..., dict[str, Any]], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return `function(arrays)`, omitting the equations that no result depends on, as `jit` does."""
    jaxpr, result_types = jax.make_jaxpr(function, return_shape=True)(dict(arrays))
    live_jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(result_types), instantiate=True)
    results = core.jaxpr_as_fun(live_jaxpr)(*jax.tree.leaves(dict(arrays)))
    return jax.tree.unflatten(jax.tree.structure(result_types), results)


def _is_user_rule(eqn: core.JaxprEqn) -> bool:
    primal = compat.get_custom_rule_primal(eqn)
    file = (primal.debug_info.func_filename if primal else None) or ""
    # The rules that an op declares are wrapped in a function of opcheck's.
    return is_opcheck_file(file) or not is_framework_file(file)


@functools.cache
def _is_module_attribute(primitive: core.Primitive, module_prefixes: tuple[str, ...]) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(module_prefixes)]
    return any(value is primitive for module in modules for value in list(vars(module).values()))
