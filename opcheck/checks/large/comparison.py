"""Deciding whether results at a large point differ from the expected ones by more than rounding."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from opcheck.checks.mismatch import Mismatch
from opcheck.checks.precision.baseline import Baseline
from opcheck.checks.precision.rounding_errors import MAX_ERROR_RATIO, get_min_error
from opcheck.execution.device_reductions import locate_error
from opcheck.execution.large_evaluation import ExpectedResults, LargeEvaluation, Magnitudes
from opcheck.execution.large_instance import DeviceArrays, MemoryLimitError
from opcheck.execution.named_arrays import get_gradient_name
from opcheck.findings import Accuracy, Finding, InvalidValue
from opcheck.numerics.comparison import Tolerance
from opcheck.oracles.magnitude_floors import FLOAT64_ZERO_GRADIENT, MIN_FLOAT32_MAGNITUDE


@dataclass(frozen=True)
class LocatedMismatch:
    element: Mismatch
    region: str | None  # None if no element exceeds the error that was accepted.

    def add_evidence(self, finding: Finding, actual_label: str, expected_label: str) -> Finding:
        evidence = self.element.format_evidence(actual_label, expected_label)
        return finding.replace_fields(input=self.element.input_name, evidence=evidence, region=self.region)


class LargeComparison:
    """`baseline` is set if `actual` was computed at the op's own dtypes, and another function shows what that costs."""

    def __init__(
        self,
        evaluation: LargeEvaluation,
        actual: DeviceArrays,
        expected: ExpectedResults,
        baseline: Baseline | None = None,
    ) -> None:
        self.actual = actual
        self.expected = expected
        self.errors = expected.measure_errors(actual)
        self._evaluation = evaluation
        self._instance = evaluation.instance
        self._baseline = baseline
        self._leaves = {get_gradient_name(leaf.name): leaf for leaf in self._instance.signature.leaves}

    def find_mismatch(self, tolerance: Tolerance) -> LocatedMismatch | None:
        for name in self.expected.names:
            error = self.errors[name].maximum
            # The first test needs no further evaluation.
            if error > tolerance.relative_error * self.get_scale(name) and error > self.compute_max_error(
                name, tolerance
            ):
                return self.locate_mismatch(name, self.compute_max_error(name, tolerance))
        return None

    def compute_max_error(self, name: str, tolerance: Tolerance) -> float:
        """Return the largest absolute error that one element may have."""
        error = (tolerance.relative_error + self._instance.op.tolerance) * self.get_scale(name)
        if self._baseline_errors:
            error += MAX_ERROR_RATIO * self._baseline_errors[name].maximum
        deviation = self.expected.deviations[name].maximum
        return np.inf if deviation > self.get_scale(name) else error + deviation  # Then rounding decides the result.

    def find_nonfinite(self) -> Finding | None:
        """Find an element that is finite in float64, also at perturbed inputs, and is not in `actual`."""
        for name in self.expected.names:
            is_nonfinite = np.isinf(self.errors[name].maximum) and self.expected.is_representable
            if is_nonfinite and np.isfinite(self.expected.deviations[name].maximum):
                mismatch = self.locate_mismatch(name, np.finfo(float).max)
                description = mismatch.element.description
                message = f"T{description[1:]} is {mismatch.element.actual:g}, where the true value is finite."
                return mismatch.add_evidence(InvalidValue(message), f"in {self.actual[name].dtype}", "true value")
        return None

    def find_inaccurate_result(self) -> str | None:
        """Like `RoundingErrors.find_inaccurate_result`."""
        min_limit = MAX_ERROR_RATIO * get_min_error(self._instance.forward.eps)
        errors = self._get_relative_errors(self.errors)
        return next(
            (name for name, error in errors.items() if error > min_limit and error > self.compute_limit(name)), None
        )

    def compute_limit(self, name: str) -> float:
        """Return the largest error that the whole array may have, relative to its norm."""
        eps = self._instance.forward.eps
        error = get_min_error(eps)
        if self._baseline and self._baseline_errors:
            # An op that computes in a narrower dtype than its baseline does is less accurate by design.
            precision_ratio = max(eps / self._baseline.evaluator.eps, 1)
            error = max(error, precision_ratio * self._get_relative_errors(self._baseline_errors)[name])
        deviation = self._get_relative_errors(self.expected.deviations)[name]
        return max(MAX_ERROR_RATIO * error, deviation) + self._instance.op.tolerance

    def summarize_accuracy(self) -> dict[str, Accuracy]:
        baseline_errors = self._get_relative_errors(self._baseline_errors)
        errors = self._get_relative_errors(self.errors)
        return {name: Accuracy(error, baseline_errors.get(name)) for name, error in errors.items()}

    def format_accuracy(self, name: str) -> list[str]:
        accuracy = self.summarize_accuracy()[name]
        line = f"{name}    relative error {accuracy.error:.2g}"
        if self._baseline and accuracy.baseline_error is not None:
            line += f"    {self._baseline.name} {accuracy.baseline_error:.2g}"
        return [line]

    def locate_mismatch(self, name: str, max_error: float) -> LocatedMismatch:
        """Return the element with the largest error, and the region of those whose errors exceed `max_error`."""
        shape = self.actual[name].shape
        location = jax.device_get(locate_error(self.actual[name], self.expected.arrays[name], max_error))
        index = tuple(map(int, np.unravel_index(location.flat_index, shape)))
        input_name = self._leaves[name].name if name in self._leaves else None
        element = Mismatch(0, name, index, location.actual.item(), location.expected.item(), input_name)
        if not (location.wrong_count and shape):
            return LocatedMismatch(element, None)
        ranges = ", ".join(f"{indices[0]}:{indices[-1] + 1}" for indices in map(np.flatnonzero, location.wrong_indices))
        label = f"d{input_name}" if input_name else name
        return LocatedMismatch(element, f"{label}[{ranges}] ({location.wrong_count:,} of {np.prod(shape):,} elements)")

    def get_scale(self, name: str) -> float:
        """Return the magnitude that the error of an element is relative to."""
        if self.actual[name].dtype.kind in "biu":  # Integers are not rounded, so a difference of 1 must count.
            return 1
        maximum = self.expected.magnitudes[name].maximum
        floor = (
            self._get_natural_slope(name) if self.is_zero(name) else self._evaluation.get_typical_value(name, maximum)
        )
        return float(max(maximum, floor, MIN_FLOAT32_MAGNITUDE))

    def is_zero(self, name: str) -> bool:
        """Whether `name` is a gradient that typically cancels. Its rounding error has the scale of the outputs."""
        typical = self._evaluation.get_typical_value(name, self.expected.magnitudes[name].maximum)
        return name in self._leaves and typical <= FLOAT64_ZERO_GRADIENT * self._get_natural_slope(name)

    def _get_natural_slope(self, name: str) -> float:
        outputs = self._evaluation.outputs
        output_norm = max(outputs.magnitudes[output].norm for output in self._instance.differentiable_outputs)
        return float(output_norm / self._leaves[name].typical_scale)

    def _get_relative_errors(self, errors: Magnitudes) -> dict[str, float]:
        return {
            name: float(error.norm / max(self.expected.magnitudes[name].norm, self.get_scale(name)))
            for name, error in errors.items()
            if self.actual[name].dtype.kind not in "biu"
        }

    @cached_property
    def _baseline_errors(self) -> Magnitudes:
        """Empty without a baseline, or if that does not fit: autodiff may store what the rule recomputes."""
        if self._baseline:
            with suppress(MemoryLimitError):
                large, point = self._evaluation.large, self._evaluation.point
                results = large.evaluate_natively(self._baseline.evaluator, self.expected.names, point)
                return self.expected.measure_errors(results)
        return {}
