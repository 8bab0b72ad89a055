"""Part of the gradient check: finding one wrong element that a dense probe cannot resolve.

A dense probe over `n` elements must allow for the tolerance of each, which adds up to about `3 * sqrt(n)` tolerances.
In half precision, or with `tolerance=`, that sum can exceed an entire element. Another VJP then locates the most
suspicious element, and the oracle checks that element alone. The locator cannot cause a finding, so it need not be
trusted: autodiff of the forward is wrong at the zero of a stable softplus.
"""

import math

import numpy as np

from opcheck.execution.derivative import Derivative
from opcheck.numerics.arrays import compute_finite_magnitudes, compute_max_magnitudes, to_real_vectors
from opcheck.numerics.directions import build_direction, draw_signed_weights
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison
from opcheck.oracles.oracle import ProbeStatus

# As a fraction of the largest element of the gradient, so that a smaller element that is entirely wrong is found too.
_TARGET_RESOLUTION = 0.25
_MAX_BLOCK_COUNT = 64  # Without a locator, the input is probed in blocks. Each costs calls of the op.


def probe_single_elements(
    comparison: DerivativeComparison, result: InputComparison
) -> tuple[InputComparison | None, float]:
    """Return additional probes if `result` needs them, and the smallest error in one element that would be found."""
    agrees = result.verdicts.status == ProbeStatus.AGREES
    ratios = (result.verdicts.min_detectable_error / result.probes.error_scale)[agrees]
    ratios = ratios[np.isfinite(ratios)]
    if not len(ratios):
        return None, 0
    probe_resolution = float(np.median(ratios))
    element_count = to_real_vectors(result.probes.inputs[result.input_index][:1]).size
    if (resolution := _compute_element_resolution(probe_resolution, element_count)) <= _TARGET_RESOLUTION:
        return None, resolution
    if locator := _select_locator(comparison, result.input_index):
        return _probe_located_elements(comparison, result, locator), probe_resolution

    block_count = min(element_count, _MAX_BLOCK_COUNT)
    resolution = _compute_element_resolution(probe_resolution, math.ceil(element_count / block_count))
    return _probe_blocks(comparison, result, int(result.rows[agrees][0]), block_count), resolution


def _compute_element_resolution(probe_resolution: float, element_count: int) -> float:
    """The smallest weight in a direction is half of the typical one."""
    return probe_resolution * min(2 * element_count - 1, 6 * math.sqrt(element_count))


def _select_locator(comparison: DerivativeComparison, input_index: int) -> Derivative | None:
    instance = comparison.problem.evaluation.instance
    if not comparison.problem.derivative.is_reverse or input_index in instance.via.mapped_leaves:
        return None
    if comparison.trusted:
        return comparison.trusted if comparison.trusted.is_reverse else None
    return instance.autodiff_vjp


def _probe_located_elements(
    comparison: DerivativeComparison, result: InputComparison, locator: Derivative
) -> InputComparison | None:
    evaluation, index = comparison.problem.evaluation, result.input_index
    actual = comparison.problem.derivative.get_gradient(evaluation.vjp_results, index)
    expected = locator.get_gradient(locator.program(evaluation.arguments), index)
    differences = compute_finite_magnitudes(to_real_vectors(actual) - to_real_vectors(expected))
    is_suspect = differences.max(axis=1) > _TARGET_RESOLUTION * compute_max_magnitudes(expected)
    rows = np.flatnonzero(is_suspect & comparison.problem.row_mask)
    if not len(rows):
        return None
    weights = np.arange(differences.shape[1]) == differences[rows].argmax(axis=1)[:, None]
    return _probe_weights(comparison, result, rows, weights.astype(float))


def _probe_blocks(
    comparison: DerivativeComparison, result: InputComparison, row: int, block_count: int
) -> InputComparison:
    element_count = to_real_vectors(comparison.problem.parameters[result.input_index][:1]).size
    is_in_block = np.arange(element_count) % block_count == np.arange(block_count)[:, None]
    rng = comparison.problem.evaluation.batch.create_rng("blocks")
    weights = is_in_block * draw_signed_weights(rng, (1, element_count))
    return _probe_weights(comparison, result, np.full(block_count, row), weights)


def _probe_weights(
    comparison: DerivativeComparison, result: InputComparison, rows: np.ndarray, weights: np.ndarray
) -> InputComparison:
    problem, index = comparison.problem, result.input_index
    directions = build_direction(weights, problem.parameters[index][rows], problem.input_ranges[index])
    return comparison.compare_directions(rows, {index: directions}, result.probes.gradient_magnitude[0])
