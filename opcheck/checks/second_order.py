"""The gradient check, applied to the gradient, and so on up to the op's `order`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcheck.checks.result import CheckResult, CheckStatus
from opcheck.checks.samplers import is_rejection_sampler
from opcheck.checks.uses import use_results
from opcheck.checks.wrong_derivative import find_wrong_derivative
from opcheck.execution.batch import Depth
from opcheck.execution.call_variants import get_mechanisms
from opcheck.execution.derivative import Derivative
from opcheck.execution.derivative_orders import select_derivative, trace_derivative
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import USE_CHECKED
from opcheck.ir.mechanisms import Mechanism
from opcheck.oracles.derivative_comparison import DerivativeComparison
from opcheck.oracles.joint_screening import screen_inputs_jointly
from opcheck.oracles.oracle import ProbeStatus
from opcheck.oracles.problem import build_problem

REVERSE_USE = "grad of grad"
FORWARD_USE = "hessian"  # `jax.hessian` applies forward mode to the gradient.
_STATUS_PRECEDENCE = (CheckStatus.FAILED, CheckStatus.PASSED, CheckStatus.SKIPPED)


def get_use_name(order: int) -> str:
    """Return the name of a use whose `order` is above 2."""
    return f"order {order}"


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    if depth is Depth.THOROUGH and not _get_skip_reason(instance):
        derivative = select_derivative(instance, order=2)
        _ = isinstance(derivative, Derivative) and derivative.program


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if reason := _get_skip_reason(instance):
        return CheckResult.skip(reason)
    if not evaluation.batch.is_thorough:
        return CheckResult.skip()

    results = dict(_check_each_use(evaluation))
    uses = {name: result.skip_reason or USE_CHECKED for name, result in results.items()}
    outcome = min(results.values(), key=lambda result: _STATUS_PRECEDENCE.index(result.status))
    return replace(outcome, uses={FORWARD_USE: use_results.DERIVED} | uses)


def _check_each_use(evaluation: BatchEvaluation) -> Iterator[tuple[str, CheckResult]]:
    """Yield the name and the result of each use, up to the first failure."""
    instance = evaluation.instance
    reverse_derivative = trace_derivative(instance, 2, is_reverse=True)
    result = _check_derivative(evaluation, 2, reverse_derivative)
    yield REVERSE_USE, result
    if result.counterexample:
        return
    has_own_transpose = get_mechanisms(instance) & (Mechanism.PRIMITIVE | Mechanism.LINEAR_CALL)
    if has_own_transpose or isinstance(reverse_derivative, str):
        forward_result = _check_derivative(evaluation, 2, trace_derivative(instance, 2, is_reverse=False))
        yield FORWARD_USE, forward_result
        if forward_result.status is not CheckStatus.SKIPPED:
            result = forward_result

    for order in range(3, instance.op.order + 1):
        if result.counterexample:
            return
        if result.status is CheckStatus.PASSED:  # Otherwise the reason to skip the lower order applies.
            result = _check_derivative(evaluation, order, select_derivative(instance, order))
        yield get_use_name(order), result


def _check_derivative(evaluation: BatchEvaluation, order: int, derivative: Derivative | str) -> CheckResult:
    if isinstance(derivative, str):
        return CheckResult.skip(f"JAX cannot differentiate the gradient ({derivative})")
    problem = build_problem(evaluation, order, derivative.is_reverse)
    if not problem.row_mask.any():
        return CheckResult.skip("the gradient is finite at no point")

    screening = screen_inputs_jointly(problem)
    comparison = DerivativeComparison(screening.remaining_problem)
    has_verified_input = bool(screening.verified_rows.any())
    for result in comparison.compare_inputs():
        if failure := find_wrong_derivative(comparison, result):
            return failure
        # The gradient is linear in the cotangent, so agreement for a cotangent shows little.
        is_op_input = result.input_index < len(evaluation.signature.leaves)
        has_verified_input |= is_op_input and ProbeStatus.AGREES in result.verdicts.status
    if not has_verified_input:
        return CheckResult.skip("the gradient has no derivative at any point tried")
    return CheckResult(evaluated_rows=np.flatnonzero(problem.row_mask))


def _get_skip_reason(instance: OpInstance) -> str | None:
    if instance.no_derivative_reason:
        return instance.no_derivative_reason
    if instance.op.order == 1:
        return "order=1"
    if instance.op.surrogate:
        return "the op has a surrogate"
    if instance.op.unbiased_over:
        return "the op has unbiased_over="
    if is_rejection_sampler(instance):
        return "the op is a rejection sampler"
    if instance.is_host:
        return "a host op has no second derivative"
    return None if instance.vjp else "the op has no reverse mode"
