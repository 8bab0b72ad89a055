"""The signatures that an op's descriptions allow. A choice of a value for every variable identifies one."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from opcheck.generation.signature import (
    Constant,
    Leaf,
    Signature,
    compute_typical_scale,
    fits_host,
    is_differentiated,
    list_named_leaves,
)
from opcheck.settings import SpecError
from opcheck.spec import shapes
from opcheck.spec.alternatives import OneOf
from opcheck.spec.inputs import Array, Static
from opcheck.spec.op import Op
from opcheck.spec.sharding import MAX_DEVICE_COUNT, ShardedAxis, generate_divisible_sizes, list_sharded_axes

type Choice = dict[str, Any]
type Conditions = tuple[tuple[str, int], ...]  # The index that each enclosing union's switch must have.

SMALL_SIZES = range(1, 9)
TILE_EDGES = (17, 33, 129)  # One more than the block sizes 16, 32 and 128 that kernels use.
_DEFAULT_SIZES = (*SMALL_SIZES, *TILE_EDGES)
_DEFAULT_BATCH_SIZES = (1, 2, 3)
_BATCH_SHAPES = ((), (1,), (2,), (3,), (1, 2), (2, 3))  # Each entry is a 1-based index into the batch sizes.
_KEY_IMPL = "threefry2x32"
_KEY_DATA_SHAPE = (2,)


@dataclass(frozen=True)
class _StaticNode:
    choices: tuple[Any, ...]
    switch: str


@dataclass(frozen=True)
class _ArrayNode:
    description: Array
    shape: shapes.Shape  # The description's shape, with a unique dimension for each anonymous axis.
    dtype_switch: str
    broadcast_switches: Mapping[int, str]  # By axis index.
    sharded_axes: Sequence[ShardedAxis]

    def resolve_shape(self, choice: Choice) -> tuple[int, ...]:
        broadcast_indices = [index for index, switch in self.broadcast_switches.items() if choice[switch]]
        return shapes.resolve_shape(self.shape, choice, broadcast_indices)


@dataclass(frozen=True)
class _UnionNode:
    alternatives: tuple[Any, ...]  # Pytrees of nodes.
    switch: str


class Space:
    """`options` lists the values of each variable, simplest first. `dims` are the sizes, and `switches` the rest.

    Saved failures store the names of the variables, so these are part of the saved-input format:

        n          the size of the dimension n, or the shape of `*n`
        _3_1       the size of the anonymous axis 1 of leaf 3
        =mode      the index of the static value of `mode`
        :float32   the index into a list of dtypes, shared by all inputs that have this list
        #x.0       whether axis 0 of `x` is broadcast
        |x         the index of the alternative of `x`. Inside alternative 1, `x` is named `x|1`
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.binding = op.bind_inputs(len(op.input_descriptions))
        self.dims: dict[str, Sequence[int]] = {}
        self.switches: dict[str, Sequence[Any]] = {}
        self.conditions: dict[str, list[Conditions]] = {}  # For each variable, those of each input that uses it.
        self._static_choices: dict[str, tuple[Any, ...]] = {}  # By switch.
        self._sharded_axes: list[ShardedAxis] = []
        self._leaf_indices = itertools.count()
        descriptions = op.input_descriptions
        self._nodes = tuple(self._add_variables(name, descriptions[name], ()) for name in self.binding.names)
        if ambiguous_names := self.dims.keys() & self.switches.keys():
            raise SpecError(f"{min(ambiguous_names)!r} names both one axis and a *group of axes. Rename one of them.")
        # Flattened once, since the search for signatures counts the elements of thousands of choices.
        self._leaves = jax.tree.leaves(self._nodes)
        self._select_divisible_sizes()
        self.options = {**self.dims, **self.switches}
        self.simplest = {name: options[0] for name, options in self.options.items()}
        # The variables that set the length of an axis: `dims`, and the shape of each `*batch`.
        self.size_names = [name for name in self.options if name.isidentifier()]

    @cached_property
    def typical(self) -> Choice:
        """The choice with small, distinct sizes above 1, and the highest rank for each `*batch`."""
        sizes = {name: round_up_size(options, 3 + i % 6) for i, (name, options) in enumerate(self.dims.items())}
        batch_names = [name for name in self.size_names if name in self.switches]
        batch_shapes = {name: max(reversed(self.switches[name]), key=len) for name in batch_names}
        return self.simplest | batch_shapes | sizes

    @cached_property
    def smallest_above_one(self) -> Choice:
        """The smallest size above 1 of each of `size_names` that has one."""
        sizes = {name: next(filter(is_above_one, self.options[name]), None) for name in self.size_names}
        return {name: size for name, size in sizes.items() if size is not None}

    def count_elements(self, choice: Choice) -> float:
        """Return the number of input elements. Infinite if `choice` is infeasible, as when `n-2` is negative."""
        arrays = _list_selected_arrays(self._leaves, choice)
        try:
            array_shapes = [array.resolve_shape(choice) for array in arrays]
        except ZeroDivisionError:
            return math.inf
        index_ranges = [array.description.compute_bounds(choice) for array in arrays if array.description.below]
        has_negative_size = any(size < 0 for shape in array_shapes for size in shape)
        has_empty_range = any(low > high for low, high in index_ranges)
        has_equal_shards = all(axis.is_divisible(choice) for array in arrays for axis in array.sharded_axes)
        if not arrays or has_negative_size or has_empty_range or not has_equal_shards:
            return math.inf
        return sum(map(math.prod, array_shapes))

    def is_feasible(self, choice: Choice) -> bool:
        return self.count_elements(choice) < math.inf

    def is_within_limit(self, choice: Choice) -> bool:
        """Whether `choice` is feasible, and its inputs are small enough to be generated on the host."""
        return fits_host(self.count_elements(choice))

    def is_valid_choice(self, choice: Mapping[str, Any]) -> bool:
        if choice.keys() != self.options.keys():
            return False
        return all(choice[name] in self.options[name] for name in choice) and self.is_feasible(dict(choice))

    def is_active(self, switch: str, choice: Choice) -> bool:
        """Whether `switch` affects the signature. It does not if only unselected alternatives use it."""
        return any(
            all(choice[union_switch] == index for union_switch, index in conditions)
            for conditions in self.conditions[switch]
        )

    def describe_option(self, switch: str, index: int) -> str:
        """Name the static value, dtype or alternative that `switch` selects at `index`."""
        name = switch[1:]
        if switch in self._static_choices:
            return f"The static value {name}={self._static_choices[switch][index]!r:.60}"
        if switch.startswith(":"):
            return f"The dtype {name.split(',')[index]}"
        return f"Alternative {index} of {name}"

    def build_signature(self, choice: Choice) -> Signature:
        nodes = _select_alternatives(self._nodes, choice)
        slots = tuple(
            self._build_slot(node, name, input_index, choice)
            for input_index, name, node in list_named_leaves(self.binding, nodes)
        )
        sizes = {name: size for name, size in choice.items() if name.isidentifier()}
        return Signature(self.binding, jax.tree.structure(nodes), slots, sizes, choice)

    def _build_slot(
        self, node: _StaticNode | _ArrayNode, name: str, input_index: int, choice: Choice
    ) -> Leaf | Constant:
        if isinstance(node, _StaticNode):
            return Constant(name, node.choices[choice[node.switch]])
        description = node.description
        shape = node.resolve_shape(choice)
        if description.kind == "keys":
            return Leaf(name, shape + _KEY_DATA_SHAPE, np.dtype(np.uint32), key_impl=_KEY_IMPL)
        dtype = description.dtypes[choice[node.dtype_switch]]
        has_gradient = is_differentiated(self.binding, input_index, dtype, self.op.wrt)
        low, high = description.compute_bounds(choice)
        scale, via = compute_typical_scale(low, high), description.via
        return Leaf(name, shape, dtype, has_gradient, low, high, scale, description, via, sharding=description.sharding)

    def _add_variables(self, input_name: str, description: Any, conditions: Conditions) -> Any:
        """Register the variables of a pytree of descriptions, and return the corresponding pytree of nodes."""

        def add_leaf(path: Any, leaf: Array | Static | OneOf) -> _StaticNode | _ArrayNode | _UnionNode:
            name = input_name + jax.tree_util.keystr(path)
            leaf_index = next(self._leaf_indices)
            if isinstance(leaf, Static):
                self._static_choices[f"={name}"] = leaf.choices
                return _StaticNode(leaf.choices, self._add_switch(f"={name}", range(len(leaf.choices)), conditions))
            if isinstance(leaf, OneOf):
                return self._add_union(name, leaf, conditions)
            return self._add_array(name, leaf_index, leaf, conditions)

        return jax.tree.map_with_path(add_leaf, description)

    def _add_union(self, name: str, union: OneOf, conditions: Conditions) -> _UnionNode:
        switch = self._add_switch(f"|{name}", range(len(union.alternatives)), conditions)
        alternatives = tuple(
            self._add_variables(f"{name}|{index}", alternative, (*conditions, (switch, index)))
            for index, alternative in enumerate(union.alternatives)
        )
        return _UnionNode(alternatives, switch)

    def _add_array(self, name: str, leaf_index: int, array: Array, conditions: Conditions) -> _ArrayNode:
        dtype_switch = self._add_switch(":" + ",".join(map(str, array.dtypes)), range(len(array.dtypes)), conditions)
        axes = []
        broadcast_switches = {}
        for axis_index, axis in enumerate(array.shape):
            if axis.expression == shapes.ANONYMOUS_AXIS:
                axis = replace(axis, expression=f"_{leaf_index}_{axis_index}")
            axes.append(axis)
            if axis.is_broadcastable:
                broadcast_switches[axis_index] = self._add_switch(f"#{name}.{axis_index}", (False, True), conditions)
            if axis.is_variadic:
                self._add_switch(axis.expression, self._list_batch_shapes(axis.expression), conditions)
            else:
                for dimension_name in axis.dimension_names:
                    self._add_dimension(dimension_name, conditions)
        if array.below:
            self._add_dimension(array.below, conditions)
        sharded_axes = list_sharded_axes(array, self.op.mesh)
        self._sharded_axes += sharded_axes
        return _ArrayNode(array, tuple(axes), dtype_switch, broadcast_switches, sharded_axes)

    def _select_divisible_sizes(self) -> None:
        """Give a sharded dimension the default sizes for each shard, up to the first tile edge."""
        for name in {name for item in self._sharded_axes for name in item.axis.dimension_names} - self.op.dims.keys():
            candidates = generate_divisible_sizes(name, range(1, MAX_DEVICE_COUNT**2), self._sharded_axes)
            if not (sizes := list(itertools.islice(candidates, TILE_EDGES[0]))):
                raise SpecError(f"No size of {name} lets sharding= split every axis into equal shards.")
            self.dims[name] = sorted({*sizes[: len(SMALL_SIZES)], sizes[-1]})

    def _add_dimension(self, name: str, conditions: Conditions) -> None:
        self.dims[name] = self.op.dims.get(name, _DEFAULT_SIZES)
        self.conditions.setdefault(name, []).append(conditions)

    def _add_switch(self, name: str, options: Sequence[Any], conditions: Conditions) -> str:
        self.switches[name] = options
        self.conditions.setdefault(name, []).append(conditions)
        return name

    def _list_batch_shapes(self, name: str) -> list[tuple[int, ...]]:
        sizes = self.op.dims.get(name, _DEFAULT_BATCH_SIZES)
        batch_shapes = [tuple(sizes[min(index, len(sizes)) - 1] for index in indices) for indices in _BATCH_SHAPES]
        batch_shapes += [(size,) for size in list_required_sizes(sizes)]
        return list(dict.fromkeys(batch_shapes))


