"""Points that the user supplies: `examples=`, and the draws of a Hypothesis strategy."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from opcheck.array_types import is_array, is_inexact, is_key
from opcheck.generation.signature import (
    Constant,
    IndexedPoints,
    Leaf,
    Points,
    Signature,
    compute_typical_scale,
    is_differentiated,
    list_named_leaves,
)
from opcheck.settings import SpecError
from opcheck.spec import shapes
from opcheck.spec.alternatives import select_alternatives
from opcheck.spec.binding import Binding
from opcheck.spec.inputs import Array, Drawn, Static
from opcheck.spec.op import Op

_MIN_UNIT_SCALE_MAGNITUDE = 1e-4  # Around a smaller example, finite-difference steps of unit scale are too coarse.


def group_examples_by_signature(op: Op, examples: Iterable[Any]) -> list[Points]:
    """Group `examples` by signature, in order of first occurrence."""
    parsed = [parse_example(op, example) for example in examples]
    return [group.drop_indices() for group in _group_points(parsed, range(len(parsed)))]


def group_declared_examples(op: Op) -> list[IndexedPoints]:
    """Group `op.examples` by signature, each with its index. The order of the groups and their rows is canonical."""
    parsed = [parse_example(op, example) for example in op.examples]
    order = sorted(range(len(parsed)), key=lambda index: _compute_sort_key(*parsed[index]))
    return _group_points(parsed, order)


def _compute_sort_key(signature: Signature, arrays: list[np.ndarray]) -> tuple[Any, ...]:
    """Order rows by a hash, since an order by value would make the first rows of a group atypical."""
    array_digests = [hashlib.sha256(array.tobytes()).digest() for array in arrays]
    return signature.size, signature.digest, repr(signature.key), array_digests


def _group_points(parsed: Sequence[tuple[Signature, list[np.ndarray]]], order: Iterable[int]) -> list[IndexedPoints]:
    indices_by_key: dict[Hashable, list[int]] = {}
    for index in order:
        indices_by_key.setdefault(parsed[index][0].key, []).append(index)

    groups = []
    for indices in indices_by_key.values():
        signature, _ = parsed[indices[0]]
        stacked = [np.stack(column) for column in zip(*(parsed[index][1] for index in indices))]
        leaves = map(_fit_leaf_to_examples, signature.leaves, stacked)
        groups.append(_replace_leaves(IndexedPoints(signature, stacked, np.array(indices)), leaves))
    return groups


def apply_observed_bounds(groups: Sequence[Points], draws: Sequence[Points]) -> list[Points]:
    """Return `groups` with each input bounded by its range in `draws`, since a strategy declares no bounds."""
    ranges: dict[str, tuple[float, float]] = {}
    for points in draws:
        for leaf, array in zip(points.signature.leaves, points.parameters):
            low, high = ranges.get(leaf.name, (np.inf, -np.inf))
            ranges[leaf.name] = _extend_range(array, low, high)

    def set_bounds(leaf: Leaf) -> Leaf:
        low, high = ranges.get(leaf.name, (0, 0))
        return replace(leaf, low=low, high=high, typical_scale=compute_typical_scale(low, high)) if low < high else leaf

    return [_replace_leaves(points, map(set_bounds, points.signature.leaves)) for points in groups]


def _replace_leaves[P: Points](points: P, leaves: Iterable[Leaf]) -> P:
    remaining = iter(leaves)
    slots = tuple(next(remaining) if isinstance(slot, Leaf) else slot for slot in points.signature.slots)
    return replace(points, signature=replace(points.signature, slots=slots))


def _extend_range(array: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the smallest range that contains `low`, `high` and the finite components of `array`."""
    components = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
    finite = components[np.isfinite(components)]
    if not finite.size:
        return low, high
    return min(float(finite.min()), low), max(float(finite.max()), high)


def _fit_leaf_to_examples(leaf: Leaf, array: np.ndarray) -> Leaf:
    """Extend declared bounds to contain `array`. Without a description, take the scale from a very small `array`."""
    if leaf.description is None:
        low, high = _extend_range(array, 0, 0)
        magnitude = max(abs(low), abs(high))
        return replace(leaf, typical_scale=10 * magnitude) if 0 < magnitude < _MIN_UNIT_SCALE_MAGNITUDE else leaf
    if leaf.description.also:  # An out-of-bounds element may be an isolated `also=` value, such as a padding marker.
        return leaf
    low, high = _extend_range(array, leaf.low, leaf.high)
    return replace(leaf, low=low, high=high)


