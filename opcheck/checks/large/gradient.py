"""The gradient check at a large point.

Finite differences check a rule that has a float64 form. Any other rule, and that of an op with a surrogate, is compared
element by element with a trusted gradient.
"""

from contextlib import suppress

import numpy as np

from opcheck import wording
from opcheck.checks.gradient_coverage import format_coverage_label
from opcheck.checks.large.comparison import LargeComparison, LocatedMismatch
from opcheck.checks.large.values import get_foreign_tolerance
from opcheck.checks.precision.baseline import Baseline, select_gradient_baseline
from opcheck.checks.result import CheckResult, GradientCoverage
from opcheck.execution.derivative import Derivative
from opcheck.execution.device_point import DevicePoint, select_element
from opcheck.execution.large_evaluation import LargeEvaluation
from opcheck.execution.large_instance import MemoryLimitError
from opcheck.execution.named_arrays import get_gradient_name
from opcheck.findings import BadGradient, Finding, InvalidValue
from opcheck.numerics.comparison import Tolerance
from opcheck.numerics.directions import MIN_WEIGHT, STANDARD_DEVIATIONS
from opcheck.numerics.estimate import SAFETY_FACTOR
from opcheck.numerics.precision import FLOAT32_EPS, GROSS_ERROR, compute_rounding_tolerance
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.magnitude_floors import FLOAT64_ZERO_GRADIENT
from opcheck.oracles.oracle import ProbeResults, ProbeStatus
from opcheck.oracles.problem import CANCELED_GRADIENT_SCALE
from opcheck.oracles.projection import Projection

# Among millions of elements, some are tied or at a kink. This step from the point leaves those, and stays in bounds.
_GENERIC_STEP = 2.0**-10
_GROSS_ROUNDING_FACTOR = 16  # Times the rounding tolerance, it is the error at which one element has lost its digits.
_MAX_ELEMENT_RESOLUTION = 1  # Relative to the largest element of the gradient.
_DIAGNOSIS = "Look for a sum that accumulates in a narrow dtype, a cancellation, or a cast to a narrower dtype."


def check_point(evaluation: LargeEvaluation) -> CheckResult | Finding:
    if reason := evaluation.instance.no_derivative_reason:
        return CheckResult.skip(reason)
    if not evaluation.in_domain:
        return CheckResult.skip()
    return _GradientCheck(evaluation).run_comparisons()


