"""Explaining a wrong derivative: evidence for each faulty input, the error pattern, its region and its plots."""

from collections.abc import Sequence

import numpy as np

from opcheck import wording
from opcheck.checks.details import WrongDerivative
from opcheck.checks.wrong_derivative import find_wrong_derivative
from opcheck.diagnostics import jacobian
from opcheck.diagnostics.budget import CallBudget
from opcheck.diagnostics.cotangent_linearity import (
    INDEPENDENT_DIAGNOSIS,
    build_cotangent_plot,
    describe_nonlinearity,
    is_independent_of_cotangent,
)
from opcheck.diagnostics.kinks import explain_coinciding_kinks
from opcheck.diagnostics.nonfinite_report import add_nonfinite_origin
from opcheck.diagnostics.patterns import describe_error_patterns
from opcheck.diagnostics.region import add_regions, find_region
from opcheck.diagnostics.wrong_entry import Entry, InputEvidence
from opcheck.findings import Finding, InvalidValue
from opcheck.numerics.probes import step_inputs
from opcheck.oracles.derivative_comparison import DerivativeComparison, InputComparison
from opcheck.oracles.oracle import ProbeStatus

_MAX_APPROXIMATION_ERROR = 1e-2  # Relative. A deliberate approximation is usually at least this accurate.
_MIN_TIE_BREAKING_STEP = 1e-9  # Separates tied elements, and leaves a smooth derivative unchanged.
_TIE_BREAKING_ULPS = 64  # The step must also survive rounding to the op's precision.
_MAX_CLASSIFIED_INPUTS = 64  # A model can have thousands.
_MAX_EXPLAINED_INPUTS = 8
_CLASSIFICATION_STEP_COUNT = 8  # Comparing the other inputs repeats the check for each, so it needs more calls.
_MIN_PLOT_ENTRIES = 4  # A smaller Jacobian shows no pattern.
_MAX_TABLE_SHAPES = 3  # Enough to tell a constant factor from one that depends on a dimension.
_MAX_SWAP_CANDIDATES = 3  # Inputs of the same shape. Each needs a gradient table of its own.

_TIE_DIAGNOSIS = (
    "The rule is wrong at a tie. The gradients of tied elements must sum to the derivative along their common value."
)
_ISOLATED_POINT_DIAGNOSIS = (
    "The rule is wrong at this point but correct at nearby points, although the op is differentiable here."
)


def explain_wrong_derivative(finding: Finding, history: Sequence[WrongDerivative]) -> tuple[Finding, Entry]:
    """Complete `finding`. `history` has the details of the counterexample at each step of shrinking."""
    explainer = _DerivativeExplainer(finding, history)
    explainer.complete_finding()
    return explainer.finding, explainer.shrunk.entry


