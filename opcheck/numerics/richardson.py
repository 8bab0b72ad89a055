"""Estimating a directional derivative and its error by Richardson extrapolation.

The difference quotients of a smooth `phi` are power series in the step `h`:

    (phi(h) - phi(0)) / h        = phi'(0) + a1 * h    + a2 * h**2 + ...
    (phi(h) - phi(-h)) / (2 * h) = phi'(0) + b1 * h**2 + b2 * h**4 + ...

The steps form a geometric sequence. The polynomial in `h` (or `h**2`) through three consecutive quotients, evaluated at
zero, cancels the two leading error terms. That is a fixed linear combination, whose weights are the first row of an
inverse Vandermonde matrix.

Truncation error falls with `h`, while noise in the values grows as `1 / h`, and the best step is not known in advance.
So every step gets an estimate and an error bound, and the smallest bound wins. The bound has two terms: the change to
the estimate at the next step, as in SciPy's `differentiate`, and the expected noise, amplified by the weights.

Arrays are indexed `[probe, step_index]`, with the longest step first.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from opcheck.numerics.arrays import compute_finite_magnitudes
from opcheck.numerics.directions import MAX_STEP
from opcheck.numerics.estimate import SAFETY_FACTOR, Estimate
from opcheck.numerics.probes import DirectionalProbes

_MIN_STEP = 2.0**-41  # Leaves about 11 significant bits in a float64 function difference.
_MIN_STEP_TO_NOISE_RATIO = 16  # A shorter step measures mostly noise.
_MIN_STEP_COUNT = 7  # Gives four error bounds, since each uses four consecutive steps.
_LOW_NOISE = 1e-10  # Below this relative noise, the usable steps span so many decades that a coarse ratio suffices.
_COARSE_STEP_RATIO = 4.0
_FINE_STEP_RATIO = 2.0
_EXTRAPOLATION_NODE_COUNT = 3
# Difference quotients grow as (1 / step)**exponent, where the exponent is 0 if smooth, and 1 if chaotic.
_ROUGHNESS_EXPONENT = 0.25


class DerivativeEstimate(NamedTuple):
    """One estimate for each probe."""

    value: np.ndarray
    error: np.ndarray
    step: np.ndarray

    def to_estimate(self, has_kink: np.ndarray | bool = False) -> Estimate:
        return Estimate(self.value, SAFETY_FACTOR * self.error, has_kink)


@dataclass(frozen=True)
class SchemeEstimates:
    """The estimates of one difference scheme at every step."""

    values: np.ndarray
    errors: np.ndarray  # Infinite where the step is out of bounds, or where a shorter step contradicts the estimate.
    raw_errors: np.ndarray  # `errors`, without regard to contradictions.
    rule_variations: np.ndarray  # How far the rule departs from its value at the origin, within the step.
    steps: np.ndarray

    def select_best_estimate(self) -> DerivativeEstimate:
        step_indices = self.errors.argmin(1)
        best = np.arange(len(step_indices)), step_indices
        return DerivativeEstimate(self.values[best], self.errors[best], self.steps[step_indices])


@dataclass(frozen=True)
class RichardsonTable:
    forward: SchemeEstimates
    backward: SchemeEstimates
    central: SchemeEstimates
    # The rule at the origin plus the Simpson residual. It needs no extrapolation, so it amplifies noise the least.
    simpson: SchemeEstimates
    difference_magnitudes: np.ndarray  # `|phi(t) - phi(0)|`, indexed `[side, probe, step_index]`.
    steps: np.ndarray

    @property
    def schemes(self) -> tuple[SchemeEstimates, ...]:
        return self.forward, self.backward, self.central, self.simpson

    def has_kink(self, tolerance: np.ndarray) -> np.ndarray:
        """Whether the one-sided derivatives differ by more than their errors and the absolute `tolerance`."""
        forward = self.forward.select_best_estimate().to_estimate()
        backward = self.backward.select_best_estimate().to_estimate()
        return forward.refutes(backward.add_error(tolerance)) & np.isfinite(backward.value)

    @property
    def is_rough(self) -> np.ndarray:
        """Whether some difference quotient is far larger than the function's total variation over the longest step."""
        max_growth = (self.steps[0] / self.steps[-1]) ** _ROUGHNESS_EXPONENT
        max_quotient = (self.difference_magnitudes / self.steps).max((0, 2))
        max_difference = self.difference_magnitudes.max((0, 2))
        return max_quotient > max_growth * max_difference / self.steps[0]

    def select_best_estimate(self) -> DerivativeEstimate:
        """Return the most accurate estimate that does not depend on the rule."""
        estimates = [scheme.select_best_estimate() for scheme in (self.forward, self.backward, self.central)]
        values, errors, steps = np.stack(estimates, axis=1)
        best = errors.argmin(0), np.arange(errors.shape[1])
        return DerivativeEstimate(values[best], errors[best], steps[best])


