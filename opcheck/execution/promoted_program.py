"""Compiling promotable graphs into one vectorized float64 program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opcheck.execution.call_threads import benefits_from_threads
from opcheck.execution.compile_tasks import CompileTask
from opcheck.execution.dispatch import ChunkedExecutable
from opcheck.execution.named_arrays import NamedArrays, NamedTypes, Program, cast_arrays, promote_types
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.small_program import build_small_program
from opcheck.ir.graph import Graph
from opcheck.ir.iteration_limit import IterationLimitInterpreter
from opcheck.ir.promotion import PromotingInterpreter
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS

type InterpreterFactory = Callable[[Any], PromotingInterpreter]  # From a seed to an interpreter that perturbs values.

PERTURBATION_SEED = "perturbation seed"  # The name of the additional input of a perturbed program.
_MIN_ELEMENTS_TO_OPTIMIZE = 10**5  # For each point. Lower than for a native program, since this one runs more often.


def compile_promoted_program(
    graphs: Sequence[Graph],
    input_types: NamedTypes,
    output_names: Iterable[str],
    placement: DevicePlacement,
    stage: str,
    build_interpreter: InterpreterFactory | None = None,
) -> Program:
    """Return a program for the concatenated outputs of `graphs`, each of which takes a prefix of `input_types`.

    With `build_interpreter`, the program has one more input, `PERTURBATION_SEED`, which is passed to that function.
    """
    context = placement.reference_context
    may_use_numpy = not build_interpreter and not context.is_accelerator
    if may_use_numpy and (program := build_small_program(graphs, input_types, output_names, is_promoted=True)):
        return program
    promoted_types = promote_types(input_types)
    if build_interpreter:
        promoted_types |= {PERTURBATION_SEED: jax.ShapeDtypeStruct((), np.uint64)}
    is_perturbed = build_interpreter not in (None, IterationLimitInterpreter)  # It runs only before a finding.
    is_quick = is_perturbed or sum(graph.estimated_cost for graph in graphs) < _MIN_ELEMENTS_TO_OPTIMIZE

    positions: list[int] = []  # Of each result among the distinct ones. A rule usually repeats the forward's outputs.

    def compute_distinct_results(*arrays: Any) -> list[Any]:
        results = build_promoted_function(graphs, build_interpreter)(*arrays)
        distinct = {id(result): result for result in results}
        position_by_id = {result_id: position for position, result_id in enumerate(distinct)}
        positions[:] = [position_by_id[id(result)] for result in results]
        return list(distinct.values())

    def start_compile(chunk_rows: int) -> CompileTask:
        chunk_types = [jax.ShapeDtypeStruct((chunk_rows, *aval.shape), aval.dtype) for aval in promoted_types.values()]
        return context.start_compile(compute_distinct_results, chunk_types, is_quick=is_quick)

    chunk_rows = compute_chunk_rows(graphs, input_types, placement)
    uses_threads = benefits_from_threads(graphs, context, chunk_rows)
    executable = ChunkedExecutable(start_compile, chunk_rows, context if uses_threads else None)

    def evaluate_arrays(arrays: NamedArrays) -> NamedArrays:
        inputs = list(cast_arrays(arrays, promoted_types).values())
        with context.activate():
            results = executable.call_batch(inputs, stage)
        return frozendict(zip(output_names, (results[position] for position in positions)))

    return evaluate_arrays


def build_promoted_function(
    graphs: Sequence[Graph], build_interpreter: InterpreterFactory | None = None
) -> Callable[..., list[Any]]:
    """Return the vectorized JAX function that `compile_promoted_program` compiles."""

    def evaluate_point(*point: Any) -> list[Any]:
        # One interpreter serves all graphs, so that it evaluates the equations that they share once.
        interpreter = build_interpreter(point[-1]) if build_interpreter else PromotingInterpreter()
        results = []
        for graph in graphs:
            results += interpreter.evaluate_jaxpr(graph.jaxpr, *point[: len(graph.jaxpr.in_avals)])
        return results

    def evaluate_points(*arrays: Any) -> list[Any]:
        if len(arrays[0]) > 1:
            return jax.vmap(evaluate_point)(*arrays)
        # `vmap` turns a slice update into a scatter, which is slower to compile and to run.
        results = evaluate_point(*(lax.squeeze(array, [0]) for array in arrays))
        batched_results = {id(result): jnp.expand_dims(result, 0) for result in results}
        return [batched_results[id(result)] for result in results]

    return evaluate_points


def compute_chunk_rows(graphs: Sequence[Graph], input_types: NamedTypes, placement: DevicePlacement) -> int:
    """Return as many rows as fit on the device, but no more than one call supplies, since the rest would be padding."""
    input_size = sum(aval.size for aval in input_types.values())
    elements_per_point = sum(graph.estimated_cost for graph in graphs) + input_size
    rows_per_call = max(MAX_CHUNK_ELEMENTS // max(input_size, 1), 1)
    return min(placement.reference_context.compute_max_rows(elements_per_point), rows_per_call)
