"""Programs for graphs so small that compiling them would take longer than running them in NumPy."""

from collections.abc import Iterable, Sequence

import numpy as np

from opcheck.execution.named_arrays import NamedArrays, NamedTypes, Program, cast_arrays, count_rows, promote_types
from opcheck.ir.graph import Graph
from opcheck.ir.numpy_program import build_numpy_program
from opcheck.numerics.arrays import take_rows
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS

_MAX_COST = 2**16  # Of one point. The few thousand evaluations of a signature then cost about one compile.


def build_small_program(
    graphs: Sequence[Graph], input_types: NamedTypes, output_names: Iterable[str], *, is_promoted: bool
) -> Program | None:
    cost = sum(graph.estimated_cost for graph in graphs)
    if cost > _MAX_COST or not (program := build_numpy_program(graphs, is_promoted)):
        return None
    types = promote_types(input_types) if is_promoted else input_types
    chunk_rows = MAX_CHUNK_ELEMENTS // max(cost, 1)

    def evaluate_arrays(arrays: NamedArrays) -> NamedArrays:
        inputs = cast_arrays(arrays, types).values()
        starts = range(0, count_rows(arrays), chunk_rows)
        chunks = [program.evaluate_batch(*take_rows(inputs, slice(start, start + chunk_rows))) for start in starts]
        return frozendict(zip(output_names, map(np.concatenate, zip(*chunks))))

    return evaluate_arrays