class _GradientCheck:
    def __init__(self, evaluation: LargeEvaluation) -> None:
        self._evaluation = evaluation
        self._instance = instance = evaluation.instance
        self._coverage: dict[str, GradientCoverage] = {}
        self._notes: dict[str, str] = {}
        self._baseline = select_gradient_baseline(instance)
        self._native: LargeComparison | None = None
        if instance.vjp:
            results = evaluation.large.evaluate_natively(
                instance.vjp.rule, evaluation.gradients.names, evaluation.point
            )
            self._native = LargeComparison(evaluation, results, evaluation.gradients, self._baseline)

    def run_comparisons(self) -> CheckResult | Finding:
        native, vjp = self._native, self._instance.vjp
        is_trusted = vjp is not None and self._evaluation.gradients.evaluator is not vjp.rule
        finding = (
            (native and native.find_nonfinite())
            or (self._compare_with_trusted_gradient() if is_trusted else self._compare_with_finite_differences())
            or self._find_precision_loss()
        )
        accuracy = native.summarize_accuracy() if native and self._evaluation.is_typical else {}
        is_verified = np.array([any(coverage.agreed_count for coverage in self._coverage.values())])
        return finding or CheckResult(
            notes=self._notes, gradient_coverage=self._coverage, accuracy=accuracy, verified_rows=is_verified
        )

    # Element by element.

    def _compare_with_trusted_gradient(self) -> Finding | None:
        evaluation, vjp, baseline = self._evaluation, self._instance.vjp, self._baseline
        assert vjp and baseline and self._native
        comparison, tolerance = self._native, get_foreign_tolerance(evaluation)
        if vjp.rule.capabilities.is_promotable:
            results = evaluation.large.evaluate_float64(vjp.rule, evaluation.gradients.names, evaluation.point)
            comparison = LargeComparison(evaluation, results, evaluation.gradients)
            tolerance = Tolerance(max(vjp.function.eps, baseline.evaluator.eps), is_float64=True)
        if mismatch := comparison.find_mismatch(tolerance):
            finding = BadGradient(f"The gradient for {mismatch.element.input_name} is wrong.")
            return mismatch.add_evidence(finding, "rule", baseline.name.removeprefix("the "))
        if not evaluation.is_typical:
            self._coverage = dict.fromkeys(self._list_labels(vjp), GradientCoverage(1, is_input_constant=False))
            return None
        for input_name, label in zip(vjp.input_names, self._list_labels(vjp)):
            name = get_gradient_name(input_name)
            is_zero = comparison.is_zero(name)
            resolution = SAFETY_FACTOR * self._native.compute_limit(name)
            self._coverage[label] = GradientCoverage(1, resolution, is_zero=is_zero, is_input_constant=False)
            self._note_element_resolution(
                input_name, comparison.compute_max_error(name, tolerance) / comparison.get_scale(name)
            )
        return None

    def _find_precision_loss(self) -> Finding | None:
        native, eps = self._native, self._instance.forward.eps
        if not (native and self._evaluation.is_typical and self._instance.vjp):
            return None
        if self._instance.vjp.rule.capabilities.is_promotable:
            problem, diagnosis = "is right in float64, and wrong at the rule's own dtypes", [_DIAGNOSIS]
        else:
            problem, diagnosis = "differs from the float64 gradient by more than rounding", []
        if name := native.find_inaccurate_result():
            input_name = dict(zip(native.expected.names, self._instance.differentiated_inputs))[name]
            message = f"The gradient for {input_name} {problem}."
            return BadGradient(message, input=input_name, evidence=native.format_accuracy(name), diagnosis=diagnosis)
        max_error = max(GROSS_ERROR, _GROSS_ROUNDING_FACTOR * compute_rounding_tolerance(eps))
        if mismatch := native.find_mismatch(Tolerance(eps, min_error=max_error)):
            finding = BadGradient(f"The gradient for {mismatch.element.input_name} {problem}.", diagnosis=diagnosis)
            return mismatch.add_evidence(finding, "own dtypes", "float64")
        return None

    # Finite differences.

    def _compare_with_finite_differences(self) -> Finding | None:
        for derivative in self._instance.derivatives:
            projection = Projection(self._evaluation, derivative, self._evaluation.point)
            suspects = self._locate_suspects() if derivative.is_reverse and self._evaluation.is_typical else {}
            for index, label in zip(derivative.input_indices, self._list_labels(derivative)):
                if finding := self._check_input(projection, derivative, index, label, suspects.get(index)):
                    return finding
        return None

    def _check_input(
        self, projection: Projection, derivative: Derivative, index: int, label: str, suspect: LocatedMismatch | None
    ) -> Finding | None:
        """Probe the suspect element, and then every element together."""
        evaluation, leaf = self._evaluation, self._instance.signature.leaves[index]
        dense_probe = projection.build_probe(index)
        typical_scale = evaluation.get_typical_value(label, dense_probe.origin.derivative_scale[0])
        is_zero = typical_scale <= FLOAT64_ZERO_GRADIENT * projection.output_magnitude
        typical_scale = CANCELED_GRADIENT_SCALE * projection.output_magnitude if is_zero else typical_scale
        self._coverage[label] = GradientCoverage(is_zero=is_zero, is_input_constant=False)
        maximum_error, error_norm = self._get_native_error(derivative, index)

        def check_probe(source: Projection, probe: DirectionalProbes, native_error: float) -> ProbeResults:
            results = source.check_probe(probe, native_error)
            if results.status[0] == ProbeStatus.AGREES:
                resolution = np.fmin(results.min_detectable_error[0] / abs(results.rule_derivative[0]), np.inf)
                self._coverage[label] += GradientCoverage(1, float(resolution), is_input_constant=False)
            elif results.status[0] == ProbeStatus.NAN_AT_KINK:
                self._notes["NaN"] = f"The gradient for {leaf.name} is NaN at a point where the op has no derivative."
            return results

        is_element_verified = False
        if suspect and not is_zero:
            point = select_element(evaluation.point, index, np.ravel_multi_index(suspect.element.index, leaf.shape))
            element_projection = Projection(evaluation, derivative, point)
            results = check_probe(element_projection, element_projection.build_probe(index), maximum_error)
            if len(results.mismatch_indices):
                return _report_wrong_element(results, suspect, point, index)
            is_element_verified = results.status[0] == ProbeStatus.AGREES

        dense_probe.gradient_magnitude[:] = typical_scale
        results = check_probe(projection, dense_probe, error_norm)
        if evaluation.is_typical and results.status[0] in (ProbeStatus.UNDETERMINED, ProbeStatus.NAN_AT_KINK):
            dense_probe = projection.build_probe(index, _GENERIC_STEP)
            dense_probe.gradient_magnitude[:] = typical_scale
            results = check_probe(projection, dense_probe, error_norm)
        if len(results.mismatch_indices):
            return _report_wrong_direction(results, leaf.name)
        if evaluation.is_typical and not (is_zero or is_element_verified):
            # The scale is the largest element of the gradient, times the weight of the direction.
            weight_ratio = min(leaf.size, STANDARD_DEVIATIONS * leaf.size**0.5) / MIN_WEIGHT
            resolution = np.fmin(results.min_detectable_error[0] / dense_probe.error_scale[0] * weight_ratio, np.inf)
            self._note_element_resolution(leaf.name, resolution)
        return None

    def _locate_suspects(self) -> dict[int, LocatedMismatch]:
        """Return by input index where the rule is furthest from the baseline, which need not be trusted for this."""
        evaluation, vjp = self._evaluation, self._instance.vjp
        baseline: Baseline | None = self._baseline
        if not (vjp and baseline and baseline.evaluator.capabilities.is_promotable):
            return {}
        with suppress(MemoryLimitError):  # Autodiff may store what the rule recomputes.
            results = evaluation.large.evaluate_float64(
                baseline.evaluator, evaluation.gradients.names, evaluation.point
            )
            comparison = LargeComparison(evaluation, results, evaluation.gradients)
            tolerance = compute_rounding_tolerance(min(vjp.function.eps, FLOAT32_EPS))
            return {
                index: comparison.locate_mismatch(name, tolerance * comparison.get_scale(name))
                for index, name in zip(vjp.input_indices, evaluation.gradients.names)
                if index not in self._instance.via.mapped_leaves
            }
        return {}

    def _get_native_error(self, derivative: Derivative, index: int) -> tuple[float, float]:
        """Return the rule's rounding error at its own dtypes, along one element and along a dense direction."""
        if not (self._native and derivative.is_reverse):
            return 0, 0
        error = self._native.errors[get_gradient_name(self._instance.signature.names[index])]
        scale = SAFETY_FACTOR * float(self._evaluation.point.scales[index])
        return scale * float(np.nan_to_num(error.maximum, posinf=0)), scale * float(error.norm)

    def _list_labels(self, derivative: Derivative) -> list[str]:
        leaves = [self._instance.signature.leaves[index] for index in derivative.input_indices]
        return [format_coverage_label(leaf, derivative) for leaf in leaves]

    def _note_element_resolution(self, input_name: str, resolution: float) -> None:
        if resolution > _MAX_ELEMENT_RESOLUTION:
            self._notes["single element"] = (
                f"At {self._instance.signature}, one wrong element in the gradient for {input_name} may be missed: "
                "the kinks, the rounding or the tolerance of the other elements exceed it."
            )


