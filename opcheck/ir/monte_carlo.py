"""Monte Carlo arithmetic: sampling the rounding error that a jaxpr has at its own dtypes.

The jaxpr is evaluated in float64, and each result that would be rounded is multiplied by `1 + eps * u`, where `eps` is
that of its own dtype and `u` is pseudorandom in [-1, 1]. The spread of a few such runs estimates the rounding error of
every element, including the effects of cancellation and saturation, which the condition number alone does not show.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opcheck.array_types import is_inexact
from opcheck.ir.graph import Eqn, get_max_eps
from opcheck.ir.promotion import PromotingInterpreter

# These select or move their operands, and round nothing.
_EXACT_PRIMITIVES = frozenset(
    """abs broadcast_in_dim clamp complex concatenate conj copy cummax cummin dynamic_slice dynamic_update_slice gather
    imag max min neg pad real reduce_max reduce_min reduce_window_max reduce_window_min reshape rev scatter select_n
    slice sort split squeeze stack stop_gradient tile top_k transpose unstack""".split()
)
# These round intermediate sums, which is equivalent to perturbing each element of their operands.
_ACCUMULATING_PRIMITIVES = frozenset(
    """cholesky conv_general_dilated cumprod cumsum dot_general eigh fft geqrf lu qr reduce_prod reduce_sum
    reduce_window_sum scatter-add svd triangular_solve""".split()
)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, and 2**64 divided by the golden ratio.


class MonteCarloInterpreter(PromotingInterpreter):
    """`seed` is a uint64 scalar. Zero gives the unperturbed results.

    With an even seed, `u` depends on the value alone, so that equal values stay equal, as rounded values do.
    With an odd seed it also depends on the equation and the index, since a compiler may round equal terms differently.
    """

    def __init__(self, seed: Any) -> None:
        super().__init__()
        self.seed = seed
        self._salts = itertools.count(1)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in _ACCUMULATING_PRIMITIVES:
            accumulator_dtype = eqn.outvars[0].aval.dtype
            args = [
                self._perturb_array(arg, accumulator_dtype, is_operand=True) if is_inexact(arg.dtype) else arg
                for arg in args
            ]
        results = super().evaluate_primitive(eqn, args)
        if _is_exact(eqn):
            return results
        return [self._perturb_array(result, var.aval.dtype) for result, var in zip(results, eqn.outvars)]

    def _perturb_array(self, array: Any, dtype: Any, is_operand: bool = False) -> Any:
        if not is_inexact(dtype):
            return array
        if jnp.iscomplexobj(array):
            real_dtype = jnp.finfo(dtype).dtype
            parts = (self._perturb_array(part, real_dtype, is_operand) for part in (array.real, array.imag))
            return lax.complex(*parts)
        info = jnp.finfo(dtype)
        noise = self._draw_noise(array, varies_by_index=is_operand | (self.seed % 2 == 1))
        perturbed = array * (1 + float(info.eps) * noise * (self.seed != 0))
        if is_operand:
            return perturbed
        # A result that its dtype represents, such as an integer that will be used as an index, is not rounded.
        is_representable = (lax.reduce_precision(array, info.nexp, info.nmant) == array) & (info.bits < 64)
        return jnp.where(is_representable, array, perturbed)

    def _draw_noise(self, array: Any, varies_by_index: Any) -> Any:
        """Return a hash of each element in [-1, 1]."""
        indices = lax.iota(np.uint64, array.size).reshape(array.shape) + np.uint64(next(self._salts) << 32)
        state = lax.bitcast_convert_type(array, np.uint64) ^ self.seed ^ (indices * varies_by_index * _HASH_MULTIPLIER)
        for _ in range(2):
            state = (state ^ (state >> 32)) * _HASH_MULTIPLIER
        return lax.bitcast_convert_type(state, np.int64).astype(np.float64) * 2.0**-63


def _is_exact(eqn: Eqn) -> bool:
    if eqn.primitive.name == "convert_element_type" and is_inexact(eqn.invars[0].aval.dtype):
        return get_max_eps([eqn.outvars[0].aval.dtype]) <= get_max_eps([eqn.invars[0].aval.dtype])
    return eqn.primitive.name in _EXACT_PRIMITIVES
