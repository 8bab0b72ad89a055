"""If an empty axis leaves no element in the outputs, the gradient for every other input is zero."""

from functools import partial

import numpy as np

from opcheck.array_types import is_inexact
from opcheck.checks.details import FailingUse
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.execution.differentiation import compute_host_vjp, compute_vjp
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.host_evaluator import HostEvaluator
from opcheck.execution.named_arrays import NamedTypes, fill_arrays, get_cotangent_name, get_gradient_name
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import USE_CHECKED

USE_NAME = "empty axis"


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if all(0 not in leaf.shape for leaf in evaluation.signature.leaves):
        return use_results.report_uses({USE_NAME: "no declared size is 0"})
    passed = use_results.report_uses({USE_NAME: USE_CHECKED})
    cotangent_types = frozendict(
        {get_cotangent_name(name): instance.forward.output_types[name] for name in _list_floating_outputs(instance)}
    )
    op = instance.op
    has_vjp = "grad" in op.rules or not (op.host or op.mode == "forward" or "jvp" in op.rules)
    # If an output has elements, the gradient check applies.
    if instance.differentiable_outputs or not (has_vjp and cotangent_types and instance.differentiated_inputs):
        return passed

    rule = instance.get_cached(__name__, lambda: _build_rule(instance, cotangent_types))
    arguments = evaluation.batch.arguments | fill_arrays(cotangent_types, len(evaluation.batch), value=0)
    results = rule.evaluate_batch(arguments, Precision.NATIVE)
    for name in instance.differentiated_inputs:
        gradient = results[get_gradient_name(name)]
        for row, *index in np.argwhere(gradient != 0).tolist():
            mismatch = Mismatch(row, get_gradient_name(name), tuple(index), gradient.item(row, *index), 0.0, name)
            finding = use_results.build_finding(USE_NAME, "With an empty output", mismatch)
            details = use_results.get_nonfinite_details(mismatch, rule, arguments)
            return use_results.report_failure(evaluation, row, FailingUse(USE_NAME), finding, details)
    return passed


def _list_floating_outputs(instance: OpInstance) -> list[str]:
    return [name for name, aval in instance.forward.output_types.items() if is_inexact(aval.dtype)]


def _build_rule(instance: OpInstance, cotangent_types: NamedTypes) -> Evaluator:
    if instance.is_host:
        return HostEvaluator(partial(compute_host_vjp, instance), instance.sample, instance.placement, "backward")
    rule = partial(compute_vjp, instance.call, instance.differentiated_inputs, _list_floating_outputs(instance))
    return TracedEvaluator(rule, instance.forward.input_types | cotangent_types, instance.placement, "backward")
