"""An op's true results at one large point, and how far other results are from them."""

from collections.abc import Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from opcheck.array_types import is_inexact
from opcheck.execution.device_point import DIRECTION_COUNT, DevicePoint
from opcheck.execution.device_reductions import Magnitude, count_nonfinite, measure_error, measure_magnitude
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.large_instance import DeviceArrays, LargeInstance
from opcheck.numerics.precision import get_backward_error_ulps

type Magnitudes = dict[str, Magnitude]


class ExpectedResults:
    """The float64 results `names` of `evaluator`, which stay on the device."""

    def __init__(self, large: LargeInstance, point: DevicePoint, evaluator: Evaluator, names: Sequence[str]) -> None:
        self.large = large
        self.point = point
        self.evaluator = evaluator
        self.names = names
        self.arrays = large.evaluate_float64(evaluator, names, point)

    @cached_property
    def magnitudes(self) -> Magnitudes:
        return jax.device_get({name: measure_magnitude(array) for name, array in self.arrays.items()})

    def measure_errors(self, actual: DeviceArrays) -> Magnitudes:
        return jax.device_get({name: measure_error(actual[name], self.arrays[name]) for name in self.names})

    @cached_property
    def deviations(self) -> Magnitudes:
        """The largest change when the inputs are perturbed by the backward error of a stable algorithm.

        Both signs are used, so that the perturbation crosses any kink that rounding can cross.
        """
        eps = self.large.instance.forward.eps
        relative_steps = get_backward_error_ulps(eps) * eps * np.eye(DIRECTION_COUNT)
        samples = [
            self.measure_errors(self.large.evaluate_float64(self.evaluator, self.names, self.point, steps))
            for steps in (*relative_steps, *-relative_steps)
        ]
        return jax.tree.map(max, *samples)

    @cached_property
    def is_representable(self) -> bool:
        """Whether the finite elements are below half the maximum of the op's dtypes."""
        types = self.large.instance.vjp_or_forward.output_types
        names = [name for name in self.names if is_inexact(types[name].dtype)]
        return all(self.magnitudes[name].maximum <= float(jnp.finfo(types[name].dtype).max) / 2 for name in names)

    @cached_property
    def nonfinite_counts(self) -> tuple[int, int]:
        """The number of elements that are not finite, and how many of those are -inf."""
        nonfinite_count, excluded_count = np.sum([count_nonfinite(array) for array in self.arrays.values()], axis=0)
        return int(nonfinite_count), int(excluded_count)


class LargeEvaluation:
    """The counterpart of `BatchEvaluation`. `forward` and `rule` give the true outputs and gradients in float64."""

    def __init__(
        self,
        large: LargeInstance,
        point: DevicePoint,
        forward: Evaluator,
        rule: Evaluator | None,
        *,
        is_typical: bool,
        calibration: dict[str, float],
        rng: np.random.Generator,
    ) -> None:
        self.large = large
        self.instance = large.instance
        self.is_typical = is_typical  # False for a point at a bound or at a value of `also=`.
        self.rng = rng
        self._rule = rule
        self._calibration = calibration  # All points of the signature share it.
        self.outputs = ExpectedResults(large, point, forward, self.instance.output_names)
        _, excluded_count = self.outputs.nonfinite_counts
        self.point = self._exclude_outputs(point) if excluded_count else point

    @cached_property
    def gradients(self) -> ExpectedResults:
        assert self._rule
        return ExpectedResults(self.large, self.point, self._rule, self.large.gradient_names)

    @cached_property
    def in_domain(self) -> bool:
        """A masked logit has finite gradients. A pole, such as log(0), does not, and is outside the domain."""
        nonfinite_count, excluded_count = self.outputs.nonfinite_counts
        if nonfinite_count > excluded_count or not self.outputs.is_representable:
            return False
        if excluded_count and excluded_count == sum(array.size for array in self.outputs.arrays.values()):
            return False
        return not (excluded_count and self._rule and any(self.gradients.nonfinite_counts))

    @property
    def has_nan_output(self) -> bool:
        return not self.in_domain and any(jnp.isnan(output).any() for output in self.outputs.arrays.values())

    def get_typical_value(self, key: str, value: float) -> float:
        """Return the first `value` that was passed for `key`, which is that of the signature's first point."""
        return self._calibration.setdefault(key, float(value))

    def _exclude_outputs(self, point: DevicePoint) -> DevicePoint:
        outputs = [self.outputs.arrays[name] for name in self.instance.differentiable_outputs]
        cotangents = [jnp.where(output == -jnp.inf, 0, item) for output, item in zip(outputs, point.cotangents)]
        return point._replace(cotangents=cotangents)