def compute_steps(relative_noise: float) -> np.ndarray:
    """Return a geometric sequence from `MAX_STEP` down to the shortest step that `relative_noise` leaves useful."""
    ratio = _COARSE_STEP_RATIO if relative_noise < _LOW_NOISE else _FINE_STEP_RATIO
    shortest_step = max(_MIN_STEP_TO_NOISE_RATIO * relative_noise, _MIN_STEP)
    step_count = int(np.log(MAX_STEP / shortest_step) / np.log(ratio)) + 1
    return MAX_STEP * ratio ** -np.arange(max(step_count, _MIN_STEP_COUNT))


def extrapolate_differences(probes: DirectionalProbes, steps: np.ndarray, noise: np.ndarray) -> RichardsonTable:
    """Evaluate `probes` at `steps` on both sides. `noise` is the absolute error of each probe's function difference."""
    signed_steps = np.concatenate([steps, -steps])
    function_differences, rule_derivatives = probes.sample_in_bounds(np.tile(signed_steps, (len(probes), 1)))
    forward_quotients, backward_quotients = np.split(function_differences / signed_steps, 2, axis=1)
    central_quotients = (forward_quotients + backward_quotients) / 2

    forward_rule, backward_rule = np.split(rule_derivatives, 2, axis=1)
    central_rule = (forward_rule + backward_rule) / 2
    origin_rule = probes.origin.directional_derivative[:, None]
    # Simpson's mean of the rule over [-h, h] is origin_rule + (central_rule - origin_rule) / 3.
    simpson_quotients = central_quotients - (central_rule - origin_rule) / 3

    ratio = steps[0] / steps[1]
    one_sided_weights = _compute_weights(ratio)
    central_weights = _compute_weights(ratio**2)

    def build_scheme(
        quotients: np.ndarray, quotient_weights: np.ndarray, rule_values: np.ndarray, rule_weights: np.ndarray
    ) -> SchemeEstimates:
        # Each shorter step in the combination has `ratio` times the noise, and independent errors add in quadrature.
        noise_gain = np.linalg.norm(quotient_weights * ratio ** np.arange(len(quotient_weights)))
        rule_deviations = np.abs(_apply_weights(rule_values, rule_weights) - origin_rule)
        values = _apply_weights(quotients, quotient_weights)
        return _estimate_errors(values, rule_deviations, steps, noise * noise_gain)

    return RichardsonTable(
        forward=build_scheme(forward_quotients, one_sided_weights, forward_rule, one_sided_weights),
        backward=build_scheme(backward_quotients, one_sided_weights, backward_rule, one_sided_weights),
        central=build_scheme(central_quotients, central_weights, central_rule, central_weights),
        simpson=build_scheme(simpson_quotients, np.ones(1), central_rule, central_weights),
        difference_magnitudes=compute_finite_magnitudes(np.stack(np.split(function_differences, 2, axis=1))),
        steps=steps,
    )


@cache
def _compute_weights(ratio: float) -> np.ndarray:
    """Return the weights that map a polynomial's values at 1, 1 / ratio, ... to its value at 0."""
    nodes = ratio ** -np.arange(_EXTRAPOLATION_NODE_COUNT)
    return np.linalg.inv(np.vander(nodes, increasing=True))[0]


def _apply_weights(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(values, len(weights), axis=1) @ weights


def _compute_suffix_maxima(values: np.ndarray) -> np.ndarray:
    """Return, at each step, the largest of `values` at that step or a shorter one, ignoring NaN."""
    return np.fmax.accumulate(values[:, ::-1], axis=1)[:, ::-1]


def _estimate_errors(
    values: np.ndarray, rule_deviations: np.ndarray, steps: np.ndarray, noise: np.ndarray
) -> SchemeEstimates:
    step_count = min(values.shape[1] - 1, rule_deviations.shape[1])
    changes = np.abs(np.diff(values, axis=1))[:, :step_count]
    values = values[:, :step_count]
    steps = steps[:step_count]

    # Noise that is observed at a short step is present at a longer one too, where it may cancel by chance.
    observed_noise = _compute_suffix_maxima(changes * steps)
    raw_errors = (SAFETY_FACTOR * observed_noise + noise[:, None]) / steps
    raw_errors = np.where(np.isfinite(changes) & np.isfinite(raw_errors), raw_errors, np.inf)

    # A staircase or a fast oscillation looks linear at long steps, so an estimate must agree with all shorter steps.
    pairwise_distances = np.abs(values[:, :, None] - values[:, None])
    pairwise_errors = SAFETY_FACTOR * (raw_errors[:, :, None] + raw_errors[:, None])
    is_contradicted = np.triu(pairwise_distances > pairwise_errors).any(2)
    errors = np.where(is_contradicted, np.inf, raw_errors)

    rule_variations = _compute_suffix_maxima(np.nan_to_num(rule_deviations, nan=np.inf))[:, :step_count]
    return SchemeEstimates(values, errors, raw_errors, rule_variations, steps)