def _report_wrong_direction(results: ProbeResults, input_name: str) -> Finding:
    rule, measured = results.rule_derivative[0], results.oracle_derivative[0]
    evidence = (
        f"along a random direction    rule {wording.format_number(rule)}    measured {wording.format_number(measured)}"
    )
    kind, problem = (
        (BadGradient, "wrong") if np.isfinite(rule) else (InvalidValue, f"{rule:g}, where the op has a derivative")
    )
    return kind(f"The gradient for {input_name} is {problem}.", input=input_name, evidence=[evidence])


def _report_wrong_element(results: ProbeResults, suspect: LocatedMismatch, point: DevicePoint, index: int) -> Finding:
    element = suspect.element
    assert element.input_name
    finding = _report_wrong_direction(results, element.input_name).replace_fields(region=suspect.region)
    direction = point.scales[index] * point.weights[index][0][element.index].item()
    if np.iscomplexobj(direction):  # One direction does not determine a complex derivative.
        return finding
    rule = wording.format_number(results.rule_derivative[0] / direction + 0)
    measured = wording.format_number(results.oracle_derivative[0] / direction + 0)  # Adding 0 turns -0 into 0.
    name = wording.format_element(element.input_name, element.index)
    return finding.replace_fields(evidence=[f"d (g . out) / d {name}    rule {rule}    measured {measured}"])
