"""Estimating the noise in a function's values, which limits how small a finite-difference step can be."""

from typing import NamedTuple

import numpy as np

from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.numerics.arrays import Arrays
from opcheck.numerics.directions import Directions, draw_dense_direction
from opcheck.numerics.noise import measure_jumps
from opcheck.numerics.precision import FLOAT32_EPS, FLOAT64_EPS, is_half_precision
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction, ProbeEvaluation
from opcheck.oracles.problem import DerivativeProblem

MAX_SOLVER_NOISE = 1e-3  # The loosest tolerance that a solver or a printed number is assumed to have.
_MIN_PATH_COUNT = 3
_MAX_PATH_COUNT = 24
_CALLS_PER_PATH = 100
_MAX_PATH_ELEMENTS = 2**20 // 25  # Over all paths, which have 25 nodes each.


class Noise(NamedTuple):
    eps: float  # The machine epsilon of the floats that the function really computes in.
    level: float  # Relative to the magnitude of its values.


def get_max_relative_noise(problem: DerivativeProblem) -> float:
    may_be_solver = problem.derivative.function.capabilities.may_be_solver
    return compute_max_relative_noise(problem.formula_eps, may_be_solver, problem.evaluation.op.tolerance)


def compute_max_relative_noise(formula_eps: float, may_be_solver: bool, tolerance: float) -> float:
    """A jump above this fraction of the output's magnitude is a discontinuity of the function, and not noise."""
    solver_noise = MAX_SOLVER_NOISE if may_be_solver else 0
    return max(8 * FLOAT32_EPS, 2 * formula_eps, solver_noise, tolerance)


def get_rounding_noise(problem: DerivativeProblem) -> Noise:
    """Return the least noise that the function can have."""
    function = problem.derivative.function
    eps = FLOAT64_EPS if function.reaches_float64 else function.eps
    return Noise(eps, get_rounding_level(eps))


def estimate_noise(problem: DerivativeProblem) -> Noise:
    if not problem.derivative.function.capabilities.may_be_solver and not problem.evaluation.op.tolerance:
        return get_rounding_noise(problem)
    return problem.get_calibrated("noise", _measure_noise)


def _measure_noise(problem: DerivativeProblem) -> Noise:
    rounding_noise = get_rounding_noise(problem)
    paths = _remove_rule(problem, build_paths(problem))
    function, max_relative_noise = problem.derivative.function, get_max_relative_noise(problem)
    # A solver's error may oscillate steeply without a jump, and that is noise too.
    jumps, condition_numbers = measure_jumps(
        paths,
        problem.output_magnitudes,
        rounding_noise.level / 4,
        uses_every_grid=not function.capabilities.may_be_solver,
    )
    return _convert_jumps(function, rounding_noise.eps, max_relative_noise, jumps, condition_numbers)


def _compute_path_count(problem: DerivativeProblem) -> int:
    function = problem.derivative.function
    max_count = _MAX_PATH_COUNT if function.capabilities.is_promotable else _MAX_PATH_COUNT // 3
    count_by_size = _MAX_PATH_ELEMENTS // problem.evaluation.signature.size
    count_by_cost = compute_evaluation_budget(8 * _CALLS_PER_PATH * function.seconds_per_point)
    min_count = 1 if problem.evaluation.has_large_inputs else _MIN_PATH_COUNT
    return max(min(max_count, count_by_size, count_by_cost), min_count)


def build_paths(problem: DerivativeProblem) -> DirectionalProbes:
    """Return probes that move every input. The even rows hold ordinary values, and the odd rows edge values."""
    rng = problem.evaluation.batch.create_rng("noise")
    rows = np.resize(np.flatnonzero(problem.row_mask)[::2], _compute_path_count(problem))
    directions = {
        i: draw_dense_direction(rng, problem.parameters[i][rows], bounds) for i, bounds in problem.input_ranges.items()
    }
    return problem.build_probes(rows, directions)


def _remove_rule(problem: DerivativeProblem, paths: DirectionalProbes) -> DirectionalProbes:
    derivative, instance = problem.derivative, problem.evaluation.instance
    if derivative.is_promotable:
        return paths

    # The rule is a separate call here, and the noise needs only the function's values.
    function = derivative.function
    program = instance.guard_program(function.get_program(Precision.HIGHEST), function.output_types)

    def read_outputs(parameters: Arrays, cotangents: Arrays, directions: Directions) -> ProbeEvaluation:
        inputs, _ = instance.via.map_probes(parameters, {})
        outputs = program(frozendict(zip(function.input_types, inputs)))
        zeros = np.zeros(len(parameters[0]))
        return ProbeEvaluation(derivative.get_probed_outputs(outputs), zeros, zeros)

    return paths.replace_fields(function=ProbedFunction(read_outputs))


def _convert_jumps(
    function: Evaluator, eps: float, max_relative_noise: float, jumps: np.ndarray, condition_numbers: np.ndarray
) -> Noise:
    """Convert the largest relative jump on each path to a noise level."""
    is_rounding = jumps <= 4 * function.eps * (1 + condition_numbers)
    if not function.capabilities.is_promotable and (jumps[is_rounding] > function.eps / 16).any():
        eps = function.eps  # It accepts float64, but casts to its own dtype.
    # A solver's error is several times its last correction, and a few paths do not find the largest of those.
    levels = np.where(is_rounding, np.minimum(4 * jumps, get_rounding_level(function.eps)), 4 * jumps)
    return Noise(eps, max(get_rounding_level(eps), levels[jumps <= max_relative_noise].max(initial=0)))


def get_rounding_level(eps: float) -> float:
    """Return the relative noise that rounding causes: one ulp in half precision, and more where there is room."""
    if is_half_precision(eps):
        return eps
    return eps * (4 if eps > FLOAT64_EPS else 16)
