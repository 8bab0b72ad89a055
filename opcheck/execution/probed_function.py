"""A derivative as the function that probes sample: from drawn parameters to outputs and directional derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from opcheck.execution.derivative import Derivative
from opcheck.execution.dispatch import list_padded_chunks, start_call
from opcheck.execution.named_arrays import Program
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.promoted_program import build_promoted_function, compute_chunk_rows
from opcheck.journal import track_stage
from opcheck.numerics.arrays import Arrays, allocate_aligned
from opcheck.numerics.directions import Directions
from opcheck.numerics.probes import (
    DirectionalProbes,
    ProbedFunction,
    ProbeEvaluation,
    compute_function_difference,
    step_inputs,
)

# The cost of a compile, as the number of elements that NumPy steps and reduces in the same time.
_COMPILE_COST = 2**21
_COMPILE_COST_PER_EQUATION = 2**16


def build_probed_function(
    instance: OpInstance, derivative: Derivative, program: Program | None = None
) -> ProbedFunction:
    """Return the function to probe for `derivative`. `program` replaces `derivative.program` if it is given."""
    # A lambda, so that nothing is compiled for an oracle that evaluates no probe.
    evaluate_arrays = program or (lambda arrays: derivative.program(arrays))
    if not derivative.is_promotable:
        evaluate_arrays = instance.guard_program(evaluate_arrays, derivative.result_types)

    def read_probes(parameters: Arrays, cotangents: Arrays, directions: Directions) -> ProbeEvaluation:
        inputs, directions = instance.via.map_probes(parameters, directions)
        results = evaluate_arrays(derivative.build_arguments(inputs, cotangents, directions))
        return derivative.read_probes(results, cotangents, directions)

    if instance.via.mapped_leaves:
        return ProbedFunction(read_probes, map_inputs=instance.via.map_probes)
    if derivative.is_promotable and not program and instance.placement.mesh is None:
        return instance.get_cached(derivative, lambda: DeviceProbedFunction(read_probes, derivative))
    return ProbedFunction(read_probes)


@dataclass
class DeviceProbedFunction(ProbedFunction):
    """Takes steps on the device: each batch of probes is transferred once, and two numbers return for each step.

    That needs a program of its own, which is compiled once the work done on the host would have paid for it.
    """

    derivative: Derivative
    _sampled_element_count: int = 0
    _max_probe_count: int = 0
    _sampler: _DeviceSampler | None = None

    def sample_steps(self, probes: DirectionalProbes, steps: np.ndarray) -> np.ndarray:
        self._sampled_element_count += steps.size * sum(array[:1].size for array in probes.inputs)
        self._max_probe_count = max(self._max_probe_count, len(probes))
        if not self._sampler and self._sampled_element_count >= self._estimate_compile_cost():
            self._sampler = _DeviceSampler(self.derivative, probes, self._max_probe_count)
        if not self._sampler or 2 * len(probes) < self._sampler.chunk_rows:  # Most of the chunk would be padding.
            return super().sample_steps(probes, steps)
        samples = self._sampler.sample_steps(probes, np.nan_to_num(steps))
        return np.where(np.isnan(steps), np.nan, samples)

    def _estimate_compile_cost(self) -> int:
        graph_size = sum(len(graph.equations) + len(graph.jaxpr.in_avals) for graph in self.derivative.graphs)
        return _COMPILE_COST + _COMPILE_COST_PER_EQUATION * graph_size


class _DeviceSampler:
    def __init__(self, derivative: Derivative, probes: DirectionalProbes, max_rows: int) -> None:
        rule = derivative.rule
        self._context = rule.placement.reference_context
        self._stage = rule.stage
        self.chunk_rows = min(compute_chunk_rows(derivative.graphs, rule.input_types, rule.placement), max_rows)

        def sample_step(
            steps: np.ndarray, inputs: Arrays, cotangents: Arrays, directions: Directions, initial_outputs: Arrays
        ) -> tuple[Any, Any]:
            arguments = derivative.build_arguments(step_inputs(inputs, directions, steps), cotangents, directions)
            values = build_promoted_function(derivative.graphs)(*arguments.values())
            results = frozendict(zip(derivative.result_types, values))
            difference = compute_function_difference(
                derivative.get_probed_outputs(results), initial_outputs, cotangents
            )
            return difference, derivative.compute_directional_derivative(results, cotangents, directions)

        def create_zero_chunk(array: np.ndarray) -> np.ndarray:
            return allocate_aligned((self.chunk_rows, *array.shape[1:]), array.dtype)

        # One program serves every input: an input that a probe does not move has a direction of zero.
        zero_directions = {index: create_zero_chunk(probes.inputs[index]) for index in derivative.input_indices}
        example = (np.zeros(1), probes.inputs, probes.cotangents, zero_directions, probes.origin.outputs)
        task = self._context.start_compile(sample_step, jax.tree.map(create_zero_chunk, example), is_quick=False)
        self._executable: Callable[..., Any] = task.executable
        with self._context.activate():
            self._zero_directions = jax.device_put(zero_directions)

    def sample_steps(self, probes: DirectionalProbes, steps: np.ndarray) -> np.ndarray:
        arrays = (probes.inputs, probes.cotangents, probes.directions, probes.origin.outputs)
        # Each dispatch and each wait has its own timeout.
        dispatch_step = track_stage(self._stage)(partial(start_call, self._executable))
        fetch_sample = track_stage(self._stage)(np.array)
        chunks = []
        with self._context.activate():
            for rows in list_padded_chunks(len(probes), self.chunk_rows):
                chunk = jax.device_put(jax.tree.map(itemgetter(rows), arrays))
                inputs, cotangents, directions, initial_outputs = chunk
                directions = self._zero_directions | directions
                pending_samples = [
                    dispatch_step(column, inputs, cotangents, directions, initial_outputs) for column in steps[rows].T
                ]
                chunks.append(np.stack(list(map(fetch_sample, pending_samples)), axis=-1))
        return np.concatenate(chunks, axis=1)[:, : len(probes)]
