"""What a rule captures besides its arguments: the static values that configure it, and tracers."""

import enum
import functools
import types
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.array_types import is_array, is_key
from opcheck.ir.compat_marker import is_live_tracer

_MAX_OBJECT_COUNT = 2000  # A closure can reach most of the heap, and an eager program is scanned at each call.
_MAX_COMPARED_SIZE = 16  # A larger array is data, not configuration, so only its type is compared.
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.dtype, enum.Enum, range, slice)
_OPAQUE_TYPES = (type, types.ModuleType, jax.core.Tracer)


def scan_captured_values(root: Any) -> tuple[Hashable, list[Any]]:
    """Return a key that is equal for equally configured functions, and the tracers that `root` refers to."""
    objects = [root]
    seen_ids = set()
    descriptions, tracers = [], []
    for value in objects:  # Breadth first, so that the limit drops the most distant objects.
        if isinstance(value, _SCALAR_TYPES):
            descriptions.append(repr(value))
        elif id(value) not in seen_ids:
            seen_ids.add(id(value))
            descriptions.append(_describe_object(value))
            if is_live_tracer(value):
                tracers.append(value)
            elif len(objects) < _MAX_OBJECT_COUNT:
                objects += list_references(value)[:_MAX_OBJECT_COUNT]
    return tuple(descriptions), tracers


def list_references(value: Any) -> list[Any]:
    """Return the objects that `value` holds. A function holds its closure and defaults, but not its globals."""
    if isinstance(value, _OPAQUE_TYPES) or is_array(value):
        return []
    match value:
        case types.FunctionType():
            return [*_iterate_cell_contents(value), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case tuple() | list():
            return list(value[:_MAX_OBJECT_COUNT])
        case dict() | frozendict():
            return [*value, *value.values()]
        case core.Jaxpr():
            return list(value.consts)
    state = object.__getstate__(value) if hasattr(type(value), "__slots__") else getattr(value, "__dict__", None)
    return list(state.values()) if isinstance(state, dict) else [state]


def _iterate_cell_contents(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield cell.cell_contents


def _describe_object(value: Any) -> Any:
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, type | types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    if isinstance(value, core.Jaxpr):
        return tuple(eqn.primitive.name for eqn in value.eqns)
    if not is_array(value):
        return type(value)
    is_concrete = isinstance(value, np.ndarray | np.generic) or _is_readable_device_array(value)
    content = np.asarray(value).tobytes() if is_concrete and value.size <= _MAX_COMPARED_SIZE else None
    return value.shape, value.dtype, content


def _is_readable_device_array(value: Any) -> bool:
    return not (isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) or is_key(value) or value.is_deleted())
