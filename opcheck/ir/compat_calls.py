"""Recognizing JAX's own functions in a jaxpr. This depends on JAX's file layout, so review it on an upgrade."""

from itertools import takewhile

from jax.extend import core

from opcheck.authorship import is_framework_file
from opcheck.ir import compat

# These modules hold composite functions. The others, such as `numpy/ufuncs.py`, wrap single primitives.
_COMPOSITE_MODULES = ("/_src/nn/", "/_src/scipy/", "/_src/ops/special", "/_src/random", "/linalg.py")


def is_array_function_call(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` calls a jitted function of `jax.numpy` that calls no user code, such as `jnp.sinc`."""
    return "/_src/numpy/" in _get_jax_source_file(eqn) and "piecewise" not in _get_function_name(eqn)


def is_jax_function_call(eqn: core.JaxprEqn) -> bool:
    """Like `is_array_function_call`, but also for the other modules of JAX."""
    return is_array_function_call(eqn) or _is_composite_module(_get_jax_source_file(eqn))


def get_jax_function_name(eqn: core.JaxprEqn) -> str | None:
    return _get_function_name(eqn) if is_jax_function_call(eqn) else None


def is_inside_jax_function(eqn: core.JaxprEqn) -> bool:
    """Whether a composite JAX function or its rule, such as that of `jax.nn.relu`, created `eqn`."""
    files = (file for file, _ in compat.list_source_frames(eqn))
    return any(map(_is_composite_module, takewhile(is_framework_file, files)))


def _get_jax_source_file(eqn: core.JaxprEqn) -> str:
    """Return the file of the jitted JAX function that `eqn` calls, or an empty string."""
    file = eqn.params["jaxpr"].debug_info.func_filename if eqn.primitive.name == "jit" else None
    return file if file and is_framework_file(file) else ""


def _get_function_name(eqn: core.JaxprEqn) -> str:
    return eqn.params["jaxpr"].debug_info.func_name


def _is_composite_module(file: str) -> bool:
    return any(module in file for module in _COMPOSITE_MODULES)
