"""Deciding which files are specs, without executing any. The CLI and pytest share it. It does not import JAX.

Loading a spec runs its top level, and running a training script by accident can overwrite a checkpoint. So a file
that was not named on the command line is a spec only if one of these holds:

1. It declares ops, directly or through a helper of the project, and does not train at its top level.
2. It is named `*_spec.py` or is in `specs/`, and imports opcheck or ops of the project.
3. It imports opcheck, or only re-exports ops of the project, and importing it has no side effects.

A test module is never one, since its tests decide what to expect of its ops.
"""

import ast
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opcheck.spec.call_graph import find_callees, get_callee_name, iterate_functions, list_direct_callees
from opcheck.spec.file_search import is_in_build_directory, iterate_python_files
from opcheck.spec.source_index import (
    FUNCTION_NODES,
    Definition,
    Module,
    Scope,
    SourceIndex,
    Symbol,
    walk_executed_nodes,
)

# Also matches in a function, in a string, and in a file that cannot be parsed.
_OPCHECK_IMPORT = re.compile(
    rb"(?:^|[;\r]|\xef\xbb\xbf)\s*(?:lazy\s+)?(?:import\s+(?:[\w. ]+,\s*)*|from\s+)opcheck\b", re.MULTILINE
)
_TEST_DEFINITION = re.compile(rb"^(?:(?:async )?def test|class Test|class \w+\(.*TestCase)", re.MULTILINE)
_TOOL_FILE_NAMES = ("setup.py", "conftest.py", "__main__.py")
_OP_CONSTRUCTORS = frozenset({"opcheck.op", "opcheck.Op", "opcheck.spec.op.op", "opcheck.spec.op.Op"})
_CHECK_FUNCTIONS = frozenset({"opcheck.check", "opcheck.audit"})
_RULE_DECORATORS = ("grad", "fwd", "jvp", "impl", "property")
_GRADIENT_FUNCTION = re.compile(r"(jax|equinox|flax)\.(.*\.)?(filter_)?(value_and_)?grad|optax\.apply_updates")
_LOOP_FUNCTIONS = ("scan", "fori_loop", "while_loop")
# Calls that configure the process or build a container, and leave nothing behind.
_SAFE_FUNCTION = re.compile(
    r"builtins\.(dict|frozendict|list|tuple|set|sorted|zip|enumerate|vars|globals|getattr|isinstance|str|len|range)"
    r"|(sys\.path|os\.path|os\.environ|warnings|typing|jax\.config)\..*"
    r"|logging\.(getLogger|NullHandler)|pathlib\.Path|pytest\.importorskip|importlib\.import_module"
    r"|opcheck\.(bools|drawn|floats|ints|keys|like|static|rewrite)"
)
_SAFE_METHODS = ("items", "keys", "values", "append", "extend", "startswith", "endswith", "resolve", "addHandler")

_UNRELATED = "no ops are declared or re-exported"
_SIDE_EFFECTS = "no ops are declared, and importing runs other code"
_TRAINING = "the top level runs a training loop"
_SYNTAX_ERROR = "there is a syntax error, and no mention of opcheck"
_TEST_MODULE = "it is a test module or a conftest.py"
_BUILD_DIRECTORY = "it is in a directory that pytest's default norecursedirs excludes"
_UNREADABLE_DIRECTORY = "the directory cannot be read"


def has_spec_name(path: Path) -> bool:
    return path.stem.endswith("_spec") or path.absolute().parent.name == "specs"


def has_opcheck_import(source: bytes) -> bool:
    return bool(_OPCHECK_IMPORT.search(source))


def has_test_definition(source: bytes) -> bool:
    return bool(_TEST_DEFINITION.search(source))


def is_test_module(path: Path) -> bool:
    """Return whether `path` is a `conftest.py`, or is named like a test module and defines tests."""
    if path.name == "conftest.py":
        return True
    has_test_prefix = path.name.startswith("test_") and not path.stem.endswith("_spec")
    has_test_suffix = path.stem.endswith("_test") and not has_spec_name(path)
    return (has_test_prefix or has_test_suffix) and os.access(path, os.R_OK) and has_test_definition(path.read_bytes())


