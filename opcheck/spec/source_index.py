"""Resolving the names in a project's Python source, without executing it. It does not import JAX.

The analysis ignores control flow: a name stands for everything that its scope ever binds to it.
"""

import ast
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opcheck.spec.pytest_config import find_pytest_config

# A dotted name outside the project such as "jax.grad", a module of the project, or something defined in one.
type Symbol = str | Module | Definition

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IMPORT_FUNCTIONS = ("import_module", "importorskip")
_SKIPPED_CONDITIONS = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def walk_executed_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but omit the bodies of functions, and blocks that an import does not run."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        yield node
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                stack += [*node.decorator_list, *node.args.defaults]
            case ast.Lambda():
                pass
            case ast.If() if ast.unparse(node.test) in _SKIPPED_CONDITIONS:
                stack += node.orelse
            case _:
                stack += ast.iter_child_nodes(node)


@dataclass(frozen=True)
class Definition:
    """A function, a class, or the expression that is assigned to a variable."""

    scope: Scope
    node: ast.AST

    @cached_property
    def body(self) -> Scope:
        """The scope inside a function or a class."""
        node = self.node
        assert isinstance(node, (*FUNCTION_NODES, ast.ClassDef))
        statements = [node.body] if isinstance(node, ast.Lambda) else node.body
        arguments = [] if isinstance(node, ast.ClassDef) else ast.walk(node.args)
        parameters = [argument.arg for argument in arguments if isinstance(argument, ast.arg)]
        return Scope(self.scope.module, statements, self.scope, parameters)


@dataclass(frozen=True)
class _Import:
    module_name: str
    level: int = 0
    attribute: str | None = None


class Scope:
    """The body of a module, a class or a function."""

    def __init__(
        self, module: Module, statements: Iterable[ast.AST], parent: Scope | None = None, parameters: Iterable[str] = ()
    ) -> None:
        self.module = module
        self.nodes = list(walk_executed_nodes(statements))
        self._parent = parent
        self._names_in_progress: set[str] = set()
        self._bindings = defaultdict[str, list[ast.AST | _Import]](list, {name: [] for name in parameters})
        self._imports: list[_Import] = []
        for node in self.nodes:
            self._record_bindings(node)

    def resolve_expression(self, node: ast.AST) -> list[Symbol]:
        match node:
            case ast.Name():
                return self.resolve_name(node.id)
            case ast.Attribute():
                owners = self.resolve_expression(node.value)
                return [member for owner in owners for member in _resolve_member(owner, node.attr)]
            case ast.Subscript():
                return self.resolve_expression(node.value)
            case ast.Call(func=ast.Attribute(attr=function_name), args=[ast.Constant(str(module_name)), *_]) if (
                function_name in _IMPORT_FUNCTIONS
            ):
                return [self.module.find_import(module_name)]
        return [self.module.index.get_definition(self, node)]

    def resolve_name(self, name: str) -> list[Symbol]:
        if name in self._names_in_progress:  # A circular import, or `x = x.y`.
            return []
        self._names_in_progress.add(name)
        try:
            if name in self._bindings:
                return [symbol for binding in self._bindings[name] for symbol in self._resolve_binding(binding)]
            if self._parent:
                return self._parent.resolve_name(name)
            wildcards = [entry for entry in self._imports if entry.attribute == "*"]
            modules = [self.module.find_import(entry.module_name, entry.level) for entry in wildcards]
            return [f"builtins.{name}", *(symbol for module in modules for symbol in _resolve_member(module, name))]
        finally:
            self._names_in_progress.remove(name)

    def list_imported_symbols(self) -> list[Symbol]:
        """Return what the import statements bind. A wildcard import gives its module."""
        return [symbol for entry in self._imports for symbol in self._resolve_binding(entry)]

    def list_imported_modules(self) -> list[str | Module]:
        modules = [self.module.find_import(entry.module_name, entry.level) for entry in self._imports]
        return modules + [symbol for symbol in self.list_imported_symbols() if isinstance(symbol, Module)]

    def _resolve_binding(self, binding: ast.AST | _Import) -> list[Symbol]:
        if not isinstance(binding, _Import):
            return self.resolve_expression(binding)
        module = self.module.find_import(binding.module_name, binding.level)
        if binding.attribute is None or binding.attribute == "*":
            return [module]
        return _resolve_member(module, binding.attribute)

    def _record_bindings(self, node: ast.AST) -> None:
        match node:
            case ast.Import():
                for alias in node.names:
                    self._imports.append(_Import(alias.name))
                    bound_module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._bindings[alias.asname or bound_module].append(_Import(bound_module))
            case ast.ImportFrom():
                for alias in node.names:
                    entry = _Import(node.module or "", node.level, alias.name)
                    self._imports.append(entry)
                    self._bindings[alias.asname or alias.name].append(entry)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._bindings[node.name].append(node)
            case ast.Assign():
                self._bind_targets(node.targets, node.value)
            case ast.AnnAssign() | ast.NamedExpr() if node.value:
                self._bind_targets([node.target], node.value)
            case ast.For():
                self._bind_targets([node.target], node.iter)

    def _bind_targets(self, targets: Iterable[ast.AST], value: ast.AST) -> None:
        for node in walk_executed_nodes(targets):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bindings[node.id].append(value)


