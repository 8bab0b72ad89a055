"""Recognizing common error patterns in a wrong gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

_MIN_EVIDENCE_COUNT = 3  # Fewer elements can match a pattern by chance.
_MIN_WRONG_FRACTION = 0.8  # Of a suffix that counts as wrong throughout. Some elements agree by chance.
_MAX_FACTOR_DENOMINATOR = 8  # A fraction with a larger denominator is no clearer than a decimal.

# Multiples of an element's tolerance:
_MATCH_MARGIN = 4  # A corrected gradient must be this close. The correction adds error of its own.
_SIGNIFICANCE_MARGIN = 8  # A smaller gradient would agree with almost any rule.
_CLEAR_ERROR_MARGIN = 16  # An error that decays below this has no sharp boundary to report.

_FACTOR_FORMULAS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "{n}": lambda n: n,
    "1/{n}": lambda n: 1 / n,
    "{n}/({n}-1)": lambda n: n / (n - 1),
    "({n}-1)/{n}": lambda n: (n - 1) / n,
    "sqrt({n})": np.sqrt,
    "1/sqrt({n})": lambda n: n**-0.5,
}


@dataclass(frozen=True)
class GradientTable:
    """One input's gradient at a few points. Every array, and every mask, has the shape `[point, *input_shape]`."""

    input_name: str
    x: np.ndarray
    actual: np.ndarray
    expected: np.ndarray  # NaN where there is no derivative.
    tolerance: np.ndarray
    dimension_sizes: Mapping[str, int]
    source: str = "measured"  # Of `expected`.
    has_fresh_points: bool = False  # Without them, a pattern may be a coincidence of the shrunk point.

    def append_fresh_points(self, fresh: GradientTable | None) -> GradientTable:
        if fresh is None:
            return self
        return replace(
            self,
            x=np.concatenate([self.x, fresh.x]),
            actual=np.concatenate([self.actual, fresh.actual]),
            expected=np.concatenate([self.expected, fresh.expected]),
            tolerance=np.concatenate([self.tolerance, fresh.tolerance]),
            has_fresh_points=True,
        )

    @cached_property
    def significant_mask(self) -> np.ndarray:
        magnitude = np.maximum(np.abs(self.expected), np.abs(self.actual))
        return np.isfinite(self.expected) & (magnitude > _SIGNIFICANCE_MARGIN * self.tolerance)

    @cached_property
    def error_mask(self) -> np.ndarray:
        is_close = np.abs(self.actual - self.expected) <= self.tolerance
        return np.isfinite(self.expected) & ~is_close

    @cached_property
    def clear_error_mask(self) -> np.ndarray:
        is_close = np.abs(self.actual - self.expected) <= _CLEAR_ERROR_MARGIN * self.tolerance
        return self.error_mask & ~is_close

    def is_corrected_by(self, candidate: np.ndarray) -> bool:
        """Whether `actual` is clearly wrong, and `candidate` matches `expected`."""
        if candidate.shape != self.expected.shape or self.clear_error_mask.sum() < _MIN_EVIDENCE_COUNT:
            return False
        is_close = np.abs(candidate - self.expected) <= _MATCH_MARGIN * self.tolerance
        return bool(is_close[np.isfinite(self.expected)].all())

    @cached_property
    def factor(self) -> float | None:
        """The ratio of `actual` to `expected`, if it is the same for every element."""
        is_usable = np.isfinite(self.actual) & (np.abs(self.expected) > _SIGNIFICANCE_MARGIN * self.tolerance)
        if not is_usable.any():
            return None
        signal_to_noise = np.abs(self.expected) / np.maximum(self.tolerance, 1e-300)
        best_index = np.where(is_usable, signal_to_noise, 0).argmax()
        factor = float((self.actual.flat[best_index] / self.expected.flat[best_index]).real)
        if np.isfinite(factor) and factor != 0 and self.is_corrected_by(self.actual / factor):
            return factor
        return None


