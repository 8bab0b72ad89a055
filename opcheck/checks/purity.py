"""An op must not modify its inputs, must own its outputs, and must give the same result at each call."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck import wording
from opcheck.checks.comparator import Comparator
from opcheck.checks.mismatch import Mismatch
from opcheck.checks.result import CheckResult
from opcheck.checks.saved_values import evaluate_second_backward, has_saved_values
from opcheck.execution.batch import Depth
from opcheck.execution.budget import compute_evaluation_budget
from opcheck.execution.dispatch import call_each_point
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.host_evaluator import HostEvaluator
from opcheck.execution.named_arrays import NamedArrays, Program, cast_arrays, count_rows, get_gradient_name, select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import AliasedOutput, BadOutput, Finding, MutatedInput, Nondeterministic
from opcheck.journal import UserCodeError
from opcheck.numerics.comparison import Tolerance

_MAX_ROWS = 16
_CALLS_PER_ROW = 16
_KERNEL_REPEAT_COUNT = 8  # On an accelerator, where a race may show in only some calls.


def start_compiles(instance: OpInstance, depth: Depth) -> None:
    """The cotangents depend on the float64 outputs, so this check is the first to wait for that program."""
    if depth is Depth.THOROUGH and instance.vjp:
        _ = instance.vjp.program


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    evaluators = evaluation.instance.forward_and_vjp
    if not any(evaluator.capabilities.has_foreign_code for evaluator in evaluators):
        # XLA's own code is rarely impure, so it is only tested where its native program is compiled anyway.
        if not (evaluation.batch.is_thorough and evaluation.batch.is_first):
            return CheckResult.skip()
        evaluators = evaluators[-1:]
    budget = compute_evaluation_budget(_CALLS_PER_ROW * evaluators[-1].seconds_per_point, minimum=2)
    row_count = min(len(evaluation.batch), _MAX_ROWS, budget)

    for evaluator in evaluators:
        if isinstance(evaluator, HostEvaluator):  # JAX arrays are immutable.
            for row, finding in _find_memory_faults(evaluation, evaluator, row_count):
                return CheckResult.fail(evaluation, row, finding)
    for evaluator in evaluators:
        for row, finding in _find_changed_results(evaluation, evaluator, row_count):
            return CheckResult.fail(evaluation, row, finding)
        if first_call_finding := _compare_with_first_call(evaluation, evaluator):
            return CheckResult.fail(evaluation, None, first_call_finding)  # No other point can be called first.
    if has_saved_values(evaluation.instance):
        for row, finding in _find_consumed_saved_values(evaluation, row_count):
            return CheckResult.fail(evaluation, row, finding)
    return CheckResult(evaluated_rows=np.arange(row_count))


def _find_consumed_saved_values(evaluation: BatchEvaluation, row_count: int) -> Iterator[tuple[int, Finding]]:
    rule = evaluation.instance.vjp_or_forward
    arguments = cast_arrays(select_rows(evaluation.arguments, slice(row_count)), rule.input_types)
    expected = rule.jit_program(arguments)
    try:
        actual = evaluate_second_backward(evaluation.instance, arguments)
    except UserCodeError as raised:
        row, effect, evidence = 0, f"raises {wording.summarize_exception(raised.error)}", []
    else:
        if not (mismatch := _find_changed_element(evaluation, rule, actual, expected)):
            return
        row, effect = mismatch.row, f"changes {mismatch.description}"
        evidence = mismatch.format_evidence("second", "first")
    message = f"The rule modifies saved, so a second backward pass from one forward pass {effect}. Work on a copy."
    yield row, MutatedInput(message, input="saved", stage=rule.stage, evidence=evidence)


def _compare_with_first_call(evaluation: BatchEvaluation, evaluator: Evaluator) -> Finding | None:
    """Repeat the evaluator's very first call, which was made to find its output types or its cost."""
    if not (first_call := evaluator.first_call):
        return None
    later_results = evaluation.instance.get_cached(
        (__name__, evaluator), lambda: first_call.program(first_call.arguments)
    )
    if not (mismatch := _find_changed_element(evaluation, evaluator, first_call.results, later_results)):
        return None
    return Nondeterministic(
        f"The first call at these shapes and a later one with the same inputs differ in {mismatch.description}. "
        "Look for state that autotuning or initialization leaves behind.",
        reason="the first call",
        input=mismatch.input_name,
        stage=evaluator.stage,
        evidence=replace(mismatch, cotangents=[]).format_evidence("first", "later"),
    )


