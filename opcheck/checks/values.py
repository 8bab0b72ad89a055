"""Every way to compute the outputs must agree, and results must be finite where the true values are."""

from dataclasses import replace
from functools import partial

import numpy as np

from opcheck.checks.comparator import Comparator
from opcheck.checks.details import NonfiniteResult
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.execution.batch import Depth
from opcheck.execution.bound_function import describe_shape_mismatch
from opcheck.execution.derivative import Derivative
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import NamedArrays, get_tangent_name, select_names, select_point
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadOutput, InvalidValue
from opcheck.numerics.arrays import flatten_rows
from opcheck.numerics.comparison import Tolerance

_MIN_POINTS_FOR_UNWRITTEN = 16  # With fewer points, an element may be outside its domain at all of them by chance.


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    _ = instance.vjp.program if instance.vjp else instance.forward.get_program(Precision.HIGHEST)
    if depth is Depth.THOROUGH and instance.reference:
        instance.reference.forward.get_program(Precision.HIGHEST)


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    comparator = Comparator(evaluation)
    failure = (
        _find_unwritten_output(evaluation)
        or _compare_with_reference(comparator)
        or _compare_with_rule_outputs(comparator)
        or _find_native_overflow(comparator)
    )
    return failure or CheckResult(notes=comparator.notes | _describe_nan_outputs(evaluation))


def _describe_nan_outputs(evaluation: BatchEvaluation) -> dict[str, str]:
    """Return a note if the forward is NaN at a declared point. Where the reference is undefined too, it is expected."""
    is_nan = np.any([np.isnan(flatten_rows(output)).any(axis=1) for output in evaluation.outputs.values()], axis=0)
    if evaluation.reference_outputs:
        is_nan &= evaluation.is_defined(evaluation.reference_outputs)
    if not is_nan.any():
        return {}
    return {
        "NaN output": f"The forward is NaN at {evaluation.format_point(int(is_nan.argmax()))}, so no check applies "
        "there. If that is outside its domain, exclude it with min=, max=, via= or assume=."
    }


def _find_unwritten_output(evaluation: BatchEvaluation) -> CheckResult | None:
    """Find an element of a kernel's output that is NaN at every point, beside elements that are not."""
    forward = evaluation.instance.forward
    is_kernel = forward.capabilities.is_traceable and forward.capabilities.has_foreign_code
    if not is_kernel or len(evaluation.batch) < _MIN_POINTS_FOR_UNWRITTEN or not evaluation.op.input_descriptions:
        return None
    for name, output in evaluation.outputs.items():
        is_always_nan = np.isnan(flatten_rows(output)).all(axis=0)
        if is_always_nan.any() and not is_always_nan.all():
            index = list(map(int, np.unravel_index(is_always_nan.argmax(), output.shape[1:])))
            details = NonfiniteResult(forward, select_point(evaluation.arguments, 0), name)
            return CheckResult.fail(evaluation, 0, InvalidValue(f"{name}{index} is NaN at every point."), details)
    return None


def _compare_with_reference(comparator: Comparator) -> CheckResult | None:
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    if not (reference := instance.reference):
        return None
    if message := describe_shape_mismatch(reference, instance, "The reference"):
        return CheckResult.fail(evaluation, None, BadOutput(message, reason="reference"))
    expected = evaluation.reference_outputs
    assert expected is not None
    is_float64 = instance.forward.capabilities.is_promotable and reference.forward.reaches_float64
    mismatch = comparator.find_mismatch(
        evaluation.outputs,
        expected,
        Tolerance(max(instance.forward.eps, reference.forward.eps), is_float64=is_float64),
        expected_program=reference.forward.get_program(Precision.HIGHEST),
        row_mask=evaluation.is_defined(expected),
        topic="The op and its reference",
    )
    if not mismatch:
        return None
    if not np.isfinite(mismatch.actual):
        return _report_nonfinite(evaluation, mismatch, instance.forward, evaluation.arguments)
    evidence = mismatch.format_evidence("op", "reference")
    finding = BadOutput("The op's output differs from its reference's.", reason="reference", evidence=evidence)
    return CheckResult.fail(evaluation, mismatch.row, finding)


def _compare_with_rule_outputs(comparator: Comparator) -> CheckResult | None:
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    for derivative in instance.derivatives:
        rule_outputs = select_names(_evaluate_rule(evaluation, derivative), evaluation.outputs)
        mismatch = comparator.find_mismatch(
            rule_outputs,
            evaluation.outputs,
            Tolerance(instance.forward.eps, is_float64=derivative.is_promotable),
            expected_program=instance.evaluate_outputs,
            topic="The op and its rule's forward",
        )
        # A comparison ignores the elements whose expected value is -inf, so compare those in the other direction.
        if not mismatch:
            swapped = comparator.find_nonfinite_element(evaluation.outputs, rule_outputs, instance.forward, None)
            mismatch = swapped and replace(swapped, actual=swapped.expected, expected=swapped.actual)
        if mismatch:
            message = "The rule computes another output than the op does, so value_and_grad and a plain call disagree."
            evidence = mismatch.format_evidence("under differentiation", "plain call")
            finding = BadOutput(message, reason="the rule's forward", evidence=evidence)
            return CheckResult.fail(evaluation, mismatch.row, finding)
    return None


def _evaluate_rule(evaluation: BatchEvaluation, derivative: Derivative) -> NamedArrays:
    if derivative.is_reverse:
        return evaluation.precise_results
    return _evaluate_jvp(derivative, evaluation.batch.arguments)


def _evaluate_jvp(jvp: Derivative, arguments: NamedArrays) -> NamedArrays:
    return jvp.get_rule_results(jvp.program(_add_unit_tangents(jvp, arguments)))


def _add_unit_tangents(jvp: Derivative, arguments: NamedArrays) -> NamedArrays:
    return arguments | {get_tangent_name(name): np.ones_like(arguments[name]) for name in jvp.input_names}


def _find_native_overflow(comparator: Comparator) -> CheckResult | None:
    """Find a result that is finite in float64, and not at the op's own dtypes."""
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    evaluator, expected = instance.vjp_or_forward, evaluation.precise_results
    if not evaluation.compares_precisions:
        return None
    native = evaluation.native_results
    if mismatch := comparator.find_nonfinite_element(native, expected, evaluator, instance.evaluate_vjp_or_forward):
        return _report_nonfinite(evaluation, mismatch, evaluator, evaluation.arguments)
    for jvp in (derivative for derivative in instance.derivatives if not derivative.is_reverse):
        arguments = _add_unit_tangents(jvp, evaluation.batch.arguments)
        native = evaluation.get_native_program(jvp.rule)(arguments)
        program = partial(_evaluate_jvp, jvp)
        if mismatch := comparator.find_nonfinite_element(native, program(arguments), jvp.rule, program):
            return _report_nonfinite(evaluation, mismatch, jvp.rule, arguments)
    return None


def _report_nonfinite(
    evaluation: BatchEvaluation, mismatch: Mismatch, evaluator: Evaluator, arguments: NamedArrays
) -> CheckResult:
    description = mismatch.description[0].upper() + mismatch.description[1:]
    finding = InvalidValue(
        f"{description} is {mismatch.actual:g}, where the true value is finite.",
        input=mismatch.input_name,
        evidence=mismatch.format_evidence(f"in {evaluator.output_types[mismatch.name].dtype}", "true value"),
    )
    details = NonfiniteResult(evaluator, select_point(arguments, mismatch.row), mismatch.name)
    return CheckResult.fail(evaluation, mismatch.row, finding, details)
