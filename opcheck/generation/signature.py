"""`Signature` holds everything that is fixed when an op is compiled. `Points` holds values for its arrays."""

import hashlib
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.generation.static_keys import compute_static_key, compute_treedef_key
from opcheck.settings import SpecError
from opcheck.spec.binding import Binding
from opcheck.spec.inputs import Array

# In the inputs of one point, and in its outputs. Most checks keep float64 copies on the host. A larger point stays on
# the device, where fewer checks run.
MAX_HOST_ELEMENTS = 2**25
_MAX_PRINTED_INPUTS = 6  # A model can have hundreds, and a signature is printed on one line.


@dataclass(frozen=True)
class Leaf:
    """One input array. Its shape, dtype and bounds are those of the generated array, before `via` is applied."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    wrt: bool = False  # Whether derivatives with respect to it are checked.
    low: float = -math.inf
    high: float = math.inf
    typical_scale: float = 1.0  # The typical distance between two values, which scales finite-difference steps.
    description: Array | None = None
    via: Any = None
    key_impl: Any = None  # The PRNG implementation of a random key, which is stored as its uint32 key data.
    sharding: Any = None  # The `PartitionSpec` of the argument, which is the array after `via`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return is_inexact(self.dtype)

    @property
    def special_values(self) -> tuple[Any, ...]:
        """The values of `also=`, which may lie outside the bounds."""
        return self.description.also if self.description else ()

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        return text if self.sharding is None else f"{text} {self.sharding}"


@dataclass(frozen=True, eq=False)
class Constant:
    """One pytree leaf of the inputs that is a static value, not an array."""

    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class Signature:
    binding: Binding
    tree: Any  # The treedef of the tuple of inputs, with the static fields of its nodes.
    slots: tuple[Leaf | Constant, ...]  # One for each leaf of `tree`.
    sizes: Mapping[str, Any] = field(default_factory=dict)  # By dimension name.
    choice: Mapping[str, Any] | None = None  # The value of each variable, if it was generated from descriptions.
    mesh: Any = None  # That of a sharded example. It takes precedence over the op's.

    def __post_init__(self) -> None:
        if not self.leaves:
            raise SpecError("An op needs at least one array among its inputs.")

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [slot for slot in self.slots if isinstance(slot, Leaf)]

    @property
    def names(self) -> list[str]:
        return [leaf.name for leaf in self.leaves]

    @cached_property
    def wrt(self) -> list[int]:
        """The indices in `leaves` of the non-empty arrays that are differentiated."""
        return [i for i, leaf in enumerate(self.leaves) if leaf.wrt and leaf.size]

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @cached_property
    def variant(self) -> Hashable:
        """The part of `key` that does not depend on shapes: the structure, static values, dtypes and shardings."""
        variant = compute_treedef_key(self.tree), tuple(map(_compute_slot_key, self.slots))
        # Saved failures hold a digest of `key`, so it has no entry for a mesh that does not exist.
        return variant if self.mesh is None else (*variant, self.mesh, *(leaf.sharding for leaf in self.leaves))

    @cached_property
    def key(self) -> Hashable:
        """Equal for two signatures only if they can share compiled programs. Valid only within one process."""
        return self.variant, tuple((leaf.shape, leaf.via is None) for leaf in self.leaves)

    @cached_property
    def digest(self) -> int:
        """Seeds the points of this signature. Unlike `key`, it is equal in every process, and need not be unique."""
        text = repr(list(map(_describe_slot, self.slots)))
        return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])

    def build_arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return the op's arguments, in the order of `binding`, given one array for each of `leaves`."""
        remaining = iter(arrays)

        def get_slot_value(slot: Leaf | Constant) -> Any:
            if isinstance(slot, Constant):
                return slot.value
            array = next(remaining)
            return jax.random.wrap_key_data(array, impl=slot.key_impl) if slot.key_impl else array

        return jax.tree.unflatten(self.tree, [get_slot_value(slot) for slot in self.slots])

    def __str__(self) -> str:
        parts = [f"{leaf.name}: {leaf}" for leaf in self.leaves]
        for slot in self.slots:
            if isinstance(slot, Constant) and slot.name.isidentifier():  # Whole arguments only, not nested leaves.
                parts.append(f"{slot.name}={slot.value!r}")
        text = ", ".join(parts[:_MAX_PRINTED_INPUTS])
        omitted_count = len(parts) - _MAX_PRINTED_INPUTS
        return f"{text} and {omitted_count} more" if omitted_count > 0 else text


