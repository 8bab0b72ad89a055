"""Part of the gradient check: at no point may the rule lose most of its digits at the op's own dtypes.

`accuracy.py` finds a smaller loss, if it occurs at typical points.
"""

from collections.abc import Callable

import numpy as np

from opcheck.checks.comparator import Comparator
from opcheck.checks.details import PrecisionLoss
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import (
    NamedArrays,
    is_finite,
    is_representable,
    select_names,
)
from opcheck.findings import BadGradient
from opcheck.numerics.comparison import Tolerance, compute_relative_errors
from opcheck.numerics.precision import GROSS_ERROR, compute_rounding_tolerance
from opcheck.oracles.magnitude_floors import compute_magnitude_floors

_BACKWARD_ERROR_FACTOR = 4  # A backward pass does several times the work of its forward.
_FORWARD_LOSS_NOTE = "At some points the forward loses most of its digits to rounding at its own dtype."
_DIAGNOSIS = "The rule loses digits that the forward keeps. Look for a cancellation, or a cast to a narrower dtype."


def find_native_precision_loss(comparator: Comparator) -> CheckResult | None:
    """The gradients may lose as many digits as the forward or its autodiff does, and no more."""
    evaluation, instance = comparator.evaluation, comparator.evaluation.instance
    if not instance.vjp or not evaluation.compares_precisions:
        return None
    native, precise, eps = evaluation.native_results, evaluation.precise_results, instance.forward.eps
    precise_outputs = select_names(precise, instance.output_names)
    with_native_outputs = precise | select_names(native, instance.output_names)
    with_native_gradients = native | precise_outputs
    row_mask = evaluation.in_domain & is_representable(precise, instance.vjp.rule.output_types) & is_finite(native)

    def find_mismatch(
        actual: NamedArrays, max_error: float, get_rounding_model: Callable[[], Evaluator | None] | None = None
    ) -> Mismatch | None:
        return comparator.find_mismatch(
            actual,
            precise,
            Tolerance(eps, min_error=max_error),
            expected_program=instance.evaluate_vjp_or_forward,
            get_rounding_model=get_rounding_model,
            row_mask=row_mask,
        )

    def get_baseline() -> Evaluator | None:
        """The rule's own rounding model would excuse its own instability."""
        return instance.autodiff_vjp.rule if instance.autodiff_vjp else None

    max_error = max(GROSS_ERROR, _BACKWARD_ERROR_FACTOR**2 * compute_rounding_tolerance(eps))
    if find_mismatch(with_native_outputs, max_error):
        comparator.notes["forward precision"] = _FORWARD_LOSS_NOTE

    # Where the forward itself is ill-conditioned, the gradient has more than the same error.
    forward_error = _compute_relative_error(evaluation, native, precise_outputs)
    row_mask &= forward_error <= _BACKWARD_ERROR_FACTOR * compute_rounding_tolerance(eps)
    if not (mismatch := find_mismatch(with_native_gradients, max_error, get_baseline)):
        return None
    finding = BadGradient(
        f"The gradient for {mismatch.input_name} is right in float64, and wrong at the rule's own dtypes.",
        input=mismatch.input_name,
        evidence=mismatch.format_evidence("own dtypes", "float64"),
        diagnosis=[_DIAGNOSIS],
    )
    return CheckResult.fail(evaluation, mismatch.row, finding, PrecisionLoss())


def _compute_relative_error(evaluation: BatchEvaluation, actual: NamedArrays, expected: NamedArrays) -> np.ndarray:
    """Return for each point the largest relative error among the arrays of `expected`."""
    floors = compute_magnitude_floors(evaluation, expected, is_float64=False)
    return compute_relative_errors(
        [actual[name] for name in expected], list(expected.values()), list(floors.values())
    ).max(axis=0)
