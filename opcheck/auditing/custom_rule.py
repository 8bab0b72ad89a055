"""Naming a custom rule, and finding its source behind the wrappers of JAX, Equinox and Flax."""

import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax.experimental.hijax import HiPrim

from opcheck import wording
from opcheck.auditing.closures import list_references
from opcheck.authorship import is_framework_file, is_library_file, is_opcheck_file
from opcheck.ir import compat_interception

_SOLVER_FILES = ("jax/_src/lax/control_flow/solves.py", "jax/_src/traceback_util.py")
# These define a rule that calls a function of the user's.
_WRAPPER_FILES = (
    "jax/_src/custom_derivatives.py",
    "jax/_src/hijax.py",
    "equinox/_ad.py",
    "flax/core/lift.py",
    "flax/linen/transforms.py",
    "flax/nnx/extract.py",
    "flax/nnx/transforms/autodiff.py",
)
_MAX_WRAPPER_OBJECTS = 200  # Flax's Linen, the deepest, needs about 30.


@dataclass(frozen=True)
class CustomRule:
    """The name and source location of a function that has a custom rule."""

    name: str
    file: str
    line: int
    # Where the derivative is computed. One function may be given several rules.
    derivative_code: types.CodeType | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return f"{self.name} ({wording.format_source_location(self.file, self.line)})" if self.file else self.name


def identify_rule(custom_function: Any) -> CustomRule | None:
    """Return None if `custom_function` has no rule, or is a part of opcheck's or JAX's machinery for rules."""
    rule_functions = compat_interception.list_rule_functions(custom_function)
    derivative = rule_functions and find_user_function(rule_functions[0])
    primal = find_user_function(compat_interception.get_primal(custom_function)) or derivative
    if not derivative or not primal or is_opcheck_file(derivative.__code__.co_filename):
        return None
    location, derivative_location = _get_location(primal), _get_location(derivative)
    if compat_interception.is_custom_root(custom_function):  # It holds only traces of the user's functions.
        code = find_calling_frame(lambda file: not (is_opcheck_file(file) or file.endswith(_SOLVER_FILES))).f_code
        return CustomRule(code.co_name, code.co_filename, code.co_firstlineno)
    if isinstance(custom_function, HiPrim):
        is_builtin = is_framework_file(location[0])
        return None if is_builtin else CustomRule(type(custom_function).__name__, *location, derivative.__code__)

    has_library_primal = is_library_file(location[0]) and location[0] != derivative_location[0]
    name = primal.__name__
    if has_library_primal or name == "<lambda>":
        variables = list(derivative.__globals__.items())
        name = next((variable for variable, value in variables if value is custom_function), name)
    return CustomRule(name, *(derivative_location if has_library_primal else location), derivative.__code__)


def find_user_function(function: Any) -> types.FunctionType | None:
    """Return the Python function that `function` wraps. A wrapper that holds none is its own result."""
    candidates, wrappers = [function], []
    for candidate in candidates:
        if isinstance(candidate, compat_interception.RULE_TYPES) and candidate is not function:
            continue  # A rule refers to the function that it belongs to.
        if callable(candidate) and not isinstance(candidate, type):
            candidate = inspect.unwrap(candidate)
        if not isinstance(candidate, types.FunctionType):
            references = _list_wrapped_objects(candidate)
        elif candidate.__code__.co_filename.endswith(_WRAPPER_FILES):
            wrappers.append(candidate)
            references = _list_called_objects(candidate)
        else:
            return candidate
        if len(candidates) < _MAX_WRAPPER_OBJECTS:
            candidates += references
    return next(iter(wrappers), None)


def find_stateful_wrapper_call() -> tuple[Any, tuple[Any, ...]] | None:
    """Return the `nnx.custom_vjp` that is calling, with its arguments. Its JAX function works only during that call."""
    frame = find_calling_frame(lambda file: not is_opcheck_file(file))
    is_wrapper = frame.f_code.co_qualname == "CustomVjp.__call__" and frame.f_code.co_filename.endswith(_WRAPPER_FILES)
    return (frame.f_locals["self"], frame.f_locals["args"]) if is_wrapper else None


def is_called_by_own_rule(custom_function: Any) -> bool:
    """A rule usually calls its function for the primal output, on values that the outer call has recorded."""
    frame = find_calling_frame(lambda file: not is_opcheck_file(file))
    rule_codes = [
        getattr(function, "__code__", None) for function in compat_interception.list_rule_functions(custom_function)
    ]
    return any(code is frame.f_code for code in rule_codes)


def find_calling_frame(is_selected: Callable[[str], bool]) -> types.FrameType:
    """Return the innermost frame whose file is selected, or else the outermost frame."""
    frame = sys._getframe(1)
    while frame.f_back and not is_selected(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _list_called_objects(wrapper: types.FunctionType) -> list[Any]:
    """Of an object in the closure, take only the attributes that `wrapper` names, such as `self.fn_bwd`."""
    called_objects = []
    for value in list_references(wrapper):
        attributes = {} if inspect.isfunction(value) else getattr(value, "__dict__", {})
        called_objects += [attributes[name] for name in wrapper.__code__.co_names if name in attributes] or [value]
    return called_objects


def _list_wrapped_objects(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if not callable(value) or isinstance(value, type):
        return []
    method = type(value).__call__
    method_file = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_filename", None)
    is_wrapper = method_file is None or is_framework_file(method_file) or method_file.endswith(_WRAPPER_FILES)
    return list_references(value) if is_wrapper else [method]


def _get_location(function: types.FunctionType) -> tuple[str, int]:
    return function.__code__.co_filename, function.__code__.co_firstlineno
