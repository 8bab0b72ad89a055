"""The user's rewrites and transforms must change no value and no gradient. The first one that does is reported."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opcheck import wording
from opcheck.array_types import MalformedOutputError
from opcheck.checks.comparator import Comparator
from opcheck.checks.details import PrecisionLoss
from opcheck.checks.exceptions import format_user_frames
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.optimization.rewrite_semantics import (
    find_nonfinite_change,
    find_removed_rounding,
    find_value_change,
)
from opcheck.checks.result import CheckResult
from opcheck.execution.bound_function import BoundFunction, describe_shape_mismatch
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import BadOptimization, InvalidValue
from opcheck.ir.graph import format_source_line
from opcheck.ir.rewriting import AppliedRewrite, Rewrite, RewriteError, optimize
from opcheck.journal import UserCodeError

_MAX_NODES_SHOWN = 3


@dataclass(frozen=True)
class _RewrittenFunction:
    function: BoundFunction
    firings: list[AppliedRewrite]


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if not evaluation.op.rewrites:
        return CheckResult.skip()
    instance.build_evaluators()  # The op's own errors are raised here, and so are not blamed on a rewrite.
    comparator = Comparator(evaluation)
    fired_indices = set()
    previous: BoundFunction = instance
    for index, rewrite in enumerate(evaluation.op.rewrites):
        name = wording.get_function_name(rewrite)
        try:
            rewritten = instance.get_cached((__name__, index), partial(_apply_rewrite, rewrite, previous))
            if isinstance(rewrite, Rewrite) and not rewritten.firings:
                continue
            mismatch, explanation = _find_change(comparator, rewritten.function, previous, name)
        except UserCodeError as raised:
            return CheckResult.fail(evaluation, None, _describe_error(name, raised.error))
        except MalformedOutputError as error:
            return CheckResult.fail(evaluation, None, _describe_error(name, error))
        if mismatch:
            finding = BadOptimization(
                f"{name} changes {mismatch.description}.{explanation}",
                reason=name,
                input=mismatch.input_name,
                evidence=mismatch.format_evidence("new value", "old value") + _format_firings(rewritten.firings),
            )
            return CheckResult.fail(evaluation, mismatch.row, finding)
        fired_indices.add(index)
        previous = rewritten.function
    return CheckResult(notes=comparator.notes, fired_rewrites=fired_indices)


def check_with_rewrites(
    check_original: Callable[[BatchEvaluation], CheckResult], evaluation: BatchEvaluation
) -> CheckResult:
    """Run another check. If the op overflows or loses digits, the rewritten op decides, since that one runs."""
    result = check_original(evaluation)
    failure, op = result.counterexample, evaluation.op
    if not (failure and failure.row is not None and op.rewrites) or op.host:
        return result
    if not (isinstance(failure.finding, InvalidValue) or isinstance(failure.details, PrecisionLoss)):
        return result
    try:
        instance = evaluation.instance.get_cached(check_with_rewrites, partial(_build_rewritten_instance, evaluation))
        rewritten_result = check_original(
            BatchEvaluation(instance, evaluation.batch, evaluation, is_random_sample=evaluation.is_random_sample)
        )
    except UserCodeError:  # The check of rewrites reports it.
        return result
    # The op's own failure has the better diagnosis, since the rewritten op declares no rules.
    remaining = rewritten_result.counterexample
    return result if remaining and remaining.finding.kind == failure.finding.kind else rewritten_result


def _build_rewritten_instance(evaluation: BatchEvaluation) -> OpInstance:
    op, original = evaluation.op, evaluation.instance
    rewritten_op = copy.copy(op)
    rewritten_op.fn = optimize(op, op.rewrites)
    rewritten_op.rules, rewritten_op.impls, rewritten_op.rewrites = {}, {}, ()
    instance = OpInstance(rewritten_op, original.signature, original.placement)
    instance.sample = original.sample
    return instance


def _find_change(
    comparator: Comparator, new: BoundFunction, old: BoundFunction, rewrite_name: str
) -> tuple[Mismatch | None, str]:
    """Return the first mismatch, and any sentence that explains why it counts."""
    topic = f"The results before and after {rewrite_name}"
    if mismatch := find_value_change(comparator, new, old, topic):
        return mismatch, ""
    if mismatch := find_removed_rounding(comparator, new, old):
        return mismatch, " It removes an explicit cast to a narrower dtype."
    mismatch = find_nonfinite_change(comparator.evaluation, new, old)
    return mismatch, " The op has a NaN or an infinity at these inputs, and no overflow causes it."


def _apply_rewrite(rewrite: Callable[..., Any], original: BoundFunction) -> _RewrittenFunction:
    firings: list[AppliedRewrite] = []

    def call_rewritten(*args: Any, **kwargs: Any) -> Any:
        function = rewrite(original.function, firings) if isinstance(rewrite, Rewrite) else rewrite(original.function)
        return function(*args, **kwargs)

    rewritten = original.substitute_function(call_rewritten)
    if message := describe_shape_mismatch(rewritten, original, wording.get_function_name(rewrite)):
        raise MalformedOutputError(message)
    rewritten.build_evaluators()
    return _RewrittenFunction(rewritten, firings)


def _format_firings(firings: list[AppliedRewrite]) -> list[str]:
    nodes = list(dict.fromkeys((firing.before, firing.after, format_source_line(firing.eqn)) for firing in firings))
    lines = []
    for old_node, new_node, source in nodes[:_MAX_NODES_SHOWN]:
        lines += ["", f"old node  {old_node}", f"new node  {new_node}", f"at {source}"]
    if len(nodes) > _MAX_NODES_SHOWN:
        lines.append(f"and {len(nodes) - _MAX_NODES_SHOWN} more nodes")
    return lines


def _describe_error(rewrite_name: str, error: BaseException) -> BadOptimization:
    if isinstance(error, RewriteError):
        location = f"node {error.eqn.primitive.name}, at {format_source_line(error.eqn)}"
        evidence = [location, *format_user_frames(error.__cause__ or error)]
        return BadOptimization(str(error), reason=rewrite_name, evidence=evidence)
    message = f"After {rewrite_name} the op fails. {wording.summarize_exception(error)}"
    return BadOptimization(message, reason=rewrite_name, evidence=format_user_frames(error))
