"""At typical points, an op's rounding error must be comparable to that of a baseline.

The value and gradient checks verify the formulas in float64. These checks measure how far the op at its own dtypes is
from those results, and how far the baseline is at the same dtypes.
"""

from functools import partial

from opcheck.checks.details import PrecisionLoss
from opcheck.checks.precision.baseline import select_gradient_baseline, select_output_baseline
from opcheck.checks.precision.rounding_errors import RoundingErrors
from opcheck.checks.result import CheckResult, GradientCoverage
from opcheck.execution.batch import Depth
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import get_gradient_name
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadGradient, BadOutput
from opcheck.numerics.estimate import SAFETY_FACTOR

_DIAGNOSIS = "Look for a sum that accumulates in a narrow dtype, a cancellation, or a cast to a narrower dtype."


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    """A reference is always measured. On an accelerator, any baseline can share a compile with the other checks."""
    is_worthwhile = instance.op.reference or instance.placement.target_context.is_accelerator
    if depth is Depth.THOROUGH and is_worthwhile and (baseline := select_gradient_baseline(instance)):
        _ = baseline.evaluator.numpy_program or baseline.evaluator.get_program(Precision.NATIVE)


def check_outputs(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    select_baseline = partial(select_output_baseline, instance)
    errors = RoundingErrors(evaluation, instance.differentiable_outputs, select_baseline, instance.evaluate_outputs)
    if not len(errors.rows):
        return CheckResult.skip()
    # Without a reference, the forward defines the op, however it rounds.
    if instance.reference and (name := errors.find_inaccurate_result()):
        message = f"At the op's own dtypes, {name} is less accurate than the reference's."
        finding = BadOutput(message, reason="reference", evidence=errors.format_evidence(name), diagnosis=[_DIAGNOSIS])
        return CheckResult.fail(evaluation, errors.get_typical_row(name), finding, PrecisionLoss())
    return CheckResult(accuracy=errors.summarize_accuracy(), evaluated_rows=errors.rows)


def check_gradients(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if not instance.vjp or evaluation.op.unbiased_over:  # At one key, its error is large by design.
        return CheckResult.skip()
    leaves = {get_gradient_name(leaf.name): leaf for leaf in evaluation.signature.leaves}
    names = list(map(get_gradient_name, instance.differentiated_inputs))
    select_baseline = partial(select_gradient_baseline, instance)
    errors = RoundingErrors(evaluation, names, select_baseline, instance.evaluate_vjp_or_forward)
    if not len(errors.rows):
        return CheckResult.skip()
    if name := errors.find_inaccurate_result():
        finding = _describe_inaccurate_gradient(errors, name, leaves[name].name)
        return CheckResult.fail(evaluation, errors.get_typical_row(name), finding, PrecisionLoss())

    coverage = {
        f"{leaves[name].name} ({leaves[name].dtype})": GradientCoverage(
            len(errors.rows), SAFETY_FACTOR * errors.compute_limit(name), is_zero=False, is_input_constant=False
        )
        for name in errors.list_verified_names()
    }
    notes = {}
    lossy_names = [leaves[name].name for name in names if errors.count_lost_elements(name)]
    if lossy_names and errors.baseline:
        notes["lost elements"] = (
            f"Small elements of the gradient for {lossy_names[0]} round to zero at the rule's own dtypes, and not in "
            f"{errors.baseline.name}. Look for a subtraction after a cast to a narrow dtype."
        )
    return CheckResult(
        accuracy=errors.summarize_accuracy(), evaluated_rows=errors.rows, gradient_coverage=coverage, notes=notes
    )


def _describe_inaccurate_gradient(errors: RoundingErrors, name: str, input_name: str) -> BadGradient:
    if errors.is_against_baseline and errors.baseline:
        message = f"The gradient for {input_name} differs from that of {errors.baseline.name} by more than rounding."
        return BadGradient(message, input=input_name, evidence=errors.format_evidence(name))
    message = f"The gradient for {input_name} is right in float64, and wrong at the rule's own dtypes."
    return BadGradient(message, input=input_name, evidence=errors.format_evidence(name), diagnosis=[_DIAGNOSIS])
