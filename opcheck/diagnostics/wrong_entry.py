"""The evidence for one input of a wrong derivative: one entry of the Jacobian, and a table of its whole gradient."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcheck import wording
from opcheck.array_text import format_array
from opcheck.checks.details import WrongDerivative
from opcheck.diagnostics import jacobian
from opcheck.diagnostics.budget import count_affordable_points
from opcheck.diagnostics.fresh_points import build_fresh_evaluation
from opcheck.diagnostics.localization import estimate_localization_cost, localize_probe
from opcheck.diagnostics.patterns import GradientTable
from opcheck.execution.derivative import Derivative
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import to_real_vectors
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.derivative_comparison import InputComparison
from opcheck.oracles.problem import DerivativeProblem, build_problem

_MAX_FAILING_TABLE_POINTS = 3  # A table needs passing points too, to show where the failing region ends.
_MAX_OTHER_TABLE_POINTS = 24
_MIN_COARSE_TOLERANCE = 1e-4
_MAX_FRESH_POINTS = 8
_MAX_FRESH_ELEMENTS = 2**21  # In the inputs of all fresh points.


class Entry(NamedTuple):
    """One probe on which the rule is wrong, with its true directional derivative."""

    probe: DirectionalProbes
    expected: float
    error: float | None  # Absolute. None if `expected` comes from another rule.
    source: str  # Of `expected`, as a report names it.

    @property
    def actual(self) -> float:
        return float(self.probe.origin.directional_derivative[0])

    @property
    def discrepancy(self) -> float:
        return abs(self.actual - self.expected)


class _Baseline(NamedTuple):
    vjp: Derivative
    table: GradientTable  # At the failing point alone.


class InputEvidence:
    def __init__(self, details: WrongDerivative) -> None:
        self.comparison = details.comparison
        self.problem = details.comparison.problem
        self.input_comparison = details.input_comparison
        self.input_index = details.input_comparison.input_index
        self.input_name = self.problem.input_labels[self.input_index]
        self.probe_index = details.probe_index
        self.row = int(details.input_comparison.rows[details.probe_index])

        verdicts, index = details.input_comparison.verdicts, details.probe_index
        self.status = verdicts.status[index]
        error = None if self.comparison.trusted else float(verdicts.error_bound[index])
        probe = details.input_comparison.probes[index : index + 1]
        self.checked_entry = Entry(probe, float(verdicts.oracle_derivative[index]), error, self.comparison.oracle_name)
        self.entry = self.checked_entry  # Until `localize_entry` has completed.

    def localize_entry(self) -> None:
        """Reduce `entry` to one input element and, if the op is cheap enough to bisect, to one output element."""
        probe, oracle = self.checked_entry.probe, self.comparison.oracle
        if estimate_localization_cost(probe, oracle) > count_affordable_points(self.problem.evaluation):
            self._localize_by_baseline()
            return
        probe = localize_probe(probe, oracle, self.input_comparison.verdicts.step[self.probe_index])
        [expected], [error] = oracle.estimate_derivative(probe)
        entry = self.checked_entry._replace(probe=probe, expected=float(expected))
        if self.comparison.trusted:
            self.entry = entry
        elif np.isfinite(expected) and not entry.discrepancy <= 2 * error:
            self.entry = entry._replace(error=float(error))

    def _localize_by_baseline(self) -> None:
        if not self._baseline:
            return
        table = self._baseline.table
        index, expected = _find_largest_error(table), to_real_vectors(table.expected.conj())[0]
        probe = jacobian.select_input_component(self.checked_entry.probe, self.input_index, index)
        tangent_scale = to_real_vectors(probe.directions[self.input_index])[0, index]
        self.entry = Entry(probe, float(expected[index] * tangent_scale), None, table.source)

    def probe_suspect_element(self, other: InputComparison) -> InputComparison:
        """Probe another input at this point, where it differs most from the baseline. Return `other` if that passes.

        In half precision, a dense probe may tolerate a wrong block, and the report would call that input right.
        """
        oracle, index = self.comparison.oracle, other.input_index
        if oracle.relative_tolerance < _MIN_COARSE_TOLERANCE or not self._baseline:
            return other
        rows = np.array([self.row])
        table = jacobian.compute_gradient_table(self.problem, oracle, index, rows, self._baseline.vjp, "baseline")
        if not table.error_mask.any():
            return other
        probe = jacobian.select_input_component(self.checked_entry.probe, index, _find_largest_error(table))
        result = self.comparison.compare_directions(rows, probe.directions, other.probes.gradient_magnitude[0])
        return result if len(result.verdicts.mismatch_indices) else other

    def format_entry(self) -> list[str]:
        """Return the rule's derivative beside the true one, then the vectors that are needed to reproduce both."""
        problem, entry, probe = self.problem, self.entry, self.entry.probe
        details = []

        numerator = _format_selected_output(problem.derivative.output_names, probe.cotangents)
        if numerator is None:
            numerator = "(g . out)"
            details += [f"g = {_format_vector(cotangent[0])}" for cotangent in probe.cotangents]
        if problem.order > 1:  # The cotangents of the first derivative are inputs too. They follow the op's own.
            for i in range(len(problem.evaluation.signature.leaves), len(problem.parameters)):
                details.append(f"{problem.input_labels[i]} = {_format_vector(problem.parameters[i][self.row])}")

        direction = probe.directions[self.input_index]
        tangent = to_real_vectors(direction)[0]
        if np.count_nonzero(tangent) == 1 and len(probe.directions) == 1:
            denominator = jacobian.format_element_name(self.input_name, direction, int(np.flatnonzero(tangent)[0]))
            tangent_scale = tangent.sum()
        else:
            denominator = "t"
            tangent_scale = 1.0
            details += [
                f"along {problem.input_labels[i]} + t * {_format_vector(v[0])}" for i, v in probe.directions.items()
            ]
        if self.input_index in problem.evaluation.instance.via.mapped_leaves:
            parameter = _format_vector(probe.inputs[self.input_index][0])
            details.append(f"through via, so {self.input_name} there is the drawn array {parameter}")

        actual_text = wording.format_number(entry.actual / tangent_scale + 0)  # Adding 0 turns -0 into 0.
        expected_text = wording.format_number(entry.expected / tangent_scale + 0)
        if entry.error is not None:
            expected_text += f" ± {entry.error / abs(tangent_scale):.0e}"
        return [f"d {numerator} / d {denominator}    rule {actual_text}    {entry.source} {expected_text}", *details]

    # Tables of the whole gradient.

    @cached_property
    def table(self) -> GradientTable | None:
        return self.build_table(self.input_index)

    def build_table(self, input_index: int) -> GradientTable | None:
        """Tabulate a gradient at the failing point, at others of its batch, and at fresh points."""
        probed_rows = self.input_comparison.rows
        failing_rows = probed_rows[self.input_comparison.verdicts.mismatch_indices][:_MAX_FAILING_TABLE_POINTS]
        rows = np.array(
            list(dict.fromkeys([self.row, *failing_rows, *np.unique(probed_rows)[:_MAX_OTHER_TABLE_POINTS]]))
        )
        magnitude = self.input_comparison.probes.gradient_magnitude[0]
        oracle = self.comparison.oracle

        def measure_table(problem: DerivativeProblem, rows: np.ndarray) -> GradientTable | None:
            return jacobian.measure_gradient_table(problem, oracle, input_index, rows, magnitude)

        def compute_table(problem: DerivativeProblem, rows: np.ndarray) -> GradientTable | None:
            assert self._baseline
            vjp, source = self._baseline.vjp, self._baseline.table.source
            return jacobian.compute_gradient_table(problem, oracle, input_index, rows, vjp, source)

        tabulate, table = measure_table, measure_table(self.problem, rows)
        if not table and self._baseline:
            is_own_input = input_index == self.input_index
            tabulate = compute_table
            table = self._baseline.table if is_own_input else compute_table(self.problem, rows[:1])
        if table and (fresh_problem := self._fresh_problem):
            return table.append_fresh_points(tabulate(fresh_problem, np.flatnonzero(fresh_problem.row_mask)))
        return table

    @cached_property
    def _fresh_problem(self) -> DerivativeProblem | None:
        evaluation = self.problem.evaluation
        affordable_count = count_affordable_points(evaluation) // 4  # The rule and the baseline, with room to spare.
        point_count = min(_MAX_FRESH_POINTS, _MAX_FRESH_ELEMENTS // evaluation.signature.size, affordable_count)
        fresh = build_fresh_evaluation(evaluation, self.row, point_count) if point_count else None
        if not (fresh and fresh.in_domain.any()):
            return None
        problem = build_problem(fresh, self.problem.order, self.problem.derivative.is_reverse)
        return problem if problem.row_mask.any() else None

    @cached_property
    def _baseline(self) -> _Baseline | None:
        """Another VJP gives a whole gradient in one call. It is used if it matches the oracle on the failing probe."""
        problem, entry = self.problem, self.checked_entry
        if problem.order != 1 or not problem.results or len(entry.probe.directions) > 1:
            return None
        for source in [self.comparison.oracle_name] if self.comparison.trusted else ["reference", "autodiff"]:
            with suppress(UserCodeError):  # A reference need not be differentiable.
                if not ((vjp := self._get_vjp(source)) and vjp.is_reverse):
                    continue
                table = jacobian.compute_gradient_table(
                    problem, self.comparison.oracle, self.input_index, np.array([self.row]), vjp, source
                )
                derivative = np.dot(table.expected.ravel(), entry.probe.directions[self.input_index].ravel()).real
                if not abs(derivative - entry.expected) > entry.discrepancy / 4 and np.isfinite(derivative):
                    return _Baseline(vjp, table)
        return None

    def _get_vjp(self, source: str) -> Derivative | None:
        instance = self.problem.evaluation.instance
        if self.comparison.trusted:
            return self.comparison.trusted
        if source == "autodiff":
            return instance.autodiff_vjp
        reference = instance.reference
        is_usable = reference and reference.cotangent_types.keys() == instance.cotangent_types.keys()
        return reference.vjp if reference and is_usable else None


def _find_largest_error(table: GradientTable) -> int:
    """Return the index of the component that is most wrong at the first point. A NaN from the rule is largest."""
    actual, expected = to_real_vectors(table.actual)[0], to_real_vectors(table.expected)[0]
    return int(np.where(np.isfinite(expected), np.abs(actual - expected), 0).argmax())


def _format_selected_output(output_names: Sequence[str], cotangents: Sequence[np.ndarray]) -> str | None:
    """Return the name of the output element that `cotangents` select, or None if they are not one-hot."""
    nonzero = [(name, cotangent) for name, cotangent in zip(output_names, cotangents) if cotangent.any()]
    if len(nonzero) != 1:
        return None
    name, cotangent = nonzero[0]
    components = to_real_vectors(cotangent)
    if np.count_nonzero(components) != 1 or components.sum() != 1:
        return None
    return jacobian.format_element_name(name, cotangent, int(components.argmax()), is_output=True)


def _format_vector(array: np.ndarray) -> str:
    """Round to single precision for brevity. Adding 0 turns -0 into 0."""
    dtype = np.complex64 if array.dtype.kind == "c" else np.float32
    return format_array(np.asarray(np.asarray(array).astype(dtype) + 0))
