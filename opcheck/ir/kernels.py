"""A Pallas kernel as plain JAX code: a loop over its grid, in which each asynchronous operation completes at once.

Unlike Pallas's own `interpret=True`, this also handles Mosaic GPU kernels, and its loop has a static length.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opcheck.ir import compat_pallas
from opcheck.ir.compat_pallas import Launch, Window
from opcheck.ir.graph import Eqn
from opcheck.ir.interpreter import JaxprInterpreter, bind_equation


@partial(jax.jit, static_argnums=(0, 1))
def fill_uninitialized_memory(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return NaNs, or the least integer. This is a `jit` so that an interpreter can substitute other contents."""
    return compat_pallas.get_uninitialized_value(shape, dtype)


@partial(jax.jit, static_argnums=(0, 1))
def fill_write_only_output(shape: tuple[int, ...], dtype: Any) -> Any:
    """The same, under a name that distinguishes an output that is left unwritten from a read of undefined values."""
    return compat_pallas.get_uninitialized_value(shape, dtype)


def evaluate_kernel(eqn: Eqn, *args: Any) -> list[Any]:
    """Return the results of a `pallas_call` or an `mpmd_map`. The trace of this function has refs to discharge."""
    launch = compat_pallas.read_launch(eqn, args)
    operand_count = len(launch.operands)
    read_positions = compat_pallas.find_read_inputs(launch.body)
    refs = list(map(_allocate_padded, launch.operands, launch.windows))
    for index, (var, window) in enumerate(zip(eqn.outvars, launch.windows[operand_count:])):
        if index not in launch.aliases:
            fill = fill_uninitialized_memory if operand_count + index in read_positions else fill_write_only_output
            refs.append(_allocate_padded(fill(var.aval.shape, var.aval.dtype), window))
        elif window.padding == launch.windows[launch.aliases[index]].padding:
            refs.append(refs[launch.aliases[index]])
        else:
            refs.append(_allocate_padded(launch.operands[launch.aliases[index]], window))
    scratch_refs = [_allocate_scratch(var.aval) for var in launch.body.invars[len(refs) :]]

    step_count = math.prod(launch.grid)
    lax.fori_loop(0, step_count, lambda step, _: _evaluate_step(launch, step, refs, scratch_refs), None)

    results = []
    for var, ref, window in zip(eqn.outvars, refs[operand_count:], launch.windows[operand_count:]):
        results.append(
            lax.pad(ref[...], np.zeros((), var.aval.dtype), [(-low, -high, 0) for low, high in window.padding])
        )
    return results


def _allocate_padded(array: Any, window: Window) -> Any:
    """Return a ref to `array`, extended with uninitialized memory to a whole number of blocks."""
    if any(map(any, window.padding)):
        array = lax.pad(array, fill_uninitialized_memory((), array.dtype), [(*pair, 0) for pair in window.padding])
    return jax.new_ref(array)


def _allocate_scratch(aval: Any) -> Any:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):  # A barrier or a semaphore, which nothing waits for.
        return None
    is_accumulator = getattr(aval.memory_space, "name", None) == "REGS"  # `wgmma` accumulators start at zero.
    return jax.new_ref((jnp.zeros if is_accumulator else fill_uninitialized_memory)(aval.shape, aval.dtype))


def _evaluate_step(launch: Launch, step: Any, refs: list[Any], scratch_refs: list[Any]) -> None:
    indices: list[Any] = []
    for size in reversed(launch.grid):
        indices.insert(0, lax.rem(step, jnp.asarray(size, step.dtype)).astype(np.int32))
        step = lax.div(step, jnp.asarray(size, step.dtype))

    scalars = launch.operands[: launch.scalar_count]
    block_refs, copied_blocks = list(refs), []
    for position, (ref, window) in enumerate(zip(refs, launch.windows)):
        if window.block_mapping is not None:
            starts = [jnp.asarray(start, np.int32) for start in window.compute_start_indices(indices, scalars)]
            block = lax.dynamic_slice(ref[...], starts, window.shape, allow_negative_indices=False)
            block_refs[position] = jax.new_ref(lax.squeeze(block, window.squeezed_axes))
            copied_blocks.append((position, starts))

    _KernelInterpreter(launch, indices).evaluate_jaxpr(launch.body, *block_refs, *scratch_refs)

    written_positions = compat_pallas.find_written_inputs(launch.body)
    for position, starts in copied_blocks:
        if position in written_positions:
            block = block_refs[position][...].reshape(launch.windows[position].shape)
            ref = refs[position]
            ref[...] = lax.dynamic_update_slice(ref[...], block, starts, allow_negative_indices=False)


