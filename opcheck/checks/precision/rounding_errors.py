"""Measuring the rounding error of an op's results and of its baseline's, at the typical points of a signature."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from opcheck.checks.perturbation import evaluate_perturbed
from opcheck.checks.precision.baseline import Baseline
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import NamedArrays, Program, is_representable, select_names
from opcheck.findings import Accuracy
from opcheck.numerics.arrays import compute_finite_magnitudes, compute_row_norms, flatten_rows, promote_to_float64
from opcheck.numerics.estimate import SAFETY_FACTOR
from opcheck.numerics.precision import FLOAT32_EPS, compute_rounding_tolerance, get_ulp_count, is_half_precision
from opcheck.oracles.magnitude_floors import compute_magnitude_floors

MAX_ERROR_RATIO = 8  # To the baseline's error. Another order of evaluation may round several times as much.
_ROUNDING_ULPS = 1 / 4  # The root mean square of one rounding.
_PERTURBATION_ULPS = 3**-0.5  # The same for a perturbation, which is uniform within one ulp.


def get_min_error(eps: float) -> float:
    """Return the relative error that a baseline is assumed to have at least."""
    return _ROUNDING_ULPS * eps if is_half_precision(eps) else compute_rounding_tolerance(eps) / SAFETY_FACTOR


class RoundingErrors:
    """An error is the distance from the true array, relative to its norm. The median over the points counts."""

    def __init__(
        self,
        evaluation: BatchEvaluation,
        names: Sequence[str],
        select_baseline: Callable[[], Baseline | None],
        float64_program: Program,
    ) -> None:
        self.evaluation = evaluation
        self.names = names
        self._select_baseline = select_baseline  # It may trace a function, so it is called only if it is needed.
        self._float64_program = float64_program
        self._eps = evaluation.instance.forward.eps
        self._min_error = get_min_error(self._eps)
        # An op that has no float64 form is compared with the float64 form of its baseline.
        self.is_against_baseline = not evaluation.compares_precisions

    @property
    def _stable_error(self) -> float:
        return compute_rounding_tolerance(self._eps) / SAFETY_FACTOR

    @cached_property
    def baseline(self) -> Baseline | None:
        return self._select_baseline()

    @cached_property
    def rows(self) -> np.ndarray:
        """The points at which errors are measured. There are none unless the batch holds typical points."""
        evaluation, instance = self.evaluation, self.evaluation.instance
        is_typical = evaluation.calibration.evaluation is evaluation or not evaluation.is_random_sample
        if not (self.names and is_typical and evaluation.batch.is_thorough):
            return np.arange(0)
        if self.is_against_baseline and not (self.baseline and self.baseline.is_trusted):
            return np.arange(0)
        types = select_names(instance.vjp_or_forward.output_types, self.names)
        return np.flatnonzero(evaluation.in_domain & is_representable(self._true_results, types))

    def find_inaccurate_result(self) -> str | None:
        if self.is_against_baseline and not is_half_precision(self._eps):
            return None  # Finite differences are precise enough there, and the baseline may not overrule them.
        for name in self.names:
            error = self._errors[name] - self.evaluation.op.tolerance
            # Each test costs more than the one before it.
            if (
                error > MAX_ERROR_RATIO * self._min_error
                and self._errors[name] > self.compute_limit(name)
                and error > MAX_ERROR_RATIO * self._sampled_errors[name]
            ):
                return name
        return None

    def compute_limit(self, name: str) -> float:
        """Return the largest error that is accepted without sampling."""
        if self.baseline:
            # An op that computes in a narrower dtype than its baseline does is less accurate by design.
            error = self._baseline_errors[name] * max(self._eps / self.baseline.evaluator.eps, 1)
        else:
            output_names = self.evaluation.instance.differentiable_outputs
            forward_errors = self._compute_median_errors(self.evaluation.native_results, output_names)
            error = max(SAFETY_FACTOR * max(forward_errors.values()), self._stable_error)
        return MAX_ERROR_RATIO * max(error, self._min_error) + self.evaluation.op.tolerance

    def summarize_accuracy(self) -> dict[str, Accuracy]:
        """The baseline costs a compile, so it is measured once for each graph, and where an error is large."""
        is_measured = self.evaluation.batch.has_new_graph or "_baseline_errors" in vars(self)
        baseline_errors = self._baseline_errors if is_measured and self.baseline else {}
        baseline_errors = {name: error for name, error in baseline_errors.items() if np.isfinite(error)}
        errors = {name: error for name, error in self._errors.items() if np.isfinite(error)}  # JSON has no infinity.
        return {name: Accuracy(error, baseline_errors.get(name)) for name, error in errors.items()}

    def list_verified_names(self) -> list[str]:
        """List the results that only this comparison verifies well, since they exist only in half precision."""
        if not (self.is_against_baseline and is_half_precision(self._eps)):
            return []
        return [name for name in self.names if self._true_results[name][self.rows].any()]

    def count_lost_elements(self, name: str) -> int:
        """Count the elements within one rounding of zero that the op makes zero, less those that the baseline does."""
        if not is_half_precision(self._eps):
            return 0
        true_values = flatten_rows(self._true_results[name])
        relative_values = np.abs(true_values) / self._get_scales(name)[:, None]
        is_small = (relative_values > compute_rounding_tolerance(FLOAT32_EPS)) & (relative_values < self._eps)
        actual_values = flatten_rows(promote_to_float64(self.evaluation.native_results[name]))
        has_no_digit = is_small & (np.abs(actual_values - true_values) >= np.abs(true_values))
        # The rounding error of a long sum exceeds small elements too, but it makes few of them exactly zero.
        if np.count_nonzero(actual_values[has_no_digit]) > has_no_digit.sum() / 2:
            return 0

        def count_zeros(results: NamedArrays) -> int:
            return int(np.count_nonzero((is_small & (flatten_rows(results[name]) == 0))[self.rows]))

        zero_count = count_zeros(self.evaluation.native_results)
        if not zero_count or not self.baseline:
            return 0
        return max(zero_count - MAX_ERROR_RATIO * count_zeros(self._baseline_results), 0)

    def get_typical_row(self, name: str) -> int:
        errors = self._compute_errors(self.evaluation.native_results, name)
        return int(self.rows[np.argmax(errors >= self._errors[name])])

    def format_evidence(self, name: str) -> list[str]:
        line = f"{name}    relative error {self._errors[name]:.2g}"
        return [f"{line}    {self.baseline.name} {self._baseline_errors[name]:.2g}" if self.baseline else line]

    @cached_property
    def _true_results(self) -> NamedArrays:
        if self.is_against_baseline:
            return self._true_program(self.evaluation.arguments)
        return self.evaluation.precise_results

    @property
    def _true_program(self) -> Program:
        if self.is_against_baseline and self.baseline:
            return self.baseline.evaluator.get_program(Precision.HIGHEST)
        return self._float64_program

    @cached_property
    def _baseline_results(self) -> NamedArrays:
        assert self.baseline
        if self.baseline.evaluator is self.evaluation.instance.vjp_or_forward:
            return self.evaluation.native_results
        evaluator = self.baseline.evaluator
        return (evaluator.numpy_program or evaluator.get_program(Precision.NATIVE))(self.evaluation.arguments)

    @cached_property
    def _errors(self) -> dict[str, float]:
        return self._compute_median_errors(self.evaluation.native_results, self.names)

    @cached_property
    def _baseline_errors(self) -> dict[str, float]:
        return self._compute_median_errors(self._baseline_results, self.names)

    @cached_property
    def _sampled_errors(self) -> dict[str, float]:
        """The baseline's expected error. Its actual one may be small by chance, if there are few elements."""
        evaluation = self.evaluation
        model = self.baseline.evaluator if self.baseline else None
        # Half precision is accumulated in float32, so no algorithm needs to round its inputs more than that does.
        samples = evaluate_perturbed(
            evaluation, self._true_program, evaluation.arguments, rounding_model=model, max_eps=FLOAT32_EPS
        )
        sample_errors = [self._compute_median_errors(sample, self.names) for sample in samples]
        factor = get_ulp_count(self._eps) * _ROUNDING_ULPS / _PERTURBATION_ULPS
        return {name: factor * np.mean([errors[name] for errors in sample_errors] or 0) for name in self.names}

    def _compute_median_errors(self, results: NamedArrays, names: Sequence[str]) -> dict[str, float]:
        return {name: float(np.median(self._compute_errors(results, name))) for name in names}

    def _compute_errors(self, results: NamedArrays, name: str) -> np.ndarray:
        """Elements that are not finite are ignored, since the check of values reports them."""
        actual, expected = promote_to_float64(results[name]), promote_to_float64(self._true_results[name])
        norms = np.maximum(compute_row_norms(compute_finite_magnitudes(expected)), self._get_scales(name))
        return np.nan_to_num(compute_row_norms(compute_finite_magnitudes(actual - expected)) / norms)[self.rows]

    def _get_scales(self, name: str) -> np.ndarray:
        return compute_magnitude_floors(self.evaluation, [name], is_float64=False)[name]
