"""Compiling an op for a GPU that this machine need not have. Nothing is run there, and nothing is autotuned."""

import functools
from dataclasses import dataclass, replace

from jax.experimental import topologies

from opcheck.checks.exceptions import convert_exception_to_finding
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.device_context import Device
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement, select_placement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding, Result
from opcheck.generation.plan import Plan
from opcheck.ir.native import build_native_function
from opcheck.journal import UserCodeError
from opcheck.runner.device_usage import iterate_required_instances
from opcheck.settings import CHECKS, Settings, SpecError
from opcheck.spec.op import Op

# The errors of a correct op that needs a real GPU before it runs, each with the reason to report.
_REASON_BY_ERROR_TEXT = {
    "exception could not be translated": "it asks cuDNN or cuSOLVER for its version, which needs a GPU",
    "cuDNN is not detected": "it needs cuDNN",
    "execute_sharded": "it runs JAX code while it is traced, which needs a GPU",
}


@dataclass(frozen=True)
class _Gpu:
    name: str
    compute_capability: int
    core_count: int
    fpus_per_core: int
    shared_memory_kib: int  # For each core. The driver reserves 1 KiB of it in each block.


_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 164),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 228),
    "b200": _Gpu("NVIDIA B200", 10, 148, 128, 228),
}


@functools.cache
def create_compile_only_device(gpu_name: str) -> Device:
    gpu = _GPUS[gpu_name]
    # XLA's `GpuTargetConfigProto`. The clock rate, the memory and the cache are an H100's, and only guide heuristics.
    target_config = f"""
        platform_name: "CUDA"  device_description_str: "{gpu.name}"
        runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.compute_capability} }}
            core_count: {gpu.core_count}  fpus_per_core: {gpu.fpus_per_core}  clock_rate_ghz: 1.98
            device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
            threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
            registers_per_block_limit: 65536  registers_per_core_limit: 65536
            shared_memory_per_block: 49152  shared_memory_per_core: {gpu.shared_memory_kib * 1024}
            shared_memory_per_block_optin: {(gpu.shared_memory_kib - 1) * 1024}
            block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""
    try:
        return topologies.get_topology_desc(gpu_name, "cuda", target_config=target_config, topology="1x1x1").devices[0]
    except (RuntimeError, NotImplementedError) as error:
        raise SpecError(
            f"--compile-for {gpu_name} needs JAX's CUDA plugin. Install opcheck with its compile extra. {error}"
        ) from None


def _compile_function(instance: OpInstance, placement: DevicePlacement) -> None:
    function = BoundFunction(instance.op, instance.signature, placement, instance.sample, instance.op, is_host=False)
    for evaluator in function.build_evaluators():
        assert isinstance(evaluator, TracedEvaluator)
        context, input_types = placement.target_context, evaluator.input_types.values()
        with context.activate():
            native_function = build_native_function(evaluator.graph)
        _ = context.start_compile(native_function, input_types, is_quick=False, options={}).executable


def apply_cross_compilation(result: Result, op: Op, settings: Settings) -> tuple[Result, Finding | None]:
    """Compile the forward and each rule at the examples and the required signatures, and add the outcome."""
    assert settings.compile_for
    check_name = f"compile for {settings.compile_for}"

    def skip_check(reason: str) -> tuple[Result, None]:
        skip_reason = result.reason and f"{result.reason}, and {reason}"  # Set if no other check could run either.
        return replace(result, skipped=result.skipped | {check_name: reason}, reason=skip_reason), None

    if op.host or (op.devices and "gpu" not in [*op.devices, *op.impls]):
        return skip_check("it has no code for a GPU")
    if op.mesh is not None:
        return skip_check("its mesh needs several devices")
    device = create_compile_only_device(settings.compile_for)
    host_placement = select_placement(settings.device, None)
    assert host_placement
    signature_count = 0
    for instance, _ in iterate_required_instances(Plan(op, settings.seed, points=None), host_placement):
        if instance.placement.mesh is not None:  # From a sharded example.
            return skip_check("its mesh needs several devices")
        try:
            _compile_function(
                instance, replace(instance.placement, target=device, reference=device, reference_mode="target")
            )
            signature_count += 1
        except UserCodeError as raised:
            for error_text, reason in _REASON_BY_ERROR_TEXT.items():
                if error_text in str(raised.error):
                    return skip_check(reason)
            finding = convert_exception_to_finding(raised)
            message = f"It does not compile for {settings.compile_for}. {finding.message}"
            return result, finding.replace_fields(
                message=message, check=check_name, inputs={"inputs": str(instance.signature)}
            )
    if not signature_count:
        return skip_check("no signature has a valid point")
    skipped = result.skipped or dict.fromkeys(CHECKS, result.reason or "")
    return replace(result, checks=result.checks | {check_name: signature_count}, skipped=skipped, reason=None), None
