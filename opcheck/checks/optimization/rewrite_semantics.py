"""The changes that a rewrite must not make: to a value, to a NaN or an infinity, and to an explicit rounding."""

from dataclasses import replace
from functools import partial

import numpy as np

from opcheck.checks.comparator import Comparator
from opcheck.checks.mismatch import Mismatch
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.named_arrays import NamedArrays, Program, is_finite, map_arrays, select_rows
from opcheck.execution.point_program import compile_point_program
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.ir.exactness import CastPreservingInterpreter, count_explicit_roundings, detect_precision_loss
from opcheck.ir.graph import Graph, get_max_eps
from opcheck.numerics.arrays import flatten_rows, promote_to_float64
from opcheck.numerics.comparison import Tolerance

_IS_SATURATED = "is saturated"
_HAS_CANCELLATION = "has cancellation"


def find_value_change(comparator: Comparator, new: BoundFunction, old: BoundFunction, topic: str) -> Mismatch | None:
    """Compare outputs and gradients, except at points where `old` is inaccurate even in float64."""
    evaluation = comparator.evaluation
    mismatch = comparator.compare_functions(new, old, topic, with_gradients=True)
    if not (mismatch and (graph := _get_promotable_graph(old))):
        return mismatch
    has_cancellation = _detect_precision_loss(evaluation, old, graph)[_HAS_CANCELLATION]
    if not has_cancellation[mismatch.row]:
        return mismatch
    if not len(rows := np.flatnonzero(~has_cancellation)):
        return None
    batch, cotangents = evaluation.batch.select_rows(rows), select_rows(evaluation.cotangents, rows)
    remaining = BatchEvaluation(evaluation.instance, batch, evaluation, cotangents=cotangents)
    mismatch = Comparator(remaining).compare_functions(new, old, topic, with_gradients=True)
    return mismatch and replace(mismatch, row=int(rows[mismatch.row]))


def find_nonfinite_change(evaluation: BatchEvaluation, new: BoundFunction, old: BoundFunction) -> Mismatch | None:
    """Return a change in an output that has a NaN or an infinity, unless the limits of a format produced that."""
    arguments = evaluation.batch.arguments
    old_outputs = evaluation.outputs if old is evaluation.instance else old.evaluate_outputs(arguments)
    if is_finite(old_outputs).all():
        return None
    new_outputs = new.evaluate_outputs(arguments)
    for name, expected in map_arrays(promote_to_float64, old_outputs).items():
        actual = promote_to_float64(new_outputs[name])
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        is_changed = ~is_same & ~(np.isfinite(actual) & np.isfinite(expected))
        row_mask = flatten_rows(is_changed).any(axis=1) & ~is_finite(old_outputs)
        if row_mask.any():
            row_mask &= _find_exact_rows(evaluation, old) & _find_exact_rows(evaluation, new)
        if row_mask.any():
            row = int(row_mask.argmax())
            index = tuple(map(int, np.argwhere(is_changed[row])[0]))
            return Mismatch(row, name, index, actual[row][index].item(), expected[row][index].item())
    return None


def find_removed_rounding(comparator: Comparator, new: BoundFunction, old: BoundFunction) -> Mismatch | None:
    """If `new` has fewer casts to a narrow format, return a change that the op's input and output dtypes resolve."""
    evaluation = comparator.evaluation
    new_graph, old_graph = _get_promotable_graph(new), _get_promotable_graph(old)
    if not (new_graph and old_graph):
        return None

    def compile_programs() -> list[Program]:
        if not count_explicit_roundings(old_graph.jaxpr) - count_explicit_roundings(new_graph.jaxpr):
            return []
        return [_compile_with_casts(new, new_graph), _compile_with_casts(old, old_graph)]

    if not (programs := evaluation.instance.get_cached((find_removed_rounding, new), compile_programs)):
        return None
    new_program, old_program = programs
    avals = [*old.forward.input_types.values(), *old.forward.output_types.values()]
    tolerance = Tolerance(get_max_eps([aval.dtype for aval in avals]), is_float64=True)
    actual, expected = new_program(evaluation.arguments), old_program(evaluation.arguments)
    return comparator.find_mismatch(actual, expected, tolerance, expected_program=old_program)


def _compile_with_casts(function: BoundFunction, graph: Graph) -> Program:
    evaluate_point = partial(CastPreservingInterpreter().evaluate_jaxpr, graph.jaxpr)
    return compile_point_program(evaluate_point, function.output_names, function.forward, [graph])


def _find_exact_rows(evaluation: BatchEvaluation, function: BoundFunction) -> np.ndarray:
    """Return the points at which a non-finite output is due to an input, a pole or a domain error."""
    arguments = evaluation.batch.arguments
    if not (graph := _get_promotable_graph(function)):  # Its intermediate values are unknown.
        return ~is_finite(arguments)

    return ~_detect_precision_loss(evaluation, function, graph)[_IS_SATURATED]


def _detect_precision_loss(evaluation: BatchEvaluation, function: BoundFunction, graph: Graph) -> NamedArrays:
    def compile_program() -> Program:
        evaluate_point = partial(detect_precision_loss, graph.jaxpr)
        return compile_point_program(evaluate_point, [_IS_SATURATED, _HAS_CANCELLATION], function.forward, [graph])

    return evaluation.instance.get_cached((_detect_precision_loss, function), compile_program)(
        evaluation.batch.arguments
    )


def _get_promotable_graph(function: BoundFunction) -> Graph | None:
    forward = function.forward
    return forward.graph if isinstance(forward, TracedEvaluator) and forward.capabilities.is_promotable else None
