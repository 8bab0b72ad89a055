"""Showing that a rule is wrong at one point, such as a zero or a tie, although it is correct nearby.

The mean value theorem cannot show this, and at a kink a rule may return any convention. So a mismatch is confirmed only
if the rule matches the measured derivative at neighboring points, and the function is differentiable at the point.

A function is differentiable only if its one-sided directional derivative `D(v)` is linear in `v`. Matching derivatives
on both sides of one probe are not enough: `median(x)` at a tie has `D(-v) = -D(v)`. So linearity is tested on random
directions `v_1, ..., v_n` around a center direction `c`, which points away from any nearby bound:

    D(v_1) + ... + D(v_n)     = n * D(mean(v))
    D(v_i) + D(2 * c - v_i)   = 2 * D(c)

The reflection `2 * c - v_i` reverses the order of any two elements, so the pair lies on both sides of any tie.
"""

from dataclasses import dataclass

import numpy as np

from opcheck.numerics.arrays import (
    compute_finite_magnitudes,
    compute_joint_max_magnitudes,
    from_real_vectors,
    to_real_vectors,
)
from opcheck.numerics.directions import InputRange, draw_dense_direction, draw_signed_weights
from opcheck.numerics.estimate import NONSMOOTH_RATIO, SIGNIFICANT_RATIO
from opcheck.numerics.noise_model import NoiseModel
from opcheck.numerics.probes import DirectionalProbes

_NEIGHBOR_COUNT = 16
_NEIGHBOR_DISTANCE_ULPS = 8  # Enough to survive rounding.
# The least distance of a neighbor, relative to the input's unit. The first breaks a tie and changes no smooth
# derivative. The second also leaves a region in which a rule is regularized, as by `gap / (gap**2 + 1e-20)`.
_NEIGHBOR_DISTANCES = (1e-12, 1e-6)
_MIN_RELATIVE_NEIGHBOR_DISTANCE = 1e-10  # Of the element.
_NEIGHBOR_DISTANCE_FACTORS = (0.5, 1.5)  # The range of a random factor, which separates equal elements.
_BOUND_CLEARANCE = 2  # In neighbor distances. It exceeds the largest random factor.

_RANDOM_DIRECTION_COUNT = 6
_REFLECTED_DIRECTION_COUNT = 2
_DIRECTION_COUNT = _RANDOM_DIRECTION_COUNT + _REFLECTED_DIRECTION_COUNT + 2  # With the center and the mean.
_DIRECTION_SPREAD = 0.8  # Around the center, in units of the input. Below 1, so that an inward center stays inward.


