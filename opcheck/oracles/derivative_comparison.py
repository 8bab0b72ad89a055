"""Comparing a rule with an oracle along probes that each move one input, at first or second order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, combinations

import numpy as np

from opcheck.execution.derivative import Derivative
from opcheck.numerics.arrays import flatten_rows
from opcheck.numerics.directions import (
    Directions,
    draw_ascent_direction,
    draw_dense_direction,
    draw_sparse_direction,
    draw_tied_directions,
)
from opcheck.numerics.probes import MAX_CHUNK_ELEMENTS, DirectionalProbes
from opcheck.oracles.joint_screening import MANY_INPUTS
from opcheck.oracles.noise_estimation import Noise, estimate_noise, get_rounding_noise
from opcheck.oracles.oracle import Oracle, ProbeResults, ProbeStatus
from opcheck.oracles.problem import DerivativeProblem
from opcheck.oracles.selection import build_finite_difference_oracle, build_trusted_oracle

_INPUTS_PER_POINT = 4  # With more inputs than this, each is probed at a subset of the points.
_MIN_ROWS_PER_INPUT = 8
_MAX_GROUP_ROWS = 256  # Each input of a group needs zero directions on the probes of the others.
_MAX_TIED_INPUTS = 4  # The number of pairs grows quadratically.


@dataclass(frozen=True)
class InputComparison:
    """The verdicts on the probes of one input."""

    input_index: int
    rows: np.ndarray  # The row of the batch from which each probe starts.
    probes: DirectionalProbes
    verdicts: ProbeResults


class DerivativeComparison:
    def __init__(self, problem: DerivativeProblem, trusted: Derivative | None = None, oracle_name: str = "measured"):
        """The oracle is the derivative `trusted` if it is given, and otherwise finite differences."""
        self.problem = problem
        self.trusted = trusted
        self.oracle_name = oracle_name
        self._results: dict[int, InputComparison] = {}

    @cached_property
    def noise(self) -> Noise:
        return estimate_noise(self.problem)

    @property
    def is_noise_assumed(self) -> bool:
        """Whether probes are first compared as if rounding were the only noise.

        Measuring noise takes hundreds of calls, and can only loosen a comparison. So for foreign code it is measured
        where a probe disagrees without it, and once for each graph, since the stated resolution depends on it.
        """
        has_foreign_code = self.problem.derivative.function.capabilities.has_foreign_code
        is_measured = self.problem.evaluation.batch.has_new_graph or "noise" in vars(self)
        return has_foreign_code and not self.trusted and not is_measured

    @cached_property
    def oracle(self) -> Oracle:
        if self.trusted:
            return build_trusted_oracle(self.problem, self.trusted)
        return build_finite_difference_oracle(self.problem, self.noise)

    def compare_inputs(self) -> Iterator[InputComparison]:
        if not self.problem.row_mask.any():
            return
        for group in batched(self.problem.derivative.input_indices, self._get_group_size()):
            if pending_indices := [index for index in group if index not in self._results]:
                self._compare_group(pending_indices)
            yield from map(self.compare_input, group)

    def compare_input(self, input_index: int) -> InputComparison:
        if input_index not in self._results:
            self._compare_group([input_index])
        return self._results[input_index]

    def compare_ties(self) -> Iterator[InputComparison]:
        """Move two inputs together where they are equal. Even at a kink, their gradients must add up correctly."""
        problem, evaluation = self.problem, self.problem.evaluation
        if self.trusted or evaluation.has_large_inputs:
            return
        indices = [i for i in problem.derivative.input_indices if not evaluation.signature.leaves[i].via]
        for i, j in combinations(indices[:_MAX_TIED_INPUTS], 2):
            first, second = problem.parameters[i], problem.parameters[j]
            if first.shape != second.shape or first.dtype != second.dtype:
                continue
            directions = draw_tied_directions(
                evaluation.batch.create_rng(f"ties {i}"), {i: first, j: second}, problem.input_ranges
            )
            rows = np.flatnonzero(problem.row_mask & flatten_rows(directions[i]).any(axis=1))
            if len(rows):
                magnitude = max(self._get_gradient_scale(i), self._get_gradient_scale(j))
                yield self.compare_directions(rows, {index: directions[index][rows] for index in (i, j)}, magnitude)

    def compare_directions(
        self, rows: np.ndarray, directions: Directions, gradient_magnitude: float
    ) -> InputComparison:
        probes = self.problem.build_probes(rows, directions, gradient_magnitude)
        return InputComparison(min(directions), rows, probes, self._check_probes(probes))

    def _check_probes(self, probes: DirectionalProbes) -> ProbeResults:
        if self.is_noise_assumed:
            strict_oracle = build_finite_difference_oracle(self.problem, get_rounding_noise(self.problem))
            results, _ = strict_oracle.screen_probes(probes)
            if (results.status == ProbeStatus.AGREES).all():
                return results
        return self.oracle.check_probes(probes)

    def _get_group_size(self) -> int:
        derivative = self.problem.derivative
        if len(derivative.input_indices) < MANY_INPUTS:
            return 1
        max_probe_count = MAX_CHUNK_ELEMENTS // self.problem.evaluation.signature.size
        rows_per_input = min(int(self.problem.row_mask.sum()), _MIN_ROWS_PER_INPUT)
        max_group_size = _MAX_GROUP_ROWS // rows_per_input
        return min(max(max_probe_count // (2 * rows_per_input), 1), max_group_size)

    def _compare_group(self, input_indices: list[int]) -> None:
        """Compare several inputs in the same calls. Each probe still moves one input, and uses that input's scale."""
        rows, directions, spans = {}, {}, {}
        probe_count = 0
        for index in input_indices:
            rows[index], directions[index] = self._draw_directions(index)
            spans[index] = slice(probe_count, probe_count + len(rows[index]))
            probe_count += len(rows[index])
        padded_directions = {i: _pad_directions(directions[i], spans[i], probe_count) for i in input_indices}
        probes = self.problem.build_probes(np.concatenate(list(rows.values())), padded_directions)

        for index, span in spans.items():
            probes.gradient_magnitude[span] = self._get_gradient_scale(index)

        verdicts = self._check_probes(probes)
        for index, span in spans.items():
            # The oracle stops at the first mismatch. An input that it left unresolved is compared again, alone.
            if len(input_indices) == 1 or verdicts[span].is_final:
                own_probes = replace(probes, directions={index: probes.directions[index]}, known_origin=probes.origin)
                self._results[index] = InputComparison(index, rows[index], own_probes[span], verdicts[span])

    def _draw_directions(self, input_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows at which to probe an input, and a direction for each: dense, sparse, then ascending."""
        problem = self.problem
        rng = problem.evaluation.batch.create_rng(f"probes {problem.order} {input_index}")
        parameter, bounds = problem.parameters[input_index], problem.input_ranges[input_index]
        input_count = len(problem.input_ranges)
        position = problem.derivative.input_indices.index(input_index)

        rows = np.flatnonzero(problem.row_mask)
        stride = min(math.ceil(input_count / _INPUTS_PER_POINT), max(len(rows) // _MIN_ROWS_PER_INPUT, 1))
        dense_rows = rows[position % stride :: stride]
        dense_directions = draw_dense_direction(rng, parameter[dense_rows], bounds)
        sparse_rows = dense_rows[position % 2 :: 2] if input_count > 1 else dense_rows
        groups = [(dense_rows, dense_directions)]
        if len(sparse_rows) and not problem.evaluation.has_large_inputs:
            groups.append((sparse_rows, draw_sparse_direction(rng, parameter[sparse_rows], bounds)))
        if problem.results and problem.is_calibrating and not problem.evaluation.op.tolerance:
            gradient = problem.derivative.get_gradient(problem.results, input_index)[rows[:1]]
            groups.append((rows[:1], draw_ascent_direction(rng, parameter[rows[:1]], gradient, bounds)))
        all_rows, directions = zip(*groups)
        return np.concatenate(all_rows), np.concatenate(directions) if len(groups) > 1 else dense_directions

    def _get_gradient_scale(self, input_index: int) -> float:
        problem = self.problem
        return problem.gradient_magnitudes[input_index] if self.trusted else problem.get_gradient_scale(input_index)


def _pad_directions(directions: np.ndarray, span: slice, probe_count: int) -> np.ndarray:
    """Return directions for `probe_count` probes, which are zero outside `span`."""
    if len(directions) == probe_count:
        return directions
    return np.pad(directions, [(span.start, probe_count - span.stop), *[(0, 0)] * (directions.ndim - 1)])