def describe_error_patterns(tables: Sequence[GradientTable], other_inputs: Sequence[GradientTable]) -> Iterator[str]:
    """Yield each pattern that fits, the likeliest first.

    `tables` are for the failing input at several shapes. `other_inputs` are at the same points as `tables[0]`.
    """
    table = tables[0]
    actual = table.actual
    has_enough_errors = table.error_mask.sum() >= _MIN_EVIDENCE_COUNT
    if has_enough_errors and (actual == 0).all():
        yield "The rule's gradient is all zeros. Look for a stop_gradient, a cast to an integer, or a None."
    if table.is_corrected_by(-actual):
        yield "The sign is flipped."
    if table.is_corrected_by(actual.conj()):
        yield "The rule returns the conjugate of the true gradient, which is PyTorch's convention and not JAX's."
    if table.factor:
        yield f"The rule is {_format_factor(tables)} times the true gradient."
    if actual.ndim > 2 and table.is_corrected_by(actual.swapaxes(-1, -2)):
        yield "The rule returns the transpose of the true gradient."
    for other in other_inputs:
        if table.is_corrected_by(other.actual) and other.is_corrected_by(actual):
            yield f"The gradients of {table.input_name} and {other.input_name} are swapped."
    if has_enough_errors and not (np.abs(table.expected) > table.tolerance).any():
        yield "The function is flat here. If the rule differentiates another function, pass that as surrogate=."
    yield from _describe_index_ranges(table)
    if table.x.dtype.kind != "c":
        yield from _describe_value_ranges(tables)
    if has_enough_errors and not actual[table.error_mask].any():
        yield "Where it is wrong, the rule's gradient is zero."
    wrong_part = replace(table, expected=np.where(table.error_mask, table.expected, np.nan))
    if wrong_part.factor and wrong_part.clear_error_mask.sum() >= 4 * _MIN_EVIDENCE_COUNT:
        yield f"Where it is wrong, the rule is {_format_factor([wrong_part])} times the true gradient."


def _format_factor(tables: Sequence[GradientTable]) -> str:
    """Return the factor as a formula in one dimension if one fits every table, or else as a number."""
    factors = np.array([table.factor or np.nan for table in tables])
    has_factor = np.isfinite(factors)
    for dimension in tables[0].dimension_sizes:
        sizes = np.array([table.dimension_sizes.get(dimension, np.nan) for table in tables], float)[has_factor]
        if len(set(sizes)) < 2:
            continue
        for template, formula in _FACTOR_FORMULAS.items():
            if np.allclose(formula(sizes), factors[has_factor], rtol=1e-3):
                return f"{template.format(n=dimension)} ({factors[0]:.6g} at {dimension} = {sizes[0]:g})"
    fraction = Fraction(factors[0]).limit_denominator(_MAX_FACTOR_DENOMINATOR)
    is_simple_fraction = fraction != 1 and abs(fraction - factors[0]) < 1e-6
    return str(fraction) if is_simple_fraction else f"{factors[0]:.7g}"


def _describe_index_ranges(table: GradientTable) -> Iterator[str]:
    """Look for an axis along which a prefix is correct and the whole remaining suffix is wrong."""
    for axis in range(1, table.actual.ndim):
        other_axes = tuple(i for i in range(table.actual.ndim) if i != axis)
        error_counts = table.error_mask.sum(other_axes)
        significant_counts = table.significant_mask.sum(other_axes)
        start = int((error_counts > 0).argmax())
        required_counts = np.maximum(_MIN_WRONG_FRACTION * significant_counts[start:], _MIN_EVIDENCE_COUNT)
        is_suffix_wrong = (error_counts[start:] >= required_counts).all()
        is_prefix_verified = significant_counts[:start].sum() >= 4 * _MIN_EVIDENCE_COUNT
        if is_prefix_verified and is_suffix_wrong:
            yield f"It is wrong only from index {start} on, along axis {axis - 1}. Is the last, partial block skipped?"


def _describe_value_ranges(tables: Sequence[GradientTable]) -> Iterator[str]:
    """Look for one input value, or one threshold, that separates the wrong elements from the correct ones."""
    name = tables[0].input_name
    failing = np.concatenate([table.x[table.error_mask] for table in tables])
    passing = np.concatenate([table.x[table.significant_mask & ~table.error_mask] for table in tables])
    has_enough_evidence = len(failing) >= _MIN_EVIDENCE_COUNT and len(passing) >= 2 * _MIN_EVIDENCE_COUNT
    has_sharp_boundary = (tables[0].error_mask == tables[0].clear_error_mask).all()
    if not (has_enough_evidence and has_sharp_boundary):
        return
    if failing.min() == failing.max() and failing[0] not in passing:
        yield f"It is wrong only where {name} is exactly {failing[0] + 0.0:g}."  # Adding 0 turns -0 into 0.
    elif len(np.unique(failing)) >= _MIN_EVIDENCE_COUNT:
        yield from _describe_threshold(name, failing, passing)
        yield from _describe_threshold(f"|{name}|", np.abs(failing), np.abs(passing))


def _describe_threshold(name: str, failing: np.ndarray, passing: np.ndarray) -> Iterator[str]:
    if failing.max() < passing.min():
        yield f"It is wrong only where {name} <= {failing.max():.3g}. No error shows from {passing.min():.3g} up."
    elif failing.min() > passing.max():
        yield f"It is wrong only where {name} >= {failing.min():.3g}. No error shows up to {passing.max():.3g}."