class _KernelInterpreter(JaxprInterpreter):
    """Evaluates the body of a kernel at the grid point `indices`, on ordinary refs."""

    def __init__(self, launch: Launch, indices: list[Any]) -> None:
        self.launch = launch
        self.indices = indices

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        name, params, axis_names = eqn.primitive.name, eqn.params, self.launch.axis_names
        match name:
            case _ if name in compat_pallas.SYNCHRONIZATION_PRIMITIVES:
                return []
            case _ if name in compat_pallas.IDENTITY_PRIMITIVES:
                return args
            case _ if name in compat_pallas.MEMORY_PRIMITIVES:
                return _access_memory(eqn, args)
            case "program_id":
                return [self.indices[axis_names[params["axis"]]]]
            case "axis_index" if params["axis_name"] in axis_names:
                return [self.indices[axis_names[params["axis_name"]]]]
            case "num_programs":
                return [jnp.asarray(self.launch.grid[axis_names[params["axis"]]], np.int32)]
            case "run_scoped":  # Its operands are the constants of its body, whose inputs are the allocations.
                body = params["jaxpr"]
                environment = dict(zip(body.constvars, args))
                environment |= {var: _allocate_scratch(var.aval) for var in body.invars}
                return self.read_variables(self.evaluate_equations(environment, body.eqns), body.outvars)
            case "run_state":
                refs = [arg if arg is None or compat_pallas.is_ref(arg) else jax.new_ref(arg) for arg in args]
                self.evaluate_jaxpr(params["jaxpr"], *refs)
                return [ref if ref is arg else ref[...] for ref, arg in zip(refs, args)]
            case "new_ref":
                return [jax.new_ref(args[0])]
            case "empty_ref":
                return [_allocate_scratch(eqn.outvars[0].aval)]
            case "reciprocal":
                return [jnp.reciprocal(args[0])]
            case "roll" if params["stride"] is None:
                return [jnp.roll(args[0], args[1], params["axis"])]
            case "bitcast" if eqn.outvars[0].aval.shape == args[0].shape:
                return [lax.bitcast_convert_type(args[0], params["ty"])]
        return bind_equation(eqn, args)


def _access_memory(eqn: Eqn, args: list[Any]) -> list[Any]:
    if eqn.primitive.name == "wgmma_accumulator_deref":
        return [args[0][...]]
    match eqn.primitive.name, compat_pallas.read_ref_operands(eqn, args):
        case "get" | "load", [ref]:
            return [ref[...]]
        case "swap" | "store", [ref, value]:
            return [jax.ref.swap(ref, ..., value)]
        case "addupdate", [ref, value]:
            jax.ref.addupdate(ref, ..., value)
        case "wgmma_ref", [accumulator, *factors]:
            left, right = (factor[...] for factor in factors)
            accumulator[...] += jnp.dot(left, right, preferred_element_type=accumulator.dtype)
        case _, [source, destination, *_]:
            reduction = "add" if eqn.params.get("add") else eqn.params.get("reduction_op")
            value = _COPY_REDUCTIONS[reduction](destination[...], source[...])
            is_enabled = args[-1] if eqn.params.get("has_user_predicate") else True
            destination[...] = jnp.where(is_enabled, value, destination[...])
    return []


_COPY_REDUCTIONS: dict[str | None, Any] = {
    None: lambda _, new: new,
    "add": operator.add,
    "min": jnp.minimum,
    "max": jnp.maximum,
}
