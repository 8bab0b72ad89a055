"""Running an op under a mesh.

Programs take and return unsharded NumPy arrays. The shardings are equations at the start of the traced function, so
every transform of its jaxpr keeps them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from opcheck.execution.placement import DevicePlacement
from opcheck.ir.compat_sharding import create_cpu_devices
from opcheck.spec.sharding import get_mesh_shape


def place_on_mesh(placement: DevicePlacement, declared_mesh: Any, axis_type: Any = AxisType.Auto) -> DevicePlacement:
    """Return `placement` with the mesh that `mesh=` declares. `axis_type` applies if that is a dict."""
    if declared_mesh is None:
        return placement
    mesh = declared_mesh
    if not isinstance(mesh, Mesh):
        shape = get_mesh_shape(mesh)
        axis_types = (axis_type,) * len(shape) if isinstance(mesh, Mapping) else mesh.axis_types
        devices = _select_devices(placement.target.platform, math.prod(shape.values()))
        mesh = Mesh(np.reshape(devices, tuple(shape.values())), tuple(shape), axis_types=axis_types)
    device = mesh.devices.flat[0]
    return replace(placement, target=device, reference=device, mesh=mesh)


def _select_devices(platform: str, device_count: int) -> list[Any]:
    devices = jax.local_devices(backend=platform)
    return devices[:device_count] if len(devices) >= device_count else create_cpu_devices(device_count)


def shrink_to_one_device(mesh: Mesh) -> Mesh:
    """Return a mesh with the same axes, each of size 1."""
    return Mesh(mesh.devices[(slice(1),) * len(mesh.axis_names)], mesh.axis_names, axis_types=mesh.axis_types)


def shard_input(array: Any, spec: PartitionSpec, mesh: Mesh) -> Any:
    """Explicit axes are part of the array's type, and Auto axes are a constraint for the compiler."""
    if mesh.explicit_axes:
        array = jax.reshard(array, _select_axes(spec, mesh.explicit_axes))
    if mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, _select_axes(spec, mesh.auto_axes))
    return array


def _select_axes(spec: PartitionSpec, axis_names: tuple[str, ...]) -> PartitionSpec:
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec.partitions]
    partitions = [tuple(name for name in entry if name in axis_names) or None for entry in entries]
    return PartitionSpec(*partitions, reduced=spec.reduced & set(axis_names))


def replicate_output(array: Any) -> Any:
    """Remove any sharding from the type of `array`, since its cotangent must have the same type."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
