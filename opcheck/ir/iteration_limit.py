"""Ending a loop that does not converge. Finite differences may step to such a point from one where it does."""

from typing import Any

import jax
import jax.numpy as jnp

from opcheck.array_types import is_inexact
from opcheck.ir import compat
from opcheck.ir.graph import Eqn
from opcheck.ir.promotion import PromotingInterpreter


class IterationLimitInterpreter(PromotingInterpreter):
    """Stops each `while` loop after `max_iterations`, a uint64 scalar. Its floating results are then NaN."""

    def __init__(self, max_iterations: Any) -> None:
        super().__init__()
        self.max_iterations = max_iterations

    def _evaluate_while(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        condition_constants, body_constants, initial_carry = compat.split_while_operands(eqn, args)

        def should_continue(state: tuple[Any, list[Any]]) -> Any:
            iteration, carry = state
            (predicate,) = self.evaluate_jaxpr(eqn.params["cond_jaxpr"], *condition_constants, *carry)
            return predicate & (iteration < self.max_iterations)

        def advance_state(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            iteration, carry = state
            return iteration + 1, self.evaluate_jaxpr(eqn.params["body_jaxpr"], *body_constants, *carry)

        iteration_count, carry = jax.lax.while_loop(should_continue, advance_state, (jnp.uint64(0), initial_carry))
        has_ended = iteration_count < self.max_iterations
        return [jnp.where(has_ended, value, jnp.nan) if is_inexact(value.dtype) else value for value in carry]
