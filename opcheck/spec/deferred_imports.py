"""Resolving the imports that a module defers: lazy imports, and imports under `if TYPE_CHECKING:`."""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

type Namespace = dict[str, Any]  # The global variables of a module.

# The packages that array annotations come from. Importing them runs none of the user's code.
_ANNOTATION_PACKAGES = sys.stdlib_module_names | {"jax", "jaxtyping", "numpy", "typing_extensions"}


def resolve_variables(module: ModuleType) -> Namespace:
    """Return the variables of `module`, with each `lazy from ... import name` resolved to its value."""
    variables = dict(vars(module))
    lazy_names = [name for name, value in variables.items() if type(value).__name__ == "lazy_import"]
    if not lazy_names:
        return variables

    nodes = list(ast.walk(_parse_source(variables)))
    module_names = _collect_bound_names(nodes, ast.Import) - _collect_bound_names(nodes, ast.ImportFrom)
    used_names = {node.id for node in nodes if isinstance(node, ast.Name)}
    for name in lazy_names:
        if name in module_names:  # A module is never an op, so `lazy import torch` stays lazy.
            continue
        try:
            variables[name] = getattr(module, name)
        except ImportError, OSError:
            # A name that the module uses may be an optional dependency, such as a GPU kernel, and raises where it is
            # used. An unused name can only have been imported to be checked.
            if name not in used_names:
                raise
    return variables


def import_type_checking_names(namespace: Namespace) -> Namespace:
    """Return the names that the module of `namespace` imports only under `if TYPE_CHECKING:`.

    The guard may be there to avoid an import cycle or a side effect, so a module is skipped unless it is imported
    already or belongs to `_ANNOTATION_PACKAGES`.
    """
    names: Namespace = {}
    for module_name, statement in _find_type_checking_imports(namespace):
        if module_name in sys.modules or module_name.partition(".")[0] in _ANNOTATION_PACKAGES:
            with suppress(ImportError):  # Some names exist only in type stubs.
                exec(ast.unparse(statement), {"__package__": namespace.get("__package__")}, names)
    return {name: value for name, value in names.items() if name not in namespace}


def _find_type_checking_imports(namespace: Namespace) -> Iterator[tuple[str, ast.stmt]]:
    """Yield the absolute module name and a separate import statement for each name that is imported under the guard."""
    for guard in _parse_source(namespace).body:
        if not (isinstance(guard, ast.If) and ast.unparse(guard.test).rpartition(".")[2] == "TYPE_CHECKING"):
            continue
        for statement in guard.body:
            match statement:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        yield alias.name, ast.Import([alias])
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    module_name = _resolve_module_name(module, level, namespace.get("__package__") or "")
                    for alias in aliases:
                        # `from package import name` imports a submodule if the package has no such attribute.
                        is_attribute = hasattr(sys.modules.get(module_name), alias.name) or alias.name == "*"
                        source_name = module_name if is_attribute else f"{module_name}.{alias.name}"
                        yield source_name, ast.ImportFrom(module, [alias], level)


def _resolve_module_name(module: str | None, level: int, package: str) -> str:
    base_package = package.rsplit(".", level - 1)[0] if level else None
    return ".".join(filter(None, (base_package, module)))


def _collect_bound_names(nodes: list[ast.AST], statement_type: type[ast.Import | ast.ImportFrom]) -> set[str]:
    aliases = [alias for node in nodes if isinstance(node, statement_type) for alias in node.names]
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _parse_source(namespace: Namespace) -> ast.Module:
    """Return the syntax tree of a module, which is empty if it has no source file."""
    return ast.parse("".join(linecache.getlines(namespace.get("__file__") or "")))
