"""Checking a rule against a trusted derivative: that of a `surrogate` or a `reference`.

The two derivatives are compared directly, so there is no step and no truncation error. But both functions round their
intermediate values, and may fall on different sides of a kink. So where they differ, the trusted derivative is
evaluated again at inputs that are perturbed by their rounding error. Its largest change is the error bound, and a
change far above `eps` indicates a kink.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opcheck.numerics.arrays import Arrays, compute_finite_magnitudes, from_real_vectors, to_real_vectors
from opcheck.numerics.directions import draw_signed_weights
from opcheck.numerics.estimate import NONSMOOTH_RATIO, SAFETY_FACTOR, SIGNIFICANT_RATIO, Estimate
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction
from opcheck.oracles.oracle import Oracle, ProbeResults, ProbeStatus

type _WeightFunction = Callable[[np.ndarray], np.ndarray]  # From real input vectors to a weight for each element.

_FIXED_WEIGHT_FUNCTIONS: tuple[_WeightFunction, ...] = (np.ones_like, np.sign)  # A shift, and a scaling.
_RANDOM_PERTURBATION_COUNT = 4
_MIN_PERTURBED_MAGNITUDE = 1e-6  # Relative to the input's unit, so that an element of zero moves too.


@dataclass(kw_only=True)
class TrustedDerivativeOracle(Oracle):
    trusted_function: ProbedFunction
    eps: float  # Of the op's own dtypes.
    can_evaluate_out_of_bounds: bool
    # The origin, rounded up to a pair, and a pair of opposite points for each perturbation.
    evaluations_per_probe = 2 * (1 + len(_FIXED_WEIGHT_FUNCTIONS) + _RANDOM_PERTURBATION_COUNT)

    def estimate_discrepancy(self, probes: DirectionalProbes, step: float | np.ndarray) -> np.ndarray:
        return self._evaluate_trusted_derivative(probes, probes.inputs) - probes.origin.directional_derivative

    def estimate_derivative(self, probes: DirectionalProbes) -> tuple[np.ndarray, np.ndarray]:
        derivative = self._evaluate_trusted_derivative(probes, probes.inputs)
        weight_functions = [*_FIXED_WEIGHT_FUNCTIONS, *[self._draw_weights] * _RANDOM_PERTURBATION_COUNT]
        perturbed_derivatives = [
            self._evaluate_trusted_derivative(probes, inputs)
            for weight_function in weight_functions
            for inputs in self._perturb_inputs(probes, weight_function)
        ]
        changes = np.abs(perturbed_derivatives - derivative)
        return derivative, np.nan_to_num(changes, nan=np.inf).max(0)

    def check_probes(self, probes: DirectionalProbes) -> ProbeResults:
        results = ProbeResults.from_rule_derivative(probes.origin.directional_derivative)
        discrepancy = np.abs(self.estimate_discrepancy(probes, 0))
        tolerance = self.compute_tolerance(probes)
        agrees = discrepancy <= tolerance
        results.status[agrees] = ProbeStatus.AGREES
        results.min_detectable_error = SIGNIFICANT_RATIO * tolerance + discrepancy
        rows = np.flatnonzero(~agrees)
        if not len(rows):
            return results

        derivative, error = self.estimate_derivative(probes[rows])
        has_kink = error > self.eps**0.5 * probes.error_scale[rows]
        # The jumps of several elements can nearly cancel along a probe, which understates the error at a kink.
        trusted = Estimate(derivative, np.where(has_kink, NONSMOOTH_RATIO, SAFETY_FACTOR) * error)
        rule = Estimate(results.rule_derivative[rows], tolerance[rows])
        is_only_rule_nonfinite = ~np.isfinite(rule.value) & np.isfinite(derivative)
        differs = trusted.refutes(rule) & ~(is_only_rule_nonfinite & has_kink)
        results.status[rows] = np.select(
            [differs, is_only_rule_nonfinite, has_kink | ~np.isfinite(derivative)],
            [ProbeStatus.DIFFERS, ProbeStatus.NAN_AT_KINK, ProbeStatus.UNDETERMINED],
            ProbeStatus.AGREES,
        )
        results.oracle_derivative[rows] = derivative
        results.error_bound[rows] = error
        results.min_detectable_error[rows] += SAFETY_FACTOR * error
        return results

    def _evaluate_trusted_derivative(self, probes: DirectionalProbes, inputs: Arrays) -> np.ndarray:
        return probes.replace_fields(function=self.trusted_function, inputs=inputs).origin.directional_derivative

    def _draw_weights(self, vectors: np.ndarray) -> np.ndarray:
        return draw_signed_weights(self.rng, vectors.shape)

    def _perturb_inputs(self, probes: DirectionalProbes, weight_function: _WeightFunction) -> tuple[Arrays, Arrays]:
        """Return the inputs plus and minus a perturbation, so that one of the two crosses any adjacent kink."""
        sides = list(probes.inputs), list(probes.inputs)
        for index, input_range in probes.ranges.items():
            vectors = to_real_vectors(probes.inputs[index])
            magnitude = np.maximum(compute_finite_magnitudes(vectors), _MIN_PERTURBED_MAGNITUDE * input_range.unit)
            perturbation = self.eps * magnitude * weight_function(vectors)
            for inputs, perturbed in zip(sides, (vectors + perturbation, vectors - perturbation)):
                is_permitted = self.can_evaluate_out_of_bounds | input_range.find_values_in_bounds(perturbed)
                inputs[index] = from_real_vectors(np.where(is_permitted, perturbed, vectors), probes.inputs[index])
        return sides
