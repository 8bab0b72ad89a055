"""`vmap` must give the results of a loop, whichever arguments are batched."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opcheck import wording
from opcheck.checks.comparator import Comparator
from opcheck.checks.details import BatchedInputs
from opcheck.checks.exceptions import is_unsupported
from opcheck.checks.result import CheckResult
from opcheck.checks.uses import use_results
from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.call_variants import get_mechanisms
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.named_arrays import map_arrays
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadBatching, InvalidValue
from opcheck.ir.mechanisms import Mechanism
from opcheck.journal import UserCodeError
from opcheck.numerics.comparison import Tolerance

_AXIS_SIZE = 3
_MAX_CALL_COUNT = 6
_MAX_ELEMENTS = 2**20  # In one point of each call, summed over the calls.
_MAX_SINGLE_INPUTS = 3  # Inputs that are also batched alone.
_BATCHING_RULES = Mechanism.FOREIGN_CODE | Mechanism.OPAQUE_PRIMITIVE | Mechanism.CUSTOM_VMAP


@dataclass(frozen=True)
class _Pattern:
    label: str
    batched_names: frozenset[str]


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if instance.is_host:
        return CheckResult.skip("a host op is batched by a loop")
    if not evaluation.batch.is_thorough:
        return CheckResult.skip()
    if not evaluation.batch.has_new_graph and not _has_custom_batching(instance):
        return CheckResult.skip()  # JAX batches its own primitives in the same way at every shape.
    for evaluator in instance.forward_and_vjp:
        for pattern in _list_patterns(instance, evaluator):
            if result := _check_pattern(evaluation, evaluator, pattern):
                return result
    if _is_only_traced(evaluation):
        return CheckResult.skip("only traced, since its inputs are large and JAX derives its batching")
    return CheckResult(evaluated_rows=_select_rows(evaluation, instance.vjp_or_forward).ravel())


def _has_custom_batching(instance: OpInstance) -> bool:
    return bool(get_mechanisms(instance) & _BATCHING_RULES)


def _is_only_traced(evaluation: BatchEvaluation) -> bool:
    """A batch of large points takes several times the memory of any other call, and runs no code of the user's."""
    return evaluation.has_large_inputs and not _has_custom_batching(evaluation.instance)


def _list_patterns(instance: OpInstance, evaluator: Evaluator) -> list[_Pattern]:
    input_names = instance.signature.names
    patterns = [_Pattern("all arguments", frozenset(evaluator.input_types))]
    if evaluator is not instance.forward:
        patterns.append(_Pattern("only the cotangent", frozenset(instance.cotangent_types)))
        patterns.append(_Pattern("only the inputs", frozenset(input_names)))
    if len(input_names) > 1:
        patterns += [_Pattern(f"only {name}", frozenset([name])) for name in input_names[:_MAX_SINGLE_INPUTS]]
    return patterns


def _vectorize_evaluator(instance: OpInstance, evaluator: Evaluator, pattern: _Pattern) -> TracedEvaluator:
    assert isinstance(evaluator, TracedEvaluator)
    key = (__name__, evaluator, pattern)
    return instance.get_cached(key, lambda: evaluator.vectorize_function(pattern.batched_names, _AXIS_SIZE))


def _check_pattern(evaluation: BatchEvaluation, evaluator: Evaluator, pattern: _Pattern) -> CheckResult | None:
    """Return a result if the pattern fails or cannot be checked, and None if it passes."""
    instance = evaluation.instance
    assert isinstance(evaluator, TracedEvaluator)
    # JAX batches its own primitives in the same way for every pattern, so running one pattern is enough. A custom rule
    # may raise for another, whatever the shapes, and tracing that pattern once shows it.
    is_main_pattern = evaluator is instance.vjp_or_forward and pattern.batched_names == evaluator.input_types.keys()
    must_run = (is_main_pattern and not _is_only_traced(evaluation)) or _has_custom_batching(instance)
    try:
        if not must_run:
            trace_pattern = partial(evaluator.trace_vectorized, pattern.batched_names, _AXIS_SIZE)
            return instance.get_cached((__name__, evaluator, pattern), trace_pattern)
        vectorized = _vectorize_evaluator(instance, evaluator, pattern)
    except UserCodeError as raised:
        error = raised.error
        if is_unsupported(error):
            return CheckResult.skip(f"JAX cannot batch it ({wording.summarize_exception(error)})")
        message = f"vmap over {pattern.label} raises {wording.summarize_exception(error)}"
        return CheckResult.fail(evaluation, None, BadBatching(message, reason=pattern.label))
    return _compare_with_loop(evaluation, evaluator, vectorized, pattern)


