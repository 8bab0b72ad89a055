"""Comparing the mean of a random function over keys with its true value: element by element, or along a segment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.key_sampling import MIN_KEY_COUNT, KeySampler, get_arithmetic_eps
from opcheck.execution.named_arrays import NamedArrays, count_rows, get_cotangent_name, get_gradient_name, select_rows
from opcheck.ir.graph import get_max_eps
from opcheck.numerics.arrays import (
    Arrays,
    compute_max_magnitudes,
    compute_row_dots,
    from_real_vectors,
    promote_to_float64,
    take_rows,
    to_real_vectors,
)
from opcheck.numerics.precision import FLOAT32_EPS, compute_rounding_tolerance, get_backward_error_ulps
from opcheck.numerics.sample_mean import SampleMoments, compute_confidence_radii, compute_finite_maximum

_MAX_KEY_COUNT = 2**16
_FINE_ROW_COUNT = 4
_COARSE_ROW_COUNT = 64
_FOREIGN_KEY_COUNT = 2**11  # Foreign code is called once for each key.
_SEGMENT_LENGTH = 0.5  # For each element, in units of the input's typical scale.
_COST_FACTOR = 2  # The moments of a sample cost about as much as the sample.


@dataclass(frozen=True)
class MeanComparison:
    """The arrays are indexed `[point, element]`, with complex elements as two real ones."""

    name: str  # Of the result.
    rows: np.ndarray  # Of the batch.
    key_count: int
    expected: np.ndarray
    bias: np.ndarray
    max_bias: np.ndarray  # What sampling and rounding can explain.
    is_along_segment: bool = False

    @property
    def is_comparable(self) -> np.ndarray:
        return np.isfinite(self.expected) & np.isfinite(self.max_bias)

    @property
    def is_biased(self) -> np.ndarray:
        return self.is_comparable & ~(np.abs(self.bias) <= self.max_bias)  # A NaN mean is biased.

    @property
    def resolution(self) -> float:
        """A bias of twice `max_bias` exceeds it even if the sampling error has the opposite sign."""
        return float(
            np.min(
                2 * self.max_bias / np.abs(self.expected),
                where=self.is_comparable & (self.expected != 0),
                initial=np.inf,
            )
        )


class MeanComparator:
    """`arguments` are the op's, and the seeds of `evaluator` if that is a rule."""

    def __init__(self, evaluation: BatchEvaluation, evaluator: Evaluator, arguments: NamedArrays) -> None:
        self._evaluation = evaluation
        self._evaluator = evaluator
        self._arguments = arguments
        self._sampler = KeySampler(evaluation)
        instance = evaluation.instance
        self.has_random_forward = self._sampler.is_random(instance.forward, arguments)
        input_dtypes = [instance.forward.input_types[name].dtype for name in instance.differentiated_inputs]
        # A forward that ignores the key rounds deterministically in its casts too.
        forward_eps = get_max_eps(input_dtypes) if self.has_random_forward else instance.forward.eps
        self._eps = max(get_arithmetic_eps(evaluator), forward_eps)

    def compare_elements(self, trusted: Evaluator, names: Sequence[str]) -> Iterator[MeanComparison]:
        """Compare the results `names` with those of `trusted`, at the same keys if that is random too."""
        sampler = self._sampler
        results = trusted.evaluate_batch(self._arguments, Precision.HIGHEST)
        expected = {name: to_real_vectors(results[name]) for name in names}
        sensitivities = self._measure_sensitivities(trusted, expected)
        is_random = sampler.is_random(trusted, self._arguments)
        tolerance = self._get_tolerance(max(self._eps, get_arithmetic_eps(trusted)) if is_random else self._eps)

        def compute_errors(row: int, chunk: NamedArrays) -> NamedArrays:
            actual = sampler.evaluate_chunk(self._evaluator, chunk)
            baseline = sampler.evaluate_chunk(trusted, chunk) if is_random else select_rows(results, [row])
            errors = {name: promote_to_float64(actual[name]) - promote_to_float64(baseline[name]) for name in names}
            return frozendict(errors | {f"true {name}": baseline[name] for name in names})

        for rows, key_count in self._plan_samples(_get_magnitudes(expected)):
            points = [
                sampler.sample_errors(partial(compute_errors, row), self._arguments, row, key_count) for row in rows
            ]
            for name in names:
                true_means = np.stack([point[f"true {name}"].mean for point in points])
                allowance = tolerance * compute_finite_maximum([true_means]) + sensitivities[name][rows]
                yield self._build_comparison(name, rows, [point[name] for point in points], true_means, allowance)

    def compare_along_segments(self, input_index: int) -> Iterator[MeanComparison]:
        """Compare the change of the output along a segment with the reverse rule at a random point of that segment.

        By the fundamental theorem of calculus the two have the same mean, for any length of the segment.
        """
        evaluation = self._evaluation
        name = get_gradient_name(evaluation.signature.names[input_index])
        steps = self._draw_steps(input_index)
        ends = self._move_input(evaluation.parameters, input_index, steps, np.ones(len(steps)))[0]
        is_valid = evaluation.instance.is_assumed(ends)
        magnitudes = np.where(
            is_valid & np.isfinite(to_real_vectors(steps)).all(axis=1), _get_magnitudes(evaluation.outputs), np.nan
        )
        for rows, key_count in self._plan_samples(magnitudes):
            points = [
                self._sampler.sample_errors(
                    partial(self._compute_segment_errors, input_index, steps, row), self._arguments, row, key_count
                )
                for row in rows
            ]
            changes = np.stack([point["change"].mean for point in points])
            allowance = self._get_tolerance(self._eps) * np.stack([point["magnitude"].mean for point in points])
            errors = [point["error"] for point in points]
            yield self._build_comparison(name, rows, errors, changes, allowance, is_along_segment=True)

    def _compute_segment_errors(self, input_index: int, steps: np.ndarray, row: int, chunk: NamedArrays) -> NamedArrays:
        evaluation, sampler = self._evaluation, self._sampler
        instance, name = evaluation.instance, evaluation.signature.names[input_index]
        rows = np.full(count_rows(chunk), row)
        move_input = partial(self._move_input, take_rows(evaluation.parameters, rows), input_index, steps[rows])
        interior, direction = move_input(sampler.rng.random(len(rows)))
        end, _ = move_input(np.ones(len(rows)))
        results = sampler.evaluate_chunk(self._evaluator, chunk | {name: interior[name]})
        slope = compute_row_dots(promote_to_float64(results[get_gradient_name(name)]), direction)
        start_outputs = sampler.evaluate_chunk(instance.forward, chunk)
        end_outputs = sampler.evaluate_chunk(instance.forward, chunk | {name: end[name]})

        change = magnitude = np.zeros(len(rows))
        for output_name in instance.differentiable_outputs:
            first, last = (promote_to_float64(outputs[output_name]) for outputs in (start_outputs, end_outputs))
            cotangent = promote_to_float64(chunk[get_cotangent_name(output_name)])
            change = change + compute_row_dots(last - first, cotangent)
            magnitude = magnitude + compute_row_dots(np.abs(last) + np.abs(first), np.abs(cotangent))
        return frozendict({"error": slope - change, "change": change, "magnitude": magnitude})

    def _draw_steps(self, input_index: int) -> np.ndarray:
        """Every other step follows the signs of the rule's gradient, so that errors in its scale do not cancel."""
        evaluation = self._evaluation
        leaf, start = evaluation.signature.leaves[input_index], evaluation.parameters[input_index]
        values = to_real_vectors(start)
        signs = self._sampler.rng.choice([-1.0, 1.0], values.shape)
        if not leaf.via:
            results = self._evaluator.evaluate_batch(self._arguments, Precision.NATIVE)
            gradient = to_real_vectors(np.conj(promote_to_float64(results[get_gradient_name(leaf.name)])))
            signs[::2] = np.where(np.abs(gradient) > 0, np.sign(gradient), signs)[::2]
        ends = np.clip(values + _SEGMENT_LENGTH * leaf.typical_scale * signs, leaf.low, leaf.high)
        return from_real_vectors(ends - values, start)

    def _move_input(
        self, parameters: Arrays, input_index: int, steps: np.ndarray, fractions: np.ndarray
    ) -> tuple[NamedArrays, np.ndarray]:
        """Return the op's arguments at `fractions` of `steps`, and the direction of the moved argument there."""
        moved = list(parameters)
        moved[input_index] = parameters[input_index] + (steps.T * fractions).T
        inputs, directions = self._evaluation.instance.via.map_probes(moved, {input_index: steps})
        return frozendict(zip(self._evaluation.signature.names, inputs)), directions[input_index]

    def _measure_sensitivities(self, trusted: Evaluator, expected: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return how much rounding the inputs changes `expected`. At a kink, that covers both one-sided slopes."""
        changes = {name: np.zeros_like(values) for name, values in expected.items()}
        leaves = [leaf for leaf in self._evaluation.signature.leaves if leaf.is_floating and not leaf.via]
        weights = {leaf.name: self._sampler.rng.uniform(0.5, 1, self._arguments[leaf.name].shape) for leaf in leaves}
        for sign in (-1, 1):
            moved = {}
            for leaf in leaves:
                values = promote_to_float64(self._arguments[leaf.name])
                step = sign * weights[leaf.name] * FLOAT32_EPS * (np.abs(values) + FLOAT32_EPS * leaf.typical_scale)
                is_within_bounds = (leaf.low <= (values + step).real) & ((values + step).real <= leaf.high)
                moved[leaf.name] = np.where(is_within_bounds, values + step, values)
            results = trusted.evaluate_batch(self._arguments | moved, Precision.HIGHEST)
            for name, values in expected.items():
                changes[name] = np.maximum(changes[name], np.abs(to_real_vectors(results[name]) - values))
        return {name: get_backward_error_ulps(FLOAT32_EPS) * change for name, change in changes.items()}

    def _build_comparison(
        self,
        name: str,
        rows: np.ndarray,
        errors: Sequence[SampleMoments],
        expected: np.ndarray,
        allowance: np.ndarray,
        is_along_segment: bool = False,
    ) -> MeanComparison:
        # An outcome that is rare at these points is common at typical ones, which the signature's first batch has.
        max_error = compute_finite_maximum(point.max_magnitude for point in errors)
        typical_max_error = self._evaluation.instance.get_cached((__name__, self._evaluator, name), lambda: max_error)
        radii = compute_confidence_radii(errors, max(max_error, typical_max_error))
        bias = np.stack([point.mean for point in errors])
        max_bias = np.nan_to_num(radii) + allowance
        return MeanComparison(name, rows, errors[0].count, expected, bias, max_bias, is_along_segment)

    def _get_tolerance(self, eps: float) -> float:
        return max(compute_rounding_tolerance(eps), self._evaluation.op.tolerance)

    def _plan_samples(self, magnitudes: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Yield a few typical rows with many keys, for a small bias, and many rows with few, for a gross one."""
        rows = np.flatnonzero(self._evaluation.in_domain & np.isfinite(magnitudes))
        if not len(rows):
            return
        sample_budget = compute_evaluation_budget(_COST_FACTOR * self._evaluator.seconds_per_point)
        max_key_count = _MAX_KEY_COUNT if self._evaluation.batch.is_thorough else 4 * MIN_KEY_COUNT
        if not self._evaluator.capabilities.is_promotable:
            sample_budget, max_key_count = min(sample_budget, _FINE_ROW_COUNT * _FOREIGN_KEY_COUNT), _FOREIGN_KEY_COUNT
        key_count = np.clip(sample_budget // _FINE_ROW_COUNT // MIN_KEY_COUNT, 1, max_key_count // MIN_KEY_COUNT)
        by_magnitude = rows[np.argsort(magnitudes[rows], kind="stable")]
        fine_rows = by_magnitude[max(len(rows) - _FINE_ROW_COUNT, 0) // 2 :][:_FINE_ROW_COUNT]
        yield fine_rows, int(key_count) * MIN_KEY_COUNT
        yield rows[: np.clip(sample_budget // MIN_KEY_COUNT, 1, _COARSE_ROW_COUNT)], MIN_KEY_COUNT


def _get_magnitudes(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.max([compute_max_magnitudes(array) for array in arrays.values()], axis=0)