@dataclass(frozen=True, eq=False)
class Points:
    """One array for each leaf of `signature`, before `via` is applied. Axis 0 indexes points."""

    signature: Signature
    parameters: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.parameters[0])

    def __getitem__(self, rows: Any) -> Points:
        return Points(self.signature, [array[rows] for array in self.parameters])

    def __add__(self, other: Points) -> Points:
        return Points(self.signature, [np.concatenate(pair) for pair in zip(self.parameters, other.parameters)])


@dataclass(frozen=True, eq=False)
class IndexedPoints(Points):
    """Points that keep one index each, so that the rows that remain after filtering can be identified."""

    indices: np.ndarray

    def __getitem__(self, rows: Any) -> IndexedPoints:
        return IndexedPoints(self.signature, [array[rows] for array in self.parameters], self.indices[rows])

    def drop_indices(self) -> Points:
        return Points(self.signature, self.parameters)


def fits_host(element_count: float) -> bool:
    return element_count <= MAX_HOST_ELEMENTS


def describe_host_limit() -> str:
    return f"over {MAX_HOST_ELEMENTS:,} input or output elements"


def _describe_slot(slot: Leaf | Constant) -> Any:
    if isinstance(slot, Leaf):
        return slot.name, slot.shape, slot.dtype.name, float(slot.low), float(slot.high)
    # The `repr` of any other type may hold an address, mutable state, or a set in hash order.
    return slot.value if type(slot.value) in (NoneType, bool, int, float, str) else type(slot.value).__name__


def _compute_slot_key(slot: Leaf | Constant) -> Hashable:
    if isinstance(slot, Constant):
        return compute_static_key(slot.value)
    return slot.name, slot.dtype, slot.wrt, slot.key_impl


def list_named_leaves(binding: Binding, arguments: Sequence[Any]) -> list[tuple[int, str, Any]]:
    """Return `(argument position, name, leaf)` for each leaf of `arguments`, with names such as `params['w']`.

    The names are unique. If a custom pytree repeats a key path, the repetitions end in `#2`, `#3` and so on.
    """
    entries: dict[str, tuple[int, str, Any]] = {}
    for position, (argument_name, argument) in enumerate(zip(binding.names, arguments)):
        for path, leaf in jax.tree.leaves_with_path(argument):
            name = base_name = argument_name + jax.tree_util.keystr(path)
            occurrence = 1
            while name in entries:
                occurrence += 1
                name = f"{base_name}#{occurrence}"
            entries[name] = position, name, leaf
    return list(entries.values())


def strip_occurrence_suffix(name: str) -> str:
    """Remove the suffix that makes a repeated key path unique."""
    return re.sub(r"#\d+$", "", name)


def is_differentiated(binding: Binding, position: int, dtype: Any, wrt: Sequence[str] | None) -> bool:
    return is_inexact(dtype) and position < binding.positional_count and (wrt is None or binding.names[position] in wrt)


def compute_typical_scale(low: float, high: float) -> float:
    """Return the typical scale of values in `[low, high]`: 1, unless the interval is narrow or far from zero."""
    distance_from_zero = abs(min(max(0.0, low), high))
    max_scale = (high - low) / 2.5
    return min(max(1.0, distance_from_zero), max_scale) or 1.0
