"""Estimating what an op costs at one signature: from its graph, or for foreign code by timing it."""

import time
from contextlib import suppress

from opcheck.execution.evaluator import Evaluator, Precision
from opcheck.execution.first_call import create_sample_arrays
from opcheck.execution.named_arrays import NamedArrays, select_rows
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.plan import MIN_POINT_COUNT
from opcheck.ir.graph import Graph
from opcheck.journal import UserCodeError

_HOST_SECONDS_PER_ELEMENT = 6e-8  # NumPy's share of each call.
_CALLS_PER_POINT = 8
_TIMING_COUNT = 3
_TIMED_CALL_COUNT = 2  # The first call may include a compile or a warm-up.


def estimate_seconds_per_point(instance: OpInstance, arguments: NamedArrays) -> float:
    """Return the time of one call of the forward and its rule. Foreign code is timed at the first of `arguments`."""
    return instance.get_cached(estimate_seconds_per_point, lambda: _compute_seconds_per_point(instance, arguments))


def estimate_min_seconds_per_point(instance: OpInstance, arguments: NamedArrays) -> float:
    """Like `estimate_seconds_per_point`, but from several timings, so that one preempted call does not decide it."""

    def compute_seconds() -> float:
        return min(_compute_seconds_per_point(instance, arguments) for _ in range(_TIMING_COUNT))

    return instance.get_cached(estimate_min_seconds_per_point, compute_seconds)


def _compute_seconds_per_point(instance: OpInstance, arguments: NamedArrays) -> float:
    seconds = estimate_array_seconds(instance)
    with suppress(UserCodeError):  # A check will raise it again, and report it.
        for evaluator in instance.build_evaluators()[:2]:
            is_foreign = evaluator.capabilities.has_foreign_code
            seconds += _time_call(evaluator, arguments) if is_foreign else evaluator.seconds_per_point
    return seconds


def estimate_array_seconds(instance: OpInstance) -> float:
    """Return the time that the checks spend on the arrays of one call."""
    return max(instance.signature.size, count_output_elements(instance)) * _HOST_SECONDS_PER_ELEMENT


def estimate_check_seconds(point_count: int, seconds_per_point: float) -> float:
    return point_count * _CALLS_PER_POINT * seconds_per_point


def compute_point_budget(seconds: float, seconds_per_point: float) -> int:
    return max(MIN_POINT_COUNT, int(seconds / (estimate_check_seconds(1, seconds_per_point) + 1e-9)))


def count_output_elements(instance: OpInstance) -> int:
    try:
        return sum(aval.size for aval in instance.forward.output_types.values())
    except UserCodeError:  # A check will raise it again, and report it.
        return 0


def has_foreign_code(instance: OpInstance) -> bool:
    return instance.is_host or any(graph.has_foreign_code for graph in list_graphs(instance))


def list_graphs(instance: OpInstance) -> list[Graph]:
    """Return the graphs of the forward and its rules. NumPy code has none."""

    def trace_graphs() -> list[Graph]:
        try:
            evaluators = instance.build_evaluators()
        except UserCodeError:  # A check will raise it again, and report it.
            return []
        return [evaluator.graph for evaluator in evaluators if isinstance(evaluator, TracedEvaluator)]

    return [] if instance.is_host else instance.get_cached(list_graphs, trace_graphs)


def _time_call(evaluator: Evaluator, arguments: NamedArrays) -> float:
    point = create_sample_arrays(evaluator.input_types) | select_rows(arguments, slice(1))
    durations = []
    for _ in range(_TIMED_CALL_COUNT):
        start_time = time.perf_counter()
        evaluator.evaluate_batch(point, Precision.NATIVE)
        durations.append(time.perf_counter() - start_time)
    return min(durations)
