"""Importing a spec file and collecting its ops."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Container, Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from opcheck.findings import LoadError
from opcheck.settings import SpecError
from opcheck.spec.deferred_imports import resolve_variables
from opcheck.spec.op import Op, capture_declarations

_MAX_CONTAINER_DEPTH = 3  # Ends the search in cyclic containers and in deeply nested data.


def load_ops(path: Path) -> dict[str, Op]:
    """Return the ops of a spec by name. This changes `sys.path` and `sys.modules`, so call it in a dedicated worker."""
    with capture_declarations() as declarations:
        module = _import_spec(path)
        named_ops = [*_find_ops(name, value) for name, value in resolve_variables(module).items()]
    _assign_names(named_ops)

    # An op that the spec declares, itself or through a function that it calls, is checked even without a variable.
    # Those that another module declares while it is imported are checked only if the spec refers to them.
    spec_file = str(path.resolve())
    for op in dict.fromkeys(op for op, file in declarations if file == spec_file):
        op.name = op.name or _generate_name(op, {other.name for _, other in named_ops})
        named_ops.append((op.name, op))
        if op.origin[0] == spec_file:
            op.module_name = module.__name__
    return _index_by_name(op for _, op in named_ops)


def _assign_names(named_ops: list[tuple[str, Op]]) -> None:
    """Give each op without `name=` the name that it was found under. A variable takes precedence over an expression."""
    for name, op in sorted(named_ops, key=lambda named_op: not named_op[0].isidentifier()):
        op.name = op.name or name


def _generate_name(op: Op, existing_names: Container[str | None]) -> str:
    """Return a name for an op that has no variable: that of its function if possible, or else its location."""
    _, line, creation_count = op.identity
    location = f"line_{line}_{creation_count}"
    if not op.display_name.isidentifier():
        return location
    return f"{op.display_name}_{location}" if op.display_name in existing_names else op.display_name


def _index_by_name(ops: Iterable[Op]) -> dict[str, Op]:
    ops_by_name: dict[str, Op] = {}
    for op in ops:
        if ops_by_name.setdefault(op.display_name, op) is not op:
            raise SpecError(f"Two ops are named {op.name!r}. Give one of them another name=.")
    return ops_by_name


def _find_ops(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Op]]:
    """Yield each op in `value` with the expression that selects it, such as `ops[0]` or `Kernels.softmax`."""
    if isinstance(value, Op):
        yield name, value
    elif depth < _MAX_CONTAINER_DEPTH and not name.startswith("__"):
        for key, item in _list_items(value):
            yield from _find_ops(f"{name}[{key}]", item, depth + 1)
        for attribute_name, attribute in _list_attributes(value):
            yield from _find_ops(f"{name}.{attribute_name}", attribute, depth + 1)


def _list_attributes(container: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a class or a `SimpleNamespace`, with each `staticmethod` unwrapped."""
    if not isinstance(container, type | SimpleNamespace):
        return []
    return [
        (name, value.__func__ if isinstance(value, staticmethod) else value)
        for name, value in vars(container).items()
        if not name.startswith("__")
    ]


def _list_items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, list | tuple):
        return list(enumerate(container))
    if isinstance(container, Mapping):
        try:
            return list(container.items())
        except SpecError:  # A mapping that builds its ops on access has an invalid one.
            raise
        except Exception:  # A mapping of data may be backed by a file that is closed, as after `with np.load(...)`.
            return []
    return []


def find_import_root(path: Path) -> Path:
    """Return the innermost directory above the absolute `path` that is not a package."""
    return next(directory for directory in path.parents if not (directory / "__init__.py").is_file())


def _import_spec(path: Path) -> ModuleType:
    path = path.resolve()
    root = find_import_root(path)
    # Bytecode is validated by the source's size and its mtime in seconds, so it can be stale after a quick edit.
    sys.dont_write_bytecode = True
    sys.path[:0] = dict.fromkeys([str(root), str(Path.cwd())])
    sys.path.append(str(path.parent))

    package_parts = path.parent.relative_to(root).parts
    module_name = ".".join([*package_parts, path.stem.replace(".", "_")])
    is_submodule = bool(package_parts) and path.suffix == ".py" and "." not in path.stem
    if is_submodule or path.stem == "__init__":
        return importlib.import_module(module_name.removesuffix(".__init__"))

    sys.path.remove(str(root))
    if _is_name_taken(module_name, path):  # A spec named optax.py must not shadow the optax that it imports.
        sys.path.append(str(root))
        module_name += "_opcheck_spec"
    else:
        sys.path.insert(0, str(root))
    loader: Any = SourceFileLoader(module_name, str(path))  # Explicit, since a spec need not end in .py.
    module_spec = importlib.util.spec_from_loader(module_name, loader)
    assert module_spec and module_spec.loader
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_name] = module
    module_spec.loader.exec_module(module)
    return module


def _is_name_taken(module_name: str, path: Path) -> bool:
    """Whether `module_name` is imported already, or would import another file than `path`."""
    if module_name in sys.modules:
        return True
    module_spec = importlib.util.find_spec(module_name)
    if module_spec is None or module_spec.origin is None:
        return False
    return Path(module_spec.origin).resolve() != path


def build_load_error(error: BaseException, path: Path) -> LoadError:
    """Return the LoadError for an exception from `load_ops`, with the line of the spec that caused it."""
    message = _format_error(error)
    line, source_text = _locate_error(error, path)
    if source_text:
        message += f"\n    {source_text}"
    return LoadError(str(path), message, line)


def _locate_error(error: BaseException, path: Path) -> tuple[int, str]:
    """Return the number and text of the innermost line of `path` in the traceback, or `(0, "")`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename) == path.resolve():
            return frame.lineno or 0, frame.line or ""
    if isinstance(error.__cause__, ImportError):  # The cause of a failed lazy import points to its statement.
        return _locate_error(error.__cause__, path)
    if isinstance(error, SyntaxError):
        return error.lineno or 0, (error.text or "").strip()
    return 0, ""


def _format_error(error: BaseException) -> str:
    summary = f"{type(error).__name__}: {error}"
    match error:
        case SpecError():
            return str(error)
        case ModuleNotFoundError():
            return f"{summary}. Install it, or run opcheck from the directory that contains it."
        case ImportError() if "relative import" in str(error):
            return f"{summary}. Add an __init__.py beside the spec, or use an absolute import."
        case AttributeError(obj=Op()):
            return (
                f"{summary}. Declare its rule with @op.grad or @op.jvp, "
                "or finish the JAX rule first and then call opcheck.op."
            )
        case SystemExit():
            return "The spec exits while it is imported. Put that code under `if __name__ == '__main__':`."
    return summary
