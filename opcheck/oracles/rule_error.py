"""The errors that a correct rule has beyond its base tolerance. Each costs evaluations or a compile, so it is estimated
only for the probes that would otherwise be a finding.

Each function takes the probes and the step at which each showed its mismatch, and returns an absolute error for each.
"""

from collections.abc import Callable

import numpy as np

from opcheck.numerics.arrays import compute_finite_magnitudes
from opcheck.numerics.comparison import compute_relative_errors
from opcheck.numerics.directions import MAX_STEP
from opcheck.numerics.estimate import SAFETY_FACTOR
from opcheck.numerics.precision import GROSS_ERROR
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction, step_inputs
from opcheck.numerics.simpson import run_simpson_test

type RuleErrorEstimator = Callable[[DirectionalProbes, np.ndarray], np.ndarray]

_SAMPLE_COUNT = 8
_SAMPLE_SPACING = 2.0**-10  # Far enough apart to round independently in float32.
_SOLVER_ERROR_RATIO = 16  # Of a solver's worst error to its typical one, and of that to its variation.


def estimate_native_error(native_function: ProbedFunction, probes: DirectionalProbes, step: np.ndarray) -> np.ndarray:
    """The rule's rounding error at its own dtypes, near each origin. A smaller error in its formula has no effect."""
    steps = np.tile(_SAMPLE_SPACING * np.arange(_SAMPLE_COUNT // 2), (len(probes), 1))
    _, native_derivatives = probes.replace_fields(function=native_function).sample_in_bounds(steps)
    _, float64_derivatives = probes.sample_in_bounds(steps)
    return compute_finite_magnitudes(native_derivatives - float64_derivatives).max(1)


def estimate_constant_error(
    perturb_constants: Callable[[], ProbedFunction], probes: DirectionalProbes, step: np.ndarray
) -> np.ndarray:
    """The effect of rounding the constants, as when the forward divides by 3 and the rule multiplies by 0.334."""
    # Beside the origin, since perturbing the constant in `x == 0.3` would excuse any error at that point.
    copies = probes.remove_bounds().tile_probes(2)
    steps = np.tile(np.minimum(step, _SAMPLE_SPACING), 2)
    offsets = np.repeat([-2, 2], len(probes)) * steps
    sides = copies.replace_fields(inputs=step_inputs(copies.inputs, copies.directions, offsets))
    perturbed_residuals = [
        run_simpson_test(sides.replace_fields(function=perturb_constants()), steps).residual
        for _ in range(_SAMPLE_COUNT)
    ]
    changes = compute_finite_magnitudes(perturbed_residuals - run_simpson_test(sides, steps).residual)
    return SAFETY_FACTOR * changes.reshape(-1, len(probes)).max(0)


def estimate_approximation_error(
    get_precise_function: Callable[[], ProbedFunction | None], probes: DirectionalProbes, step: np.ndarray
) -> np.ndarray:
    """The error in the slope of a forward that approximates the function whose exact derivative the rule gives.

    Such a forward selects a more precise algorithm for float64, as `jax.scipy.linalg.expm` does.
    """
    if not (precise_function := get_precise_function()):
        return np.zeros(len(probes))
    precise_probes = probes.replace_fields(function=precise_function)
    changes = run_simpson_test(precise_probes, step).residual - run_simpson_test(probes, step).residual
    floors = [0] * len(probes.cotangents)
    value_errors = compute_relative_errors(probes.origin.outputs, precise_probes.origin.outputs, floors).max(0)
    # Otherwise it computes another function in float64, as it does if it draws random floats.
    return np.where(value_errors < GROSS_ERROR, SAFETY_FACTOR * compute_finite_magnitudes(changes), 0)


def estimate_solver_error(solver_accuracy: float, probes: DirectionalProbes, step: np.ndarray) -> np.ndarray:
    """The error from a solver's tolerance. `solver_accuracy` bounds its typical size, relative to the derivative.

    That error varies along a probe, as the iteration count or the step sizes do. So it does not explain a constant
    factor, and it explains nothing where the rule is consistently off by more than `solver_accuracy`.
    """
    node_count = 2 * _SAMPLE_COUNT
    spacing = MAX_STEP / node_count
    copies = probes.tile_probes(node_count)
    offsets = np.repeat(spacing * np.arange(node_count), len(probes))
    nodes = copies.replace_fields(inputs=step_inputs(copies.inputs, copies.directions, offsets))
    steps = np.tile(np.minimum(step, spacing), node_count)
    residuals = run_simpson_test(nodes, steps).residual.reshape(node_count, -1)
    derivatives = nodes.origin.directional_derivative.reshape(node_count, -1)

    factors = np.nan_to_num(np.nanmedian(residuals / derivatives, axis=0), posinf=0, neginf=0)
    variation = compute_finite_magnitudes(residuals - factors * derivatives).max(0)
    typical_error = np.abs(np.nanmedian(residuals / nodes.error_scale.reshape(node_count, -1), axis=0))
    # The error of the solver's values is small, so where its slope is steep, a longer step averages it out.
    local_error = np.fmin(np.abs(residuals[0]), np.abs(run_simpson_test(probes, 2 * spacing).residual))
    is_small = (typical_error <= solver_accuracy) & (
        local_error <= _SOLVER_ERROR_RATIO * solver_accuracy * probes.error_scale
    )
    return np.where(is_small, _SOLVER_ERROR_RATIO * variation, 0)
