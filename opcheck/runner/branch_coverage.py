"""Which outcomes of an op's comparisons its points have reached, over all signatures."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from opcheck import wording
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.point_program import compile_point_program
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BranchCoverage
from opcheck.ir import compat
from opcheck.ir.comparisons import Comparison, ComparisonAnalysis, Location, has_floating_comparison
from opcheck.ir.graph import Graph, disable_trace_cache
from opcheck.journal import UserCodeError
from opcheck.runner.branch_points import MARGINS, BranchSearch
from opcheck.runner.cost import list_graphs
from opcheck.runner.sampling import ValidPoints

# Whether an outcome is reachable may depend on shapes, but each attempt costs a compile.
_MAX_ATTEMPTS_PER_GRAPH = 2


@dataclass
class _GraphState:
    comparisons: list[Comparison]
    attempt_count: int = 0


class BranchTracker:
    def __init__(self) -> None:
        self._outcomes: dict[Comparison, set[bool]] = {}
        self._unmeasured_locations: set[Location] = set()
        self._graph_states: dict[Hashable, _GraphState] = {}

    def solve_points(self, instance: OpInstance, drawn: ValidPoints, rng: np.random.Generator) -> ValidPoints | None:
        """Record the outcomes at `drawn`, and return more points for the outcomes that are rare among them."""
        if not (search := self._start_search(instance, drawn, is_example=False)):
            return None
        solved = search.solve_points(rng)
        self._record_outcomes(search)
        return solved

    def measure_points(self, instance: OpInstance, given: ValidPoints) -> None:
        """Record the outcomes at points that the user gave. Without declared bounds, no other point is known valid."""
        if search := self._start_search(instance, given, is_example=True):
            self._record_outcomes(search)

    def summarize_coverage(self) -> BranchCoverage | None:
        """Return None if no graph was examined."""
        if not self._graph_states:
            return None
        missed = (comparison.location for comparison, outcomes in self._outcomes.items() if len(outcomes) < 2)
        covered_count = sum(map(len, self._outcomes.values()))
        unmeasured = _format_locations(self._unmeasured_locations)
        return BranchCoverage(covered_count, 2 * len(self._outcomes), _format_locations(missed), unmeasured)

    def _start_search(self, instance: OpInstance, points: ValidPoints, is_example: bool) -> BranchSearch | None:
        """Return None, and compile nothing, if the comparisons of this graph are covered or it has none."""
        if not (graphs := list_graphs(instance)):
            return None
        key = (instance.signature.variant, *(graph.arithmetic_primitives for graph in graphs))
        if state := self._graph_states.get(key):
            is_covered = all(len(self._outcomes[comparison]) == 2 for comparison in state.comparisons)
            if is_covered or (state.attempt_count >= _MAX_ATTEMPTS_PER_GRAPH and not is_example):
                return None
        analysis = _analyze_graphs(instance)
        state = self._graph_states.setdefault(key, _GraphState(analysis.comparisons))
        state.attempt_count += 1
        self._unmeasured_locations |= analysis.unmeasured_locations
        for comparison in analysis.comparisons:
            self._outcomes.setdefault(comparison, set())
        if not analysis.comparisons:
            return None
        program = compile_point_program(
            lambda *point: [analysis.compute_margins(*point)], [MARGINS], instance.forward, graphs
        )
        cost = sum(graph.estimated_cost for graph in graphs)
        return BranchSearch(instance, analysis.comparisons, program, points, cost)

    def _record_outcomes(self, search: BranchSearch) -> None:
        for comparison, margins in zip(search.comparisons, search.margins.swapaxes(0, 1)):
            self._outcomes[comparison].update(np.unique(margins[~np.isnan(margins)] > 0).tolist())


def _analyze_graphs(instance: OpInstance) -> ComparisonAnalysis:
    input_count = len(instance.signature.leaves)
    graphs = [graph for graph in list_graphs(instance) if has_floating_comparison(graph.equations)]
    if graphs and compat.LOSES_RULE_SOURCE_LINES:
        with compat.keep_rule_source_lines(), disable_trace_cache(), suppress(UserCodeError):
            graphs = [graph for graph in _retrace_graphs(instance) if has_floating_comparison(graph.equations)]
    return ComparisonAnalysis([graph.jaxpr for graph in graphs], input_count)


def _retrace_graphs(instance: OpInstance) -> list[Graph]:
    evaluators = instance.build_evaluators()
    return [evaluator.retrace_function().graph for evaluator in evaluators if isinstance(evaluator, TracedEvaluator)]


def _format_locations(locations: Iterable[Location]) -> list[str]:
    return [wording.format_source_location(*location) for location in sorted(set(locations))]
