"""The check of values at a large point: the reference, the rule's forward, and the op at its own dtypes."""

from opcheck.checks.large.comparison import LargeComparison, LocatedMismatch
from opcheck.checks.precision.baseline import select_output_baseline
from opcheck.checks.result import CheckResult
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.large_evaluation import ExpectedResults, LargeEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadOutput, Finding
from opcheck.journal import attribute_errors_to
from opcheck.numerics.comparison import Tolerance
from opcheck.numerics.precision import GROSS_ERROR

_REFERENCE_MESSAGE = "The op's output differs from its reference's."
_RULE_MESSAGE = "The rule computes another output than the op does, so value_and_grad and a plain call disagree."


def get_promotable_reference(instance: OpInstance) -> BoundFunction | None:
    reference = instance.reference
    return reference if reference and reference.forward.capabilities.is_promotable else None


def get_foreign_tolerance(evaluation: LargeEvaluation) -> Tolerance:
    """The rounding inside foreign code has no model, so only the loss of half the digits counts, or more at a bound."""
    eps = evaluation.instance.forward.eps
    return Tolerance(eps, min_error=eps**0.5 if evaluation.is_typical else max(eps**0.5, GROSS_ERROR))


def check_point(evaluation: LargeEvaluation) -> CheckResult | Finding:
    instance = evaluation.instance
    if finding := _compare_with_reference(evaluation):
        return finding
    if not evaluation.in_domain:
        return CheckResult.skip()
    accuracy = {}
    for evaluator in instance.forward_and_vjp:
        results = evaluation.large.evaluate_natively(evaluator, instance.output_names, evaluation.point)
        baseline = select_output_baseline(instance) if get_promotable_reference(instance) else None
        native = LargeComparison(evaluation, results, evaluation.outputs, baseline)
        if finding := native.find_nonfinite() or _compare_with_true_outputs(evaluation, evaluator, native):
            return finding
        if not evaluation.is_typical:
            continue
        # Without a reference, the forward defines the op, however it rounds.
        if baseline and (name := native.find_inaccurate_result()):
            message = f"At the op's own dtypes, {name} is less accurate than the reference's."
            return BadOutput(message, reason="reference", evidence=native.format_accuracy(name))
        accuracy = native.summarize_accuracy()
    return CheckResult(accuracy=accuracy)


def _compare_with_reference(evaluation: LargeEvaluation) -> Finding | None:
    instance = evaluation.instance
    if not (reference := get_promotable_reference(instance)) or evaluation.outputs.evaluator is reference.forward:
        return None
    with attribute_errors_to("the reference"):
        expected = ExpectedResults(evaluation.large, evaluation.point, reference.forward, instance.output_names)
    comparison = LargeComparison(evaluation, evaluation.outputs.arrays, expected)
    if finding := comparison.find_nonfinite():
        return finding
    mismatch = comparison.find_mismatch(Tolerance(max(instance.forward.eps, reference.forward.eps), is_float64=True))
    return _report_reference_mismatch(mismatch) if mismatch else None


def _report_reference_mismatch(mismatch: LocatedMismatch) -> Finding:
    return mismatch.add_evidence(BadOutput(_REFERENCE_MESSAGE, reason="reference"), "op", "reference")


def _compare_with_true_outputs(
    evaluation: LargeEvaluation, evaluator: Evaluator, native: LargeComparison
) -> Finding | None:
    """Compare the outputs of `evaluator` in float64 if it has that form, and otherwise `native`."""
    instance = evaluation.instance
    if evaluator is evaluation.outputs.evaluator:
        return None
    if evaluator.capabilities.is_promotable:
        results = evaluation.large.evaluate_float64(evaluator, instance.output_names, evaluation.point)
        comparison = LargeComparison(evaluation, results, evaluation.outputs)
        mismatch = comparison.find_mismatch(Tolerance(instance.forward.eps, is_float64=True))
    else:
        mismatch = native.find_mismatch(get_foreign_tolerance(evaluation))
    if not mismatch:
        return None
    if evaluator is instance.forward:
        return _report_reference_mismatch(mismatch)
    finding = BadOutput(_RULE_MESSAGE, reason="the rule's forward")
    return mismatch.add_evidence(finding, "under differentiation", "plain call")
