"""A linear primitive with a declared transpose, so that one function can have both a JVP and a VJP rule.

JAX's `linear_call` does the same, but has no batching rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opcheck.array_types import is_inexact

type LinearMap = Callable[[Any, Sequence[Any]], list[Any]]  # Takes residuals and arrays, and is linear in the arrays.
type TangentLayout = list[tuple[tuple[int, ...], bool]]  # The shape of each array, and whether it is floating.

# Its operands are `residual_count` residuals, followed by the floating tangents.
linear_p = Primitive("opcheck_linear")
linear_p.multiple_results = True


def apply_linear_map(
    jvp: LinearMap, vjp: LinearMap, residuals: Any, tangents: Sequence[Any], outputs: Sequence[Any]
) -> list[Any]:
    """Return `jvp(residuals, tangents)`, the tangents of `outputs`. JAX transposes it to `vjp(residuals, ...)`."""
    residual_leaves, residual_tree = jax.tree.flatten(residuals)
    input_layout = _get_layout(tangents)
    output_layout = _get_layout(outputs)

    def apply_flat(fn: LinearMap, layout: TangentLayout, leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        return _select_floating(fn(residual_tree.unflatten(leaves), _insert_float0(arrays, layout)))

    output_tangents = linear_p.bind(
        *residual_leaves,
        *_select_floating(tangents),
        residual_count=len(residual_leaves),
        out_avals=tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in _select_floating(outputs)),
        jvp=partial(apply_flat, jvp, input_layout),
        vjp=partial(apply_flat, vjp, output_layout),
    )
    return _insert_float0(output_tangents, output_layout)


def _get_layout(arrays: Sequence[Any]) -> TangentLayout:
    return [(jnp.shape(array), is_inexact(array.dtype)) for array in arrays]


def _select_floating(arrays: Sequence[Any]) -> list[Any]:
    return [array for array in arrays if is_inexact(array.dtype)]


def _insert_float0(floating_arrays: Sequence[Any], layout: TangentLayout) -> list[Any]:
    """Invert `_select_floating`. The tangent of an integer array has dtype float0, which cannot be an operand."""
    remaining = iter(floating_arrays)
    return [next(remaining) if is_floating else np.zeros(shape, jax.dtypes.float0) for shape, is_floating in layout]


def _evaluate_map(*args: Any, residual_count: int, jvp: LinearMap, **_: Any) -> list[Any]:
    return jvp(args[:residual_count], args[residual_count:])


def _transpose_map(cotangents: Sequence[Any], *args: Any, residual_count: int, vjp: LinearMap, **_: Any) -> list[Any]:
    gradients = vjp(args[:residual_count], [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    pairs = zip(gradients, args[residual_count:])
    linear_gradients = [gradient if ad.is_undefined_primal(arg) else None for gradient, arg in pairs]
    return [None] * residual_count + linear_gradients


def _differentiate_map(args: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(partial(_evaluate_map, **params), tuple(args), tuple(map(ad.instantiate_zeros, tangents)))


def _batch_map(
    args: Sequence[Any], axes: Sequence[Any], *, residual_count: int, jvp: LinearMap, vjp: LinearMap, out_avals: Any
) -> Any:
    batch_size = next(arg.shape[axis] for arg, axis in zip(args, axes) if axis is not None)
    results = linear_p.bind(
        *(batching.bdim_at_front(arg, axis, batch_size) for arg, axis in zip(args, axes)),
        residual_count=residual_count,
        out_avals=tuple(jax.core.ShapedArray((batch_size, *aval.shape), aval.dtype) for aval in out_avals),
        jvp=jax.vmap(jvp),
        vjp=jax.vmap(vjp),
    )
    return results, [0] * len(out_avals)


linear_p.def_impl(_evaluate_map)
linear_p.def_abstract_eval(lambda *_, out_avals, **params: out_avals)
mlir.register_lowering(linear_p, mlir.lower_fun(_evaluate_map, multiple_results=True))
ad.primitive_transposes[linear_p] = _transpose_map
ad.primitive_jvps[linear_p] = _differentiate_map
batching.primitive_batchers[linear_p] = _batch_map
