"""The precision at which a jaxpr's matrix products round their operands, where that is below their dtype's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opcheck.ir.graph import Eqn, Graph

_TF32_EPS = 2.0**-10
_BFLOAT16_EPS = 2.0**-7
# The X3 algorithms split each operand in two, which squares the error. X6 and X9 reach float32.
_EPS_BY_PRESET = {
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": _TF32_EPS,
    "F16_F16_F16": 2.0**-10,
    "F16_F16_F32": 2.0**-10,
    "BF16_BF16_BF16": _BFLOAT16_EPS,
    "BF16_BF16_F32": _BFLOAT16_EPS,
    "BF16_BF16_F32_X3": _BFLOAT16_EPS**2,
    "BF16_BF16_F32_X6": 2.0**-23,
    "BF16_BF16_F32_X9": 2.0**-23,
    "TF32_TF32_F32": _TF32_EPS,
    "TF32_TF32_F32_X3": _TF32_EPS**2,
    "F32_F32_F32": 2.0**-23,
}


def get_product_eps(graph: Graph, platform: str) -> float:
    """Return the largest machine epsilon that a `precision` parameter selects on `platform`, or 0 if none does."""
    return max((_get_equation_eps(eqn, platform) for eqn in graph.equations if "precision" in eqn.params), default=0)


def _get_equation_eps(eqn: Eqn, platform: str) -> float:
    precision: Any = eqn.params["precision"]
    if isinstance(precision, lax.DotAlgorithm):
        operand_eps = max(float(jnp.finfo(dtype).eps) for dtype in precision[:2])
        accumulator_eps = float(jnp.finfo(precision.accumulation_type).eps)
        return max(operand_eps ** (2 if precision.num_primitive_operations > 1 else 1), accumulator_eps)
    if isinstance(precision, lax.DotAlgorithmPreset) and precision is not lax.DotAlgorithmPreset.DEFAULT:
        return _EPS_BY_PRESET.get(precision.name, 0)  # The others keep the dtypes of their operands.
    # A CPU follows an explicit algorithm, but ignores a `lax.Precision`.
    is_highest = precision == (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
    return 0 if platform == "cpu" or is_highest or eqn.outvars[0].aval.dtype != np.float32 else _TF32_EPS
