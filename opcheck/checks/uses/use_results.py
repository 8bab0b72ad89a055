"""What the checks of an op's uses have in common: their points, findings and results."""

from collections.abc import Mapping

import numpy as np

from opcheck.checks.details import FailingUse, NonfiniteResult
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult, CheckStatus, Counterexample
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays, cast_arrays, map_arrays, select_point, select_rows
from opcheck.findings import USE_CHECKED, BadGradient, BadOutput, Finding, InvalidValue
from opcheck.generation.signature import Points
from opcheck.numerics.arrays import compute_joint_max_magnitudes, promote_to_float64

DERIVED = "JAX derives it from code that is checked in another use"


def should_check_uses(evaluation: BatchEvaluation) -> bool:
    """A fault in a use depends on the op's code and not on its shapes, so each graph is checked once."""
    return evaluation.batch.is_thorough and evaluation.batch.has_new_graph


def report_uses(uses: Mapping[str, str], notes: Mapping[str, str] = frozendict()) -> CheckResult:
    """Return a result that records `uses`. The main check of the same name counts the points."""
    return CheckResult(status=CheckStatus.SKIPPED, uses=uses, notes=notes)


def select_differentiable_rows(evaluation: BatchEvaluation) -> np.ndarray:
    """Return a mask of the points at which the op is defined, and any gradients are finite."""
    if not evaluation.instance.vjp:
        return evaluation.in_domain
    return evaluation.in_domain & evaluation.has_finite_gradients


def derive_other_point(evaluation: BatchEvaluation) -> NamedArrays:
    """Return the arguments of a second point if the batch has only one, as at a large signature, and otherwise none.

    The elements of each input are rotated, which keeps them within its description. An example may have a structure
    that this would break, such as symmetry.
    """
    batch = evaluation.batch
    if batch.distinct_count > 1 or evaluation.signature.choice is None:
        return frozendict()
    rotated = Points(evaluation.signature, [np.roll(array[:1], 1) for array in batch.points.parameters])
    valid_points, arguments = evaluation.instance.filter_valid_points(rotated)
    return arguments if len(valid_points) else frozendict()


def build_unit_evaluation(evaluation: BatchEvaluation, rows: np.ndarray) -> BatchEvaluation:
    """Return the evaluation of `rows`, with cotangents of magnitude 1. The drawn ones range from 1e-7 to 100."""
    cotangents = {}
    if evaluation.instance.vjp:
        drawn = select_rows(evaluation.cotangents, rows)
        magnitudes = compute_joint_max_magnitudes(drawn.values())
        scaled = map_arrays(lambda array: (array.T / np.where(magnitudes > 0, magnitudes, 1)).T, drawn)
        cotangents = dict(map_arrays(promote_to_float64, cast_arrays(scaled, evaluation.instance.cotangent_types)))
    is_random_sample = evaluation.is_random_sample and evaluation.batch.repeat_count == 1
    return evaluation.select_rows(rows, cotangents, is_random_sample)


def build_finding(use_name: str, label: str, mismatch: Mismatch, kind: type[Finding] | None = None) -> Finding:
    """Describe a result that is wrong in a use. `label` starts the message, and `kind` replaces the usual kind."""
    if np.isfinite(mismatch.actual):
        kind = kind or (BadGradient if mismatch.input_name else BadOutput)
        predicate = "is wrong"
    else:
        kind = kind or InvalidValue
        predicate = f"is {mismatch.actual:g}, where the true value is finite"
    return kind(
        f"{label}, {mismatch.description} {predicate}.",
        reason=use_name,
        input=mismatch.input_name,
        evidence=mismatch.format_evidence("actual", "expected"),
    )


def get_nonfinite_details(mismatch: Mismatch, evaluator: Evaluator, arguments: NamedArrays) -> NonfiniteResult | None:
    """Return what the diagnostics need to find the equation of `evaluator` that first became non-finite."""
    if np.isfinite(mismatch.actual):
        return None
    return NonfiniteResult(evaluator, select_point(arguments, mismatch.row), mismatch.name)


def report_failure(
    evaluation: BatchEvaluation, row: int | None, use: FailingUse, finding: Finding, details: object = None
) -> CheckResult:
    counterexample = Counterexample(evaluation, row, finding, details, use)
    return CheckResult(status=CheckStatus.FAILED, counterexample=counterexample, uses={use.name: USE_CHECKED})
