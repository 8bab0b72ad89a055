"""A reverse rule must be linear in its cotangent, also at the cotangents that random draws do not reach.

Each use splits the batch's cotangent into weighted terms, and the weighted sum of their gradients must be the gradient
that the gradient check verified. The programs are compiled already.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opcheck import wording
from opcheck.checks.comparator import Comparator
from opcheck.checks.details import FailingUse
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import (
    NamedArrays,
    get_gradient_name,
    is_finite,
    is_representable,
    map_arrays,
    select_names,
)
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import USE_CHECKED
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import promote_to_float64
from opcheck.numerics.comparison import Tolerance
from opcheck.numerics.precision import is_half_precision

ZERO_USE, TINY_USE, SCALED_USE, LINEARITY_USE = USE_NAMES = (
    "zero cotangent",
    "tiny cotangent",
    "loss-scaled cotangent",
    "linearity",
)

# Scaling by a power of two changes no rounding.
_LOSS_SCALE = 2.0**16  # The usual initial scale of a loss in float16 training.
_ACTIVATION_SCALE = 2.0**10  # An output that is not the loss gets only a share of that.
_TINY_SCALE = 2.0**-23  # As from a mean over millions of elements.
_BELOW_TOLERANCE_SCALE = 2.0**-33  # Below the usual absolute tolerances, such as the 1e-8 of `np.allclose`.
_INEXACT_RULE_TOLERANCE = 0.1  # A solver stops at another iterate for each cotangent, so only a lost term counts.
_BFLOAT16_EPS = 2.0**-7
_MAX_SEPARATE_OUTPUTS = 4
_CALLS_PER_ROW = 64  # About eight calls, with an eighth of a phase for this check.
_SECONDS_PER_ARRAY = 1e-5  # To transfer an input and its gradient.
_MIN_ROW_COUNT = 32


@dataclass(frozen=True)
class _Split:
    """The gradient at the batch's cotangent must be `gradient(cotangents) / scale + gradient(remainder)`."""

    use_name: str
    label: str
    cotangents: NamedArrays
    scale: float = 1.0
    remainder: NamedArrays | None = None
    precision: Precision = Precision.HIGHEST
    is_note: bool = False  # Whether a mismatch is a note and not a finding.


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if instance.no_derivative_reason or not use_results.should_check_uses(evaluation):
        return CheckResult.skip()
    if not instance.vjp:
        return use_results.report_uses(dict.fromkeys(("vjp", *USE_NAMES), "the op has no reverse mode"))
    if _has_surrogate_rule(instance):
        return use_results.report_uses(dict.fromkeys(USE_NAMES, "its surrogate has a rule, which need not be linear"))
    rows = np.flatnonzero(use_results.select_differentiable_rows(evaluation))
    if not len(rows):
        return CheckResult.skip()
    rows = _limit_rows(evaluation, rows)

    unit_evaluation = use_results.build_unit_evaluation(evaluation, rows)
    uses = dict.fromkeys(USE_NAMES, "its rule may have a fixed range or an absolute tolerance")
    notes = {}
    for split in _list_splits(instance, unit_evaluation.cotangents):
        try:
            mismatch = _find_mismatch(unit_evaluation, split)
        except UserCodeError as raised:
            if abs(split.scale) == 1:
                raise
            # A solver may report that it cannot reach its absolute tolerance.
            uses[split.use_name] = f"the rule raises {wording.summarize_exception(raised.error)}"
            continue
        uses[split.use_name] = USE_CHECKED
        if not mismatch:
            continue
        finding = use_results.build_finding(split.use_name, split.label, mismatch)
        if split.is_note:
            notes[split.use_name] = f"{finding.message} An absolute tolerance or epsilon in the rule has that effect."
            continue
        if np.isfinite(mismatch.actual):
            finding = finding.replace_fields(diagnosis=["The rule is not linear in its cotangent."])
        arguments = unit_evaluation.arguments | split.cotangents
        details = use_results.get_nonfinite_details(mismatch, instance.vjp.rule, arguments)
        use = FailingUse(split.use_name, mismatch.cotangents)
        return use_results.report_failure(evaluation, int(rows[mismatch.row]), use, finding, details)
    return use_results.report_uses(uses, notes)


def _limit_rows(evaluation: BatchEvaluation, rows: np.ndarray) -> np.ndarray:
    """Return the first of `rows` that fit in one phase. They include the required points and edge values."""
    rule = evaluation.instance.vjp_or_forward
    seconds_per_call = rule.seconds_per_point + _SECONDS_PER_ARRAY * len(rule.input_types)
    return rows[: compute_evaluation_budget(_CALLS_PER_ROW * seconds_per_call, minimum=_MIN_ROW_COUNT)]


