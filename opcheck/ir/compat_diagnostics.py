"""The private JAX names that the diagnostics use. They hold for JAX 0.11 and 0.12."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from jax.extend import core

_BACKWARD_PARAMETERS = {"custom_vjp_call": "bwd", "custom_jvp_call": "jvp_jaxpr_fun"}


def get_backward_source_info(eqn: core.JaxprEqn) -> str | None:
    """Return `name at file:line` for the function that was passed to `defvjp` as `bwd`, or to `defjvp`."""
    parameter = _BACKWARD_PARAMETERS.get(eqn.primitive.name)
    return eqn.params[parameter].debug_info.func_src_info if parameter else None


@contextmanager
def silence_callback_errors() -> Iterator[None]:
    """JAX logs a traceback for each callback that raises, and shrinking makes it raise many times."""
    with mock.patch.object(logging.getLogger("jax._src.callback"), "disabled", True):
        yield
