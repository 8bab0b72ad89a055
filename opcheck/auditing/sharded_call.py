"""Calling a rule that uses collectives, which needs the `shard_map` that it was recorded in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from opcheck.auditing.flat_call import FlatFunction
from opcheck.ir.compat_marker import get_varying_axes, tracks_varying_axes


@dataclass(frozen=True)
class ManualSharding:
    axis_sizes: dict[str, int]
    varying_axes: list[tuple[str, ...]]  # For each array, the axes of the mesh over which it differs.

    def stack_points(self, points: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        """Give each array a leading axis with one block for each device, taken from consecutive points."""
        block_counts = [np.prod([self.axis_sizes[name] for name in axes], dtype=int) for axes in self.varying_axes]
        return [
            [
                np.stack([points[(start + offset) % len(points)][index] for offset in range(block_count)])
                for index, block_count in enumerate(block_counts)
            ]
            for start in range(len(points))
        ]

    def map_function(self, function: FlatFunction) -> FlatFunction:
        """Return `function` under `shard_map` over the current mesh, for the arrays of `stack_points`."""
        return jax.shard_map(
            lambda *blocks: [output[None] for output in function(*(block[0] for block in blocks))],
            in_specs=tuple(PartitionSpec(axes or None) for axes in self.varying_axes),
            out_specs=PartitionSpec(tuple(self.axis_sizes)),
        )


def get_manual_sharding(arrays: Sequence[Any]) -> ManualSharding | None:
    """Return None outside `shard_map`, and with `check_vma=False`, which hides whether devices share a value."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and tracks_varying_axes()):
        return None
    varying_axes = [tuple(name for name in mesh.manual_axes if name in get_varying_axes(array)) for array in arrays]
    return ManualSharding({name: mesh.shape[name] for name in mesh.manual_axes}, varying_axes)
