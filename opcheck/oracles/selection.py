"""Building the oracle for a derivative: finite differences, or the derivative of a surrogate or a reference."""

from functools import partial

from opcheck.execution.derivative import Derivative
from opcheck.execution.probed_function import build_probed_function
from opcheck.ir.promotion import has_rounded_constants
from opcheck.numerics.precision import FLOAT64_EPS, compute_rounding_tolerance, get_ulp_count, is_half_precision
from opcheck.numerics.probes import ProbedFunction
from opcheck.oracles.finite_differences import FiniteDifferenceOracle
from opcheck.oracles.noise_estimation import Noise, get_max_relative_noise
from opcheck.oracles.problem import DerivativeProblem
from opcheck.oracles.rule_error import (
    RuleErrorEstimator,
    estimate_approximation_error,
    estimate_constant_error,
    estimate_native_error,
)
from opcheck.oracles.solver_accuracy import estimate_solver_accuracy, has_kinks
from opcheck.oracles.trusted_derivative import TrustedDerivativeOracle

MIN_RELATIVE_TOLERANCE = 1e-10


def build_trusted_oracle(problem: DerivativeProblem, trusted: Derivative) -> TrustedDerivativeOracle:
    evaluation = problem.evaluation
    eps = problem.eps if trusted.is_promotable else max(problem.eps, trusted.function.eps)
    is_promotable = problem.derivative.is_promotable and trusted.is_promotable
    return TrustedDerivativeOracle(
        rng=evaluation.batch.create_rng(f"oracle {problem.order}"),
        relative_tolerance=get_relative_tolerance(eps, is_promotable) + evaluation.op.tolerance,
        trusted_function=build_probed_function(evaluation.instance, trusted),
        eps=eps,
        can_evaluate_out_of_bounds=trusted.is_promotable,
    )


def build_finite_difference_oracle(problem: DerivativeProblem, noise: Noise) -> FiniteDifferenceOracle:
    evaluation, derivative = problem.evaluation, problem.derivative
    instance = evaluation.instance
    rng = evaluation.batch.create_rng(f"oracle {problem.order}")

    def perturb_constants() -> ProbedFunction:
        return build_probed_function(instance, derivative, derivative.get_perturbed_program(int(rng.integers(2**63))))

    def build_precise_function() -> ProbedFunction | None:
        program = derivative.program_with_float64_algorithm
        return build_probed_function(instance, derivative, program) if program else None

    eps = problem.formula_eps
    is_promoted = derivative.is_promotable and eps > FLOAT64_EPS
    estimators: list[RuleErrorEstimator] = []
    if is_promoted and eps >= derivative.rule.eps:  # Rounding to a narrower dtype must not excuse the formula.
        native_function = build_probed_function(instance, derivative, derivative.evaluate_with_native_rule)
        estimators.append(partial(estimate_native_error, native_function))
    if derivative.is_promotable and derivative.function.eps > FLOAT64_EPS:
        if instance.get_cached((__name__, derivative), lambda: has_rounded_constants(derivative.graphs)):
            estimators.append(partial(estimate_constant_error, perturb_constants))
        estimators.append(partial(estimate_approximation_error, build_precise_function))

    return FiniteDifferenceOracle(
        rng=rng,
        relative_tolerance=get_relative_tolerance(eps, derivative.is_promotable) + evaluation.op.tolerance,
        eps=noise.eps,
        relative_noise=noise.level,
        max_relative_noise=get_max_relative_noise(problem),
        output_magnitudes=problem.output_magnitudes,
        intermittent_tolerance=_get_intermittent_tolerance(problem, noise),
        can_evaluate_out_of_bounds=derivative.is_promotable,
        has_costly_probes=evaluation.has_large_inputs,
        has_kinks=partial(has_kinks, problem),
        rule_error_estimators=estimators,
        get_solver_accuracy=partial(estimate_solver_accuracy, problem, noise),
    )


def _get_intermittent_tolerance(problem: DerivativeProblem, noise: Noise) -> float:
    """Return the relative error that a correct rule may have at a few points."""
    eps, rule = problem.formula_eps, problem.derivative.rule
    if is_half_precision(eps):
        return 0
    if noise.eps < eps and rule.reaches_float64:
        return compute_rounding_tolerance(eps)  # A polynomial that approximates a special function.
    if noise.eps < eps:
        return eps**0.5  # A cancellation, as in `1 - tanh(x)**2`, which float64 differences resolve.
    # The roundings of a long sum do not cancel if its terms are equal.
    term_count = max(aval.size for aval in rule.input_types.values())
    return min(term_count * eps, eps**0.5)


def get_relative_tolerance(eps: float, is_promotable: bool) -> float:
    """Return the relative error of a correct rule: that of its constants, and of its arithmetic unless promoted."""
    ulp_count = get_ulp_count(eps) * (1 if is_promotable else 4)
    return max(MIN_RELATIVE_TOLERANCE, eps * ulp_count)
