"""Deciding whether two computations of a batch's outputs and gradients differ by more than rounding."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opcheck.checks.mismatch import Mismatch
from opcheck.checks.perturbation import PERTURBATION_COUNT, evaluate_perturbed
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import (
    NamedArrays,
    Program,
    cast_arrays,
    get_gradient_name,
    is_finite,
    is_representable,
    select_rows,
)
from opcheck.numerics.arrays import Arrays, take_rows
from opcheck.numerics.comparison import ArrayComparison, Difference, Tolerance, compute_magnitudes, compute_max_errors
from opcheck.numerics.estimate import SAFETY_FACTOR
from opcheck.numerics.precision import GROSS_ERROR
from opcheck.oracles.magnitude_floors import compute_magnitude_floors

_CONFIRMING_SAMPLE_COUNT = 64  # Before a finding, since a few perturbations may all round alike by chance.
_MIN_VARIED_POINTS = 12  # With fewer distinct points, two unlucky ones would look like a systematic mismatch.
_SYSTEMATIC_FRACTION = 0.3  # Edge values, where correct code rounds badly, are a smaller fraction of the points.
_DISCONTINUITY_NOTE = "differ at isolated points, where rounding an input would change them as much."


class Comparator:
    """A check creates one for each batch, and returns its `notes` in the `CheckResult`."""

    def __init__(self, evaluation: BatchEvaluation) -> None:
        self.evaluation = evaluation
        self.notes: dict[str, str] = {}

    def find_mismatch(
        self,
        actual: NamedArrays,
        expected: NamedArrays,
        tolerance: Tolerance,
        *,
        expected_program: Program | None,
        get_rounding_model: Callable[[], Evaluator | None] | None = None,
        float64_results: NamedArrays | None = None,
        row_mask: np.ndarray | None = None,
        topic: str | None = None,
    ) -> Mismatch | None:
        """Return the first element of `expected` from which `actual` differs by more than rounding.

        Args:
            expected_program: Recomputes `expected` at perturbed inputs, so that conditioning can explain a difference.
            get_rounding_model: Returns the function whose rounding errors are acceptable. Sampling those by Monte Carlo
                arithmetic costs a compile, so it is called only before a mismatch is reported.
            float64_results: The true values, which are one more sample of `expected`.
            row_mask: The points to compare. By default, those in the op's domain.
            topic: Names the two sides in a note, if they differ only at discontinuities.
        """
        names = list(expected)
        row_mask = self.evaluation.in_domain if row_mask is None else row_mask
        suspects = self._build_comparison(actual, expected, tolerance).select_mismatches()
        suspects = suspects[row_mask[suspects.rows]]
        if not len(suspects.rows):
            return None

        def refine_errors(comparison: ArrayComparison, sample_count: int, model: Evaluator | None) -> ArrayComparison:
            """Return the rows that still differ after more samples."""
            if expected_program and len(comparison.rows):
                arguments = select_rows(self.evaluation.arguments, comparison.rows)
                samples = evaluate_perturbed(self.evaluation, expected_program, arguments, sample_count, model)
                comparison = comparison.add_samples(_list_arrays(sample, names) for sample in samples)
                if topic and comparison.differs_at_discontinuity:
                    self.notes[topic] = f"{topic} {_DISCONTINUITY_NOTE}"
            return comparison.select_mismatches()

        if float64_results:
            suspects = _add_true_values(suspects, _list_arrays(float64_results, names), tolerance)
        suspects = refine_errors(suspects.select_mismatches(), PERTURBATION_COUNT, None)
        if not len(suspects.rows):
            return None

        rounding_model = get_rounding_model() if get_rounding_model and not tolerance.is_float64 else None
        if not tolerance.is_float64 and not (rounding_model and rounding_model.capabilities.is_promotable):
            unmodeled_error = self._estimate_unmodeled_error(tolerance.eps, len(suspects.rows), row_mask.sum())
            suspects = replace(suspects, relative_error=suspects.relative_error + unmodeled_error).select_mismatches()
        for start in range(0, len(suspects.rows), PERTURBATION_COUNT):  # One mismatch is enough.
            confirmed = refine_errors(
                suspects[start : start + PERTURBATION_COUNT], _CONFIRMING_SAMPLE_COUNT, rounding_model
            )
            if len(confirmed.rows):
                difference = confirmed.locate_difference()
                return self._build_mismatch(names[difference.array_index], difference)
        return None

    def find_nonfinite_element(
        self, actual: NamedArrays, expected: NamedArrays, evaluator: Evaluator, expected_program: Program | None
    ) -> Mismatch | None:
        """Like `find_mismatch`, for only the non-finite elements of `actual`, which `evaluator` computes."""
        row_mask = self.evaluation.in_domain & ~is_finite(actual)
        if not row_mask.any():
            return None
        row_mask &= is_representable(expected, evaluator.output_types)
        masked = {name: np.where(np.isfinite(array), expected[name], array) for name, array in actual.items()}
        return self.find_mismatch(
            frozendict(masked), expected, Tolerance(evaluator.eps), expected_program=expected_program, row_mask=row_mask
        )

    def _build_comparison(self, actual: NamedArrays, expected: NamedArrays, tolerance: Tolerance) -> ArrayComparison:
        evaluation, names = self.evaluation, list(expected)
        floors = compute_magnitude_floors(evaluation, names, is_float64=tolerance.is_float64)
        magnitudes = compute_magnitudes(_list_arrays(expected, names), _list_arrays(floors, names))
        return ArrayComparison(
            rows=np.arange(magnitudes.shape[1]),
            actual=_list_arrays(actual, names),
            expected=_list_arrays(expected, names),
            magnitudes=magnitudes,
            deviations=np.zeros_like(magnitudes),
            eps=tolerance.eps,
            relative_error=tolerance.relative_error + evaluation.op.tolerance,
            is_output=np.array([name in evaluation.outputs for name in names]),
            is_rounding_intended=tolerance.is_rounding_intended,
        )

    def _estimate_unmodeled_error(self, eps: float, mismatch_count: int, row_count: int) -> float:
        """Return the relative error to accept where no model of the rounding inside a function is available.

        Perturbing its inputs does not show that rounding if it saturates, as in `1 - tanh(x)**2`. But it is large only
        at edge values, while a fault that is this small is usually systematic.
        """
        evaluation = self.evaluation
        half_digits_error = SAFETY_FACTOR * eps**0.5
        if evaluation.batch.distinct_count < _MIN_VARIED_POINTS or not evaluation.is_random_sample:
            return half_digits_error
        is_systematic = mismatch_count >= max(_SYSTEMATIC_FRACTION * row_count, _MIN_VARIED_POINTS / 2)
        return 0 if is_systematic else max(GROSS_ERROR, half_digits_error)

    def compare_functions(
        self, actual: BoundFunction, expected: BoundFunction, topic: str, *, with_gradients: bool, min_eps: float = 0
    ) -> Mismatch | None:
        """Compare two versions of the op: in float64 if both can be promoted, and at their own dtypes."""
        evaluation = self.evaluation
        eps = max(min_eps, expected.forward.eps)
        with_gradients = with_gradients and bool(actual.vjp and expected.vjp)

        def is_promotable(function: BoundFunction) -> bool:
            evaluators = function.forward_and_vjp if with_gradients else [function.forward]
            return all(evaluator.capabilities.is_promotable for evaluator in evaluators)

        def get_program(function: BoundFunction, precision: Precision) -> Program:
            is_op = function is evaluation.instance  # Its programs are already compiled.
            if precision is Precision.NATIVE:
                evaluator = function.vjp_or_forward if with_gradients else function.forward
                return evaluation.get_native_program(evaluator) if is_op else evaluator.get_program(precision)
            if with_gradients:
                return function.evaluate_outputs_and_gradients
            return function.evaluate_outputs if is_op else function.forward.get_program(precision)

        are_both_promotable = is_promotable(actual) and is_promotable(expected)
        float64_results = None
        if are_both_promotable or (is_promotable(expected) and not with_gradients):
            float64_results = get_program(expected, Precision.HIGHEST)(evaluation.arguments)
        if are_both_promotable and float64_results:
            mismatch = self.find_mismatch(
                get_program(actual, Precision.HIGHEST)(evaluation.arguments),
                float64_results,
                Tolerance(eps, is_float64=True),
                expected_program=get_program(expected, Precision.HIGHEST),
                topic=topic,
            )
            if mismatch or not evaluation.batch.is_thorough:  # The native programs cost two more compiles.
                return mismatch
        expected_program = get_program(expected, Precision.NATIVE)
        expected_results = expected_program(evaluation.arguments)
        rounding_model = expected.vjp_or_forward if with_gradients else expected.forward
        return self.find_mismatch(
            get_program(actual, Precision.NATIVE)(evaluation.arguments),
            expected_results,
            Tolerance(eps),
            expected_program=expected_program,
            get_rounding_model=lambda: rounding_model if are_both_promotable else None,
            float64_results=float64_results,
            topic=topic,
        )

    def _build_mismatch(self, name: str, difference: Difference) -> Mismatch:
        instance = self.evaluation.instance
        mismatch = Mismatch(difference.row, name, difference.element_index, difference.actual, difference.expected)
        input_names = {get_gradient_name(input_name): input_name for input_name in instance.signature.names}
        if name not in input_names:
            return mismatch
        cotangents = cast_arrays(self.evaluation.cotangents, instance.cotangent_types)
        point_cotangents = [cotangent[difference.row, ...] for cotangent in cotangents.values()]
        return replace(mismatch, input_name=input_names[name], cotangents=point_cotangents)


def _list_arrays(arrays: NamedArrays, names: list[str]) -> Arrays:
    return [arrays[name] for name in names]


def _add_true_values(comparison: ArrayComparison, true_values: Arrays, tolerance: Tolerance) -> ArrayComparison:
    """Count the measured rounding error of the expected arrays as a sample. It never excuses a NaN."""
    true_values = take_rows(true_values, comparison.rows)
    expected_errors = compute_max_errors(comparison.expected, true_values)
    actual_errors = compute_max_errors(comparison.actual, true_values)
    # A result that skips an intended rounding is close to the true value.
    deviations = np.minimum(expected_errors, actual_errors) if tolerance.is_rounding_intended else expected_errors
    return comparison.add_deviations(np.where(np.isfinite(actual_errors), deviations, 0))
