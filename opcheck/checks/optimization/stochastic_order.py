"""Tracing or rewriting the same op again must give the same graph."""

import difflib

import numpy as np

from opcheck import wording
from opcheck.checks.result import CheckResult
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import StochasticOrder
from opcheck.ir.graph import disable_trace_cache
from opcheck.ir.rewriting import optimize
from opcheck.journal import UserCodeError

_DIFF_HEADER_LINES = 3
_MAX_DIFF_LINES = 12
_MAX_LINE_LENGTH = 160


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    op, instance = evaluation.op, evaluation.instance
    if instance.is_host:
        return CheckResult.skip("a host op is not compiled")
    if not (evaluation.batch.is_thorough and evaluation.batch.is_first):  # The graph does not depend on values.
        return CheckResult.skip()
    if diff_lines := _diff_retraced_graphs(instance):
        message = "Tracing the op twice gives two graphs. It reads Python state, such as a counter or a random number."
        return CheckResult.fail(evaluation, None, StochasticOrder(message, evidence=diff_lines))
    for count, rewrite in enumerate(op.rewrites, start=1):
        try:
            diff_lines = _diff_retraced_graphs(instance.substitute_function(optimize(op, op.rewrites[:count])))
        except UserCodeError:
            break  # The check of rewrites reports it.
        if diff_lines:
            name = wording.get_function_name(rewrite)
            message = f"Applying {name} twice to one graph gives two graphs. Does it keep state, or iterate over a set?"
            return CheckResult.fail(evaluation, None, StochasticOrder(message, reason=name, evidence=diff_lines))
    return CheckResult(evaluated_rows=np.arange(0))  # It only traces.


def _diff_retraced_graphs(function: BoundFunction) -> list[str]:
    """Return a diff of the first graph that changes when it is traced again."""
    for evaluator in function.build_evaluators():
        assert isinstance(evaluator, TracedEvaluator)
        original = evaluator.graph.format_equations()
        # State with a period of two looks constant if the rule's trace falls between two traces of the forward.
        for _ in range(2 if evaluator is function.forward else 1):
            with disable_trace_cache():
                retraced = evaluator.retrace_function().graph.format_equations()
            if retraced != original:
                lines = list(difflib.unified_diff(original, retraced, lineterm="", n=1))[_DIFF_HEADER_LINES:]
                return [line[:_MAX_LINE_LENGTH] for line in lines[:_MAX_DIFF_LINES]]
    return []
