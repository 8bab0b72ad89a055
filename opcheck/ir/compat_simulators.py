"""The private names of JAX's TPU and GPU interpreters, which simulate a kernel's memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from jax._src import dispatch

# Importing these takes half a second, and most kernels need neither interpreter.
lazy from jax._src.pallas.mosaic.core import CompilerParams
lazy from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_simulator
lazy from jax._src.pallas.mosaic.interpret.params import InterpretParams
lazy from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as gpu_simulator
lazy from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from opcheck.ir.compat_pallas import find_read_inputs, get_kernel_platform

_MAX_CORE_COUNT = 8  # The TPU simulator runs a thread for each.


def build_simulator_params(eqn: Any) -> dict[str, Any]:
    """Return the bind parameters that run the kernel in JAX's GPU or TPU interpreter, which simulates its memory."""
    if not isinstance(eqn.params["interpret"], bool | None):
        return eqn.params
    return eqn.params | {"interpret": InterpretGPUParams() if _is_mosaic_gpu_kernel(eqn) else InterpretParams()}


def simulate_with_detectors(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Run the kernel in a simulator that reports races and accesses out of bounds."""
    options: dict[str, Any] = {"detect_races": True, "out_of_bounds_reads": "raise", "uninitialized_memory": "zero"}
    if _is_mosaic_gpu_kernel(eqn):
        return eqn.primitive.bind(*args, **eqn.params | {"interpret": InterpretGPUParams(**options)})
    options |= {"dma_execution_mode": "eager", "random_seed": 0}  # A deferred copy could not race with a read.
    if eqn.primitive.name == "mpmd_map":
        return eqn.primitive.bind(*args, **eqn.params | {"interpret": InterpretParams(**options)})

    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    body, mapping = params["jaxpr"], params["grid_mapping"]
    is_tpu_kernel = get_kernel_platform(eqn) == "tpu"
    parallel_sizes = _list_parallel_sizes(eqn) if is_tpu_kernel else []
    semantics = ["parallel"] * len(parallel_sizes) + ["arbitrary"] * (len(mapping.grid) - len(parallel_sizes))
    compiler_params = params["compiler_params"] if is_tpu_kernel else CompilerParams()
    params["compiler_params"] = replace(compiler_params, dimension_semantics=tuple(semantics) or None)
    simulator = InterpretParams(**options, num_cores_or_threads=_choose_core_count(parallel_sizes))

    # Returning to an output block is harmless unless a TPU runs the kernel, and the kernel reads that block.
    outputs = range(len(body.invars))[mapping.slice_block_ops][mapping.num_inputs :]
    needs_block_order = is_tpu_kernel and not find_read_inputs(body).isdisjoint(outputs)
    check = tpu_simulator._check_for_revisiting if needs_block_order else lambda token, *_: token
    with mock.patch.object(tpu_simulator, "_check_for_revisiting", check):
        return tpu_simulator.interpret_pallas_call(*args, interpret_params=simulator, **params)


def _list_parallel_sizes(eqn: Any) -> list[int]:
    """Return the sizes of the leading grid axes that are parallel and static. The simulator splits no others."""
    mapping = eqn.params["grid_mapping"]
    semantics = iter(getattr(eqn.params["compiler_params"], "dimension_semantics", None) or ())
    sizes = []
    for axis, size in enumerate(mapping.grid):
        is_parallel = axis in mapping.vmapped_dims or "parallel" in str(next(semantics, None)).lower()
        if not (is_parallel and isinstance(size, int)):
            break
        sizes.append(size)
    return sizes


def _choose_core_count(parallel_sizes: list[int]) -> int:
    """Each core takes a contiguous range of steps. A race along the last axis shows only if a range ends inside it."""
    sizes = [size for size in parallel_sizes if size > 1]
    if not sizes:
        return 1
    return next((count for count in range(2, _MAX_CORE_COUNT + 1) if -(-math.prod(sizes) // count) % sizes[-1]), 2)


def reset_simulators() -> None:
    """Clear the state that an exception leaves in the simulators, and the failed token that orders their callbacks."""
    tpu_simulator.reset_tpu_interpret_mode_state()
    gpu_simulator.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()


def _is_mosaic_gpu_kernel(eqn: Any) -> bool:
    return eqn.primitive.name == "mpmd_map" and get_kernel_platform(eqn) == "cuda"
