"""Results must be finite when each equation runs separately, if they are finite in float64.

XLA may compile `mask * x` to a select, so that `0 * inf` is 0 under `jit`. Whether it does depends on the program
around it: the same code is NaN eagerly, under `vmap` or on another device.
"""

from opcheck.checks.comparator import Comparator
from opcheck.checks.details import FailingUse
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import is_finite, select_point
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import USE_CHECKED

USE_NAME = "eager"
_DIAGNOSIS = (
    "XLA hides this under plain jit, but not in every program: vmap or another device can expose it. "
    "Mask a value before it can overflow, as in jnp.exp(jnp.where(mask, x, -jnp.inf)), not by multiplying afterwards."
)


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if not evaluation.batch.is_thorough:
        return CheckResult.skip()
    passed = use_results.report_uses({USE_NAME: USE_CHECKED})
    if instance.is_host:  # It is always called eagerly.
        return passed
    evaluator = instance.vjp_or_forward
    if not (isinstance(evaluator, TracedEvaluator) and evaluator.capabilities.is_promotable):
        return CheckResult.skip()

    program, expected = evaluator.numpy_program, evaluation.precise_results
    actual = program(evaluation.arguments) if program else evaluation.unoptimized_results
    mismatch = Comparator(evaluation).find_nonfinite_element(
        actual, expected, evaluator, instance.evaluate_vjp_or_forward
    )
    # Neither program is exactly eager execution, so that must confirm the mismatch.
    if not mismatch or is_finite(evaluator.eager_program(select_point(evaluation.arguments, mismatch.row))).all():
        return passed
    finding = use_results.build_finding(USE_NAME, "Without jit", mismatch).replace_fields(diagnosis=[_DIAGNOSIS])
    details = use_results.get_nonfinite_details(mismatch, evaluator, evaluation.arguments)
    return use_results.report_failure(
        evaluation, mismatch.row, FailingUse(USE_NAME, mismatch.cotangents), finding, details
    )