class Module:
    """A source file, or the directory of a namespace package. It has no statements if it cannot be parsed."""

    def __init__(self, index: SourceIndex, path: Path) -> None:
        self.index = index
        self.path = path
        self.source = b""
        self.error: Exception | None = None
        self._import_cache: dict[tuple[str, int], str | Module] = {}
        self.statements: list[ast.stmt] = []
        try:
            self.source = b"" if path.is_dir() else path.read_bytes()
            with warnings.catch_warnings(action="ignore"):  # Such as a SyntaxWarning for an invalid escape.
                self.statements = ast.parse(self.source).body
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            self.error = error
        self.scope = Scope(self, self.statements)

    def find_import(self, name: str, level: int = 0) -> str | Module:
        """Return the project's module that this one imports as `name`, or `name` if it is outside the project."""
        if (name, level) not in self._import_cache:
            if level:
                directories = list(self.path.parents)[level - 1 : level]
            elif name.partition(".")[0] in ("opcheck", *sys.stdlib_module_names):
                directories = []
            else:
                directories = self._search_directories
            self._import_cache[name, level] = self.index.find_module(name, directories) or name
        return self._import_cache[name, level]

    def find_submodule(self, name: str) -> Module | None:
        if self.path.name == "__init__.py":
            return self.index.find_module(name, [self.path.parent])
        return self.index.find_module(name, [self.path]) if self.path.is_dir() else None

    @cached_property
    def _search_directories(self) -> list[Path]:
        """The directories that the spec loader and the module itself add to `sys.path`, then the project's own."""
        parents = self.path.parents
        package_root = next((parent for parent in parents if not (parent / "__init__.py").is_file()), self.path.parent)
        directories = [package_root, self.path.parent, *self.index.list_search_directories(self.path.parent)]
        for node in self.scope.nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.path.append", "sys.path.insert"):
                # The argument cannot be evaluated, so try each string in it relative to each ancestor directory.
                constants = [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
                relative_paths = ["", *(value for value in constants if isinstance(value, str))]
                directories += [parent / relative_path for parent in parents for relative_path in relative_paths]
        return list(dict.fromkeys(directories))


class SourceIndex:
    """The parsed modules of the project in `project_directory`. Installed libraries are not parsed."""

    def __init__(self, project_directory: Path, pythonpath: Iterable[str] = ()) -> None:
        library_prefixes = (Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib"))
        # Entries outside the interpreter come from PYTHONPATH, editable installs and pytest's `pythonpath`.
        entries = [Path(entry).resolve() for entry in (*pythonpath, *sys.path) if "site-packages" not in entry]
        project_entries = [entry for entry in entries if not any(map(entry.is_relative_to, library_prefixes))]
        self._search_directories = [project_directory, project_directory / "src", *project_entries]
        self._pythonpath_by_directory: dict[Path, tuple[Path, ...]] = {}
        self._modules: dict[Path, Module] = {}
        self._definitions: dict[ast.AST, Definition] = {}

    def list_search_directories(self, directory: Path) -> list[Path]:
        """Return the project's directories that a module in `directory` can import from."""
        if directory not in self._pythonpath_by_directory:
            config = find_pytest_config(directory)
            self._pythonpath_by_directory[directory] = config.pythonpath if config else ()
        return [*self._pythonpath_by_directory[directory], *self._search_directories]

    def get_module(self, path: Path) -> Module:
        path = path.resolve()
        if path not in self._modules:
            self._modules[path] = Module(self, path)
        return self._modules[path]

    def get_definition(self, scope: Scope, node: ast.AST) -> Definition:
        return self._definitions.setdefault(node, Definition(scope, node))

    def find_module(self, name: str, directories: Iterable[Path]) -> Module | None:
        bases = [directory.joinpath(*name.split(".")) for directory in directories]
        for base in bases:
            for path in (base / "__init__.py", Path(f"{base}.py")):
                if path.is_file():
                    return self.get_module(path)
        return next((self.get_module(base) for base in bases if base.is_dir()), None)


def _resolve_member(owner: Symbol, name: str) -> list[Symbol]:
    if isinstance(owner, str):
        return [f"{owner}.{name}"]
    if isinstance(owner, Module):
        submodule = owner.find_submodule(name)
        members = [symbol for symbol in owner.scope.resolve_name(name) if symbol != f"builtins.{name}"]
        if submodule:
            members.append(submodule)
        return members or [owner]  # The module may create the attribute dynamically.
    if isinstance(owner.node, ast.ClassDef):
        return owner.body.resolve_name(name)
    return [owner]
