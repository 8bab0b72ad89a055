"""Showing that a rule is wrong over an interval, by the mean value theorem.

If `phi` is continuous and piecewise differentiable on an interval, its difference quotient lies between the extremes of
`phi'` there. So if the rule stays within `variation` of its value at the origin, a correct rule satisfies

    |estimate - rule(0)| <= error + variation.

An estimate at any step, from any scheme, that violates this is evidence against the rule. The argument does not need
`phi` to be differentiable at the origin, so it holds at kinks too.
"""

import numpy as np

from opcheck.numerics.estimate import NONSMOOTH_RATIO, SAFETY_FACTOR, SIGNIFICANT_RATIO, Estimate
from opcheck.numerics.noise_model import NoiseModel
from opcheck.numerics.probes import DirectionalProbes
from opcheck.numerics.richardson import DerivativeEstimate, RichardsonTable


def find_interval_mismatches(
    probes: DirectionalProbes, table: RichardsonTable, noise_model: NoiseModel, tolerance: np.ndarray
) -> tuple[np.ndarray, DerivativeEstimate]:
    """Return a mask of the probes whose rule is wrong over an interval, and the best estimate that shows it."""
    # Each column is one step of one scheme.
    values = np.hstack([scheme.values for scheme in table.schemes])
    errors = np.hstack([scheme.errors for scheme in table.schemes])
    raw_errors = np.hstack([scheme.raw_errors for scheme in table.schemes])
    rule_variations = np.hstack([scheme.rule_variations for scheme in table.schemes])
    steps = np.concatenate([scheme.steps for scheme in table.schemes])
    rule = Estimate(probes.origin.directional_derivative[:, None], tolerance[:, None])
    discrepancies = np.abs(values - rule.value)

    max_noise_jump = noise_model.max_relative_noise * noise_model.compute_output_magnitude(probes)[:, None]
    noise = noise_model.compute_noise(probes)[:, None]
    # Extrapolation amplifies the noise in a function difference, which is not a jump.
    is_continuous = errors * steps <= max_noise_jump + NONSMOOTH_RATIO * noise
    measured = Estimate(values, SAFETY_FACTOR * (errors + rule_variations), is_nonsmooth=~is_continuous)
    is_evidence = measured.refutes(rule)
    best_columns = np.where(is_evidence, errors, np.inf).argmin(1)
    best = np.arange(len(probes)), best_columns

    # Quantized values look constant or curved at short steps. A longer step that agrees with the rule refutes them,
    # provided that any contradiction between the two is small enough to be noise.
    is_usable = np.isfinite(errors) | (raw_errors * steps <= max_noise_jump)
    agrees = Estimate(values, SAFETY_FACTOR * raw_errors).confirms(rule)
    is_precise = np.maximum(discrepancies, raw_errors) < discrepancies[best][:, None] / SIGNIFICANT_RATIO
    is_refuted = (is_usable & agrees & is_precise).any(1)

    return is_evidence.any(1) & ~is_refuted, DerivativeEstimate(values[best], errors[best], steps[best_columns])
