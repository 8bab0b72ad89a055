"""Bisecting a probe on which a rule is wrong, down to one entry of the Jacobian."""

from collections.abc import Callable

import numpy as np

from opcheck.numerics.arrays import from_real_vectors, to_real_vectors
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.oracle import Oracle

_POINTS_PER_BISECTION = 6  # A three-point estimate for each half.


def estimate_localization_cost(probe: DirectionalProbes, oracle: Oracle) -> int:
    """Return the number of points at which `localize_probe` and a last estimate evaluate the op."""
    sizes = next(iter(probe.directions.values())).size, sum(cotangent.size for cotangent in probe.cotangents)
    bisection_count = sum(size.bit_length() for size in sizes)
    return _POINTS_PER_BISECTION * bisection_count + 3 * oracle.evaluations_per_probe


def localize_probe(probe: DirectionalProbes, oracle: Oracle, step: float) -> DirectionalProbes:
    """Reduce the tangent of one probe to one input element, then its cotangent to one output element.

    `step` is the finite-difference step at which the probe failed. A reduction is kept only if the probe still fails.
    """
    tangent = to_real_vectors(next(iter(probe.directions.values())))[0]
    tangent = _bisect_vector(
        tangent, lambda vector: oracle.estimate_discrepancy(_replace_tangent(probe, vector), step)[0]
    )
    candidate = _replace_tangent(probe, tangent)
    if _has_mismatch(candidate, oracle):
        probe = candidate

    cotangent = np.hstack([to_real_vectors(part)[0] for part in probe.cotangents])
    cotangent = _bisect_vector(
        cotangent, lambda vector: oracle.estimate_discrepancy(_replace_cotangent(probe, vector), step)[0]
    )
    candidate = _replace_cotangent(probe, np.abs(np.sign(cotangent)))  # One-hot, to select a plain Jacobian entry.
    return candidate if _has_mismatch(candidate, oracle) else probe


def _bisect_vector(vector: np.ndarray, estimate_error: Callable[[np.ndarray], float]) -> np.ndarray:
    """Zero the half of `vector` that has the smaller error, until one component is left. NaN counts as largest."""
    indices = np.flatnonzero(vector)
    while len(indices) > 1:
        halves = np.array_split(indices, 2)
        errors = [abs(estimate_error(_keep_components(vector, half))) for half in halves]
        indices = halves[int(np.nan_to_num(errors, nan=np.inf).argmax())]
    return _keep_components(vector, indices)


def _keep_components(vector: np.ndarray, indices: np.ndarray) -> np.ndarray:
    masked = np.zeros_like(vector)
    masked[indices] = vector[indices]
    return masked


def _replace_tangent(probe: DirectionalProbes, vector: np.ndarray) -> DirectionalProbes:
    """A probe that perturbs two tied inputs has the same tangent for both."""
    template = next(iter(probe.directions.values()))
    return probe.replace_fields(directions=dict.fromkeys(probe.directions, from_real_vectors(vector[None], template)))


def _replace_cotangent(probe: DirectionalProbes, vector: np.ndarray) -> DirectionalProbes:
    """`vector` is the concatenation of the cotangents of all outputs."""
    boundaries = np.cumsum([to_real_vectors(cotangent).shape[1] for cotangent in probe.cotangents])[:-1]
    parts = np.split(vector, boundaries)
    return probe.replace_fields(
        cotangents=[from_real_vectors(part[None], template) for part, template in zip(parts, probe.cotangents)]
    )


def _has_mismatch(probe: DirectionalProbes, oracle: Oracle) -> bool:
    expected, error = oracle.estimate_derivative(probe)
    if not np.isfinite(expected):
        return False
    # One entry may carry only part of the error that failed the check, so it gets a quarter of the tolerance.
    tolerance = 2 * error + oracle.compute_tolerance(probe) / 4
    return (
        not abs(probe.origin.directional_derivative - expected) <= tolerance
    )  # Negated, so that a NaN from the rule is a mismatch.
