"""Evaluating a jaxpr so that XLA cannot optimize across its equations."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from opcheck.array_types import is_floating
from opcheck.ir.decompositions import has_decomposition
from opcheck.ir.graph import Eqn
from opcheck.ir.interpreter import CseInterpreter, bind_equation
from opcheck.ir.native import ExecutionMode, NativeInterpreter, run_decomposition, select_execution_mode


class BarrierInterpreter(NativeInterpreter, CseInterpreter):
    """XORs the bits of each floating operand with `zero`, a runtime argument whose value the compiler cannot know.

    The compiler can then neither combine two equations nor fold a constant. `lax.optimization_barrier` is not enough:
    some XLA versions remove it before simplification and fusion.
    """

    def __init__(self, zero: Any) -> None:
        super().__init__()
        self.zero = zero

    def evaluate_equation(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if has_decomposition(eqn) and select_execution_mode(eqn) is ExecutionMode.HLO_INTERPRETER:
            return run_decomposition(eqn, args)  # It compiles faster than JAX's interpreter.
        return super().evaluate_equation(eqn, args)

    def evaluate_primitive(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        if eqn.effects:  # Its operands may be mutable references, which cannot be bitcast.
            return bind_equation(eqn, args)
        return bind_equation(eqn, [self._insert_barrier(arg) if is_floating(arg) else arg for arg in args])

    def _insert_barrier(self, array: Any) -> Any:
        if jnp.iscomplexobj(array):
            return lax.complex(self._insert_barrier(jnp.real(array)), self._insert_barrier(jnp.imag(array)))
        bit_width = jnp.finfo(array.dtype).bits
        if bit_width < 8:  # Sub-byte floats are left without a barrier: not all have an integer type of equal width.
            return array
        bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bit_width}"))
        return lax.bitcast_convert_type(bits ^ self.zero.astype(bits.dtype), array.dtype)
