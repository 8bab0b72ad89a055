"""Verifying the gradients of all inputs at a point with one probe, where a probe for each would cost too much.

Each input's direction is scaled so that all contribute equally, and the tolerance is that of one contribution. So a
point that passes here would have passed each input's own dense probe. The other points are left to those probes.

Forward mode would need a call for each input to find those scales. So at a higher order its directions are not scaled,
and the tolerance is that of float64 instead, which is thousands of times smaller.
"""

from dataclasses import dataclass, replace

import numpy as np

from opcheck.execution.budget import compute_evaluation_budget
from opcheck.numerics.arrays import (
    compute_max_magnitudes,
    compute_row_dots,
    from_real_vectors,
    to_real_vectors,
)
from opcheck.numerics.directions import (
    Directions,
    compute_direction_weight,
    draw_ascent_direction,
    draw_dense_direction,
)
from opcheck.numerics.estimate import SAFETY_FACTOR, SIGNIFICANT_RATIO
from opcheck.oracles.noise_estimation import get_rounding_noise
from opcheck.oracles.oracle import ProbeStatus
from opcheck.oracles.problem import DerivativeProblem
from opcheck.oracles.selection import MIN_RELATIVE_TOLERANCE, build_finite_difference_oracle

MANY_INPUTS = 9  # Every call transfers every input, so the cost of separate probes grows quadratically.
_CALLS_PER_INPUT = 3  # At each point, for the input's own probes.


@dataclass(frozen=True)
class JointScreening:
    verified_rows: np.ndarray  # A mask.
    resolutions: dict[int, float]  # By input index. Empty if no row is verified.
    remaining_problem: DerivativeProblem


def screen_inputs_jointly(problem: DerivativeProblem) -> JointScreening:
    verified_rows = np.zeros_like(problem.row_mask)
    if not _is_worthwhile(problem):
        return JointScreening(verified_rows, {}, problem)
    rows, directions = _draw_directions(problem)
    oracle = build_finite_difference_oracle(problem, get_rounding_noise(problem))

    gradients = {}
    if problem.results:
        gradients = {index: problem.derivative.get_gradient(problem.results, index)[rows] for index in directions}
        directions, scale = _balance_directions(problem, rows, directions, gradients)
        probes = problem.build_probes(rows, directions)
        tolerance = oracle.relative_tolerance * scale
        strict_oracle = replace(oracle, relative_tolerance=oracle.relative_tolerance / len(directions))
    else:
        probes = problem.build_probes(rows, directions)
        tolerance = MIN_RELATIVE_TOLERANCE * probes.error_scale
        strict_oracle = replace(oracle, relative_tolerance=MIN_RELATIVE_TOLERANCE)
    results, _ = strict_oracle.screen_probes(probes)
    # The shorter directions may have left only noise.
    is_precise = results.min_detectable_error < SAFETY_FACTOR * SIGNIFICANT_RATIO * tolerance
    is_verified = (results.status == ProbeStatus.AGREES) & is_precise
    verified_rows[np.setdiff1d(rows, rows[~is_verified])] = True
    is_verified &= verified_rows[rows]

    resolutions = {}
    for index in gradients if is_verified.any() else ():
        ratios = results.min_detectable_error / np.abs(compute_row_dots(gradients[index], directions[index]))
        resolutions[index] = float(ratios[is_verified].min())
    return JointScreening(verified_rows, resolutions, replace(problem, row_mask=problem.row_mask & ~verified_rows))


def _draw_directions(problem: DerivativeProblem) -> tuple[np.ndarray, Directions]:
    """Return the row of each probe, and its directions. A last probe along the gradient gives the best resolution."""
    rows = np.flatnonzero(problem.row_mask)
    rng = problem.evaluation.batch.create_rng(f"joint probes {problem.order}")
    directions = {
        index: draw_dense_direction(rng, problem.parameters[index][rows], bounds)
        for index, bounds in problem.input_ranges.items()
    }
    if not (problem.results and problem.is_calibrating and problem.order == 1):
        return rows, directions
    for index, bounds in problem.input_ranges.items():
        gradient = problem.derivative.get_gradient(problem.results, index)[rows[:1]]
        ascent = draw_ascent_direction(rng, problem.parameters[index][rows[:1]], gradient, bounds)
        directions[index] = np.concatenate([directions[index], ascent])
    return np.append(rows, rows[0]), directions


def _balance_directions(
    problem: DerivativeProblem, rows: np.ndarray, directions: Directions, gradients: dict[int, np.ndarray]
) -> tuple[Directions, np.ndarray]:
    """Return `directions` shortened so that each input contributes the same derivative scale, and that scale."""
    scales = {}
    for index, direction in directions.items():
        typical_magnitudes = problem.get_gradient_scale(index) * problem.cotangent_magnitudes[rows]
        magnitudes = np.maximum(compute_max_magnitudes(gradients[index]), typical_magnitudes)
        scales[index] = magnitudes * compute_direction_weight(direction)
    min_scale = np.min(list(scales.values()), axis=0)
    balanced = {}
    for index, direction in directions.items():
        factors = np.nan_to_num(min_scale / scales[index])
        balanced[index] = from_real_vectors(to_real_vectors(direction) * factors[:, None], direction)
    return balanced, min_scale


def _is_worthwhile(problem: DerivativeProblem) -> bool:
    evaluation, derivative = problem.evaluation, problem.derivative
    input_count = len(problem.input_ranges)
    if not derivative.is_promotable or evaluation.op.tolerance or evaluation.op.surrogate or input_count == 1:
        return False
    if problem.order == 1 and not problem.results:  # Its resolution is measured against each input's gradient.
        return False
    max_row_count = compute_evaluation_budget(_CALLS_PER_INPUT * input_count * derivative.seconds_per_point)
    if problem.order > 1 and len(evaluation.batch) > max_row_count:
        return True
    if derivative.function.capabilities.has_loops:  # A solver's noise would leave every point to the other probes.
        return False
    return evaluation.has_large_inputs or input_count >= MANY_INPUTS
