"""What a signature runs on which device."""

from collections.abc import Iterator

from opcheck.execution.batch import Batch
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement, describe_device
from opcheck.generation.plan import Plan
from opcheck.ir.device_code import calls_external_kernel
from opcheck.runner.cost import has_foreign_code, list_graphs
from opcheck.runner.sampling import PointSampler, ValidPoints, create_empty_points


def describe_devices(instance: OpInstance, batch: Batch) -> str:
    """Name the target and the device of the float64 programs. An optional signature may use only the latter."""
    target = instance.placement.target
    reference = instance.vjp_or_forward.placement.reference if list_graphs(instance) else target
    if reference == target:
        return describe_device(target)
    if batch.is_thorough or instance.needs_target_run or has_foreign_code(instance):
        return f"{describe_device(target)}, and in float64 on {describe_device(reference)}"
    return f"{describe_device(reference)}, in float64 only"


def iterate_required_instances(plan: Plan, placement: DevicePlacement) -> Iterator[tuple[OpInstance, ValidPoints]]:
    """Yield each example's signature and each required one that has valid points. This does not trace the op."""
    required_sources = [source for source in plan.generated_sources if source.requirements]
    for source in [*plan.example_sources, *(required_sources or plan.generated_sources)]:
        instance = OpInstance(plan.op, source.signature, placement)
        if not source.fits_host:
            yield instance, create_empty_points(instance)
        elif valid := PointSampler(instance, source).find_valid_points():
            yield instance, valid


def has_external_kernel(instance: OpInstance) -> bool:
    """Whether `instance` runs a kernel on an accelerator that the sanitizer should check."""
    if not instance.placement.target_context.is_accelerator:
        return False
    return any(map(calls_external_kernel, list_graphs(instance)))
