"""Measuring the noise in a function's values, from rounding, printed digits or a solver's tolerance.

An iterative solver is smooth between the points where its iteration count changes, so its noise is invisible near a
typical point. It has to be found along a long interval, as a jump.

On a grid of spacing `h`, the eighth-order finite difference is of order `h**8` for a smooth function, of order `h` at a
kink, and independent of `h` at a jump. So the search takes the largest such difference on a grid, refines the grid
around it, and repeats. A peak that does not decay under refinement is a jump, and its height is the noise.
"""

import math

import numpy as np

from opcheck.numerics.arrays import compute_finite_magnitudes, compute_max_magnitudes, flatten_rows
from opcheck.numerics.directions import MAX_STEP
from opcheck.numerics.estimate import SIGNIFICANT_RATIO
from opcheck.numerics.probes import DirectionalProbes

_NODE_COUNT = 25
_DIFFERENCE_ORDER = 8
_UNIT_JUMP_PEAK = math.comb(_DIFFERENCE_ORDER - 1, _DIFFERENCE_ORDER // 2)  # The largest difference of a unit jump.
_REFINED_INTERVAL_COUNT = 4  # The next grid spans this many of the 24 intervals, so it is 6 times finer.
_MAX_GRID_COUNT = 10


def measure_jumps(
    probes: DirectionalProbes, output_magnitudes: list[float], min_jump: float, uses_every_grid: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the jump and the condition number that are found along each probe.

    A jump is relative to the output, or to its typical size in `output_magnitudes` if that is larger. It is zero if
    there is none above `min_jump`. The condition number is the factor by which the function amplifies input rounding.

    With `uses_every_grid`, a jump must persist on the finest grid, which tells it from a steep but smooth slope.
    """
    probe_count = len(probes)
    jumps = np.zeros(probe_count)
    max_relative_derivative = np.zeros(probe_count)
    grid_starts = np.zeros(probe_count)
    grid_width = MAX_STEP
    previous_peaks = np.full(probe_count, np.inf)
    second_previous_peaks = np.full(probe_count, np.inf)
    active_rows = np.arange(probe_count)

    for grid_index in range(_MAX_GRID_COUNT):
        spacing = grid_width / (_NODE_COUNT - 1)
        steps = grid_starts[active_rows, None] + spacing * np.arange(_NODE_COUNT)
        values = _evaluate_relative_outputs(probes[active_rows], steps, output_magnitudes)
        if grid_index == 0:
            max_relative_derivative = _compute_max_differences(values, 1).max(1) / spacing

        differences = _compute_max_differences(values, _DIFFERENCE_ORDER)
        peaks = differences.max(1) / _UNIT_JUMP_PEAK
        is_significant = peaks > min_jump
        # Two refinements are 36-fold, so the peak of a kink decays clearly wherever it falls between the nodes.
        is_jump = is_significant & (peaks > second_previous_peaks[active_rows] / SIGNIFICANT_RATIO)
        # The peak at the edge of a logarithm's domain does not decay either, and it is not noise.
        is_finite = np.isfinite(values)
        is_jump &= (is_finite == is_finite[:, :1]).all(axis=(1, 2))
        is_jump &= not uses_every_grid or grid_index == _MAX_GRID_COUNT - 1
        jumps[active_rows[is_jump]] = np.maximum(peaks, previous_peaks[active_rows])[is_jump]

        peak_nodes = differences.argmax(1) + _DIFFERENCE_ORDER // 2
        grid_starts[active_rows] += spacing * (peak_nodes - _REFINED_INTERVAL_COUNT // 2)
        grid_width = _REFINED_INTERVAL_COUNT * spacing
        second_previous_peaks[active_rows] = previous_peaks[active_rows]
        previous_peaks[active_rows] = peaks
        active_rows = active_rows[is_significant & ~is_jump]
        if not len(active_rows):
            break
    return jumps, max_relative_derivative * probes.relative_input_magnitude


def _compute_max_differences(values: np.ndarray, order: int) -> np.ndarray:
    """Return the largest finite difference of `order` over the output elements, indexed `[probe, first_node]`."""
    return compute_finite_magnitudes(np.diff(values, order, axis=1)).max(2, initial=0)


def _evaluate_relative_outputs(
    probes: DirectionalProbes, steps: np.ndarray, output_magnitudes: list[float]
) -> np.ndarray:
    """Return all outputs at `steps`, each divided by its magnitude, indexed `[probe, node, element]`."""
    output_scales = [
        np.maximum(compute_max_magnitudes(output), typical_magnitude)
        for output, typical_magnitude in zip(probes.origin.outputs, output_magnitudes)
    ]
    chunk_values = []
    for chunk in probes.evaluate_chunks(steps):
        relative_outputs = [
            flatten_rows(output) / output_scale[chunk.probe_indices, None]
            for output, output_scale in zip(chunk.evaluation.outputs, output_scales)
        ]
        chunk_values.append(np.hstack(relative_outputs))
    return np.concatenate(chunk_values).reshape(*steps.shape, -1)