class _DerivativeExplainer:
    """Each step adds to `finding` within its own budget of calls, so a step that is cut short loses no other."""

    def __init__(self, finding: Finding, history: Sequence[WrongDerivative]) -> None:
        self.finding = finding
        self.history = [InputEvidence(details) for details in history]
        self.shrunk = self.history[-1]
        self.original = self.history[0]  # Before shrinking, which may have hidden errors in the other inputs.
        self._other_inputs: list[InputComparison] = []  # At the original batch.
        self._faulty_inputs = [self.shrunk]  # Those that are wrong at the shrunk point.

    def complete_finding(self) -> None:
        evaluation = self.shrunk.problem.evaluation
        with CallBudget().limit_calls(evaluation):
            self.shrunk.localize_entry()
        with CallBudget(_CLASSIFICATION_STEP_COUNT).limit_calls(self.original.problem.evaluation):
            self._compare_other_inputs()
        self.finding = self.finding.replace_fields(message=self._format_summary(), evidence=self.shrunk.format_entry())
        if isinstance(self.finding, InvalidValue):
            steps = [self._add_other_evidence, self._add_nonfinite_origin, self._add_regions]
        else:
            steps = [self._add_other_evidence, self._add_diagnosis, self._add_regions, self._add_jacobian_plot]
        for step in steps:
            with CallBudget(len(self._list_other_failures()) + 1).limit_calls(evaluation):
                step()

    # The other inputs.

    def _compare_other_inputs(self) -> None:
        if self.original.problem.order > 1 or len(self.original.input_comparison.probes.directions) > 1:
            return
        for _, other in zip(range(_MAX_CLASSIFIED_INPUTS), self.original.comparison.compare_inputs()):
            if other.input_index != self.original.input_index:
                has_mismatch = len(other.verdicts.mismatch_indices)
                self._other_inputs.append(other if has_mismatch else self.original.probe_suspect_element(other))

    def _list_other_failures(self) -> list[InputComparison]:
        failures = [other for other in self._other_inputs if len(other.verdicts.mismatch_indices)]
        return failures[: _MAX_EXPLAINED_INPUTS - 1]

    def _format_summary(self) -> str:
        comparison, problem = self.original.comparison, self.original.problem
        perturbed_inputs = self.original.input_comparison.probes.directions
        if len(perturbed_inputs) > 1:
            tied_names = " and ".join(problem.input_labels[i] for i in perturbed_inputs)
            return f"The gradients for {tied_names} are wrong where the two are equal."

        if isinstance(self.finding, InvalidValue):
            predicate = "is not finite, where the true one is"
        elif comparison.trusted:
            predicate = f"is not the {comparison.oracle_name}'s"
        else:
            predicate = "is wrong"
        if problem.order > 2:
            return f"The derivative of order {problem.order} for {self.finding.input} {predicate}."
        if problem.order == 2:
            return f"The second derivative for {self.finding.input} {predicate}. The first derivative is right."

        failing_names, passing_names = [], []
        for other in self._other_inputs:
            if len(other.verdicts.mismatch_indices):
                failing_names.append(problem.input_labels[other.input_index])
            elif other.verdicts.is_final and ProbeStatus.AGREES in other.verdicts.status:
                passing_names.append(problem.input_labels[other.input_index])
        derivative_name = "gradient" if problem.derivative.is_reverse else "forward-mode derivative"
        summary = f"The {derivative_name} for {self.finding.input} {predicate}"
        if failing_names:
            summary += f", and so for {wording.format_name_list(failing_names)}"
        if passing_names:
            summary += f"; for {wording.format_name_list(passing_names)} it is right"
        unchecked_count = len(problem.derivative.input_indices) - 1 - len(self._other_inputs)
        return f"{summary}. Inputs not checked: {unchecked_count}." if unchecked_count else f"{summary}."

    def _add_other_evidence(self) -> None:
        for other in self._list_other_failures():
            if evidence := self._find_failure_at_shrunk_point(other):
                self._faulty_inputs.append(evidence)
                point_lines = []
            else:
                evidence = _build_evidence(self.original.comparison, other)
                assert evidence
                point_lines = [f"at {evidence.problem.evaluation.format_point(evidence.row)}"]
            evidence.localize_entry()
            lines = dict.fromkeys([*self.finding.evidence, *evidence.format_entry()])  # A shared `g` is shown once.
            self.finding = self.finding.replace_fields(evidence=[*lines, *point_lines])

    def _find_failure_at_shrunk_point(self, other: InputComparison) -> InputEvidence | None:
        comparison, problem = self.shrunk.comparison, self.shrunk.problem
        name = self.original.problem.input_labels[other.input_index]
        index = next((i for i in problem.derivative.input_indices if problem.input_labels[i] == name), None)
        if index is None:  # Shrinking reached another alternative of a union.
            return None
        result = comparison.compare_input(index)
        if (evidence := _build_evidence(comparison, result)) and evidence.row == self.shrunk.row:
            return evidence
        # The oracle stops at its first mismatch, so it may not have examined this point.
        indices = np.flatnonzero(result.rows == self.shrunk.row)
        if not len(indices):
            return None
        directions = {index: result.probes.directions[index][indices]}
        result = comparison.compare_directions(result.rows[indices], directions, result.probes.gradient_magnitude[0])
        return _build_evidence(comparison, result) or _build_evidence(
            comparison, self.shrunk.probe_suspect_element(result)
        )

    # The cause.

    def _add_nonfinite_origin(self) -> None:
        problem, probe = self.shrunk.problem, self.shrunk.entry.probe
        derivative = problem.derivative
        arguments, tangents = problem.evaluation.instance.via.map_probes(probe.inputs, probe.directions)
        input_name = list(derivative.function.input_types)[self.shrunk.input_index]
        point = derivative.build_arguments(arguments, probe.cotangents, tangents)
        result_names = derivative.get_result_names(input_name)
        self.finding = add_nonfinite_origin(self.finding, derivative.rule, point, result_names)

    def _add_diagnosis(self) -> None:
        """Add the most specific diagnosis that applies, if any does."""
        shrunk = self.shrunk
        is_at_tie = self._is_error_at_tie()
        is_isolated = shrunk.status == ProbeStatus.DIFFERS_AT_POINT
        if (is_at_tie or is_isolated) and shrunk.problem.order == 1:
            self.finding = explain_coinciding_kinks(self.finding, shrunk.problem.evaluation, shrunk.row)
            if self.finding.diagnosis:
                return
        nonlinearity = self._explain_nonlinearity()
        is_independent = nonlinearity and is_independent_of_cotangent(self.original.checked_entry.probe)
        diagnosis = (
            (is_at_tie and _TIE_DIAGNOSIS)
            or (is_independent and INDEPENDENT_DIAGNOSIS)
            or self._find_error_pattern()
            or nonlinearity
            or (is_isolated and _ISOLATED_POINT_DIAGNOSIS)
            or self._describe_small_error()
        )
        self.finding = self.finding.replace_fields(diagnosis=[diagnosis] if diagnosis else [])

    def _is_error_at_tie(self) -> bool:
        """Whether the entry perturbs only tied elements, and the rule's derivative jumps when the tie is broken."""
        entry, probe = self.shrunk.entry, self.shrunk.entry.probe
        perturbed_values = np.concatenate([probe.inputs[i][tangent != 0] for i, tangent in probe.directions.items()])
        if len(perturbed_values) < 2 or (perturbed_values != perturbed_values[0]).any():
            return False
        rng = self.shrunk.problem.evaluation.batch.create_rng("tie")
        rounding_step = self.shrunk.comparison.noise.eps * probe.relative_input_magnitude[0]
        step = max(_MIN_TIE_BREAKING_STEP, _TIE_BREAKING_ULPS * rounding_step)
        separating_tangents = {}
        for rank, (i, tangent) in enumerate(probe.directions.items()):
            # Distinct factors in [1, 2] for the first input and in [3, 6] for the second separate every pair.
            factors = rng.permutation(np.linspace(1, 2, tangent.size)).reshape(tangent.shape)
            separating_tangents[i] = tangent * factors * (1 + 2 * rank)
        separated = probe.replace_fields(inputs=step_inputs(probe.inputs, separating_tangents, np.array([step])))
        jump = separated.origin.directional_derivative[0] - entry.actual
        return not abs(jump) < entry.discrepancy / 2  # Negated, so that a NaN counts as a jump.

    def _explain_nonlinearity(self) -> str | None:
        """Return the diagnosis of a rule that is not linear in its cotangent, and add the plot for it."""
        shrunk, entry = self.shrunk, self.shrunk.entry
        if shrunk.problem.evaluation.has_large_inputs:
            return None
        diagnosis = describe_nonlinearity(entry.probe, entry.discrepancy, shrunk.problem.derivative.is_promotable)
        if diagnosis and jacobian.can_afford_plot(shrunk.comparison):
            oracle = shrunk.comparison.oracle
            plot = build_cotangent_plot(entry.probe, entry.expected, shrunk.input_index, shrunk.input_name, oracle)
            self.finding = self.finding.replace_fields(plot=plot)
        return diagnosis

    def _find_error_pattern(self) -> str | None:
        # Keep the least shrunk failure of each signature: its values are the most varied.
        by_signature = {evidence.problem.evaluation.signature.key: evidence for evidence in reversed(self.history)}
        tabulated: list[InputEvidence] = []
        for evidence in reversed(by_signature.values()):
            if len(tabulated) < _MAX_TABLE_SHAPES and evidence.table and evidence.table.has_fresh_points:
                tabulated.append(evidence)
        if not tabulated:
            return None
        first, inputs = tabulated[0], tabulated[0].problem.parameters
        # A swap makes both gradients wrong.
        indices = [
            other.input_index
            for other in self._list_other_failures()
            if first.problem.input_labels == self.original.problem.input_labels
            and inputs[other.input_index].shape == inputs[first.input_index].shape
        ]
        swap_candidates = [*filter(None, map(first.build_table, indices[:_MAX_SWAP_CANDIDATES]))]
        tables = [evidence.table for evidence in tabulated if evidence.table]
        return next(describe_error_patterns(tables, swap_candidates), None)

    def _describe_small_error(self) -> str | None:
        result, entry = self.original.input_comparison, self.shrunk.entry
        indices = result.verdicts.mismatch_indices
        probe_errors = np.abs(result.verdicts.rule_derivative - result.verdicts.oracle_derivative)[indices]
        # One entry can be entirely wrong and still barely change the derivative along a dense tangent.
        entry_error = entry.discrepancy / max(entry.probe.origin.derivative_scale[0], abs(entry.expected))
        error = max(entry_error, (probe_errors / result.probes.error_scale[indices]).max())
        if error >= _MAX_APPROXIMATION_ERROR:
            return None
        advice = "If the op is intentionally approximate, declare tolerance=."
        return f"The error is up to {error:.0e} of the gradient. {advice}"

    # Where it is wrong.

    def _add_regions(self) -> None:
        if self.shrunk.problem.order == 1 and len(self.shrunk.entry.probe.directions) == 1:
            tables = [evidence.table for evidence in self._faulty_inputs]
            regions = [find_region(f"d{table.input_name}", table.error_mask.any(0)) for table in tables if table]
            self.finding = add_regions(self.finding, regions)

    def _add_jacobian_plot(self) -> None:
        shrunk, original = self.shrunk, self.original
        if self.finding.plot or not jacobian.can_afford_plot(shrunk.comparison):
            return
        plot = jacobian.build_plot(shrunk.comparison, shrunk.input_index, shrunk.entry.probe)
        if len(plot.rows) * len(plot.columns) < _MIN_PLOT_ENTRIES and jacobian.can_afford_plot(original.comparison):
            self.finding = self.finding.replace_fields(plot=plot)  # The op may raise at the points of the larger plot.
            original.localize_entry()
            plot = jacobian.build_plot(original.comparison, original.input_index, original.entry.probe)
        self.finding = self.finding.replace_fields(plot=plot)


def _build_evidence(comparison: DerivativeComparison, result: InputComparison) -> InputEvidence | None:
    failure = find_wrong_derivative(comparison, result)
    details = failure and failure.counterexample and failure.counterexample.details
    return InputEvidence(details) if isinstance(details, WrongDerivative) else None
