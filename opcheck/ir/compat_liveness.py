"""JAX's private dead-code elimination."""

from typing import Any

from jax._src.interpreters import partial_eval


def find_used_inputs(jaxpr: Any) -> list[bool]:
    """Return for each input of `jaxpr` whether an output or an effect depends on it."""
    _, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return is_used
