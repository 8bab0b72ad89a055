"""Hashable keys that are equal only if two static values are interchangeable.

Neither `repr` nor `==` is enough. A `repr` can omit fields or truncate an array. `==` equates 1, 1.0 and True, and 0.0
and -0.0, although they trace to different programs; it also skips `compare=False` fields and is elementwise on arrays.
Comparing by `id` alone would give each draw of a strategy its own signature, and so its own compiles.
"""

import functools
import hashlib
import re
from collections.abc import Hashable, Iterator
from types import MethodType, NoneType
from typing import Any

import numpy as np

_REDUCE_PROTOCOL = 4  # The protocol that `copy.copy` uses.


class _Identity:
    """Compares `value` by `id`. It holds `value`, so that the id is not reused while the key exists."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        # Without addresses, so that a digest of the key is the same in the next process.
        return re.sub(r" at 0x[0-9a-f]+", "", repr(self.value))


def compute_static_key(value: Any, ancestor_ids: frozenset[int] = frozenset()) -> Hashable:
    """Key `value` by its type and its complete state if it has value semantics, and by its identity otherwise.

    `ancestor_ids` holds the ids of the objects that contain `value`, to stop at a reference cycle.
    """
    value_type: Any = type(value)
    if value_type in (NoneType, bool, int, str) or (isinstance(value, np.dtype) and value.isbuiltin):
        return value_type, value
    if value_type in (float, complex):
        return value_type, repr(value)  # This is exact, separates 0.0 from -0.0, and equates NaNs.
    if value_type is bytes:
        return value_type, hashlib.sha256(value).digest()  # It may be the data of a large array.
    state = None if id(value) in ancestor_ids else _extract_state(value)
    if state is None:
        return _Identity(value)
    ancestor_ids |= {id(value)}
    return value_type, tuple(compute_static_key(item, ancestor_ids) for item in state)


def compute_treedef_key(treedef: Any) -> Hashable:
    """Key the structure and static fields of a pytree. JAX compares static fields with `==` and does not hash them."""
    return compute_static_key(treedef.node_data()), tuple(map(compute_treedef_key, treedef.children()))


def _extract_state(value: Any) -> list[Any] | None:
    """Return the objects that determine `value`, or None if only its identity does."""
    if type(value) in (tuple, list):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, MethodType):  # `__reduce_ex__` would give only the name of the function.
        return [value.__func__, value.__self__]
    has_value_semantics = type(value).__eq__ is not object.__eq__ or isinstance(value, functools.partial)
    if isinstance(value, type) or not has_value_semantics:
        return None
    try:
        # The copy protocol covers dataclasses, named tuples, sets, arrays and extension types alike.
        state = value.__reduce_ex__(_REDUCE_PROTOCOL)
    except Exception:  # A type that cannot be copied may raise any exception.
        return None
    if isinstance(state, str):  # The name of a global singleton.
        return None
    return [list(item) if isinstance(item, Iterator) else item for item in state]
