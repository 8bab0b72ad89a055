"""Newton's method on the margins of comparisons, to find points at which several of them have given outcomes.

Gradients are finite differences, so the solver compiles nothing, and sees through `via` and `stop_gradient`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opcheck.generation.signature import Points
from opcheck.generation.values import round_within_bounds
from opcheck.numerics.arrays import Arrays, flatten_rows

type MarginFunction = Callable[[Arrays], np.ndarray]  # From parameters to `[row, comparison, element]`.

_MAX_ITERATIONS = 24  # At a double root, each iteration only halves the distance.
_MAX_DIRECTIONS = 32  # With more coordinates than this, each direction moves a random group of them.
_RELATIVE_STEP = 1e-6
_MIN_PROGRESS = 0.05  # The fraction of the distance that an iteration must remove.
# Multiples of the Newton step. 1 ends on the boundary, and the larger ones sample a region of any width behind it.
_STEP_MULTIPLES = np.array([1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1, *(1 + 2.0 ** np.arange(-20, 4))])
_SOLUTION_RANKS = (1, 3)  # Of the feasible steps, from the longest. These lie well inside the region.


@dataclass(frozen=True)
class Constraints:
    """In row `r`, each `signs[r, k] * margins[comparisons[r, k], elements[r]]` must be positive."""

    comparisons: np.ndarray
    signs: np.ndarray
    elements: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> Constraints:
        return Constraints(self.comparisons[rows], self.signs[rows], self.elements[rows])


class BranchSolver:
    """Moves the real floating parameters of `starts`, which it holds as one vector for each row."""

    def __init__(
        self, compute_margins: MarginFunction, starts: Points, constraints: Constraints, rng: np.random.Generator
    ) -> None:
        self._compute_margins = compute_margins
        self._starts = starts
        self._constraints = constraints
        self._rng = rng
        self._leaves = {index: starts.signature.leaves[index] for index in list_movable_indices(starts)}
        sizes = [leaf.size for leaf in self._leaves.values()]
        self._split_indices = np.cumsum(sizes)[:-1]
        self._scales = np.repeat([leaf.typical_scale for leaf in self._leaves.values()], sizes)
        self._centers = np.repeat([leaf.low / 2 + leaf.high / 2 for leaf in self._leaves.values()], sizes)

    def solve_points(self) -> Points:
        """Return up to two points for each start, which are within the bounds and meet its constraints."""
        rows = np.arange(len(self._starts))
        vectors = np.hstack([flatten_rows(self._starts.parameters[index]).astype(float) for index in self._leaves])
        step_sizes = np.full(len(rows), np.inf)
        solutions = self._starts[:0]
        for _ in range(_MAX_ITERATIONS):
            values, jacobians, basis = self._linearize_constraints(rows, vectors, step_sizes)
            norms = np.maximum(np.linalg.norm(jacobians, axis=2), np.finfo(float).tiny)
            steps = _compute_newton_steps(values / norms, jacobians / norms[..., None]) @ basis
            offsets = np.nan_to_num(steps[:, :, None] * _STEP_MULTIPLES[:, None]).reshape(len(rows), -1, len(basis.T))
            candidates = self._round_vectors(vectors[:, None] + offsets)
            candidate_values = self._evaluate_constraints(rows, candidates)

            is_feasible = (candidate_values > 0).all(axis=2)
            ranks = is_feasible[:, ::-1].cumsum(axis=1)[:, ::-1]
            solved, columns = np.nonzero(is_feasible & np.isin(ranks, _SOLUTION_RANKS))
            parameters = self._build_parameters(rows[solved], candidates[solved, columns])
            solutions += Points(solutions.signature, list(map(_cast_like, parameters, self._starts.parameters)))

            distances = _compute_distances(candidate_values / norms[:, None])
            has_progress = distances.min(axis=1) < (1 - _MIN_PROGRESS) * _compute_distances(values / norms)
            is_active = has_progress & ~is_feasible.any(axis=1)
            if not is_active.any():
                break
            best = candidates[np.arange(len(rows)), distances.argmin(axis=1)]
            rows, vectors, step_sizes = rows[is_active], best[is_active], np.abs(best - vectors).max(axis=1)[is_active]
        return solutions

    def _linearize_constraints(
        self, rows: np.ndarray, vectors: np.ndarray, step_sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the values `[row, k]`, their derivatives `[row, k, direction]`, and the directions of each row."""
        size = vectors.shape[1]
        groups = self._rng.permutation(size) % _MAX_DIRECTIONS
        is_member = groups == np.arange(min(size, _MAX_DIRECTIONS))[:, None]
        # Near zero, the difference step shrinks with the last Newton step, to resolve a threshold such as 1e-12.
        magnitudes = np.maximum(np.abs(vectors), np.minimum(self._scales, step_sizes[:, None]))
        if size <= _MAX_DIRECTIONS:
            weights = np.where(vectors > self._centers, -self._scales, self._scales)  # Away from the nearer bound.
        else:
            weights = np.where(vectors == 0, self._scales, -vectors)  # This can scale a whole array, as a norm needs.
        basis = is_member * weights[:, None]
        lengths = _RELATIVE_STEP * (is_member * (magnitudes / np.abs(weights))[:, None]).sum(2) / is_member.sum(1)
        probes = np.concatenate([vectors[:, None], vectors[:, None] + lengths[..., None] * basis], axis=1)
        values = self._evaluate_constraints(rows, probes)
        slopes = np.nan_to_num((values[:, 1:] - values[:, :1]) / lengths[..., None], posinf=0, neginf=0)
        return values[:, 0], slopes.transpose(0, 2, 1), basis

    def _evaluate_constraints(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Map `[row, trial, coordinate]` to `[row, trial, k]`."""
        row_count, trial_count, size = vectors.shape
        rows = np.repeat(rows, trial_count)
        margins = self._compute_margins(self._build_parameters(rows, vectors.reshape(-1, size)))
        constraints = self._constraints[rows]
        values = margins[np.arange(len(rows))[:, None], constraints.comparisons, constraints.elements[:, None]]
        return (constraints.signs * values).reshape(row_count, trial_count, -1)

    def _round_vectors(self, vectors: np.ndarray) -> np.ndarray:
        parts = np.split(vectors, self._split_indices, axis=-1)
        rounded = [round_within_bounds(part, leaf).astype(float) for part, leaf in zip(parts, self._leaves.values())]
        return np.concatenate(rounded, axis=-1)

    def _build_parameters(self, rows: np.ndarray, vectors: np.ndarray) -> Arrays:
        parameters = self._starts[rows].parameters
        for (index, leaf), part in zip(self._leaves.items(), np.split(vectors, self._split_indices, axis=1)):
            parameters[index] = part.reshape(len(rows), *leaf.shape)
        return parameters


def list_movable_indices(points: Points) -> list[int]:
    leaves = enumerate(points.signature.leaves)
    return [index for index, leaf in leaves if leaf.is_floating and leaf.dtype.kind != "c" and leaf.size]


def _compute_newton_steps(values: np.ndarray, jacobians: np.ndarray) -> np.ndarray:
    """Return two steps `[row, 2, direction]` that bring the violated constraints to zero.

    The first keeps the other constraints constant, and the second ignores them, as the ends of an interval require.
    """
    residuals = np.nan_to_num(np.maximum(-values, 0), posinf=0)[..., None]
    systems = (jacobians, jacobians * (values <= 0)[..., None])
    return np.stack([(np.linalg.pinv(system, rcond=1e-4) @ residuals)[..., 0] for system in systems], axis=1)


def _compute_distances(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.maximum(-values, 0).sum(axis=-1), nan=np.inf, posinf=np.inf)


def _cast_like(array: np.ndarray, template: np.ndarray) -> np.ndarray:
    return array.astype(template.dtype)
