"""Compiling a float64 function of one point of an op into a vectorized program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from opcheck.execution.dispatch import call_in_chunks
from opcheck.execution.evaluator import Evaluator
from opcheck.execution.named_arrays import NamedArrays, Program, cast_arrays, promote_types
from opcheck.execution.promoted_program import compute_chunk_rows
from opcheck.ir.graph import Graph


def compile_point_program(
    function: Callable[..., Sequence[Any]], result_names: Iterable[str], forward: Evaluator, graphs: Sequence[Graph]
) -> Program:
    """`function` takes the promoted inputs of `forward`, and costs at most as much as `graphs`."""
    context = forward.placement.reference_context
    input_types = promote_types(forward.input_types)
    chunk_rows = compute_chunk_rows(graphs, input_types, forward.placement)
    chunk_types = [jax.ShapeDtypeStruct((chunk_rows, *aval.shape), aval.dtype) for aval in input_types.values()]
    task = context.start_compile(jax.vmap(function), chunk_types, is_quick=True)

    def evaluate_arrays(arrays: NamedArrays) -> NamedArrays:
        executable = task.executable
        inputs = list(cast_arrays(arrays, input_types).values())
        with context.activate():
            return frozendict(zip(result_names, call_in_chunks(executable, inputs, chunk_rows, forward.stage)))

    return evaluate_arrays