def _compare_with_loop(
    evaluation: BatchEvaluation, evaluator: Evaluator, vectorized: Evaluator, pattern: _Pattern
) -> CheckResult | None:
    rows = _select_rows(evaluation, evaluator)
    first_rows = np.broadcast_to(rows[:, :1], rows.shape)
    # Taking inputs from different points gives a valid point only if the inputs are declared independently.
    is_input_batched = [name in pattern.batched_names for name in evaluation.signature.names]
    are_inputs_independent = bool(evaluation.op.input_descriptions) and not evaluation.op.assume
    may_vary = all(is_input_batched) or not any(is_input_batched) or are_inputs_independent
    other_point = use_results.derive_other_point(evaluation) if may_vary else {}

    vmap_arguments, changes = {}, {}
    for name in evaluator.input_types:
        is_batched = name in pattern.batched_names
        is_varied = is_batched and may_vary
        values = evaluation.arguments[name][rows if is_varied else first_rows]
        if is_batched and name in other_point:
            values[:, 0] = other_point[name]
        vmap_arguments[name] = values if is_batched else values[:, 0]
        if not is_varied or other_point:  # Otherwise the results of the batch are reused.
            changes[name] = values.reshape(rows.size, *values.shape[2:])
    vmap_results = vectorized.evaluate_batch(frozendict(vmap_arguments), Precision.NATIVE)

    loop_evaluation = evaluation.select_rows(rows.ravel(), changes, is_random_sample=False)
    float64_results = loop_evaluation.float64_results
    loop_program = evaluation.get_native_program(evaluator)
    mismatch = Comparator(loop_evaluation).find_mismatch(
        map_arrays(lambda result: result.reshape(rows.size, *result.shape[2:]), vmap_results),
        loop_program(loop_evaluation.arguments),
        Tolerance(evaluator.eps),
        expected_program=loop_program,
        get_rounding_model=lambda: evaluator,
        float64_results=float64_results,
    )
    if not mismatch:
        return None
    position = f"in member {mismatch.row % _AXIS_SIZE} of a batch of {_AXIS_SIZE}"
    is_overflow = not np.isfinite(mismatch.actual) and not _has_custom_batching(evaluation.instance)
    finding = (InvalidValue if is_overflow else BadBatching)(
        f"With {pattern.label} batched, vmap and a loop differ in {mismatch.description}.",
        reason=pattern.label,
        input=mismatch.input_name,
        evidence=[*mismatch.format_evidence("vmap", "loop"), position],
    )
    call_mismatch = replace(mismatch, row=mismatch.row // _AXIS_SIZE)
    details = use_results.get_nonfinite_details(call_mismatch, vectorized, frozendict(vmap_arguments))
    return CheckResult.fail(
        evaluation, int(rows.flat[mismatch.row]), finding, details or BatchedInputs(pattern.batched_names)
    )


def _select_rows(evaluation: BatchEvaluation, evaluator: Evaluator) -> np.ndarray:
    """Return the rows of the batch for each call of the vectorized function, with shape `[call, member]`."""
    if not evaluation.in_domain.any():
        return np.zeros((1, _AXIS_SIZE), int)
    count_by_size = max(_MAX_ELEMENTS // max(evaluation.signature.size, 1), 1)
    count_by_time = compute_evaluation_budget(8 * _AXIS_SIZE * evaluator.seconds_per_point)
    call_count = min(_MAX_CALL_COUNT, count_by_size, count_by_time)
    return np.resize(np.flatnonzero(evaluation.in_domain), (call_count, _AXIS_SIZE))
