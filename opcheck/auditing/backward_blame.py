"""Extending the blame of a wrong gradient from a function with a custom rule to the rule itself."""

from collections.abc import Callable, Iterator
from typing import Any

from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.recorder import RuleRecorder
from opcheck.authorship import is_framework_file
from opcheck.checks.details import WrongDerivative
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.rule_source import FunctionSource, locate_declared_rule
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding
from opcheck.ir.graph import disable_trace_cache
from opcheck.spec.calling import Call, call_interceptor
from opcheck.spec.op import Op


def name_backward_function(finding: Finding, failure: Counterexample) -> Finding:
    """`finding.reason` is the label of a `CustomRule`, which locates the forward."""
    for rule, source in _list_rules(failure) if finding.reason else ():
        is_users = source and not is_framework_file(source.file)
        if rule.label == finding.reason and is_users:
            return finding.replace_fields(reason=f"{rule.label}, in {source}")
    return finding


def _list_rules(failure: Counterexample) -> Iterator[tuple[CustomRule, FunctionSource | None]]:
    """Yield the op's declared rule, JAX's custom rules inside it, and the declared rules of the ops that it calls."""
    details, instance = failure.details, failure.evaluation.instance
    is_reverse = details.comparison.problem.derivative.is_reverse if isinstance(details, WrongDerivative) else True

    def list_declared_rules(ops: list[Op]) -> Iterator[tuple[CustomRule, FunctionSource | None]]:
        for op in ops:
            if op.rules.keys() & {"grad", "jvp"}:
                yield CustomRule(op.display_name, *op.source), locate_declared_rule(op, is_reverse)

    yield from list_declared_rules([instance.op])
    if isinstance(instance.forward, TracedEvaluator):
        for rule in _list_called_rules(instance.forward):
            if code := rule.derivative_code:
                yield rule, FunctionSource(code.co_name, code.co_filename, code.co_firstlineno)
        yield from list_declared_rules(_list_called_ops(instance.forward))


def _list_called_rules(forward: TracedEvaluator) -> list[CustomRule]:
    recorder = RuleRecorder(should_record=lambda rule, usage: False)
    with recorder.intercept_calls(), disable_trace_cache():
        forward.retrace_function()
    return list(recorder.usages)


def _list_called_ops(forward: TracedEvaluator) -> list[Op]:
    ops = []

    def record_call(call: Call) -> Callable[..., Any]:
        ops.append(call.op)
        return call.build_differentiable_function()

    token = call_interceptor.set(record_call)
    try:
        with disable_trace_cache():
            forward.retrace_function()
    finally:
        call_interceptor.reset(token)
    return ops
