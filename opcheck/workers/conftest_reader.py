"""Reading the JAX configuration that a `conftest.py` sets, without executing the file."""

import ast
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcheck.spec.call_graph import iterate_functions
from opcheck.spec.source_index import Scope, SourceIndex, walk_executed_nodes
from opcheck.workers.environment import is_jax_variable

_STARTUP_HOOKS = ("pytest_configure", "pytest_sessionstart")
_OPTION_BY_CONTEXT_MANAGER = {
    f"jax.{name}": f"jax_{name}"
    for name in (
        "enable_x64",
        "numpy_rank_promotion",
        "numpy_dtype_promotion",
        "default_matmul_precision",
        "default_prng_impl",
    )
}


@dataclass(frozen=True)
class Assignment:
    """A statement that sets a JAX option or one of JAX's environment variables."""

    path: Path
    line: int
    name: str
    value: Any = None
    is_static: bool = False  # Whether the statement always runs, and `value` is a literal.


def read_assignments(path: Path) -> list[Assignment]:
    """Return the assignments at the top level of `path`, then those in its startup hooks and autouse fixtures."""
    module = SourceIndex(path.parent).get_module(path)
    assignments = list(_read_block(path, module.scope, module.statements))
    for function in sorted(iterate_functions(module.scope), key=lambda function: getattr(function.node, "lineno", 0)):
        node = function.node
        if isinstance(node, ast.FunctionDef) and _is_setup_function(node):
            assignments += _read_block(path, function.body, _iterate_setup_nodes(node.body))
    return assignments


def _is_setup_function(node: ast.FunctionDef) -> bool:
    return node.name in _STARTUP_HOOKS or any("autouse=True" in ast.unparse(item) for item in node.decorator_list)


def _iterate_setup_nodes(statements: list[ast.stmt]) -> Iterator[ast.stmt | ast.withitem]:
    """Yield the statements before a fixture's `yield`, and the context managers around it."""
    for statement in statements:
        if not any(isinstance(node, ast.Yield) for node in ast.walk(statement)):
            yield statement
            continue
        if isinstance(statement, ast.With):
            yield from statement.items
            yield from _iterate_setup_nodes(statement.body)
        return


def _read_block(path: Path, scope: Scope, roots: Iterable[ast.stmt | ast.withitem]) -> Iterator[Assignment]:
    for root in roots:
        is_unconditional = isinstance(root, ast.Expr | ast.Assign | ast.withitem)
        for node in walk_executed_nodes([root]):
            match _match_assignment(scope, node):
                case name, ast.Constant(value, lineno=line) if is_unconditional:
                    yield Assignment(path, line, name, value, is_static=True)
                case name, expression:
                    yield Assignment(path, expression.lineno, name)


def _match_assignment(scope: Scope, node: ast.AST) -> tuple[str, ast.expr] | None:
    """Return the name of the option or variable that `node` sets, and the expression for its value."""
    match node:
        case ast.withitem(ast.Call(function, arguments, lineno=line)):
            for callee in scope.resolve_expression(function):
                if isinstance(callee, str) and callee in _OPTION_BY_CONTEXT_MANAGER:
                    return _OPTION_BY_CONTEXT_MANAGER[callee], arguments[0] if arguments else ast.Constant(
                        True, lineno=line
                    )
        case ast.Call(function, [ast.Constant(str(name)), value]):
            callees = scope.resolve_expression(function)
            if "jax.config.update" in callees:
                return name, value
            if "os.environ.setdefault" in callees and is_jax_variable(name) and name not in os.environ:
                return name, value
        case ast.Assign([ast.Subscript(mapping, ast.Constant(str(name)))], value):
            if "os.environ" in scope.resolve_expression(mapping) and is_jax_variable(name):
                return name, value
    return None
