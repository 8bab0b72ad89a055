"""The options `mesh=` and `sharding=`: validating them, and restricting dimensions to sizes that the mesh divides."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from opcheck.settings import SpecError, require_number, validate_choices
from opcheck.spec.shapes import Axis, Shape

if TYPE_CHECKING:
    from opcheck.spec.inputs import Array

MAX_DEVICE_COUNT = 64  # Each CPU device that opcheck creates is a thread.


@dataclass(frozen=True)
class ShardedAxis:
    axis: Axis
    shard_count: int

    def is_divisible(self, sizes: Mapping[str, Any]) -> bool:
        return bool(self.axis.compute_size(sizes) % self.shard_count == 0)

    def accepts_size(self, name: str, size: int) -> bool:
        """Of several dimensions, as in `h*d`, only the first is restricted. `is_divisible` rejects what remains."""
        first_name, *other_names = self.axis.dimension_names
        if name != first_name:
            return True
        return size % self.shard_count == 0 if other_names else self.is_divisible({name: size})


def get_mesh_shape(mesh: Any) -> dict[str, int]:
    """Return the size of each axis of the option `mesh=`."""
    return dict(mesh.shape if isinstance(mesh, Mesh | AbstractMesh) else mesh or {})


def validate_mesh(mesh: Any) -> None:
    if mesh is None or isinstance(mesh, Mesh):
        return
    if not isinstance(mesh, Mapping | AbstractMesh) or not (shape := get_mesh_shape(mesh)):
        raise SpecError(f'mesh= takes a dict such as {{"data": 2, "model": 4}}, or a jax.sharding.Mesh, not {mesh!r}.')
    for name, size in shape.items():
        require_number(f"mesh[{name!r}]", size or 0, int, 1)
    if (device_count := math.prod(shape.values())) > MAX_DEVICE_COUNT:
        raise SpecError(f"mesh= has {device_count} devices, and the limit is {MAX_DEVICE_COUNT}. Use smaller axes.")


def validate_partition_spec(sharding: Any, shape: Shape) -> None:
    if sharding is None:
        return
    if not isinstance(sharding, PartitionSpec):
        raise SpecError(f'sharding= takes a jax.P, such as P("data", None), not {sharding!r}.')
    if len(sharding.partitions) > len(shape):
        raise SpecError(f"sharding={sharding} has {len(sharding.partitions)} entries for a shape of rank {len(shape)}.")
    if any(axis.is_variadic for axis in shape[: len(sharding.partitions)]):
        raise SpecError(f"sharding={sharding} reaches a *axis, whose rank varies. Give that axis a fixed rank.")
    for axis, entry in zip(shape, sharding.partitions):
        if entry and (axis.is_broadcastable or axis.expression == "_"):
            raise SpecError(f"sharding={sharding} splits the axis {axis}. Give it a name without # or a fixed size.")


def list_sharded_axes(array: Array, mesh: Any) -> list[ShardedAxis]:
    if array.sharding is None:
        return []
    if mesh is None:
        raise SpecError(f'sharding={array.sharding} needs a mesh. Give the op one, such as mesh={{"data": 2}}.')
    mesh_shape = get_mesh_shape(mesh)
    names_by_axis = [entry if isinstance(entry, tuple) else (entry,) for entry in array.sharding.partitions]
    names = [name for axis_names in names_by_axis for name in axis_names if name is not None]
    validate_choices("mesh axis", names, mesh_shape)
    if len(set(names)) < len(names):
        raise SpecError(f"sharding={array.sharding} uses a mesh axis twice.")
    return [
        ShardedAxis(axis, math.prod(mesh_shape[name] for name in axis_names))
        for axis, axis_names in zip(array.shape, names_by_axis)
        if axis_names != (None,)
    ]


def restrict_sizes(dims: Mapping[str, Sequence[int]], arrays: Iterable[Array], mesh: Any) -> dict[str, Sequence[int]]:
    """Return `dims` with each range reduced to the sizes that the mesh divides. Other sizes must be divisible."""
    axes = [axis for array in arrays for axis in list_sharded_axes(array, mesh)]
    for item in axes:
        if not item.axis.dimension_names and not item.is_divisible({}):
            raise SpecError(f"sharding= splits an axis of size {item.axis} into {item.shard_count} unequal shards.")
    return {name: _restrict_dimension(name, sizes, axes) for name, sizes in dims.items()}


def generate_divisible_sizes(name: str, sizes: Iterable[int], axes: Sequence[ShardedAxis]) -> Iterator[int]:
    axes = [item for item in axes if name in item.axis.dimension_names]
    return (size for size in sizes if all(item.accepts_size(name, size) for item in axes))


def _restrict_dimension(name: str, sizes: Sequence[int], axes: Sequence[ShardedAxis]) -> Sequence[int]:
    if isinstance(sizes, range):
        # Divisibility is periodic, so the first two sizes determine the rest.
        match list(islice(generate_divisible_sizes(name, sizes[: 2 * MAX_DEVICE_COUNT**2], axes), 2)):
            case [first, second]:
                return range(first, sizes.stop, second - first)
            case [first]:
                return range(first, first + 1)
        raise SpecError(f"dims[{name!r}] is {sizes}, which holds no size that sharding= splits into equal shards.")
    if indivisible := set(sizes).difference(generate_divisible_sizes(name, sizes, axes)):
        raise SpecError(f"dims[{name!r}] holds {min(indivisible)}, which sharding= cannot split into equal shards.")
    return sizes
