"""How accurate the rule of a solver can be, given the solver's tolerance."""

import numpy as np

from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.solver_tolerance import SolverTolerance, find_solver_tolerance
from opcheck.numerics.arrays import Arrays, compute_max_magnitudes, compute_positive_median, promote_to_float64
from opcheck.numerics.directions import Directions
from opcheck.numerics.noise import measure_jumps
from opcheck.numerics.precision import FLOAT64_EPS, GROSS_ERROR, compute_rounding_tolerance
from opcheck.numerics.probes import ProbedFunction, ProbeEvaluation
from opcheck.oracles.noise_estimation import MAX_SOLVER_NOISE, Noise, build_paths
from opcheck.oracles.problem import DerivativeProblem

_MAX_AMPLIFICATION = 64  # Of a solver's last correction, in its error. It is 1 / (1 - rate) if convergence is linear.
_ADAPTIVE_ERROR_FACTOR = 4  # The error accumulates over the steps.


def estimate_solver_accuracy(problem: DerivativeProblem, noise: Noise) -> float:
    """Return the typical relative error of a correct rule, or zero if the op is no solver."""
    derivative = problem.derivative
    evaluators = [derivative.function, derivative.rule]
    graphs = [evaluator.graph for evaluator in evaluators if isinstance(evaluator, TracedEvaluator)]
    tolerance = problem.evaluation.instance.get_cached(
        (__name__, derivative),
        lambda: max((find_solver_tolerance(graph.jaxpr) for graph in graphs), default=SolverTolerance()),
    )
    # The error of an adaptive step size oscillates as the inputs change, so its slope is far above its amplitude.
    if tolerance.is_scale:
        return _ADAPTIVE_ERROR_FACTOR * tolerance.value**0.5

    level = tolerance.value
    if not derivative.is_promotable or any("while" in graph.primitives for graph in graphs):
        # The last correction shows as a jump, where the iteration count changes.
        value_jump = noise.level if noise.level > compute_rounding_tolerance(noise.eps) else 0
        jumps = np.append(_get_rule_jumps(problem), value_jump)
        level = float(jumps[jumps <= MAX_SOLVER_NOISE].max(initial=level))
    return min(_MAX_AMPLIFICATION * level, level**0.5)


def has_kinks(problem: DerivativeProblem) -> bool:
    return bool((_get_rule_jumps(problem) > GROSS_ERROR).any())


def _get_rule_jumps(problem: DerivativeProblem) -> np.ndarray:
    return problem.get_calibrated("rule jumps", _measure_rule_jumps)


def _measure_rule_jumps(problem: DerivativeProblem) -> np.ndarray:
    """Return the largest relative jump of the rule's results along each of a few paths, or zero if it is rounding."""
    derivative, instance = problem.derivative, problem.evaluation.instance
    names = dict.fromkeys(
        name for input_name in derivative.input_names for name in derivative.get_result_names(input_name)
    )
    program = instance.guard_program(problem.nearby_program, derivative.result_types)

    def read_rule(parameters: Arrays, cotangents: Arrays, directions: Directions) -> ProbeEvaluation:
        inputs, directions = instance.via.map_probes(parameters, directions)
        results = derivative.get_rule_results(program(derivative.build_arguments(inputs, cotangents, directions)))
        zeros = np.zeros(len(parameters[0]))
        return ProbeEvaluation([promote_to_float64(results[name]) for name in names], zeros, zeros)

    paths = build_paths(problem).replace_fields(function=ProbedFunction(read_rule))
    magnitudes = [compute_positive_median(compute_max_magnitudes(result)) for result in paths.origin.outputs]
    # Code that accepts float64 may still round to its own dtype.
    rounding_error = compute_rounding_tolerance(FLOAT64_EPS if derivative.is_promotable else derivative.rule.eps)
    jumps, condition_numbers = measure_jumps(paths, magnitudes, rounding_error)
    return np.where(jumps > rounding_error * (1 + condition_numbers), jumps, 0)
