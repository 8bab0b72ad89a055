"""Each rule must give the derivative of the op, or of its surrogate.

The oracles have an order of precedence. A surrogate replaces all others. Otherwise finite differences decide, and the
derivative of a reference only finds errors that are below their resolution.
"""

from collections import defaultdict

import numpy as np

from opcheck.checks import unbiasedness
from opcheck.checks.comparator import Comparator
from opcheck.checks.gradient_coverage import (
    compute_coverage,
    compute_joint_coverage,
    describe_small_gradient_error,
    format_coverage_label,
    is_gradient_zero,
)
from opcheck.checks.precision.baseline import get_reference_vjp
from opcheck.checks.precision.native_gradient import find_native_precision_loss
from opcheck.checks.result import CheckResult, GradientCoverage
from opcheck.checks.samplers import check_in_distribution, is_rejection_sampler
from opcheck.checks.single_element import probe_single_elements
from opcheck.checks.wrong_derivative import find_wrong_derivative
from opcheck.execution.batch import Depth
from opcheck.execution.bound_function import describe_shape_mismatch
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadGradient, BadSignature
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison
from opcheck.oracles.joint_screening import screen_inputs_jointly
from opcheck.oracles.oracle import ProbeStatus
from opcheck.oracles.problem import DerivativeProblem, build_problem


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    for derivative in instance.derivatives:
        _ = derivative.program


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if reason := instance.no_derivative_reason:
        return CheckResult.skip(reason)
    if message := _describe_surrogate_mismatch(instance):
        return CheckResult.fail(evaluation, None, BadSignature(message, reason="surrogate"))
    if not evaluation.in_domain.any():
        return CheckResult.skip()
    if evaluation.op.unbiased_over:
        return unbiasedness.check_gradients(evaluation)
    result = _check_each_point(evaluation)
    is_bad_gradient = result.counterexample and isinstance(result.counterexample.finding, BadGradient)
    is_unverified = any(not coverage.agreed_count for coverage in result.gradient_coverage.values())
    if (is_bad_gradient or is_unverified) and not instance.surrogate and is_rejection_sampler(instance):
        return check_in_distribution(evaluation)
    return result


def _check_each_point(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    evaluation.release_native_results()  # Probes need more memory than any other check.
    leaves = evaluation.signature.leaves
    comparator = Comparator(evaluation)
    coverage: dict[str, GradientCoverage] = defaultdict(GradientCoverage)
    verified_rows = np.zeros(len(evaluation.batch), bool)
    for derivative in instance.derivatives:
        screening = screen_inputs_jointly(build_problem(evaluation, order=1, is_reverse=derivative.is_reverse))
        verified_rows |= screening.verified_rows
        for index in screening.resolutions:
            coverage[format_coverage_label(leaves[index], derivative)] += compute_joint_coverage(screening, index)

        comparison = _build_comparison(screening.remaining_problem)
        reference_comparison = _build_reference_comparison(comparison)
        for result in comparison.compare_inputs():
            if failure := find_wrong_derivative(comparison, result):
                return failure
            label = format_coverage_label(leaves[result.input_index], derivative)
            coverage[label] += compute_coverage(comparison, reference_comparison, result)
            verified_rows[result.rows[result.verdicts.status == ProbeStatus.AGREES]] = True
            comparator.notes |= _list_notes(comparison, result)
        failure = (
            _check_ties(comparison)
            or _compare_with_reference(comparison, reference_comparison)
            or _check_single_elements(comparison, reference_comparison, comparator.notes)
        )
        if failure:
            return failure
    return find_native_precision_loss(comparator) or CheckResult(
        notes=comparator.notes,
        gradient_coverage=dict(coverage),
        evaluated_rows=np.flatnonzero(evaluation.in_domain),
        verified_rows=verified_rows,
    )


def _describe_surrogate_mismatch(instance: OpInstance) -> str | None:
    if not (surrogate := instance.surrogate):
        return None
    if message := describe_shape_mismatch(surrogate, instance, "The surrogate"):
        return message
    if names := sorted(set(surrogate.differentiable_outputs) ^ set(instance.differentiable_outputs)):
        return f"{names[0]} is floating in only one of the op and its surrogate."
    return None


def _build_comparison(problem: DerivativeProblem) -> DerivativeComparison:
    if not (surrogate := problem.evaluation.instance.surrogate):
        return DerivativeComparison(problem)
    return DerivativeComparison(problem, surrogate.derivatives[0], "surrogate")


def _build_reference_comparison(measured: DerivativeComparison) -> DerivativeComparison | None:
    if measured.trusted or not (reference_vjp := get_reference_vjp(measured.problem.evaluation.instance)):
        return None
    return DerivativeComparison(measured.problem, reference_vjp, "reference")


def _list_notes(comparison: DerivativeComparison, result: InputComparison) -> dict[str, str]:
    name = comparison.problem.input_labels[result.input_index]
    notes = {}
    if ProbeStatus.NAN_AT_KINK in result.verdicts.status:
        notes["NaN"] = f"The gradient for {name} is NaN at a point where the op has no derivative."
    if note := describe_small_gradient_error(comparison, result):
        notes["small gradient"] = note
    return notes


def _check_single_elements(
    measured: DerivativeComparison, reference_comparison: DerivativeComparison | None, notes: dict[str, str]
) -> CheckResult | None:
    """Add to `notes` if one wrong element could remain undetected."""
    evaluation = measured.problem.evaluation
    is_forward_precise = evaluation.instance.forward.capabilities.is_promotable
    comparison = reference_comparison if reference_comparison and not is_forward_precise else measured
    for result in comparison.compare_inputs():
        if is_gradient_zero(comparison.problem, result.input_index):
            continue
        element_result, resolution = probe_single_elements(comparison, result)
        if element_result and (failure := find_wrong_derivative(comparison, element_result)):
            return failure
        if resolution > 1:
            notes["single element"] = (
                f"One wrong element in the gradient for {comparison.problem.input_labels[result.input_index]} is found "
                f"only if it is off by {resolution:.2g} times the gradient's size. A JAX reference= removes that limit."
            )
    return None


def _check_ties(comparison: DerivativeComparison) -> CheckResult | None:
    for result in comparison.compare_ties():
        if failure := find_wrong_derivative(comparison, result):
            return failure
    return None


def _compare_with_reference(
    measured: DerivativeComparison, comparison: DerivativeComparison | None
) -> CheckResult | None:
    if not comparison:
        return None
    for measured_result in measured.compare_inputs():
        measured_verdicts = measured_result.verdicts
        is_finer = measured_verdicts.min_detectable_error <= comparison.oracle.compute_tolerance(measured_result.probes)
        if (is_finer & (measured_verdicts.status == ProbeStatus.AGREES)).all():
            continue
        result = comparison.compare_input(measured_result.input_index)
        verdicts = result.verdicts
        is_resolved = measured_verdicts.min_detectable_error < np.abs(
            verdicts.rule_derivative - verdicts.oracle_derivative
        )
        verdicts.status[is_resolved & (measured_verdicts.status == ProbeStatus.AGREES)] = ProbeStatus.AGREES
        if failure := find_wrong_derivative(comparison, result):
            return failure
    return None
