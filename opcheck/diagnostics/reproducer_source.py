"""The Python source with which a reproducer imports the function under test, and calls it."""

import os
import pickle
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.authorship import is_library_file
from opcheck.diagnostics.expressions import ExpressionFormatter
from opcheck.generation.signature import Constant, Signature
from opcheck.spec.op import Op


class Loader(NamedTuple):
    code: str  # Statements that define `function`.
    modules: dict[str, ModuleType]  # Those that `code` imports, by variable name.
    needs_stand_in: bool  # Whether it imports a spec, and so needs a stand-in for opcheck.


@dataclass(frozen=True)
class _Expression:
    text: str


class _CallFormatter(ExpressionFormatter):
    def format_value(self, value: Any) -> str:
        return value.text if isinstance(value, _Expression) else super().format_value(value)


def format_loader(op: Op, needs_spec: bool) -> Loader | None:
    """Import the function from its own module if it is complete without the spec. Return None if it has no file."""
    module = sys.modules.get(getattr(op.fn, "__module__", None) or "")
    name = module and _find_variable(module, op.fn)
    if module and name and not (op.rules or op.impls or needs_spec):
        return Loader(f"{_format_import(module)}\nfunction = module.{name}", {"module": module}, _uses_opcheck(module))

    module = next((module for module in list(sys.modules.values()) if _get_file(module) == op.origin[0]), None)
    if not module:
        return None
    name = _find_variable(module, op)
    selection = f"module.{name}" if name else f"find_op(module, {op.display_name!r})"
    return Loader(f"{_format_import(module)}\nfunction = {selection}", {"module": module}, True)


def format_call(signature: Signature, modules: dict[str, ModuleType]) -> str | None:
    """Return an expression that calls `function` on the list `inputs`, or None if an argument cannot be written."""
    leaves, array_count = [], 0
    for slot in signature.slots:
        if isinstance(slot, Constant):
            leaves.append(slot.value)
            continue
        text = f"inputs[{array_count}]"
        leaves.append(
            _Expression(f"jax.random.wrap_key_data({text}, impl={str(slot.key_impl)!r})" if slot.key_impl else text)
        )
        array_count += 1

    formatter = _CallFormatter({"np": np, "jax": jax, "jnp": jnp, **modules})
    binding, texts = signature.binding, []
    try:
        for index, (name, tree) in enumerate(zip(binding.names, signature.tree.children())):
            text = _format_pytree(formatter, tree, leaves[: tree.num_leaves])
            texts.append(text if index < binding.passed_by_position_count else f"{name}={text}")
            leaves = leaves[tree.num_leaves :]
    except Exception:  # A static value has no name in the module, or a pytree cannot be pickled.
        return None
    return f"function({', '.join(texts)})"


def _format_pytree(formatter: ExpressionFormatter, tree: Any, leaves: list[Any]) -> str:
    """The constructor of a custom node may take other arguments than its fields, so its structure is pickled."""
    if _has_only_builtin_nodes(tree):
        return formatter.format_value(tree.unflatten(leaves))
    return f"__import__('pickle').loads({pickle.dumps(tree)!r}).unflatten({formatter.format_value(leaves)})"


def _has_only_builtin_nodes(tree: Any) -> bool:
    node_type, _ = tree.node_data() or (tuple, None)
    return node_type in (tuple, list, dict, type(None)) and all(map(_has_only_builtin_nodes, tree.children()))


def _find_variable(module: ModuleType, value: Any) -> str | None:
    return next((name for name, candidate in vars(module).items() if candidate is value), None)


def _get_file(module: Any) -> str | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return os.path.realpath(file) if isinstance(file, str) else None


def _uses_opcheck(module: ModuleType) -> bool:
    return any(value is sys.modules["opcheck"] or isinstance(value, Op) for value in vars(module).values())


def _format_import(module: ModuleType) -> str:
    """A top-level file of the user's is loaded by its path, since it may be a script or share a package's name."""
    file = _get_file(module) or ""
    paths = [os.path.abspath(path) for path in sys.path]
    user_paths = [path for path in dict.fromkeys(paths) if os.path.isdir(path) and not is_library_file(path + os.sep)]
    lines = [f"sys.path[:0] = {user_paths!r}"] if user_paths and not is_library_file(file) else []
    if module.__package__ or is_library_file(file):
        return "\n".join([*lines, f"import {module.__name__} as module"])
    name = "script" if module.__name__ == "__main__" else module.__name__
    return "\n".join(
        [
            *lines,
            f"loader = importlib.machinery.SourceFileLoader({name!r}, {file!r})",
            "module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))",
            "sys.modules[loader.name] = module",
            "loader.exec_module(module)",
        ]
    )