@dataclass(frozen=True)
class PointMismatchTest:
    noise_model: NoiseModel
    rng: np.random.Generator
    relative_tolerance: float
    can_evaluate_out_of_bounds: bool

    def confirm_mismatches(
        self, probes: DirectionalProbes, measured_derivative: np.ndarray, discrepancy: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the probes on which the rule's `discrepancy` from `measured_derivative` is a fault."""
        is_confirmed = np.any(
            [
                self._is_correct_nearby(probes, measured_derivative, discrepancy, distance)
                for distance in _NEIGHBOR_DISTANCES
            ],
            axis=0,
        )
        if is_confirmed.any():
            is_confirmed[is_confirmed] = self._is_differentiable(probes[is_confirmed], discrepancy[is_confirmed])
        return is_confirmed

    def _is_correct_nearby(
        self, probes: DirectionalProbes, measured_derivative: np.ndarray, discrepancy: np.ndarray, min_distance: float
    ) -> np.ndarray:
        """Whether the rule matches at every neighbor. A rule that is not finite at the point may remain so."""
        copies = probes.tile_probes(_NEIGHBOR_COUNT)
        neighbor_inputs = list(copies.inputs)
        for index, input_range in probes.ranges.items():
            neighbor_inputs[index] = self._draw_neighbors(copies.inputs[index], input_range, min_distance)
        neighbor_derivatives = copies.replace_fields(inputs=neighbor_inputs).origin.directional_derivative.reshape(
            _NEIGHBOR_COUNT, -1
        )
        matches = np.abs(neighbor_derivatives - measured_derivative) < discrepancy / SIGNIFICANT_RATIO
        remains_nonfinite = ~np.isfinite(neighbor_derivatives) & ~np.isfinite(probes.origin.directional_derivative)
        return (matches | remains_nonfinite).all(0)

    def _draw_neighbors(self, x: np.ndarray, input_range: InputRange, min_distance: float) -> np.ndarray:
        """Move every element of `x` by a tiny distance: inward next to a bound, and otherwise with a random sign."""
        vectors = to_real_vectors(x)
        relative_distance = max(_NEIGHBOR_DISTANCE_ULPS * self.noise_model.eps, _MIN_RELATIVE_NEIGHBOR_DISTANCE)
        distance = np.maximum(relative_distance * compute_finite_magnitudes(vectors), min_distance * input_range.unit)
        clearance = _BOUND_CLEARANCE * distance
        is_interior = (vectors - clearance > input_range.low) & (vectors + clearance < input_range.high)
        inward_signs = np.sign(to_real_vectors(draw_dense_direction(self.rng, x, input_range)))
        random_signs = np.sign(draw_signed_weights(self.rng, vectors.shape))
        signs = np.where(is_interior, random_signs, inward_signs)
        factors = self.rng.uniform(*_NEIGHBOR_DISTANCE_FACTORS, vectors.shape)
        return from_real_vectors(vectors + signs * distance * factors, x)

    def _is_differentiable(self, probes: DirectionalProbes, discrepancy: np.ndarray) -> np.ndarray:
        """Whether the directional derivative is linear, measured to a small fraction of `discrepancy`."""
        linearity_probes = self._draw_linearity_probes(probes)
        table = self.noise_model.build_table(linearity_probes)
        estimate = table.forward.select_best_estimate()
        tolerance = self.relative_tolerance * linearity_probes.typical_scale
        shape = _DIRECTION_COUNT, len(probes)
        derivatives = estimate.value.reshape(shape)
        errors = estimate.error.reshape(shape)

        # The identities count some derivatives, and so their errors, several times.
        max_nonlinearity = (
            SIGNIFICANT_RATIO * errors.sum(0)
            + tolerance.reshape(shape).max(0)
            + self.relative_tolerance * np.abs(derivatives).sum(0)
        )
        is_linear = _compute_nonlinearity(derivatives) <= max_nonlinearity
        is_precise = errors.max(0) <= discrepancy / NONSMOOTH_RATIO
        kink_tolerance = tolerance + self.relative_tolerance * np.abs(estimate.value)
        has_kink = table.has_kink(kink_tolerance).reshape(shape).any(0)
        return is_linear & is_precise & ~has_kink

    def _draw_linearity_probes(self, probes: DirectionalProbes) -> DirectionalProbes:
        """Return `_DIRECTION_COUNT` copies of `probes`, with dense cotangents and directions that move every input."""
        # Every output needs a weight, since an infinite derivative of one makes the gradients of the others NaN.
        cotangent_magnitude = compute_joint_max_magnitudes(probes.cotangents)[:, None]
        dense_cotangents = [
            from_real_vectors(
                cotangent_magnitude * draw_signed_weights(self.rng, to_real_vectors(cotangent).shape), cotangent
            )
            for cotangent in probes.cotangents
        ]
        directions = {
            index: self._draw_linearity_directions(probes.inputs[index], input_range)
            for index, input_range in probes.ranges.items()
        }
        linearity_probes = (
            probes.replace_fields(cotangents=dense_cotangents)
            .tile_probes(_DIRECTION_COUNT)
            .replace_fields(directions=directions)
        )
        return linearity_probes.remove_bounds() if self.can_evaluate_out_of_bounds else linearity_probes

    def _draw_linearity_directions(self, x: np.ndarray, input_range: InputRange) -> np.ndarray:
        """Return the random directions, the reflections, the center and the mean, concatenated in that order."""
        vectors = to_real_vectors(x)
        unit = input_range.unit
        is_near_low = vectors - unit < input_range.low
        is_near_high = vectors + unit > input_range.high
        center = unit * (is_near_low.astype(float) - is_near_high)
        random_directions = [
            center + unit * self.rng.uniform(-_DIRECTION_SPREAD, _DIRECTION_SPREAD, vectors.shape)
            for _ in range(_RANDOM_DIRECTION_COUNT)
        ]
        reflections = [2 * center - direction for direction in random_directions[:_REFLECTED_DIRECTION_COUNT]]
        directions = [*random_directions, *reflections, center, np.mean(random_directions, axis=0)]
        is_movable = ~np.isfinite(vectors) | input_range.find_values_in_bounds(vectors)  # A sentinel is not.
        return np.concatenate([from_real_vectors(direction * is_movable, x) for direction in directions])


def _compute_nonlinearity(derivatives: np.ndarray) -> np.ndarray:
    """Return the largest violation of the linearity identities by `derivatives[direction, probe]`."""
    along_random = derivatives[:_RANDOM_DIRECTION_COUNT]
    along_reflections = derivatives[_RANDOM_DIRECTION_COUNT:-2]
    along_center, along_mean = derivatives[-2:]
    reflection_residuals = along_random[:_REFLECTED_DIRECTION_COUNT] + along_reflections - 2 * along_center
    mean_residual = along_random.sum(0) - _RANDOM_DIRECTION_COUNT * along_mean
    return np.abs([*reflection_residuals, mean_residual]).max(0)