class SpecFinder:
    """Classifies the files of the project in `project_directory`, parsing each once."""

    def __init__(self, project_directory: Path, pythonpath: Iterable[str] = ()) -> None:
        self._index = SourceIndex(project_directory, pythonpath)
        self._declaration_cache: dict[Module, bool] = {}
        self._modules_in_progress: set[Module] = set()
        self._symbols_without_ops: set[Symbol] = set()

    def search_directory(self, directory: Path) -> tuple[list[Path], dict[Path, str]]:
        """Return the specs under `directory`, and why each file that could be mistaken for one is excluded."""
        specs: dict[Path, Path] = {}  # By resolved path, since symbolic links may lead to one file.
        exclusions = {}
        for path in iterate_python_files(directory):
            if path.is_dir():
                exclusions[path] = _UNREADABLE_DIRECTORY
                continue
            reason = self.find_exclusion_reason(path)
            is_top_level = path.parent == directory and path.name not in _TOOL_FILE_NAMES
            if reason is not None:
                if is_top_level or has_spec_name(path) or has_opcheck_import(self.get_source(path)):
                    exclusions[path] = reason
            elif is_test_module(path):
                exclusions[path] = _TEST_MODULE
            elif is_in_build_directory(path.relative_to(directory)):
                exclusions[path] = _BUILD_DIRECTORY
            else:
                specs.setdefault(path.resolve(), path)
        return list(specs.values()), {
            path: reason for path, reason in exclusions.items() if path.resolve() not in specs
        }

    def get_source(self, path: Path) -> bytes:
        return self._index.get_module(path).source

    def find_exclusion_reason(self, path: Path) -> str | None:
        """Return why `path` must not be executed, or None if it is a spec."""
        module = self._index.get_module(path)
        if module.error:  # Loading such a file executes nothing, and reports the error.
            return None if self._has_declarations(module) else _SYNTAX_ERROR
        scope = module.scope
        imports_opcheck = _is_opcheck_importer(module)
        imports_ops = self._has_op_source(scope.list_imported_symbols())

        if self._has_declarations(module) or (has_spec_name(path) and (imports_opcheck or imports_ops)):
            is_script = not path.stem.endswith("_spec") and self._has_training_loop(module)
            return _TRAINING if is_script else None
        if not (imports_opcheck or imports_ops):
            return _UNRELATED
        if not _has_only_safe_calls(scope, scope.nodes) or self._has_script_import(module):
            return _SIDE_EFFECTS
        has_definitions = any(isinstance(node, (*FUNCTION_NODES, ast.ClassDef)) for node in scope.nodes)
        return _UNRELATED if has_definitions and not imports_opcheck else None

    def _has_declarations(self, module: Module) -> bool:
        """Return whether importing `module` declares ops, or defines a helper that does."""
        if module.error:
            return isinstance(module.error, OSError) or b"opcheck" in module.source
        if module in self._modules_in_progress:  # A circular import.
            return False
        if module not in self._declaration_cache:
            self._modules_in_progress.add(module)
            has_factory = any(map(_is_op_factory, iterate_functions(module.scope)))
            self._declaration_cache[module] = has_factory or self._is_declaration(module.scope, module.scope.nodes)
            self._modules_in_progress.remove(module)
        return self._declaration_cache[module]

    def _is_declaration(self, scope: Scope, nodes: list[ast.AST]) -> bool:
        """Return whether `nodes` construct an op, or attach a rule to one."""
        if find_callees(scope, nodes, enters_closures=True) & _OP_CONSTRUCTORS:
            return True
        callees = [node.func for node in nodes if isinstance(node, ast.Call)]
        callees += [decorator for node in nodes for decorator in getattr(node, "decorator_list", [])]
        receivers = [
            node.value for node in callees if isinstance(node, ast.Attribute) and node.attr in _RULE_DECORATORS
        ]
        symbols = [symbol for receiver in receivers for symbol in scope.resolve_expression(receiver)]
        return self._has_op_source(symbol for symbol in symbols if isinstance(symbol, Definition))

    def _has_op_source(self, symbols: Iterable[Symbol]) -> bool:
        """Return whether any of `symbols` may be an op, or a container or a module of the project that holds one."""
        visited: set[Symbol] = set()
        stack = list(symbols)
        while stack:
            symbol = stack.pop()
            if isinstance(symbol, str) or symbol in visited or symbol in self._symbols_without_ops:
                continue
            visited.add(symbol)
            if isinstance(symbol, Definition) and _is_plain_definition(symbol.node):
                continue
            if self._has_declarations(symbol.scope.module):
                return True
            stack += _list_members(symbol)
        if not self._modules_in_progress:  # Otherwise the answer is provisional.
            self._symbols_without_ops |= visited
        return False

    def _has_training_loop(self, module: Module) -> bool:
        callees = find_callees(module.scope, module.scope.nodes)
        definitions = [callee for callee in callees if isinstance(callee, Definition)]
        functions = [definition for definition in definitions if isinstance(definition.node, FUNCTION_NODES)]
        scopes = [module.scope, *(function.body for function in functions)]
        return any(self._is_training_loop(scope, node) for scope in scopes for node in scope.nodes)

    def _is_training_loop(self, scope: Scope, node: ast.AST) -> bool:
        """Return whether `node` is a loop that declares no op, and computes gradients or iterates an op on a state."""
        is_jax_loop = isinstance(node, ast.Call) and get_callee_name(node) in _LOOP_FUNCTIONS
        if not (is_jax_loop or isinstance(node, ast.For | ast.While)):
            return False
        nodes = list(walk_executed_nodes([node]))
        if self._is_declaration(scope, nodes):
            return False
        callees = find_callees(scope, nodes, enters_closures=True, enters_producers=True)
        if any(isinstance(callee, str) and _GRADIENT_FUNCTION.fullmatch(callee) for callee in callees):
            return True
        return bool(callees & _OP_CONSTRUCTORS) and any(map(_is_state_update, nodes))

    def _has_script_import(self, module: Module) -> bool:
        """Return whether importing `module` runs a script of the project, as `from train import model` does."""
        visited = {module}
        stack = module.scope.list_imported_modules()
        while stack:
            imported = stack.pop()
            if isinstance(imported, str) or imported in visited:
                continue
            visited.add(imported)
            if self._has_training_loop(imported):
                return True
            if self._has_declarations(imported):  # It is a spec itself, so it may run whatever it needs.
                continue
            nodes = imported.scope.nodes
            statements = [node for node in nodes if isinstance(node, ast.Expr | ast.With | ast.For | ast.While)]
            if not _has_only_safe_calls(imported.scope, walk_executed_nodes(statements)):
                return True
            stack += imported.scope.list_imported_modules()
        return False


