"""Choosing the outcomes of comparisons that too few points have, and solving for more points with them."""

from collections.abc import Iterable, Iterator
from itertools import batched, combinations, islice, product

import numpy as np

from opcheck.execution.named_arrays import Program
from opcheck.execution.op_instance import OpInstance
from opcheck.generation.signature import IndexedPoints, Points
from opcheck.generation.values import ORDINARY_CASE
from opcheck.ir.comparisons import SAMPLED_ELEMENT_COUNT, Comparison
from opcheck.numerics.arrays import Arrays, find_finite_rows, flatten_rows
from opcheck.runner.branch_solver import BranchSolver, Constraints, list_movable_indices
from opcheck.runner.sampling import ValidPoints

type Goal = frozenset[tuple[int, int]]  # Each item is the index of a comparison, and the sign of its margin.

MARGINS = "margins"  # The name of the result of a margin program.
# Similar margins count once: the points may all lie near zero, where the wrong term of a series vanishes.
_MIN_DISTINCT_MARGINS = 3
_MARGIN_BINS_PER_OCTAVE = 2
_STARTS_PER_GOAL = 4
_ASSUME_START_FACTOR = 4  # `assume` is opaque to the solver, so it can only reject solutions.
_MAX_GOALS_PER_ROUND = 96
_MAX_PAIR_DISTANCE = 8  # In program order. Comparisons that guard the same branch are close together.
_MAX_GOAL_SIZE = 8
_UNION_ROUND_COUNT = 2  # Each doubles the number of comparisons in a goal.
_EVALUATIONS_PER_START = 100  # In one iteration of the solver.
_MAX_ITERATION_ELEMENTS = 2**22  # Bounds the memory of one solver.
_MAX_OPERATIONS = 2**29  # For the first iteration of all solvers together. Most starts end within a few iterations.