def _find_changed_element(
    evaluation: BatchEvaluation, evaluator: Evaluator, actual: NamedArrays, expected: NamedArrays
) -> Mismatch | None:
    """Compare the results of two calls, which may have fewer rows than the batch."""
    if all(actual[name].tobytes() == expected[name].tobytes() for name in actual):
        return None
    all_rows, row_count = np.arange(len(evaluation.batch)), count_rows(expected)
    padded_rows = np.minimum(all_rows, row_count - 1)  # The comparator takes one row for each point of the batch.
    return Comparator(evaluation).find_mismatch(
        select_rows(actual, padded_rows),
        select_rows(expected, padded_rows),
        Tolerance(evaluator.eps),
        expected_program=None,  # Calls at perturbed inputs would have the same noise, and so would explain it.
        row_mask=all_rows < row_count,
    )


def _find_memory_faults(
    evaluation: BatchEvaluation, evaluator: HostEvaluator, row_count: int
) -> Iterator[tuple[int, Finding]]:
    input_names, stage = evaluation.signature.names, evaluator.stage
    subject = "op" if evaluator is evaluation.instance.forward else "rule"
    result_labels = {get_gradient_name(name): f"The gradient of {name}" for name in input_names}
    rows = [*range(row_count), 0]  # The additional call shows whether the last one's result is overwritten.
    originals = cast_arrays(select_rows(evaluation.arguments, rows), evaluator.input_types)

    def call_on_copies(*point: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arguments = {name: np.array(array) for name, array in zip(originals, point)}
        return arguments, evaluator.function(arguments)

    previous_results: dict[str, Any] = {}
    with evaluator.placement.target_context.activate():
        for call_index, call in enumerate(call_each_point(call_on_copies, list(originals.values()), stage)):
            row = rows[call_index]
            arguments, results = call
            for name, argument in arguments.items():
                if argument.tobytes() != originals[name][call_index].tobytes():
                    label = name if name in input_names else "its cotangent"
                    message = f"The {subject} overwrites {label}. Work on a copy of it."
                    yield row, MutatedInput(message, input=label, stage=stage)
            for result_name, result in results.items():
                label = result_labels.get(result_name, result_name)
                for name in input_names:
                    if np.shares_memory(result, arguments[name]):
                        message = f"{label} shares memory with {name}. Return a copy."
                        yield row, AliasedOutput(message, input=name, stage=stage)
                if any(np.shares_memory(result, previous) for previous in previous_results.values()):
                    message = f"{label} shares memory with an earlier call's result, and overwrites it. Return a copy."
                    yield row, AliasedOutput(message, stage=stage)
            previous_results = results


def _find_changed_results(
    evaluation: BatchEvaluation, evaluator: Evaluator, row_count: int
) -> Iterator[tuple[int, Finding]]:
    arguments = select_rows(evaluation.arguments, slice(row_count))
    first_results = evaluation.get_native_program(evaluator)(arguments)

    def repeat_call(program: Program) -> Mismatch | None:
        return _find_changed_element(evaluation, evaluator, program(arguments), first_results)

    programs = [evaluation.get_native_program(evaluator)] * (_KERNEL_REPEAT_COUNT if _may_race(evaluator) else 1)
    if mismatch := next(filter(None, map(repeat_call, programs)), None):
        message = (
            f"Two calls with the same inputs differ in {mismatch.description}. "
            "Look for unseeded random numbers, a race, or memory that is never written."
        )
        evidence = mismatch.format_evidence("second", "first")
        yield mismatch.row, Nondeterministic(message, input=mismatch.input_name, evidence=evidence)
    if not isinstance(evaluator, HostEvaluator):
        return
    for label, layout in (("in Fortran order", np.asfortranarray), ("a strided view", _create_strided_view)):
        if mismatch := repeat_call(evaluator.build_layout_program(layout)):
            message = (
                f"When an input is {label}, {mismatch.description} changes. "
                "Call np.ascontiguousarray before using its memory."
            )
            evidence = mismatch.format_evidence(label, "contiguous")
            yield mismatch.row, BadOutput(message, reason="memory layout", evidence=evidence)


def _may_race(evaluator: Evaluator) -> bool:
    has_kernel = evaluator.capabilities.has_foreign_code and evaluator.capabilities.is_traceable
    return has_kernel and evaluator.placement.target_context.is_accelerator


def _create_strided_view(array: np.ndarray) -> np.ndarray:
    return np.repeat(array, 2, axis=-1)[..., ::2]