def _is_opcheck_importer(module: Module) -> bool:
    names = [name for name in module.scope.list_imported_modules() if isinstance(name, str)]
    return any(name.partition(".")[0] == "opcheck" for name in names)


def _is_plain_definition(node: ast.AST) -> bool:
    """Return whether `node` is a constant or an undecorated function, neither of which can be an op."""
    return isinstance(node, ast.Constant) or (isinstance(node, ast.FunctionDef) and not node.decorator_list)


def _list_members(symbol: Module | Definition) -> list[Symbol]:
    """Return the symbols that a module imports, or that a container may hold."""
    if isinstance(symbol, Module):
        return symbol.scope.list_imported_symbols()
    if isinstance(symbol.node, ast.Call) and not _has_only_safe_calls(symbol.scope, [symbol.node]):
        return []  # A result that was computed with an op is not one.
    references = [child for child in walk_executed_nodes([symbol.node]) if isinstance(child, ast.Name)]
    return [member for reference in references for member in symbol.scope.resolve_expression(reference)]


def _is_op_factory(function: Definition) -> bool:
    """Return whether `function` constructs an op for its caller, rather than to check it on the spot."""
    callees = set(list_direct_callees(function.body, function.body.nodes))
    return bool(callees & _OP_CONSTRUCTORS) and not callees & _CHECK_FUNCTIONS


def _is_state_update(node: ast.AST) -> bool:
    """Return whether `node` assigns a variable from its own previous value."""
    if not isinstance(node, ast.Assign):
        return isinstance(node, ast.AugAssign)
    names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
    stored_names = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return any(name.id in stored_names for name in names if isinstance(name.ctx, ast.Load))


def _has_only_safe_calls(scope: Scope, nodes: Iterable[ast.AST]) -> bool:
    for node in nodes:
        if not isinstance(node, ast.Call):
            continue
        if isinstance(node.func, ast.Attribute) and node.func.attr in _SAFE_METHODS:
            continue
        callees = scope.resolve_expression(node.func)
        if not any(isinstance(callee, str) and _SAFE_FUNCTION.fullmatch(callee) for callee in callees):
            return False
    return True
