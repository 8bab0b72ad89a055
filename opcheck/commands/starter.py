"""`opcheck init`: generating a spec for the custom derivatives that a module defines."""

import functools
import importlib
import inspect
import itertools
import keyword
import os
import shlex
import sys
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.experimental.hijax import HiPrim

from opcheck.auditing.custom_rule import find_user_function
from opcheck.commands.recorded_inputs import RecordedInputs, describe_recorded_inputs, record_script
from opcheck.ir.compat_interception import list_rule_functions
from opcheck.settings import SpecError
from opcheck.spec.binding import get_signature
from opcheck.spec.deferred_imports import resolve_variables
from opcheck.spec.loading import find_import_root
from opcheck.spec.op import Op
from opcheck.spec.rules import RESERVED_NAMES

# The source text of each candidate description, most likely first, and the argument with which it is traced.
_ARRAY_CANDIDATES = {
    'floats("n")': jax.ShapeDtypeStruct((3,), np.float32),
    'floats("n n")': jax.ShapeDtypeStruct((3, 3), np.float32),
    "floats()": jax.ShapeDtypeStruct((), np.float32),
    'ints("n", below="n")': jax.ShapeDtypeStruct((3,), np.int32),
    'bools("n")': jax.ShapeDtypeStruct((3,), bool),
}
_STATIC_CANDIDATES = {"static(1)": 1, "static(0)": 0, "static(0.5)": 0.5, "static(True)": True}
_CONSTRUCTOR_NAMES = ("bools", "floats", "ints", "keys", "static")
_LIBRARY_RULE_TYPES = ("filter_custom_jvp", "filter_custom_vjp", "CustomVjp", "SimpleCustomVjp")  # Equinox and Flax.
_UNDEFINED_ANNOTATION_COMMENT = (
    "# An annotation of this function uses a name that is undefined at run time, so JAX raises a NameError.\n"
    "# Quote that annotation, or add `from __future__ import annotations` to its module.\n"
)
_MAX_TRACED_COMBINATIONS = 200  # Each costs one trace of the user's function.
_MAX_RANKED_COMBINATIONS = 4000  # The number of combinations is exponential in the number of parameters.


def write_starter_spec(target: str, output_path: Path | None, command: str | None = None) -> str:
    """Write a spec for `target`, a module name or a .py file, and return the message for the user.

    `command` is a script with its arguments, from whose run the inputs are described.
    """
    module_name, import_root = _resolve_target(target)
    import_directory = import_root or Path()
    output_path = output_path or import_directory / f"{module_name.rpartition('.')[2]}_spec.py"
    if os.path.lexists(output_path):
        raise SpecError(f"{output_path} exists, and was not overwritten. Choose another file with --output.")

    sys.path[:0] = [str(import_directory.resolve()), os.getcwd()]
    usages = record_script(command, module_name) if command else {}
    try:
        module = importlib.import_module(module_name)
        functions = _find_custom_derivatives(module)
    except (Exception, SystemExit) as error:
        raise SpecError(f"{module_name} cannot be imported. {type(error).__name__}: {error}") from None
    if not functions:
        raise SpecError(
            f"{module_name} defines no jax.custom_vjp, jax.custom_jvp or other custom rule at its top level."
        )

    # Loading a spec puts its own directory and the working directory on sys.path.
    search_path = None
    if import_root is not None and import_root.resolve() not in (output_path.resolve().parent, Path.cwd()):
        search_path = os.path.relpath(import_root, output_path.parent)
    recorded = {name: describe_recorded_inputs(usages[name]) for name in functions if name in usages}
    source = _format_spec(module_name, functions, search_path, recorded)
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with output_path.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise SpecError(f"{output_path} cannot be written: {error.strerror}.") from None
    run_command = f"opcheck run {shlex.quote(str(output_path))}"
    return f"Wrote {output_path}, with {', '.join(functions)}. Check it with: {run_command}"


def _resolve_target(target: str) -> tuple[str, Path | None]:
    """Return the module name and, if `target` is a file, the directory to import it from."""
    module_name, import_root = target, None
    if target.endswith(".py"):
        if not Path(target).is_file():
            raise SpecError(f"There is no file {target}.")
        path = Path(target).resolve()
        root = find_import_root(path)
        module_name = ".".join(path.with_suffix("").relative_to(root).parts).removesuffix(".__init__")
        import_root = Path(os.path.relpath(root))
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in module_name.split(".")):
        raise SpecError(f"{module_name!r} is not a name that Python can import. Give a module's name or its .py file.")
    return module_name, import_root


def _is_custom_derivative(value: Any) -> bool:
    type_name = type(value).__name__
    is_wrapper = type(value).__module__.startswith(("equinox.", "flax.")) and type_name in _LIBRARY_RULE_TYPES
    return is_wrapper or isinstance(value, jax.custom_vjp | jax.custom_jvp)


def _is_hijax_rule(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, HiPrim) and bool(list_rule_functions(object.__new__(value)))


def _has_custom_derivative(value: Any) -> bool:
    """Whether `value` is a custom derivative, possibly under wrappers such as `jax.jit`."""
    if not callable(value) or isinstance(value, Op | type):
        return _is_hijax_rule(value)
    return _is_custom_derivative(inspect.unwrap(value, stop=_is_custom_derivative))


def _find_primal(function: Any) -> Any:
    """Return the user's function, where a wrapper has hidden its signature and its module."""
    if _is_hijax_rule(function):
        return functools.partial(function.expand, None)
    if type(function).__name__.startswith("filter_"):
        return find_user_function(getattr(function.fn, "fun", function.fn)) or function
    is_custom_gradient = isinstance(function, jax.custom_vjp) and function.__module__.startswith("jax.")
    return (is_custom_gradient and find_user_function(function.fun)) or function


