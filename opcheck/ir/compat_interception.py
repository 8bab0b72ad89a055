"""Intercepting the calls of functions that have a custom rule: `custom_vjp`, `custom_jvp` and hijax primitives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import api_util, source_info_util, traceback_util
from jax._src.lax.control_flow import solves
from jax.experimental.hijax import HiPrim

# It takes the object with the rule, JAX's own `__call__`, and the positional and keyword arguments.
type CallHandler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

RULE_TYPES = (jax.custom_vjp, jax.custom_jvp, HiPrim)
_HIJAX_RULE_METHODS = ("vjp_bwd_retval", "vjp_bwd", "jvp", "linearized", "vjp_fwd", "lin")


@contextmanager
def intercept_rule_calls(handle_call: CallHandler) -> Iterator[None]:
    """Route each call through `handle_call`, in every thread."""

    def wrap_method(call_original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: handle_call(self, call_original, args, kwargs)

    originals = {rule_type: rule_type.__call__ for rule_type in RULE_TYPES}
    for rule_type, original in originals.items():
        rule_type.__call__ = wrap_method(original)
    try:
        yield
    finally:
        for rule_type, original in originals.items():
            rule_type.__call__ = original


def hide_frames(file: str) -> None:
    """Leave the frames of `file` out of JAX's tracebacks, and out of the source lines of equations."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def is_custom_root(custom_function: Any) -> bool:
    return type(custom_function) is solves.CustomRoot


def get_primal(custom_function: Any) -> Callable[..., Any]:
    return type(custom_function).expand if isinstance(custom_function, HiPrim) else custom_function.fun


def list_rule_functions(custom_function: Any) -> list[Callable[..., Any]]:
    """Return the functions that define the derivative, starting with the one that computes it."""
    if isinstance(custom_function, HiPrim):
        methods = {name: getattr(type(custom_function), name) for name in _HIJAX_RULE_METHODS}
        return [method for name, method in methods.items() if method is not getattr(HiPrim, name)]
    if isinstance(custom_function, jax.custom_jvp):
        return list(filter(None, [custom_function.jvp]))
    remat_rules = vars(custom_function).get("remat_rules") or ()
    return list(filter(callable, [custom_function.bwd, custom_function.fwd, *reversed(remat_rules)]))


def resolve_arguments(custom_function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Return the positional arguments that JAX passes to the primal function."""
    return args if isinstance(custom_function, HiPrim) else api_util.resolve_kwargs(custom_function.fun, args, kwargs)


hide_frames(__file__)