class BranchSearch:
    """Solves for points of one signature. Each solution is also a start for the later goals."""

    def __init__(
        self, instance: OpInstance, comparisons: list[Comparison], program: Program, drawn: ValidPoints, cost: int
    ) -> None:
        """`program` computes `MARGINS` for `comparisons`, in about `cost` operations for each point."""
        self._instance = instance
        self.comparisons = comparisons
        self._program = program
        self._points: Points = drawn.points.drop_indices()
        self._drawn_count = len(drawn)
        self.margins = program(drawn.arguments)[MARGINS]  # Of the drawn points, and then of the solved ones.
        elements_per_point = instance.signature.size + len(comparisons) * SAMPLED_ELEMENT_COUNT
        self._max_solver_rows = _MAX_ITERATION_ELEMENTS // (_EVALUATIONS_PER_START * elements_per_point)
        self._remaining_starts = _MAX_OPERATIONS // (_EVALUATIONS_PER_START * (cost + 16 * elements_per_point))

    def solve_points(self, rng: np.random.Generator) -> ValidPoints | None:
        """Solve for each outcome, then for pairs of outcomes, and then for unions of the goals that were rare."""
        if not (list_movable_indices(self._points) and self._max_solver_rows):
            return None
        outcomes = [frozenset([item]) for item in product(range(len(self.comparisons)), (1, -1))]
        rare_goals = self._solve_goals(outcomes, rng)
        # The outcomes are repeated, since a comparison inside a `cond` may have been reached only now.
        rare_goals += self._solve_goals([*outcomes, *self._generate_pairs()], rng)
        for _ in range(_UNION_ROUND_COUNT):
            rare_goals = self._solve_goals(_generate_unions(rare_goals), rng)
        solved = self._points[self._drawn_count :]
        if not len(solved):
            return None
        points = IndexedPoints(solved.signature, solved.parameters, np.full(len(solved), ORDINARY_CASE))
        return ValidPoints(points, self._instance.via.compute_arguments(solved.parameters))

    def _generate_pairs(self) -> Iterator[Goal]:
        """Nested `where`s and `&` make a narrow branch from two comparisons that each have common outcomes."""
        count = len(self.comparisons)
        for distance in range(1, _MAX_PAIR_DISTANCE + 1):
            for index, first_sign, second_sign in product(range(count - distance), (1, -1), (1, -1)):
                yield frozenset([(index, first_sign), (index + distance, second_sign)])

    def _solve_goals(self, goals: Iterable[Goal], rng: np.random.Generator) -> list[Goal]:
        """Add points for each of `goals` that too few points meet. Return those that more points meet now."""
        rare_goals = list(islice(filter(self._is_rare, goals), _MAX_GOALS_PER_ROUND))
        starts = [(goal, *start) for goal in rare_goals for start in self._select_starts(goal, rng)]
        starts = starts[: self._remaining_starts]
        self._remaining_starts -= len(starts)
        previous_count = len(self._points)
        for chunk in batched(starts, self._max_solver_rows):
            chunk_goals, rows, elements = zip(*chunk)
            # The goals are padded to one size by repeating their items.
            items = np.array([np.resize(sorted(goal), (max(map(len, chunk_goals)), 2)) for goal in chunk_goals])
            constraints = Constraints(items[..., 0], items[..., 1], np.array(elements))
            solver = BranchSolver(self._compute_margins, self._points[np.array(rows)], constraints, rng)
            self._add_points(solver.solve_points())
        return [goal for goal in rare_goals if (self._read_margins(goal)[previous_count:] > 0).all(axis=1).any()]

    def _read_margins(self, goal: Goal) -> np.ndarray:
        """Return `[row, item, element]`, which is positive where an item of `goal` holds."""
        indices, signs = np.array(sorted(goal)).T
        return self.margins[:, indices] * signs[:, None]

    def _find_rare_elements(self, goal: Goal) -> np.ndarray:
        """Elements are counted separately, since each may have its own threshold, as in a table."""
        depths = np.fmax(self._read_margins(goal).min(axis=1), 0)
        bins = np.sort(np.floor(_MARGIN_BINS_PER_OCTAVE * np.log2(depths)), axis=0)  # -inf where `goal` is not met.
        distinct_counts = (np.diff(bins, axis=0, prepend=-np.inf) > 0).sum(axis=0)
        has_equality = any(self.comparisons[index].is_equality and sign > 0 for index, sign in goal)
        return np.flatnonzero(distinct_counts < (1 if has_equality else _MIN_DISTINCT_MARGINS))

    def _is_rare(self, goal: Goal) -> bool:
        return len(self._find_rare_elements(goal)) > 0

    def _select_starts(self, goal: Goal, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Return rows and elements at which few items of `goal` are violated, but at least one."""
        margins = self._read_margins(goal)
        violation_counts = (margins < 0).sum(axis=1)
        is_usable = np.isfinite(margins).all(axis=1) & (violation_counts > 0) & self._find_bounded_rows()[:, None]
        costs = np.where(is_usable, violation_counts + rng.random(is_usable.shape), np.inf)
        elements = self._find_rare_elements(goal)
        hit_counts = (violation_counts[:, elements] == 0).sum(axis=0)
        elements = elements[np.argsort(hit_counts + rng.random(len(elements)))]
        start_count = _STARTS_PER_GOAL * (_ASSUME_START_FACTOR if self._instance.op.assume else 1)
        starts = []
        for element in np.resize(elements, start_count):
            if np.isfinite(costs[row := costs[:, element].argmin(), element]):
                starts.append((int(row), int(element)))
                costs[row] = np.inf
        return starts

    def _find_bounded_rows(self) -> np.ndarray:
        """Exclude the points with an infinite or NaN value of `also=`."""
        parameters = [self._points.parameters[index] for index in list_movable_indices(self._points)]
        return find_finite_rows(parameters, len(self._points))

    def _compute_margins(self, parameters: Arrays) -> np.ndarray:
        arguments, _ = self._instance.via.map_probes(parameters, {})
        return self._program(frozendict(zip(self._instance.signature.names, arguments)))[MARGINS]

    def _add_points(self, points: Points) -> None:
        if not len(points):
            return
        row_bytes = np.hstack([np.ascontiguousarray(flatten_rows(array)).view(np.uint8) for array in points.parameters])
        distinct_rows = list({row.tobytes(): index for index, row in enumerate(row_bytes)}.values())
        points, arguments = self._instance.filter_valid_points(points[distinct_rows])
        if len(points):
            self._points += points
            self.margins = np.concatenate([self.margins, self._program(arguments)[MARGINS]])


def _generate_unions(goals: list[Goal]) -> Iterator[Goal]:
    unions = dict.fromkeys(first | second for first, second in combinations(goals, 2))
    for union in sorted(unions, key=len):
        is_consistent = len({index for index, _ in union}) == len(union)
        if is_consistent and len(union) <= _MAX_GOAL_SIZE and union not in goals:
            yield union
