"""Keeping index arithmetic as it is at the op's own dtypes, while the rest of a jaxpr is promoted.

`ceil(9 * float32(2 / 3))` is 6, and 7 in float64. So each float that depends on no floating input is also computed at
its own dtype, and an integer or a comparison is taken from that copy. The compiler removes the copies that are unused.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opcheck.array_types import is_inexact
from opcheck.ir.graph import Eqn
from opcheck.ir.interpreter import bind_equation

_ROUNDING_PRIMITIVES = ("ceil", "floor", "round")


class NativeConstants:
    def __init__(self) -> None:
        # By the `id` of a promoted value: that value, so that its id is not reused, and its native copy.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def register_copy(self, promoted: Any, native: Any) -> Any:
        """Return `promoted`."""
        self._copies[id(promoted)] = promoted, native
        return promoted

    def evaluate_equation(
        self, eqn: Eqn, args: list[Any], evaluate_promoted: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        is_floating = [is_inexact(var.aval.dtype) for var in eqn.invars]
        has_floating_result = any(is_inexact(var.aval.dtype) for var in eqn.outvars)
        is_constant = all(id(arg) in self._copies for arg, is_float in zip(args, is_floating) if is_float)
        if not is_constant or not (any(is_floating) or has_floating_result):
            return evaluate_promoted()
        native_args = [self._copies[id(arg)][1] if is_float else arg for arg, is_float in zip(args, is_floating)]
        native_results = bind_equation(eqn, native_args)
        if not has_floating_result:
            return native_results
        if eqn.primitive.name in _ROUNDING_PRIMITIVES:
            results = [native_results[0].astype(args[0].dtype)]
        else:
            results = list(evaluate_promoted())
        # A cast that promotion removes returns its operand, which must keep its own copy.
        results = [result.copy() if any(result is arg for arg in args) else result for result in results]
        return list(map(self.register_copy, results, native_results))
