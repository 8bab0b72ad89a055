"""Recognizing a loop that draws random numbers until they satisfy a condition."""

from collections.abc import Sequence

from opcheck.ir import compat
from opcheck.ir.flat_jaxpr import FlatJaxpr
from opcheck.ir.graph import Eqn, Jaxpr, iterate_equations, list_subjaxprs


def is_rejection_loop(eqn: Eqn) -> bool:
    """Whether the trip count of `eqn` depends on its own draws. That of an SDE solver with a fixed step does not."""
    if eqn.primitive.name == "random_gamma":
        return True
    if eqn.primitive.name != "while" or not _draws_random_bits(eqn):
        return False
    condition_constants, body_constants, carry = compat.split_while_operands(eqn, [False] * len(eqn.invars))
    while True:
        results = _find_random_outputs(eqn.params["body_jaxpr"], body_constants + carry)
        next_carry = [was_random or is_random for was_random, is_random in zip(carry, results)]
        if next_carry == carry:
            return any(_find_random_outputs(eqn.params["cond_jaxpr"], condition_constants + carry))
        carry = next_carry


def _find_random_outputs(jaxpr: Jaxpr, is_input_random: Sequence[bool]) -> list[bool]:
    """Return for each output whether it depends on a draw in `jaxpr` or on a random input."""
    flat = FlatJaxpr(jaxpr)
    random_ids = {id(var) for var, is_random in zip(flat.invars, is_input_random) if is_random}
    for eqn in flat.eqns:
        if _draws_random_bits(eqn) or not random_ids.isdisjoint(map(id, eqn.invars)):
            random_ids.update(map(id, eqn.outvars))
    return [id(atom) in random_ids for atom in flat.outvars]


def _draws_random_bits(eqn: Eqn) -> bool:
    nested = [*iterate_equations(subjaxpr) for subjaxpr in list_subjaxprs(eqn)]
    return any(equation.primitive.name == "random_bits" for equation in (eqn, *nested))
