"""Plain jaxprs that compute what a kernel or a library call computes, so that it can be promoted and batched."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend import core

from opcheck.ir import compat, cudnn
from opcheck.ir.structure import compute_structure_key
lazy from opcheck.ir import compat_export, kernels

_CACHE_SIZE = 1024

_decompositions_by_structure: dict[Hashable, Any] = {}


@functools.lru_cache(_CACHE_SIZE)
def decompose_equation(eqn: Any) -> Any:
    """Return a jaxpr without refs that takes the operands of `eqn`, or None if `eqn` has no such form."""
    # The checks trace the same kernel many times. The configuration affects the code that replaces it.
    configuration = jax.enable_x64.value, jax.default_matmul_precision.value, compat.get_default_device()
    key = compute_structure_key(eqn), configuration
    if key not in _decompositions_by_structure:
        _decompositions_by_structure[key] = _trace_decomposition(eqn)
    return _decompositions_by_structure[key]


def clear_decomposition_cache() -> None:
    """Call this between ops, since a decomposition keeps the source lines of the first equation that needed it."""
    _decompositions_by_structure.clear()


def _trace_decomposition(eqn: Any) -> Any:
    evaluate = _DECOMPOSITIONS[eqn.primitive.name]
    try:
        with compat.restore_equation_context(eqn):  # Inside a `shard_map`, the operands' types need its mesh.
            jaxpr = jax.make_jaxpr(functools.partial(evaluate, eqn))(*(var.aval for var in eqn.invars))
            jaxpr = compat.discharge_refs(jaxpr)
    except Exception:  # JAX raises many types for an operation that exists only on one kind of hardware.
        return None
    return None if _has_pallas_primitive(jaxpr) else jaxpr


def has_decomposition(eqn: Any) -> bool:
    return eqn.primitive.name in _DECOMPOSITIONS and decompose_equation(eqn) is not None


def _has_pallas_primitive(jaxpr: Any) -> bool:
    """Whether an operation remains that only Pallas can lower, such as the random number generator of a TPU."""
    return any(
        not compat.is_builtin_primitive(eqn.primitive)
        or any(map(_has_pallas_primitive, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _evaluate_kernel(eqn: Any, *args: Any) -> list[Any]:
    return kernels.evaluate_kernel(eqn, *args)


def _evaluate_exported(eqn: Any, *args: Any) -> list[Any]:
    return compat_export.evaluate_exported(eqn, *args)


_DECOMPOSITIONS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(compat.KERNEL_CALLS, _evaluate_kernel),
    compat.EXPORTED_CALL: _evaluate_exported,
    compat.RAGGED_DOT: compat.expand_ragged_dot,
    compat.SCALED_MATMUL: cudnn.evaluate_scaled_matmul,
    compat.CUDNN_ATTENTION: cudnn.evaluate_attention,
    compat.CUDNN_ATTENTION_VJP: cudnn.evaluate_attention_vjp,
}
