"""The devices on which an op is checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from opcheck.execution import device_context
from opcheck.execution.device_context import Device, DeviceContext
from opcheck.ir import compat_devices
from opcheck.ir.decompositions import clear_decomposition_cache
from opcheck.ir.device_code import is_portable
from opcheck.ir.graph import Graph
from opcheck.settings import SpecError

# Elementwise operations for each point. A compile for a GPU takes about 0.3 s longer than one for a CPU, which is the
# time that a CPU needs for a thousand points of this cost.
_MIN_ACCELERATOR_COST = 300_000


@dataclass(frozen=True)
class DevicePlacement:
    target: Device  # Runs the op at its own dtypes.
    reference: Device  # Runs the programs that are promoted to float64.
    x64: bool = False  # Whether the op itself is traced and run with 64-bit types enabled.
    mesh: Any = None  # The `jax.sharding.Mesh` under which every program runs, if the op has one.
    reference_mode: str = "target"  # A value of `--reference-device`, by which `select_reference` sets `reference`.

    @property
    def target_context(self) -> DeviceContext:
        return DeviceContext(self.target, self.x64, self.mesh)

    @property
    def reference_context(self) -> DeviceContext:
        return DeviceContext(self.reference, x64=True, mesh=self.mesh)

    def select_reference(self, graph: Graph) -> DevicePlacement:
        """Return the placement for `graph`, which stays on the target if a CPU would compute another function."""
        cpus = list_cpus() if self.target_context.is_accelerator and self.reference_mode != "target" else []
        if not cpus or self.mesh is not None:
            return self
        prefers_cpu = self.reference_mode == "cpu" or graph.estimated_cost < _MIN_ACCELERATOR_COST
        uses_cpu = prefers_cpu and graph.is_promotable and is_portable(graph)
        return replace(self, reference=cpus[0] if uses_cpu else self.target)


def list_cpus() -> list[Device]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS=cuda removes the CPU backend.
        return []


def list_devices(requested_platform: str) -> Sequence[Device]:
    """Return the local devices of `requested_platform`, which is a value of `--device`."""
    try:
        devices = jax.local_devices(backend=None if requested_platform == "auto" else requested_platform)
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS names only absent devices.
        cause = compat_devices.find_cuda_error() or str(error) or f"JAX_PLATFORMS is {jax.config.jax_platforms}."
        raise SpecError(
            f"--device {requested_platform} was requested, but JAX finds no such device. For a GPU, install opcheck "
            f"with its cuda extra, and check that nvidia-smi lists the GPU. {cause}"
        ) from None
    is_fallback = requested_platform == "auto" and devices[0].platform == "cpu" and _expects_gpu()
    if is_fallback and (cuda_error := compat_devices.find_cuda_error()):
        raise SpecError(f"JAX cannot use this machine's GPU. To run on the CPU, pass --device cpu. {cuda_error}")
    return devices


def _expects_gpu() -> bool:
    is_hidden = bool(jax.config.jax_platforms) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return compat_devices.has_nvidia_driver() and not is_hidden


def select_placement(
    requested_platform: str,
    supported_platforms: Sequence[str] | None,
    worker_index: int = 0,
    reference_mode: str = "auto",
) -> DevicePlacement | None:
    """Return the devices for an op, or None if it supports no available platform.

    A worker that has opened several accelerators selects one by `worker_index`.
    """
    device_context.close_bundles()
    clear_decomposition_cache()
    devices = list_devices(requested_platform)
    platform = devices[0].platform
    if supported_platforms is None or platform in supported_platforms:
        device = devices[0] if platform == "cpu" else devices[worker_index % len(devices)]
    elif "cpu" in supported_platforms and list_cpus():
        device = list_cpus()[0]
    else:
        return None
    return DevicePlacement(target=device, reference=device, reference_mode=reference_mode)


def describe_device(device: Device) -> str:
    return device.platform if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