def parse_example(op: Op, example: Any) -> tuple[Signature, list[np.ndarray]]:
    """Return the signature of `example`, and one array for each of its leaves."""
    if not isinstance(example, tuple):
        raise SpecError(
            f"The strategy must give a tuple of arguments, not {type(example).__name__}. Write inputs=st.tuples(...)."
        )
    binding = op.bind_inputs(len(example))
    tree, values, entries = _flatten_example(op, binding, example)
    has_64_bit_input = any(is_array(value) and str(value.dtype) in ("float64", "complex128") for value in values)
    enable_x64 = has_64_bit_input or jax.enable_x64.value

    slots: list[Leaf | Constant] = []
    arrays = []
    meshes = set()
    for (position, name, description), value in zip(entries, values):
        is_dynamic = description or is_array(value) or _is_differentiable_scalar(op, binding, position, name, value)
        if isinstance(description, Static) or not is_dynamic:
            slots.append(Constant(name, value))
            continue
        array = _convert_to_array(name, value, description, enable_x64)
        arrays.append(array)
        leaf = Leaf(name, array.shape, array.dtype, is_differentiated(binding, position, array.dtype, op.wrt))
        if sharding := _get_named_sharding(value):
            meshes.add(sharding.mesh)
        leaf = replace(leaf, sharding=sharding.spec if sharding else description and description.sharding)
        if is_key(value):
            slots.append(replace(leaf, key_impl=jax.random.key_impl(value)))
        else:
            slots.append(_apply_description(leaf, description, value))

    leaves = [slot for slot in slots if isinstance(slot, Leaf)]
    sizes = shapes.infer_sizes((leaf.description.shape, leaf.shape) for leaf in leaves if leaf.description)
    if len(meshes) > 1:
        raise SpecError(f"The arrays of an example are on {len(meshes)} different meshes. Put them on one.")
    return Signature(binding, tree, tuple(slots), sizes, mesh=next(iter(meshes), None)), arrays


def _get_named_sharding(value: Any) -> NamedSharding | None:
    sharding = getattr(value, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) else None


def _flatten_example(
    op: Op, binding: Binding, example: tuple[Any, ...]
) -> tuple[Any, list[Any], list[tuple[int, str, Any]]]:
    """Return the treedef of `example`, its leaves, and each leaf's argument position, name and description or None."""
    if not op.input_descriptions:
        values, tree = jax.tree.flatten(example)
        return tree, values, [(position, name, None) for position, name, _ in list_named_leaves(binding, example)]
    descriptions = tuple(
        select_alternatives(op.input_descriptions[name], value) for name, value in zip(binding.names, example)
    )
    tree = jax.tree.structure(descriptions)
    try:
        values = tree.flatten_up_to(example)
    except ValueError as error:
        raise SpecError(f"An example is not structured like inputs=: {error}") from None
    return _copy_static_fields(tree, example), values, list_named_leaves(binding, descriptions)


def _copy_static_fields(treedef: Any, example: Any) -> Any:
    """Return `treedef` with the static fields of `example`. JAX has only checked them with `==`, by which 1 is True."""
    if treedef.node_data() is None:
        return treedef
    children, node_treedef = jax.tree.flatten(example, is_leaf=lambda node: node is not example)
    child_treedefs = list(map(_copy_static_fields, treedef.children(), children))
    registry = jax.tree_util.default_registry
    return type(treedef).from_node_data_and_children(registry, node_treedef.node_data(), child_treedefs)


def _is_differentiable_scalar(op: Op, binding: Binding, position: int, name: str, value: Any) -> bool:
    """Whether an undescribed Python number is treated as a scalar array, not as a static value."""
    return (
        isinstance(value, float | complex)
        and position < binding.positional_count
        and position not in getattr(op.fn, "nondiff_argnums", ())
        and (op.wrt is None or name in op.wrt)
    )


def _convert_to_array(name: str, value: Any, description: Array | None, enable_x64: bool) -> np.ndarray:
    if is_key(value):
        return np.asarray(jax.random.key_data(value))
    array = value.array if isinstance(value, Drawn) else np.asarray(value)
    if array.dtype.kind in "OUS":
        raise SpecError(f"An example gives {name}={value!r:.60} where an array is declared.")
    if description:
        has_declared_dtype = array.dtype in description.dtypes and is_array(value)
        return array if has_declared_dtype else array.astype(description.dtypes[0])
    with jax.enable_x64(enable_x64):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _apply_description(leaf: Leaf, description: Array | None, value: Any) -> Leaf:
    if description is None or not is_inexact(leaf.dtype):
        via = description.via if description and isinstance(value, Drawn) else None
        return replace(leaf, description=description, via=via)
    if description.via and not isinstance(value, Drawn):
        # The value is already in the image of `via`, and no perturbation of it is known to stay there.
        return replace(leaf, wrt=False)
    low, high = description.compute_bounds({})
    return replace(
        leaf,
        low=low,
        high=high,
        typical_scale=compute_typical_scale(low, high),
        description=description,
        via=description.via,
    )
