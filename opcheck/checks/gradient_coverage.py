"""Part of the gradient check: measuring how much the probes of one input have verified."""

import numpy as np

from opcheck.checks.result import GradientCoverage
from opcheck.execution.derivative import Derivative
from opcheck.generation.signature import Leaf
from opcheck.numerics.arrays import compute_finite_magnitudes
from opcheck.numerics.directions import MAX_STEP
from opcheck.numerics.estimate import SAFETY_FACTOR, SIGNIFICANT_RATIO
from opcheck.numerics.noise_model import compute_output_magnitude
from opcheck.numerics.precision import GROSS_ERROR, compute_rounding_tolerance
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison
from opcheck.oracles.joint_screening import JointScreening
from opcheck.oracles.magnitude_floors import FLOAT64_ZERO_GRADIENT
from opcheck.oracles.noise_estimation import get_max_relative_noise
from opcheck.oracles.oracle import ProbeStatus
from opcheck.oracles.problem import DerivativeProblem

_MAX_SMALL_GRADIENT_PROBES = 8


def compute_coverage(
    comparison: DerivativeComparison, reference_comparison: DerivativeComparison | None, result: InputComparison
) -> GradientCoverage:
    problem, verdicts = comparison.problem, result.verdicts
    agrees = verdicts.status == ProbeStatus.AGREES
    resolutions = verdicts.min_detectable_error[agrees] / np.abs(verdicts.rule_derivative[agrees])
    is_zero = is_gradient_zero(problem, result.input_index)

    # A zero rule agrees with every function whose changes are lost in noise, so agreement alone shows nothing.
    has_precise_oracle = (
        comparison.trusted or reference_comparison or problem.derivative.function.capabilities.is_promotable
    )
    relative_change = _measure_relative_change(comparison, result.probes) if is_zero and not has_precise_oracle else 0
    return GradientCoverage(
        agreed_count=int(agrees.sum()),
        resolution=float(np.fmin.reduce(resolutions, initial=np.inf)),
        is_noise_assumed=comparison.is_noise_assumed,
        is_zero=is_zero,
        has_changing_output=relative_change > FLOAT64_ZERO_GRADIENT,
        has_jumps=relative_change > get_max_relative_noise(problem),
        is_input_constant=is_zero and _is_via_constant(comparison, result),
    )


def compute_joint_coverage(screening: JointScreening, input_index: int) -> GradientCoverage:
    return GradientCoverage(
        agreed_count=int(screening.verified_rows.sum()),
        resolution=screening.resolutions[input_index],
        is_zero=is_gradient_zero(screening.remaining_problem, input_index),
        is_input_constant=False,
    )


def is_gradient_zero(problem: DerivativeProblem, input_index: int) -> bool:
    """Whether the rule's gradient is typically zero except for rounding, so that it has no size of its own."""
    zero_threshold = FLOAT64_ZERO_GRADIENT if problem.derivative.rule.reaches_float64 else problem.eps / 4
    change_per_unit = problem.gradient_magnitudes[input_index] * problem.input_ranges[input_index].unit
    return bool(change_per_unit <= zero_threshold * problem.max_output_magnitude)


def _measure_relative_change(comparison: DerivativeComparison, probes: DirectionalProbes) -> float:
    """Return the largest change of the function over the longest step, relative to its magnitude."""
    differences, _ = probes.sample_in_bounds(np.full((len(probes), 1), MAX_STEP))
    magnitudes = compute_output_magnitude(probes, comparison.problem.output_magnitudes)
    return float(compute_finite_magnitudes(differences[:, 0] / magnitudes).max())


def _is_via_constant(comparison: DerivativeComparison, result: InputComparison) -> bool:
    via = comparison.problem.evaluation.instance.via
    if result.input_index not in via.mapped_leaves:
        return False
    _, directions = via.map_probes(result.probes.inputs, result.probes.directions)
    return not directions[result.input_index].any()


def describe_small_gradient_error(comparison: DerivativeComparison, result: InputComparison) -> str | None:
    """Return a note if the rule is grossly wrong where both the gradient and the output are far below typical.

    The tolerance scales with the typical gradient, since an approximation has an absolute error. So this is no finding.
    """
    problem, verdicts, probes = comparison.problem, result.verdicts, result.probes
    if comparison.trusted or not problem.derivative.is_promotable or problem.evaluation.op.tolerance:
        return None
    discrepancy = np.abs(verdicts.oracle_derivative - verdicts.rule_derivative)
    local_output = compute_output_magnitude(probes, [0] * len(probes.cotangents))
    is_candidate = (
        (verdicts.status == ProbeStatus.AGREES)
        & (discrepancy > probes.origin.derivative_scale / 2)
        & (discrepancy > SIGNIFICANT_RATIO * SAFETY_FACTOR * verdicts.error_bound)
        & (discrepancy > max(GROSS_ERROR, compute_rounding_tolerance(problem.eps)) * local_output)
    )
    candidates = np.flatnonzero(is_candidate)[:_MAX_SMALL_GRADIENT_PROBES]
    if not len(candidates):
        return None
    local_result = comparison.compare_directions(result.rows[candidates], probes[candidates].directions, 0)
    wrong_indices = np.flatnonzero(local_result.verdicts.status == ProbeStatus.DIFFERS)
    if not len(wrong_indices):
        return None
    index = wrong_indices[0]
    return (
        f"The gradient for {problem.input_labels[result.input_index]} is wrong where it is very small: at "
        f"{problem.evaluation.format_point(local_result.rows[index])}, the rule gives a directional derivative of "
        f"{local_result.verdicts.rule_derivative[index]:.2g}, and the true one is "
        f"{local_result.verdicts.oracle_derivative[index]:.2g}."
    )


def format_coverage_label(leaf: Leaf, derivative: Derivative) -> str:
    mode = "" if derivative.is_reverse else ", forward mode"
    return f"{leaf.name} ({leaf.dtype}{mode})"
