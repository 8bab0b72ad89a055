"""`jax.jvp` must be right too, where it runs code that reverse mode does not.

A user's transpose rule replaces the tangent's code, and transposition drops a term that is constant in the tangent.
"""

from dataclasses import replace

from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.checks.wrong_derivative import find_wrong_derivative
from opcheck.execution.call_variants import get_mechanisms
from opcheck.execution.derivative_orders import trace_derivative
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import USE_CHECKED
from opcheck.ir.mechanisms import Mechanism
from opcheck.oracles.derivative_comparison import DerivativeComparison
from opcheck.oracles.oracle import ProbeStatus
from opcheck.oracles.problem import build_problem

USE_NAME = "jvp"
_FORWARD_RULES = Mechanism.PRIMITIVE | Mechanism.LINEAR_CALL | Mechanism.CUSTOM_JVP
_NO_FORWARD_MODE = "its rule is for reverse mode only"


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if instance.no_derivative_reason or not use_results.should_check_uses(evaluation):
        return CheckResult.skip()
    if status := _get_status_without_check(instance):
        return use_results.report_uses({USE_NAME: status})

    # An infinite derivative for one input makes every tangent NaN, even where that input's tangent is zero.
    row_mask = use_results.select_differentiable_rows(evaluation)
    if not row_mask.any():
        return CheckResult.skip()
    problem = replace(build_problem(evaluation, order=1, is_reverse=False), row_mask=row_mask)
    if instance.surrogate:
        comparison = DerivativeComparison(problem, instance.surrogate.derivatives[0], "surrogate")
    else:
        comparison = DerivativeComparison(problem)
    status = "the op has no derivative at any point tried"
    for result in comparison.compare_inputs():
        if failure := find_wrong_derivative(comparison, result):
            return replace(failure, uses={USE_NAME: USE_CHECKED})
        if ProbeStatus.AGREES in result.verdicts.status:
            status = USE_CHECKED
    return use_results.report_uses({USE_NAME: status})


def _get_status_without_check(instance: OpInstance) -> str | None:
    if not instance.derivatives[-1].is_reverse:
        return USE_CHECKED  # By the gradient check.
    if instance.op.unbiased_over:
        return "the op has unbiased_over="
    if not isinstance(forward := instance.forward, TracedEvaluator):
        return _NO_FORWARD_MODE
    if not get_mechanisms(instance) & _FORWARD_RULES:
        return _NO_FORWARD_MODE if "custom_vjp_call" in forward.graph.primitives else use_results.DERIVED
    derivative = trace_derivative(instance, order=1, is_reverse=False)
    return f"JAX cannot do that with this op ({derivative})" if isinstance(derivative, str) else None
