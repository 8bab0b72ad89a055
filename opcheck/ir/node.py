"""`Node`, the view of an equation or a call that a rewrite receives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from opcheck.ir import compat
from opcheck.ir.call_matching import Call, FunctionPattern, list_standard_patterns
from opcheck.ir.flat_jaxpr import Atom, FlatJaxpr
from opcheck.ir.graph import CONTROL_FLOW_PRIMITIVES, Eqn

_UNINFORMATIVE_PARAMS = ("weak_type", "sharding", "out_sharding")


class Node:
    """One equation of a jaxpr, or one call of a function. For a call, `primitive` is the function's name."""

    def __init__(self, graph: NodeGraph, eqn: Eqn, call: Call | None = None) -> None:
        self.primitive: str = call.name if call else eqn.primitive.name
        self.params: dict[str, Any] = dict(call.options if call else eqn.params)
        self._graph = graph
        self._eqn = eqn
        self._operands: list[Atom] = call.operands if call else eqn.invars
        self._eqns = call.eqns if call else [eqn]

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The operands. In a consumer, one that is not computed yet is a `jax.ShapeDtypeStruct`."""
        return tuple(map(self._graph.read_value, self._operands))

    @property
    def consumers(self) -> list[Node]:
        """The nodes that read an output of this one, in program order."""
        return self._graph.list_consumers(self._eqn)

    def producer(self, i: int) -> Node | None:
        """Return the node that computed input `i`: None for a constant, or an argument of the function or loop body."""
        return self._graph.find_producer(self._operands[i])

    def get_constant(self, i: int) -> np.ndarray | None:
        """Return input `i` if it is a constant, or a cast or a broadcast of one."""
        return self._graph.jaxpr.get_constant(self._operands[i])

    def __repr__(self) -> str:
        types = (f"{atom.aval.dtype}{list(atom.aval.shape)}" for atom in self._operands)
        return f"{format_operation(self.primitive, self.params)}({', '.join(types)})"


class NodeGraph:
    """Creates each node of `jaxpr` once, so that nodes can be compared by identity."""

    def __init__(
        self, jaxpr: FlatJaxpr, patterns: Sequence[FunctionPattern], read_value: Callable[[Atom], Any]
    ) -> None:
        self.jaxpr = jaxpr
        self.read_value = read_value
        self._patterns = patterns
        self._nodes: dict[tuple[int, FunctionPattern | None], Node | None] = {}

    def get_equation_node(self, eqn: Eqn) -> Node:
        node = self._nodes.setdefault((id(eqn), None), Node(self, eqn))
        assert node
        return node

    def find_call_node(self, eqn: Eqn, pattern: FunctionPattern) -> Node | None:
        """Return the call of `pattern` whose result `eqn` computes."""
        key = id(eqn), pattern
        if key not in self._nodes:
            call = pattern.match_call(self.jaxpr, eqn)
            self._nodes[key] = Node(self, eqn, call) if call else None
        return self._nodes[key]

    def find_producer(self, atom: Atom) -> Node | None:
        eqn = self.jaxpr.get_producer(atom)
        if not eqn or eqn.primitive.name in (*CONTROL_FLOW_PRIMITIVES, compat.CHECKPOINT_CALL):
            return None
        return self._find_outermost_node(eqn)

    def list_consumers(self, eqn: Eqn) -> list[Node]:
        readers = {id(reader): reader for var in eqn.outvars for reader in self.jaxpr.get_consumers(var)}
        nodes = []
        for later in reversed(self.jaxpr.eqns):  # A call ends after the equations inside it.
            if not readers:
                break
            node = self._find_outermost_node(later)
            if any(inner is eqn for inner in node._eqns):  # `eqn` is itself inside that call.
                node = self.get_equation_node(later)
            if inner_ids := readers.keys() & set(map(id, node._eqns)):
                nodes.append(node)
                readers = {key: reader for key, reader in readers.items() if key not in inner_ids}
        return nodes[::-1]

    def _find_outermost_node(self, eqn: Eqn) -> Node:
        """A standard function that is a single primitive, as `sigmoid` is `logistic`, keeps the primitive's name."""
        calls = [self.find_call_node(eqn, pattern) for pattern in self._patterns]
        if not any(calls):
            is_custom_rule = compat.get_custom_rule_primal(eqn) is not None
            calls = [self.find_call_node(eqn, pattern) for pattern in list_standard_patterns()]
            calls = [call for call in calls if call and (is_custom_rule or len(call._eqns) > 1)]
        return max(filter(None, calls), key=lambda call: len(call._eqns), default=self.get_equation_node(eqn))


def format_operation(name: str, params: dict[str, Any]) -> str:
    """Return `name[key=value, ...]`, without the parameters that are unset or have no readable value."""
    items = [f"{key}={value}" for key, value in params.items() if _is_informative(key, value)]
    return f"{name}[{', '.join(items)}]" if items else name


def _is_informative(key: str, value: Any) -> bool:
    is_readable = value is not None and not callable(value) and not isinstance(value, core.Jaxpr)
    return is_readable and key not in _UNINFORMATIVE_PARAMS and " at 0x" not in str(value)