def _list_splits(instance: OpInstance, cotangents: NamedArrays) -> Iterator[_Split]:
    def split_by_scale(use_name: str, scale: float) -> _Split:
        label = f"With a cotangent of magnitude {scale:.5g}" if scale > 0 else "With the cotangent negated"
        return _Split(use_name, label, map_arrays(lambda cotangent: cotangent * scale, cotangents), scale)

    zeros = map_arrays(np.zeros_like, cotangents)
    for precision in Precision:  # An epsilon that guards a division in float64 may underflow at the rule's own dtypes.
        yield _Split(ZERO_USE, "With a zero cotangent", zeros, remainder=cotangents, precision=precision)
    if _may_quantize(instance):
        return

    yield split_by_scale(LINEARITY_USE, -1)
    for name in list(cotangents)[:_MAX_SEPARATE_OUTPUTS] if len(cotangents) > 1 else ():
        label = f"With a zero {name}"
        yield _Split(LINEARITY_USE, label, cotangents | {name: zeros[name]}, remainder=zeros | {name: cotangents[name]})

    rule = instance.vjp_or_forward
    has_half_precision = is_half_precision(rule.eps)
    if _is_exact(instance):
        yield split_by_scale(TINY_USE, _TINY_SCALE)
    elif rule.capabilities.is_promotable or not has_half_precision:
        yield replace(split_by_scale(TINY_USE, _BELOW_TOLERANCE_SCALE), is_note=True)

    # An unbounded loop never ends if rounding at the scale of the cotangent exceeds its absolute tolerance.
    if isinstance(rule, TracedEvaluator) and "while" in rule.graph.primitives:
        return
    if all(aval.shape == () for aval in instance.cotangent_types.values()):  # The output may be the loss itself.
        yield split_by_scale(SCALED_USE, _LOSS_SCALE)
        if has_half_precision:
            yield replace(split_by_scale(SCALED_USE, _LOSS_SCALE), precision=Precision.NATIVE)
    elif rule.capabilities.is_promotable or not has_half_precision:
        yield split_by_scale(SCALED_USE, _ACTIVATION_SCALE)


def _has_surrogate_rule(instance: OpInstance) -> bool:
    """Whether the surrogate has a `custom_vjp`, which can declare a backward such as gradient clipping."""
    forward = instance.surrogate and instance.surrogate.forward
    return isinstance(forward, TracedEvaluator) and "custom_vjp_call" in forward.graph.primitives


def _may_quantize(instance: OpInstance) -> bool:
    """Whether the rule has 8-bit floats or stochastic rounding, whose range and steps may be fixed."""
    return instance.vjp_or_forward.eps > _BFLOAT16_EPS or bool(instance.op.unbiased_over)


def _is_exact(instance: OpInstance) -> bool:
    """Whether the rule has no tolerance of its own, so that it is linear up to rounding."""
    capabilities = instance.vjp_or_forward.capabilities
    is_approximate = instance.op.tolerance or instance.op.surrogate
    return capabilities.is_promotable and not capabilities.has_loops and not is_approximate


def _find_mismatch(evaluation: BatchEvaluation, split: _Split) -> Mismatch | None:
    instance, rule = evaluation.instance, evaluation.instance.vjp_or_forward
    gradient_names = list(map(get_gradient_name, instance.differentiated_inputs))
    is_native = split.precision is Precision.NATIVE
    program = evaluation.get_native_program(rule) if is_native else instance.evaluate_vjp_or_forward

    def compute_gradients(cotangents: NamedArrays) -> NamedArrays:
        if cotangents is evaluation.cotangents:
            results = evaluation.native_results if is_native else evaluation.precise_results
        else:
            results = program(evaluation.arguments | cotangents)
        return map_arrays(promote_to_float64, select_names(results, gradient_names))

    expected = compute_gradients(evaluation.cotangents)
    gradients = compute_gradients(split.cotangents)
    remainder = compute_gradients(split.remainder) if split.remainder else map_arrays(np.zeros_like, expected)
    actual = frozendict({name: gradients[name] / split.scale + remainder[name] for name in gradient_names})

    row_mask = use_results.select_differentiable_rows(evaluation) & is_finite(expected)
    is_float64 = rule.capabilities.is_promotable and not is_native
    if not is_float64:
        row_mask &= _find_rows_in_range(evaluation, split, expected)
    tolerance = Tolerance(rule.eps, is_float64=True)
    if is_native or not _is_exact(instance):
        tolerance = Tolerance(rule.eps, min_error=_INEXACT_RULE_TOLERANCE)
    comparator = Comparator(evaluation)
    mismatch = comparator.find_mismatch(actual, expected, tolerance, expected_program=program, row_mask=row_mask)
    if mismatch and is_native and split.scale > 1 and instance.autodiff_vjp:
        # The rule may overflow where JAX's own gradient of the forward does.
        row_mask &= is_finite(instance.autodiff_vjp.rule.jit_program(evaluation.arguments | split.cotangents))
        mismatch = comparator.find_mismatch(actual, expected, tolerance, expected_program=program, row_mask=row_mask)
    if not mismatch:
        return None

    # The report shows one call of the rule, at `split.cotangents`.
    element = (mismatch.row, *mismatch.index)
    return replace(
        mismatch,
        actual=gradients[mismatch.name].item(element),
        expected=(mismatch.expected - remainder[mismatch.name].item(element)) * split.scale,
        cotangents=[cotangent[mismatch.row, ...] for cotangent in split.cotangents.values()],
    )


def _find_rows_in_range(evaluation: BatchEvaluation, split: _Split, expected: NamedArrays) -> np.ndarray:
    """Return a mask of the points at which the op's dtypes can hold the scaled cotangents and the true gradients."""
    instance = evaluation.instance
    scaled_gradients = map_arrays(lambda gradient: gradient * split.scale, expected)
    gradient_types = select_names(instance.vjp_or_forward.output_types, expected)
    return is_representable(split.cotangents, instance.cotangent_types) & is_representable(
        scaled_gradients, gradient_types
    )
