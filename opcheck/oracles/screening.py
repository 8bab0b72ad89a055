"""The first stage of the finite-difference oracle: accepting most probes at a cost of two evaluations each.

The Simpson residual of a correct rule is `O(h**4) + noise / h`, which is smallest near `h = relative_noise**(1 / 5)`.
A probe whose residual is within the tolerance at that step agrees. Otherwise the step shrinks and the test repeats,
until one of these holds:

- The residual vanishes. It was truncation error, or a nearby kink, and the probe agrees.
- The asymmetry does not shrink, and is large enough to explain the residual. The probe is at a kink, and undetermined.
- The residual converges to a nonzero value, or noise leaves no shorter step. The probe is a suspect.

Screening never reports a mismatch.
"""

from typing import NamedTuple

import numpy as np

from opcheck.numerics.arrays import compute_positive_median
from opcheck.numerics.directions import MAX_STEP
from opcheck.numerics.estimate import SAFETY_FACTOR, SIGNIFICANT_RATIO
from opcheck.numerics.noise_model import NoiseModel
from opcheck.numerics.probes import DirectionalProbes
from opcheck.numerics.simpson import compute_trapezoid_residual, run_simpson_test
from opcheck.oracles.oracle import ProbeResults, ProbeStatus

_OPTIMAL_STEP_EXPONENT = 0.2  # Balances truncation error in step**4 with noise in 1 / step.
_TRAPEZOID_STEP_EXPONENT = 1 / 3  # The same for truncation error in step**2.
_LONG_STEP_RATIO = 16  # A step longer than the optimal one is tried only if noise requires this many times as much.
_STEP_REDUCTION = 256  # Reduces truncation error by 2**32, and the probability of crossing a kink by 256.
_CONVERGED_RESIDUAL_CHANGE = 1 / 16  # Relative, between consecutive steps.


class ScreeningResult(NamedTuple):
    suspect_rows: np.ndarray
    median_relative_residual: float  # Over all probes. It is large if the rule is wrong nearly everywhere.


def screen_probes(
    probes: DirectionalProbes,
    results: ProbeResults,
    noise_model: NoiseModel,
    tolerance: np.ndarray,
    tries_one_step: bool = False,
) -> ScreeningResult:
    """Record in `results` the probes that agree within the absolute `tolerance`, and return the suspects.

    With `tries_one_step`, the trapezoidal rule comes first. It halves the cost where the function is smooth.
    """
    noise = noise_model.compute_noise(probes)
    optimal_step = min(noise_model.relative_noise**_OPTIMAL_STEP_EXPONENT, MAX_STEP)
    # A small derivative of a large value needs a long step to bring the noise within the tolerance.
    required_steps = np.fmin(noise / tolerance, MAX_STEP)
    steps = np.where(required_steps > _LONG_STEP_RATIO * optimal_step, required_steps, optimal_step)
    last_residuals = np.full(len(probes), np.inf)
    last_asymmetries = np.full(len(probes), np.inf)

    is_rule_finite = np.isfinite(results.rule_derivative)
    suspect_groups = [np.flatnonzero(~is_rule_finite)]
    rows = np.flatnonzero(is_rule_finite)
    if tries_one_step:
        step = noise_model.relative_noise**_TRAPEZOID_STEP_EXPONENT
        _screen_with_one_step(probes, results, step, noise / step, tolerance)
        rows = rows[results.status[rows] != ProbeStatus.AGREES]
    while len(rows):
        step = steps[rows]
        active_probes = probes if len(rows) == len(probes) else probes[rows]  # Indexing copies the inputs.
        signed_residual, asymmetry = run_simpson_test(active_probes, step)
        residual = np.abs(signed_residual)
        last_residual = last_residuals[rows]
        error = noise[rows] / step

        # A shorter step has more noise. It may accept a probe only if it would have shown the previous residual.
        is_too_noisy = error > last_residual / SIGNIFICANT_RATIO
        agrees = (residual <= tolerance[rows] + error) & ~is_too_noisy
        _record_agreement(results, rows[agrees], signed_residual[agrees], error[agrees], tolerance)

        # The asymmetry of a smooth function decays with the step, and a kink explains no residual far above it.
        has_kink = (
            (asymmetry > last_asymmetries[rows] / SIGNIFICANT_RATIO)
            & (asymmetry > SIGNIFICANT_RATIO * error)
            & (residual < SAFETY_FACTOR * asymmetry)
        )
        is_unresolved = ~(agrees | has_kink)

        is_residual_stable = np.abs(residual - last_residual) < _CONVERGED_RESIDUAL_CHANGE * last_residual
        has_converged = is_residual_stable & ~(asymmetry > residual)  # Not `<=`, since the asymmetry may be NaN.
        steps[rows] = np.where(step > optimal_step, optimal_step, step / _STEP_REDUCTION)
        is_last_step = steps[rows] < noise_model.steps[-1]
        is_suspect = is_unresolved & (has_converged | is_too_noisy | is_last_step)
        suspect_groups.append(rows[is_suspect])

        last_residuals[rows] = residual
        last_asymmetries[rows] = asymmetry
        rows = rows[is_unresolved & ~is_suspect]

    suspect_rows = np.sort(np.concatenate(suspect_groups))
    return ScreeningResult(suspect_rows, compute_positive_median(last_residuals / np.abs(results.rule_derivative)))


def _screen_with_one_step(
    probes: DirectionalProbes, results: ProbeResults, step: float, error: np.ndarray, tolerance: np.ndarray
) -> None:
    """Accept a probe only if its noise is within the tolerance too, so that the short step costs no resolution."""
    if len(rows := np.flatnonzero(error < tolerance)):
        residual = compute_trapezoid_residual(probes[rows], step)
        agrees = np.abs(residual) + error[rows] <= tolerance[rows]
        _record_agreement(results, rows[agrees], residual[agrees], error[rows[agrees]], tolerance)


def _record_agreement(
    results: ProbeResults, rows: np.ndarray, residual: np.ndarray, error: np.ndarray, tolerance: np.ndarray
) -> None:
    """`residual` and `error` have one element for each of `rows`, and `tolerance` one for each probe."""
    results.status[rows] = ProbeStatus.AGREES
    results.min_detectable_error[rows] = tolerance[rows] + SIGNIFICANT_RATIO * (error + np.abs(residual))
    results.oracle_derivative[rows] = results.rule_derivative[rows] + residual
    results.error_bound[rows] = error
