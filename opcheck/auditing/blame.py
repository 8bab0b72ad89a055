"""Finding the cause of a wrong gradient by checking again: each rule in isolation, or a corrected rule."""

import copy
import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from opcheck.array_types import is_array
from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.model_recording import record_function
from opcheck.auditing.recorder import RuleRecorder
from opcheck.auditing.rule_checker import RuleChecker
from opcheck.auditing.sites import RuleUsage
from opcheck.authorship import is_library_file
from opcheck.checks.result import Counterexample
from opcheck.execution.named_arrays import NamedArrays, select_point
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding
from opcheck.journal import UserCodeError
from opcheck.runner.check_runner import run_checks
from opcheck.settings import Settings
from opcheck.spec.calling import Call
from opcheck.spec.op import Op
from opcheck.spec.rules import find_broadcast_axes

_RECHECK_POINT_COUNT = 32  # The result only adds a hint to a finding, so a short run is enough.


def attribute_to_rule(
    finding: Finding, failure: Counterexample, settings: Settings, placement: DevicePlacement
) -> Finding:
    """Return `finding` with, as its reason, the innermost of the user's rules that is wrong in isolation."""
    op = failure.evaluation.op
    declared_rule = CustomRule(op.display_name, *op.source) if op.rules else None
    if op.host or op.surrogate or op.unbiased_over:
        return finding.replace_fields(reason=declared_rule.label if declared_rule else None)

    # A second derivative uses the rules that the first derivative calls.
    is_second_order = finding.check == "second-order"
    try:
        point = select_point(failure.evaluation.arguments, failure.row or 0)
        usages = record_user_rules(failure.evaluation.instance, point, is_second_order, declared_rule)
    except UserCodeError:
        return finding
    outermost_rule = declared_rule
    if not outermost_rule and usages and not is_second_order and isinstance(op.fn, jax.custom_vjp | jax.custom_jvp):
        outermost_rule = list(usages)[-1]

    # The outermost rule needs no check of its own: the failure already shows that it, or a rule inside it, is wrong.
    checker = RuleChecker(settings, placement, lambda file: not is_library_file(file))
    checker.check_rules({rule: usage for rule, usage in usages.items() if rule != outermost_rule})
    if failed_rule := next(iter(checker.failures), None):
        diagnosis = [f"The rule of {failed_rule.label} is wrong in isolation.", *finding.diagnosis]
        return finding.replace_fields(reason=failed_rule.label, diagnosis=diagnosis)
    for rule, usage in usages.items():
        if any(isinstance(variant.call, Call) and variant.call.op.surrogate for variant in usage.variants.values()):
            advice = f"It holds {rule.name}, which has a surrogate. Give this op one too, or use `opcheck audit`."
            return finding.replace_fields(diagnosis=[advice])
    if not outermost_rule and is_second_order and len(usages) == 1:
        outermost_rule = next(iter(usages))
    return finding.replace_fields(reason=outermost_rule.label if outermost_rule else None)


def record_user_rules(
    instance: OpInstance, points: NamedArrays, is_second_order: bool, declared_rule: CustomRule | None
) -> dict[CustomRule, RuleUsage]:
    """Run the op at `points`, or its VJP if `is_second_order`, and return the user's rules that it calls."""
    evaluator = instance.vjp_or_forward if is_second_order else instance.forward
    assert isinstance(evaluator, TracedEvaluator)
    recorder = RuleRecorder(lambda rule, usage: rule != declared_rule and not is_library_file(rule.file))
    record_function(recorder, evaluator, points, {*instance.differentiated_inputs, *instance.cotangent_types})
    return {rule: usage for rule, usage in recorder.usages.items() if not is_library_file(rule.file)}


def is_fixed_by_summing(op: Op, settings: Settings, placement: DevicePlacement) -> bool:
    """Whether the gradient check passes once each gradient is summed over the axes that its input was broadcast on."""
    original_rule = op.rules["grad"]

    @functools.wraps(original_rule)
    def compute_summed_gradients(g: Any, *inputs: Any, **keywords: Any) -> Any:
        gradients = original_rule(g, *inputs, **keywords)
        if isinstance(gradients, tuple | list):
            return tuple(map(_sum_to_input_shape, gradients, inputs))
        return _sum_to_input_shape(gradients, inputs[0])

    corrected_op = copy.copy(op)
    corrected_op.rules = op.rules | {"grad": compute_summed_gradients}
    outcome = run_checks(corrected_op, replace(settings, checks=("gradient",), points=_RECHECK_POINT_COUNT), placement)
    return outcome.has_passed and "gradient" in outcome.summary.checks


def _sum_to_input_shape(gradient: Any, x: Any) -> Any:
    if not (is_array(gradient) and is_array(x)):
        return gradient
    axes = find_broadcast_axes(np.shape(gradient), x.shape)
    return gradient.sum(axes).reshape(x.shape) if axes else gradient
