"""A `jax.export` call as plain JAX code. Its module is StableHLO, which has no jaxpr."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import mlir

from opcheck.array_types import is_key
from opcheck.ir.interpreter import get_lowering_platform
from opcheck.ir.stablehlo import ModuleInterpreter


def evaluate_exported(eqn: Any, *args: Any) -> list[Any]:
    platforms = eqn.params["exported"].platforms
    platform = get_lowering_platform() if get_lowering_platform() in platforms else platforms[0]
    # Lowering a call selects the platform and the operands that the module kept, and gives its symbolic shapes sizes.
    call = jax.jit(partial(eqn.primitive.bind, **eqn.params), keep_unused=True)
    lowered = call.trace(*(var.aval for var in eqn.invars)).lower(lowering_platforms=(platform,))
    module = mlir.refine_polymorphic_shapes(lowered.compiler_ir())

    with module.context, jax.enable_x64(True):  # JAX emits some 64-bit arithmetic even without x64.
        results = ModuleInterpreter(module).call_function("main", *map(_convert_operand, args))
    return [_convert_result(result, var.aval) for result, var in zip(results, eqn.outvars, strict=True)]


def _convert_operand(array: Any) -> Any:
    """StableHLO has no type for a key, nor for the cotangent of an integer."""
    if is_key(array):
        return jax.random.key_data(array)
    return jnp.zeros(array.shape, bool) if array.dtype == jax.dtypes.float0 else array


def _convert_result(array: Any, aval: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    if array.dtype != aval.dtype:
        raise NotImplementedError(f"A result of type {aval.dtype} is not supported.")
    return array
