"""An `@op.impl` must agree with the forward, and an accelerator must agree with the CPU."""

import copy
from dataclasses import replace

from opcheck import wording
from opcheck.checks.comparator import Comparator
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.execution.batch import Depth
from opcheck.execution.bound_function import BoundFunction, describe_shape_mismatch
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import NamedArrays, Program
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement, list_cpus
from opcheck.execution.shared_decompositions import build_shared_decomposition_program, has_decompositions
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadGradient, BadOutput
from opcheck.journal import UserCodeError
from opcheck.numerics.comparison import Tolerance


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    if instance.needs_target_run and instance.placement.target_context.is_accelerator and depth is not Depth.THOROUGH:
        instance.vjp_or_forward.get_program(Precision.NATIVE)


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    platform = instance.placement.target.platform
    has_impl = platform in evaluation.op.impls
    cpu_placement = _find_cpu_placement(instance)
    comparator = Comparator(evaluation)
    if has_impl:
        # On two devices, the signs of eigenvectors would differ.
        forward_placement = None if has_decompositions(instance.forward) else cpu_placement
        if failure := _compare_impl_with_forward(comparator, forward_placement or instance.placement):
            return failure

    if instance.placement.mesh is not None:
        result = CheckResult.skip()  # The sharding check compares it with one device.
    elif not cpu_placement and not instance.placement.target_context.is_accelerator:
        result = CheckResult.skip("no GPU")
    elif instance.is_host:
        result = CheckResult.skip("a host op runs on no device")
    elif not evaluation.runs_on_target:
        result = CheckResult.skip()
    else:
        result = _check_target(comparator, cpu_placement)
    return CheckResult(notes=comparator.notes) if has_impl and not result.counterexample else result


def _find_cpu_placement(instance: OpInstance) -> DevicePlacement | None:
    """Return a CPU other than the target. A second CPU device, which JAX creates on request, also qualifies."""
    if instance.is_host or "cpu" not in (instance.op.devices or ["cpu"]):
        return None
    if instance.is_sharded:  # Its mesh selects the devices, whatever the placement.
        return None
    cpus = [cpu for cpu in list_cpus() if cpu != instance.placement.target]
    return replace(instance.placement, target=cpus[0], reference=cpus[0]) if cpus else None


def _compare_impl_with_forward(comparator: Comparator, placement: DevicePlacement) -> CheckResult | None:
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    label = f'impl("{instance.placement.target.platform}")'
    op_without_impls = copy.copy(evaluation.op)
    op_without_impls.impls = {}
    forward = instance.get_cached(
        (__name__, "forward"), lambda: instance.substitute_function(op_without_impls, placement=placement)
    )
    if message := describe_shape_mismatch(instance, forward, label):
        return CheckResult.fail(evaluation, None, BadOutput(message, reason=label))
    mismatch = comparator.compare_functions(instance, forward, f"The forward and {label}", with_gradients=False)
    if not mismatch:
        return None
    message = f"{label} does not compute what the forward does."
    finding = BadOutput(message, reason=label, evidence=mismatch.format_evidence(label, "forward"))
    return CheckResult.fail(evaluation, mismatch.row, finding)


def _check_target(comparator: Comparator, cpu_placement: DevicePlacement | None) -> CheckResult:
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    _ = evaluation.native_results, evaluation.in_domain  # An error here is a finding, unlike one on the CPU.
    if not cpu_placement:
        return CheckResult.skip("it has no code for the CPU to compare with" if list_cpus() else "JAX has no CPU")
    on_cpu = instance.get_cached(
        (__name__, "cpu"), lambda: instance.substitute_function(evaluation.op, placement=cpu_placement)
    )
    target_name, cpu_name = str(instance.placement.target), str(cpu_placement.target)
    try:
        if _agrees_with_float64_on_cpu(comparator, on_cpu):
            return CheckResult()
        mismatch = _compare_with_cpu(comparator, on_cpu, f"The results on {target_name} and {cpu_name}")
    except UserCodeError as raised:
        return CheckResult.skip(f"it does not run on the CPU ({wording.summarize_exception(raised.error)})")
    if not mismatch:
        return CheckResult(notes=comparator.notes)
    is_kernel_gradient = mismatch.input_name and instance.vjp_or_forward.capabilities.has_foreign_code
    finding = (BadGradient if is_kernel_gradient else BadOutput)(
        f"On {target_name}, {mismatch.description} differs from its value on {cpu_name}.",
        reason=target_name,
        input=mismatch.input_name,
        evidence=mismatch.format_evidence(target_name, cpu_name),
    )
    return CheckResult.fail(evaluation, mismatch.row, finding)


def _agrees_with_float64_on_cpu(comparator: Comparator, on_cpu: BoundFunction) -> bool:
    """Try the results that the CPU has computed anyway, which saves two compiles if they agree."""
    evaluation = comparator.evaluation
    evaluator, cpu_evaluator = evaluation.instance.vjp_or_forward, on_cpu.vjp_or_forward
    assert isinstance(evaluator, TracedEvaluator) and isinstance(cpu_evaluator, TracedEvaluator)
    if evaluator.placement.reference != on_cpu.placement.target or evaluator.capabilities.has_foreign_code:
        return False
    if evaluator.graph.format_equations() != cpu_evaluator.graph.format_equations():
        return False
    tolerance = Tolerance(evaluator.eps)
    actual, expected = evaluation.native_results, evaluation.precise_results
    return not comparator.find_mismatch(actual, expected, tolerance, expected_program=None)


def _compare_with_cpu(comparator: Comparator, on_cpu: BoundFunction, topic: str) -> Mismatch | None:
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    evaluator = on_cpu.vjp_or_forward
    assert isinstance(evaluator, TracedEvaluator)
    float64_results = None
    program: Program
    if has_decompositions(evaluator):
        program = build_shared_decomposition_program(evaluator, instance.placement.target)
    else:
        program = evaluator.get_program(Precision.NATIVE)
        if evaluator.capabilities.is_promotable:
            # The CPU flushes subnormal intermediates to zero. These results show what that loses.
            float64_results = on_cpu.evaluate_vjp_or_forward(evaluation.arguments)
            if mismatch := _compare_in_float64(comparator, on_cpu, float64_results, topic):
                return mismatch
    return comparator.find_mismatch(
        evaluation.native_results,
        program(evaluation.arguments),
        Tolerance(max(evaluator.eps, instance.vjp_or_forward.eps)),  # That of TF32, if the op requests it.
        expected_program=program,
        get_rounding_model=lambda: evaluator,
        float64_results=float64_results,
        topic=topic,
    )


def _compare_in_float64(
    comparator: Comparator, on_cpu: BoundFunction, expected: NamedArrays, topic: str
) -> Mismatch | None:
    """Find a difference between the code for the two devices that is too small to show at the op's own dtypes."""
    evaluation = comparator.evaluation
    evaluator = evaluation.instance.vjp_or_forward
    if not evaluator.capabilities.is_promotable:
        return None
    tolerance, program = Tolerance(evaluator.eps, is_float64=True), on_cpu.evaluate_vjp_or_forward
    return comparator.find_mismatch(
        evaluation.precise_results, expected, tolerance, expected_program=program, topic=topic
    )
