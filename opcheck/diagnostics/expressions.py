"""Writing values as Python expressions that use only the names of one module."""

import builtins
import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np

from opcheck.array_text import format_array_literal
from opcheck.array_types import is_array, is_key
from opcheck.spec.inputs import Drawn


class NoExpressionError(Exception):
    """A value has no literal, no known constructor and no name in the namespace."""


class ExpressionFormatter:
    """`namespace` holds the global variables of the module in which the expressions are to be evaluated."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        # `_` and `__loader__` are not stable names for their values.
        self._variables = {name: value for name, value in namespace.items() if name != "_" and name[:2] != "__"}
        self._modules = {name: value for name, value in self._variables.items() if isinstance(value, ModuleType)}

    def format_value(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{self._format_name(type(value))}[{value.name!r}]"
        if type(value) in (NoneType, EllipsisType, bool, int, str, bytes, range):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if type(value) is complex:
            return f"complex({self._format_arguments([value.real, value.imag])})"
        if isinstance(value, Drawn):
            return f"{self._format_module('opcheck')}.drawn({self.format_value(value.array)})"
        if isinstance(value, np.dtype):
            module = self.find_module("numpy") or self.find_module("jax.numpy") or self._format_module("numpy")
            return f"{module}.dtype({value.name!r})"
        if is_array(value):
            return self._format_array(value)
        return self._format_container(value) or self._format_instance(value) or self._format_name(value)

    def find_module(self, module_name: str) -> str | None:
        """Return an expression such as `jnp` or `jax.numpy`, if the module or a parent package is imported."""
        for name, module in self._modules.items():
            if module.__name__ == module_name:
                return name
        package_name, _, attribute = module_name.rpartition(".")
        package = package_name and self.find_module(package_name)
        return f"{package}.{attribute}" if package else None

    def _format_module(self, module_name: str) -> str:
        package_name, dot, attribute = module_name.partition(".")
        return self.find_module(module_name) or f"__import__({package_name!r}){dot}{attribute}"

    def _format_array(self, array: Any) -> str:
        if is_key(array):
            data = self.format_value(jax.random.key_data(array))
            impl = str(jax.random.key_impl(array))
            return f"{self._format_module('jax.random')}.wrap_key_data({data}, impl={impl!r})"
        module = self._format_module("jax.numpy" if isinstance(array, jax.Array) else "numpy")
        if isinstance(array, np.ndarray) and array.itemsize <= 4:  # JAX keeps these dtypes, with or without x64.
            module = self.find_module("numpy") or self.find_module("jax.numpy") or module
        literal = format_array_literal(np.asarray(array), module)
        return f"{literal}[()]" if isinstance(array, np.generic) else literal

    def _format_container(self, value: Any) -> str | None:
        if type(value) is tuple:
            return f"({self._format_arguments(value)}{',' if len(value) == 1 else ''})"
        if type(value) is list:
            return f"[{self._format_arguments(value)}]"
        if type(value) is dict:
            items = (f"{self.format_value(key)}: {self.format_value(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        if type(value) in (set, frozenset):
            return f"{type(value).__name__}([{', '.join(sorted(map(self.format_value, value)))}])"
        return None

    def _format_instance(self, value: Any) -> str | None:
        """Return a call of the constructor, if its arguments can be read from `value`."""
        args: Iterable[Any] = ()
        kwargs = {}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            kwargs = dict(zip(value._fields, value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            kwargs = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        elif isinstance(value, Mapping):
            args = [dict(value)]
        elif isinstance(value, slice):
            args = [value.start, value.stop, value.step]
        elif isinstance(value, functools.partial):
            args, kwargs = [value.func, *value.args], value.keywords
        else:
            return None
        return f"{self._format_name(type(value))}({self._format_arguments(args, **kwargs)})"

    def _format_arguments(self, args: Iterable[Any], /, **kwargs: Any) -> str:
        keyword_texts = [f"{name}={self.format_value(value)}" for name, value in kwargs.items()]
        return ", ".join([*map(self.format_value, args), *keyword_texts])

    def _format_name(self, value: Any) -> str:
        # A ufunc has only a `__name__`.
        qualified_name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
        for expression, candidate in self._list_candidates(qualified_name):
            if candidate is value:
                return expression
        raise NoExpressionError(f"No variable refers to this {type(value).__name__}.")

    def _list_candidates(self, qualified_name: str) -> Iterator[tuple[str, Any]]:
        """Yield expressions with their values: each variable, then `qualified_name` in each module that is in scope."""
        yield from self._variables.items()
        scopes = {"": vars(builtins) | self._variables}
        for name, module in self._modules.items():
            scopes[f"{name}."] = vars(module)
        for name, module in self._modules.items():
            for attribute, submodule in vars(module).items():
                if isinstance(submodule, ModuleType) and submodule.__name__ == f"{module.__name__}.{attribute}":
                    scopes[f"{name}.{attribute}."] = vars(submodule)
        first_name, *attributes = qualified_name.split(".")
        for prefix, scope in scopes.items():
            candidate = scope.get(first_name)
            for attribute in attributes:
                candidate = getattr(candidate, attribute, None)
            yield prefix + qualified_name, candidate
