"""Finite differences at a large point, through a projection of the op onto a few scalars.

With a cotangent `g`, and two directions `v[i, 0]` and `v[i, 1]` for each input `x[i]`, the projection is

    p(t) = <g, f(x[i] + t[i, 0] * v[i, 0] + t[i, 1] * v[i, 1] for each i) - f(x)>.

Only `t` goes to the device, and only `p(t)` and the rule's derivative come back. So the ordinary oracle checks `p`.
"""

from collections.abc import Mapping
from functools import cached_property, partial

import jax
import numpy as np

from opcheck.execution.derivative import Derivative
from opcheck.execution.device_point import DIRECTION_COUNT, DevicePoint, measure_backward_step
from opcheck.execution.device_reductions import measure_magnitude
from opcheck.execution.large_evaluation import LargeEvaluation
from opcheck.generation.values import get_input_range
from opcheck.ir.promotion import has_rounded_constants
from opcheck.numerics.arrays import Arrays
from opcheck.numerics.directions import Directions, InputRange
from opcheck.numerics.precision import FLOAT64_EPS, compute_rounding_tolerance
from opcheck.numerics.probes import DirectionalProbes, ProbedFunction, ProbeEvaluation
from opcheck.oracles.finite_differences import FiniteDifferenceOracle
from opcheck.oracles.noise_estimation import compute_max_relative_noise, get_rounding_level
from opcheck.oracles.oracle import ProbeResults
from opcheck.oracles.problem import get_formula_eps
from opcheck.oracles.rule_error import RuleErrorEstimator, estimate_constant_error
from opcheck.oracles.selection import get_relative_tolerance


class Projection:
    """`point` is that of `evaluation`, with any directions."""

    def __init__(self, evaluation: LargeEvaluation, derivative: Derivative, point: DevicePoint) -> None:
        self._evaluation = evaluation
        self._derivative = derivative
        self._point = point
        self._leaves = evaluation.instance.signature.leaves
        self._outputs = [evaluation.outputs.arrays[name] for name in derivative.output_names]

    def build_probe(self, input_index: int, start: float = 0) -> DirectionalProbes:
        """Return one probe along the first direction of an input. It starts `start` along that of every input."""
        first_direction = np.eye(1, DIRECTION_COUNT)
        inputs = [start * first_direction * (index in self._ranges) for index in range(len(self._leaves))]
        function = self._build_function(seed=None)
        return DirectionalProbes(
            function, inputs, [np.ones(1)], {input_index: first_direction}, self._ranges, np.zeros(1)
        )

    def check_probe(self, probe: DirectionalProbes, native_error: float) -> ProbeResults:
        """`native_error` is the rule's rounding error along `probe`. A smaller error in its formula has no effect."""
        derivative, tolerance = self._derivative, self._evaluation.instance.op.tolerance
        eps = get_formula_eps(derivative)
        estimators: list[RuleErrorEstimator] = []
        if eps >= derivative.rule.eps > FLOAT64_EPS:  # Rounding to a narrower dtype must not excuse the formula.
            estimators.append(lambda probes, step: np.full(len(probes), native_error))
        if derivative.function.eps > FLOAT64_EPS and has_rounded_constants(derivative.graphs):
            estimators.append(partial(estimate_constant_error, self._perturb_constants))
        oracle = FiniteDifferenceOracle(
            rng=self._evaluation.rng,
            relative_tolerance=self._get_relative_tolerance(eps) + tolerance,
            eps=FLOAT64_EPS,
            relative_noise=get_rounding_level(FLOAT64_EPS),
            max_relative_noise=compute_max_relative_noise(eps, derivative.function.capabilities.has_loops, tolerance),
            output_magnitudes=[self.output_magnitude],
            can_evaluate_out_of_bounds=True,
            rule_error_estimators=estimators,
        )
        return oracle.check_probes(probe)

    @cached_property
    def output_magnitude(self) -> float:
        """The magnitude of the terms in `<g, f(x)>`, as in `compute_output_magnitude`. The weights are about 1."""
        magnitude = 0.0
        for name, output in zip(self._derivative.output_names, self._outputs):
            maximum, norm = self._evaluation.outputs.magnitudes[name]
            magnitude += norm + self._evaluation.get_typical_value(name, maximum) * output.size**0.5
        return magnitude

    def _get_relative_tolerance(self, eps: float) -> float:
        """At a bound every element is equal, so an approximation may have its worst error in all of them."""
        return get_relative_tolerance(eps, True) if self._evaluation.is_typical else compute_rounding_tolerance(eps)

    @cached_property
    def _ranges(self) -> Mapping[int, InputRange]:
        ranges = {}
        for index in self._derivative.input_indices:
            bounds, point = get_input_range(self._leaves[index]), self._point
            arrays = point.weights[index][0], point.parameters[index], point.scales[index]
            ranges[index] = InputRange(low=-float(measure_backward_step(*arrays, bounds.low, bounds.high)))
        return ranges

    @cached_property
    def _input_magnitudes(self) -> list[float]:
        """Each input's largest element in units of `t`, which sets the error from rounding `x + t * v`."""
        point = self._point
        return [
            float(measure_magnitude(x).maximum) / point.scales[index] if index in point.scales else 0
            for index, x in enumerate(point.parameters)
        ]

    def _perturb_constants(self) -> ProbedFunction:
        return self._build_function(int(self._evaluation.rng.integers(2**63)))

    def _build_function(self, seed: int | None) -> ProbedFunction:
        program = self._evaluation.large.get_probe_program(self._derivative, perturbs_constants=seed is not None)

        def evaluate_points(inputs: Arrays, cotangents: Arrays, directions: Directions) -> ProbeEvaluation:
            steps = np.stack(inputs, axis=1)
            tangents = np.stack([directions.get(i, np.zeros_like(array)) for i, array in enumerate(inputs)], axis=1)
            samples = [program(self._point, self._outputs, *row, np.uint64(seed or 0)) for row in zip(steps, tangents)]
            differences, derivatives, scales = np.transpose(jax.device_get(samples))
            (cotangent,) = cotangents
            return ProbeEvaluation([differences], cotangent * derivatives, np.abs(cotangent) * scales)

        def add_input_magnitudes(inputs: Arrays, directions: Directions) -> tuple[Arrays, Directions]:
            return [array + magnitude for array, magnitude in zip(inputs, self._input_magnitudes)], directions

        return ProbedFunction(evaluate_points, map_inputs=add_input_magnitudes)
