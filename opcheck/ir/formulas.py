"""Formatting a node and the replacement that a rewrite gave for it."""

from string import ascii_lowercase
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.ir import compat
from opcheck.ir.graph import Eqn, Jaxpr, list_subjaxprs
from opcheck.ir.node import Node, format_operation

_MAX_FORMULA_DEPTH = 3  # Rewrites seldom match deeper patterns, and the search is exponential in this.
_MAX_FORMULA_LENGTH = 600  # The text of a jaxpr that reuses values grows exponentially.
_MAX_EXPANDED_EQUATIONS = 4  # A longer call is shown by its name.


class FormulaFormatter:
    """Formats a node and its replacement as formulas over the same letters, such as `mul(a, dot_general(b, c))`.

    `replacement` takes no arguments: the values that it reads from the graph are its constants.
    """

    def __init__(self, replacement: Jaxpr) -> None:
        self._replacement = replacement
        self._letters: dict[int, str] = {}  # Keyed by the id of a value.

    def format_node(self, node: Node, depth: int = 0) -> str:
        """Expand the producers of `node` as far as the values that the replacement reads."""
        operands = []
        for value, producer in zip(node.inputs, _list_producers(node)):
            is_expandable = depth < _MAX_FORMULA_DEPTH and not self._is_captured(value)
            if producer and is_expandable and self._has_captured_input(producer, depth):
                operands.append(self.format_node(producer, depth + 1))
            else:
                operands.append(self._format_value(value))
        return f"{format_operation(node.primitive, node.params)}({', '.join(operands)})"

    def format_replacement(self) -> str:
        return ", ".join(self._format_jaxpr(self._replacement, []))

    def _format_jaxpr(self, jaxpr: Jaxpr, operands: list[str]) -> list[str]:
        formulas = {var: self._format_value(value) for var, value in zip(jaxpr.constvars, jaxpr.consts)}
        formulas.update(zip(jaxpr.invars, operands))

        def format_variable(var: Any) -> str:
            return self._format_value(var.val) if isinstance(var, core.Literal) else formulas[var]

        for eqn in jaxpr.eqns:
            results = self._format_equation(eqn, list(map(format_variable, eqn.invars)))
            formulas.update(zip(eqn.outvars, (result[:_MAX_FORMULA_LENGTH] for result in results)))
        return list(map(format_variable, jaxpr.outvars))

    def _format_equation(self, eqn: Eqn, operands: list[str]) -> list[str]:
        operation = format_operation(eqn.primitive.name, eqn.params)
        if eqn.primitive.name in (*compat.PLAIN_CALLS, *compat.CUSTOM_RULE_CALLS):
            (body,) = list_subjaxprs(eqn)
            if eqn.primitive.name in compat.PLAIN_CALLS and len(body.eqns) <= _MAX_EXPANDED_EQUATIONS:
                return self._format_jaxpr(body, operands)
            operation = body.debug_info.func_name
        return [f"{operation}({', '.join(operands)})"] * len(eqn.outvars)

    def _format_value(self, value: Any) -> str:
        if not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0:
            return str(np.asarray(value))
        next_letter = ascii_lowercase[len(self._letters) % len(ascii_lowercase)]
        return self._letters.setdefault(id(value), next_letter)

    def _is_captured(self, value: Any) -> bool:
        return any(value is constant for constant in self._replacement.consts)

    def _has_captured_input(self, node: Node, depth: int) -> bool:
        """Whether the replacement reads an input of `node`, or of its transitive producers."""
        if any(map(self._is_captured, node.inputs)):
            return True
        if depth >= _MAX_FORMULA_DEPTH:
            return False
        return any(self._has_captured_input(producer, depth + 1) for producer in _list_producers(node) if producer)


def _list_producers(node: Node) -> list[Node | None]:
    return [node.producer(index) for index in range(len(node.inputs))]
