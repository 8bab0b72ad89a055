"""The functions that a piece of source may call, directly or through other functions of the project."""

import ast
from collections.abc import Iterable, Iterator

from opcheck.spec.source_index import FUNCTION_NODES, Definition, Scope, Symbol, walk_executed_nodes

# Functions that call their arguments, or return something that does.
_HIGHER_ORDER_FUNCTIONS = ("partial", "map", "starmap", "cache", "jit", "scan", "fori_loop", "while_loop")


def get_callee_name(call: ast.Call) -> str:
    """Return the last identifier of the callee as it is written: "grad" for `op.grad(rule)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def list_direct_callees(scope: Scope, nodes: Iterable[ast.AST]) -> list[Symbol]:
    """Return the targets of the calls and decorators among `nodes`, which belong to `scope`."""
    expressions: list[ast.expr] = []
    for node in nodes:
        expressions += getattr(node, "decorator_list", [])
        if isinstance(node, ast.Call):
            expressions += [node.func, *_list_wrapped_functions(node)]
    return [symbol for expression in expressions for symbol in scope.resolve_expression(expression)]


def find_callees(
    scope: Scope, nodes: Iterable[ast.AST], *, enters_closures: bool = False, enters_producers: bool = False
) -> set[Symbol]:
    """Return the transitive closure of `list_direct_callees`.

    With `enters_closures`, a function also counts as calling the functions nested in it. With `enters_producers`,
    calling a value also counts as calling what produced it: after `step = jax.grad(loss)`, `step()` reaches `jax.grad`.
    """
    callees: set[Symbol] = set()
    stack = list_direct_callees(scope, nodes)
    while stack:
        callee = stack.pop()
        if callee in callees:
            continue
        callees.add(callee)
        if not isinstance(callee, Definition):
            continue
        if isinstance(callee.node, FUNCTION_NODES):
            stack += list_direct_callees(callee.body, callee.body.nodes)
            if enters_closures:
                stack += iterate_functions(callee.body)
        elif isinstance(callee.node, ast.Call):
            stack += _list_partial_targets(callee.scope, callee.node)
        if enters_producers:
            stack += list_direct_callees(callee.scope, walk_executed_nodes([callee.node]))
    return callees


def iterate_functions(scope: Scope) -> Iterator[Definition]:
    """Yield the functions and methods that `scope` defines."""
    for node in scope.nodes:
        if isinstance(node, FUNCTION_NODES):
            yield scope.module.index.get_definition(scope, node)


def _list_wrapped_functions(call: ast.Call) -> list[ast.expr]:
    return call.args if get_callee_name(call) in _HIGHER_ORDER_FUNCTIONS else []


def _list_partial_targets(scope: Scope, call: ast.Call) -> list[Symbol]:
    """Return what calling the result of `call` calls, if it is a wrapper or `opcheck.op(**options)`."""
    is_decorator_factory = not call.args and get_callee_name(call) == "op"
    expressions = [call.func] if is_decorator_factory else _list_wrapped_functions(call)
    return [symbol for expression in expressions for symbol in scope.resolve_expression(expression)]
