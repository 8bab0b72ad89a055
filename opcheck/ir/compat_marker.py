"""A primitive that shows its operands to an observer. It has no outputs, so it changes no value of a program.

Unlike `jax.debug.callback`, it tells which operands are differentiated, stays one equation under `vmap`, and can be
compiled to nothing. The private JAX names here are the same in JAX 0.11.2 and 0.12.2.
"""

import sys
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, config, debugging, effects
from jax._src.interpreters.ad import JVPTracer, LinearizeTracer
from jax._src.lax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


class Observer(Protocol):
    def observe_arrays(self, arrays: Sequence[np.ndarray], batch_rank: int) -> None:
        """Each array has `batch_rank` leading axes, one for each `vmap`. An axis that is not mapped has size 1."""

    def mark_active_inputs(self, is_active: Sequence[bool]) -> None: ...


class _MarkerEffect(effects.Effect):
    """It keeps JAX from eliminating an equation that has no outputs."""


MARKER_EFFECT = _MarkerEffect()
marker_primitive = core.Primitive("debug_opcheck_marker")  # The interpreter drops the primitives named `debug_*`.
marker_primitive.multiple_results = True
omits_markers = ContextVar("omits_markers", default=False)  # Whether markers are compiled to nothing.


def bind_marker(observer: Observer, arrays: Sequence[Any]) -> None:
    primals, is_active = zip(*map(_remove_tangents, arrays))
    if any(isinstance(primal, jax.core.Tracer) for primal in primals):
        marker_primitive.bind(*arrays, observer=observer, batch_rank=0)
    else:  # Under an eager `jax.grad`, binding would take several times as long.
        observer.mark_active_inputs(is_active)
        _evaluate_marker(*primals, observer=observer, batch_rank=0)


def _remove_tangents(array: Any) -> tuple[Any, bool]:
    """Return the primal value, and whether `array` is differentiated."""
    is_active = False
    while isinstance(array, JVPTracer | LinearizeTracer):
        is_active |= type(array.tangent) is not ad.Zero
        array = array.primal
    return array, is_active


def is_tracing_kernel() -> bool:
    """Whether the body of a Pallas kernel is being traced, in which a marker cannot be lowered."""
    if "jax._src.pallas" not in sys.modules:
        return False
    return any("jax/_src/pallas/" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))


def is_live_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace.is_valid()


def tracks_varying_axes() -> bool:
    """Whether the enclosing `shard_map` has `check_vma=True`."""
    return config._check_vma.value


def get_varying_axes(array: Any) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def convert_to_weak_type(array: Any) -> Any:
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def _evaluate_marker(*arrays: Any, observer: Observer, batch_rank: int) -> list[Any]:
    observer.observe_arrays([np.asarray(array) for array in arrays], batch_rank)
    return []


def _differentiate_marker(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    params["observer"].mark_active_inputs([type(tangent) is not ad.Zero for tangent in tangents])
    return marker_primitive.bind(*primals, **params), []


def _batch_marker(arrays: Sequence[Any], axes: Sequence[int | None], *, observer: Observer, batch_rank: int) -> Any:
    batches = [
        jnp.expand_dims(array, 0) if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)
    ]
    return marker_primitive.bind(*batches, observer=observer, batch_rank=batch_rank + 1), []


def _lower_marker(context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    module = context.module_context
    if omits_markers.get() or module.lowering_parameters.for_export:
        return []

    def observe_arrays(*arrays: Any) -> tuple[()]:
        _evaluate_marker(*arrays, **params)
        return ()

    if getattr(module.axis_context, "num_devices", None) != 1:
        return debugging.debug_callback_lowering(
            context, *operands, effect=debugging.debug_effect, partitioned=False, callback=observe_arrays
        )
    # `debug_callback_lowering` also puts the operands on a device, which takes most of the time of a call.
    results, _, _ = callback.emit_python_callback(
        context, observe_arrays, None, list(operands), context.avals_in, [], has_side_effect=True, returns_token=True
    )
    return results


marker_primitive.def_impl(_evaluate_marker)
marker_primitive.def_effectful_abstract_eval(lambda *avals, **params: ([], {MARKER_EFFECT}))
ad.primitive_jvps[marker_primitive] = _differentiate_marker
ad.primitive_transposes[marker_primitive] = lambda cotangents, *operands, **params: [None] * len(operands)
batching.primitive_batchers[marker_primitive] = _batch_marker
mlir.register_lowering(marker_primitive, _lower_marker, cacheable=False)
for _effect_types in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.remat_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _effect_types.add_type(_MarkerEffect)