def is_above_one(size: int | tuple[int, ...]) -> bool:
    """`size` is that of a dimension, or the shape of a `*batch`."""
    return (math.prod(size) if isinstance(size, tuple) else size) > 1


def list_required_sizes(sizes: Sequence[int]) -> list[int]:
    """Return each size of a list in `dims=`. Of a range, return both ends and the largest odd size."""
    if not isinstance(sizes, range):
        return list(sizes)
    return sorted({sizes[0], sizes[-1], *(size for size in sizes[-2:] if size % 2)})


def round_up_size(options: Sequence[int], size: int) -> int:
    """Return the smallest of the sorted `options` that is at least `size`, or the largest if there is none."""
    return options[min(bisect_left(options, size), len(options) - 1)]


def list_candidate_sizes(options: Sequence[int]) -> list[int]:
    """Return the 12 smallest `options`, the 2 largest, and those at and just above each power of two."""
    indices = {*range(12), len(options) - 2, len(options) - 1}
    for exponent in range(3, 26):
        index_above = bisect_right(options, 2**exponent)
        indices |= {index_above - 1, index_above}
    return [options[index] for index in sorted(indices) if 0 <= index < len(options)]


def _select_alternatives(nodes: Any, choice: Choice) -> Any:
    """Return the pytree `nodes` with each union replaced by the alternative that `choice` selects."""

    def select_alternative(node: Any) -> Any:
        if isinstance(node, _UnionNode):
            return _select_alternatives(node.alternatives[choice[node.switch]], choice)
        return node

    return jax.tree.map(select_alternative, nodes)


def _list_selected_arrays(leaves: Sequence[Any], choice: Choice) -> list[_ArrayNode]:
    arrays = []
    for node in leaves:
        if isinstance(node, _ArrayNode):
            arrays.append(node)
        elif isinstance(node, _UnionNode):
            arrays += _list_selected_arrays(jax.tree.leaves(node.alternatives[choice[node.switch]]), choice)
    return arrays