def _get_module_name(function: Any) -> str:
    return str(getattr(function if isinstance(function, type) else _find_primal(function), "__module__", ""))


def _find_custom_derivatives(module: ModuleType) -> dict[str, Any]:
    """Return the custom derivatives that `module` or its submodules define, or else those that it imports."""
    functions = {name: value for name, value in resolve_variables(module).items() if _has_custom_derivative(value)}
    own_functions = {
        name: function for name, function in functions.items() if _get_module_name(function).startswith(module.__name__)
    }
    return own_functions or functions


def _format_spec(
    module_name: str, functions: dict[str, Any], search_path: str | None, recorded: dict[str, RecordedInputs]
) -> str:
    is_shadowed = module_name.partition(".")[0] in (*functions, "jax", "opcheck", *_CONSTRUCTOR_NAMES)
    alias = "module" if is_shadowed else module_name
    declarations = "\n".join(
        _format_declaration(name, f"{alias}.{name}", function, recorded.get(name, {}))
        for name, function in functions.items()
    )

    lines = [f'"""The custom rules of {module_name}. Give each input its actual shapes and bounds."""', ""]
    if search_path is not None:
        lines += ["import sys", "from pathlib import Path", ""]
        lines += [f"sys.path.append(str(Path(__file__).parent / {search_path!r}))", ""]
    lines.append(f"import {module_name}" if alias == module_name else f"import {module_name} as {alias}")
    lines += ["", *["import jax"] * ("jax.typeof" in declarations), "import opcheck"]
    if used_constructors := [name for name in _CONSTRUCTOR_NAMES if f"{name}(" in declarations]:
        lines.append(f"from opcheck import {', '.join(used_constructors)}")
    return "\n".join([*lines, "", declarations])


def _has_readable_annotations(function: Any) -> bool:
    try:
        Op(function)
    except SpecError:
        return False
    return True


def _has_undefined_annotation(function: Any) -> bool:
    try:
        inspect.get_annotations(inspect.unwrap(function))
    except NameError:
        return True
    return False


def _format_declaration(variable: str, expression: str, function: Any, recorded: RecordedInputs) -> str:
    """Return the statement that assigns to `variable` an op for `function`, which the spec names by `expression`."""
    primal = _find_primal(function)
    if primal is function and not recorded and _has_readable_annotations(function):
        return f"{variable} = opcheck.op({expression})\n"

    parameters = list(get_signature(primal).parameters.values())
    static_indices = getattr(function, "nondiff_argnums", ())
    static_names = {parameters[index].name for index in static_indices if index < len(parameters)}
    required_names = [
        parameter.name
        for parameter in parameters
        if (parameter.default is Parameter.empty or parameter.name in recorded)
        and parameter.kind != Parameter.VAR_KEYWORD
    ]
    comment = xfail_option = ""
    is_hijax = _is_hijax_rule(function)
    call_function = (lambda *args: function(*map(jax.typeof, args))(*args)) if is_hijax else function
    if recorded.keys() >= set(required_names):
        descriptions: Sequence[str] | None = [recorded[name] for name in required_names]
    else:
        descriptions = _guess_descriptions(call_function, required_names, static_names)
    if not descriptions:
        descriptions = ["static(None)" if name in static_names else 'floats("n")' for name in required_names]
        comment = "# No guess at these inputs could be traced. Describe them, and remove xfail and raises.\n"
        if _has_undefined_annotation(function):
            comment += _UNDEFINED_ANNOTATION_COMMENT
        xfail_option = ', xfail="its inputs are not described yet", raises=opcheck.Finding'

    input_names = [f"{name}_" if name in RESERVED_NAMES else name for name in required_names]
    if is_hijax:
        expression += f"({', '.join(f'jax.typeof({name})' for name in input_names)})"
    # Equinox differentiates only the first argument of such a function.
    wrt_option = f', wrt=["{input_names[0]}"]' if type(function).__name__ == "filter_custom_vjp" else ""
    if input_names != required_names or primal is not function:
        arguments = ", ".join(input_names)
        expression = f"lambda {arguments}: {expression}({arguments})"
    inputs = ", ".join(f'"{name}": {description}' for name, description in zip(input_names, descriptions))
    return f"{comment}{variable} = opcheck.op({expression}, inputs={{{inputs}}}{wrt_option}{xfail_option})\n"


def _guess_descriptions(function: Any, names: Sequence[str], static_names: set[str]) -> Sequence[str] | None:
    """Return the source text of the most likely descriptions with which `function` can be traced."""
    candidates = [list(_STATIC_CANDIDATES if name in static_names else _ARRAY_CANDIDATES) for name in names]

    def compute_rank(descriptions: Sequence[str]) -> int:
        return sum(options.index(description) for options, description in zip(candidates, descriptions))

    combinations = itertools.islice(itertools.product(*candidates), _MAX_RANKED_COMBINATIONS)
    for descriptions in sorted(combinations, key=compute_rank)[:_MAX_TRACED_COMBINATIONS]:
        if _is_traceable(function, descriptions):
            return descriptions
    return None


def _is_traceable(function: Any, descriptions: Sequence[str]) -> bool:
    def call_function(*arrays: Any) -> Any:
        remaining_arrays = iter(arrays)
        arguments = [
            next(remaining_arrays) if description in _ARRAY_CANDIDATES else _STATIC_CANDIDATES[description]
            for description in descriptions
        ]
        return function(*arguments)

    array_types = [_ARRAY_CANDIDATES[description] for description in descriptions if description in _ARRAY_CANDIDATES]
    try:
        jax.eval_shape(call_function, *array_types)
    except Exception:  # The user's function can reject an argument with any exception.
        return False
    return True
