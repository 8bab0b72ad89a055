"""The property of the values that causes a failure, found by experiment.

A property is reported if every known failing point has it, and if imposing it makes passing random points fail.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from opcheck.checks.result import Counterexample
from opcheck.diagnostics.fresh_points import draw_ordinary_points
from opcheck.diagnostics.rerun import SINGLE_POINT_REPEATS, CheckRerunner, Outcome
from opcheck.diagnostics.shrinking import get_point
from opcheck.generation.signature import Leaf, Points, Signature
from opcheck.generation.values import is_allowed

type ArraysByName = dict[str, np.ndarray]  # The arrays of one point.

_BASELINE_COUNT = 3  # The passing points on which a property is imposed.
_MAX_BASELINE_DRAWS = 6
_MAX_LEAVES = 8  # A model can have thousands.
_BISECTION_COUNT = 12  # Gives a threshold about three significant digits.
_NEIGHBOR_DISTANCE = 2.0**-6  # Relative. It survives rounding to bfloat16.


@dataclass(frozen=True)
class _Property:
    text: str
    is_true: Callable[[ArraysByName], object]
    impose: Callable[[ArraysByName], None]  # In place.


def find_passing_points(rerunner: CheckRerunner, signature: Signature) -> list[Points]:
    """Return up to `_BASELINE_COUNT` ordinary points at which the check passes."""
    if not rerunner.is_affordable(signature):
        return []
    rng = rerunner.original.evaluation.batch.create_rng("baseline")
    passing_points: list[Points] = []
    for draw_index in range(_MAX_BASELINE_DRAWS):
        point = draw_ordinary_points(signature, rng, 1)
        if rerunner.run_points(point, SINGLE_POINT_REPEATS).outcome is Outcome.PASSED:
            passing_points.append(point)
        if len(passing_points) == _BASELINE_COUNT or (draw_index == _BASELINE_COUNT and not passing_points):
            break
    return passing_points


def find_value_condition(
    rerunner: CheckRerunner, history: Sequence[Counterexample], passing_points: Sequence[Points]
) -> str | None:
    if len(passing_points) < _BASELINE_COUNT:
        return None
    return next(_Experiment(rerunner, history, passing_points).list_conditions(), None)


class _Experiment:
    def __init__(
        self, rerunner: CheckRerunner, history: Sequence[Counterexample], passing_points: Sequence[Points]
    ) -> None:
        self._rerunner = rerunner
        self._passing_points = passing_points
        self._failing_points = [_get_arrays(get_point(failure)) for failure in history]
        self._leaves = [
            leaf
            for leaf in passing_points[0].signature.leaves
            if leaf.size and not (leaf.via or leaf.key_impl)
            if all(leaf.name in point and point[leaf.name].size for point in self._failing_points)
        ][:_MAX_LEAVES]

    def list_conditions(self) -> Iterator[str]:
        """Yield the weaker conditions first: a row of zeros also has a zero element, and two equal ones."""
        for leaf in self._leaves:
            yield from self._list_element_conditions(leaf)
        properties = [*_list_structure_properties(leaf) for leaf in self._leaves]
        properties += [*_list_pair_properties(first, second) for first, second in combinations(self._leaves, 2)]
        for candidate in properties:
            if all(map(candidate.is_true, self._failing_points)) and self._is_always_failing(candidate.impose):
                yield candidate.text

    def _list_element_conditions(self, leaf: Leaf) -> Iterator[str]:
        if leaf.dtype.kind in "cb":
            return
        subject = f"an element of {leaf.name}" if leaf.shape else leaf.name
        arrays = [point[leaf.name].astype(float) for point in self._failing_points]
        for value in islice(_list_common_values(arrays), 3):
            if self._is_failing_at(leaf, value) and self._is_isolated(leaf, value):
                yield f"{subject} is {value + 0:g}"  # Adding 0 turns -0 into 0.
        # Every failing point has an element at or beyond each of these two.
        for relation, value in (("above", min(map(np.max, arrays))), ("below", max(map(np.min, arrays)))):
            if (threshold := self._find_threshold(leaf, value, is_upper=relation == "above")) is not None:
                yield f"{subject} is {relation} about {threshold:.3g}"

    def _is_isolated(self, leaf: Leaf, value: float) -> bool:
        if not np.isfinite(value):
            return True
        distance = _NEIGHBOR_DISTANCE * max(abs(value), leaf.typical_scale) if leaf.is_floating else 1
        neighbors = [value - distance, value + distance]
        return not any(self._is_failing_at(leaf, neighbor) for neighbor in neighbors)

    def _find_threshold(self, leaf: Leaf, failing_value: float, is_upper: bool) -> float | None:
        """Bisect between `failing_value` and the passing points, if the failure extends to the leaf's bound."""
        passing_values = np.array([_get_arrays(point)[leaf.name] for point in self._passing_points], float)
        passing_value = passing_values.max() if is_upper else passing_values.min()
        bound = leaf.high if is_upper else leaf.low
        is_beyond = failing_value > passing_value if is_upper else failing_value < passing_value
        if not (is_beyond and leaf.is_floating and np.isfinite(failing_value)):
            return None
        if not all(self._is_failing_at(leaf, value) for value in (failing_value, (failing_value + bound) / 2)):
            return None
        for _ in range(_BISECTION_COUNT):
            middle = (failing_value + passing_value) / 2
            outcome = self._run_imposed(self._passing_points[0], _set_element(leaf, middle))
            if outcome is Outcome.REPRODUCED:
                failing_value = middle
            elif outcome is Outcome.PASSED:
                passing_value = middle
            else:
                return None
        is_near_zero = abs(failing_value) < 2 * abs(failing_value - passing_value)
        return 0.0 if is_near_zero else failing_value

    def _is_failing_at(self, leaf: Leaf, value: float) -> bool:
        return self._is_always_failing(_set_element(leaf, value))

    def _is_always_failing(self, impose: Callable[[ArraysByName], None]) -> bool:
        return all(self._run_imposed(point, impose) is Outcome.REPRODUCED for point in self._passing_points)

    def _run_imposed(self, point: Points, impose: Callable[[ArraysByName], None]) -> Outcome:
        modified = Points(point.signature, [array.copy() for array in point.parameters])
        arrays = _get_arrays(modified)
        impose(arrays)
        if not all(is_allowed(arrays[leaf.name], leaf).all() for leaf in self._leaves):
            return Outcome.REJECTED
        return self._rerunner.run_points(modified, SINGLE_POINT_REPEATS).outcome


def _get_arrays(point: Points) -> ArraysByName:
    """Return views of the first point."""
    return {name: array[0, ...] for name, array in zip(point.signature.names, point.parameters)}


def _list_common_values(arrays: Sequence[np.ndarray]) -> list[float]:
    """Return the values that occur in each of `arrays`, the most frequent in the first array first."""
    values, counts = np.unique(arrays[0], return_counts=True)
    is_common = np.all([np.isin(values, array) for array in arrays], axis=0)
    return values[is_common][np.argsort(-counts[is_common], kind="stable")].tolist()


def _set_element(leaf: Leaf, value: float) -> Callable[[ArraysByName], None]:
    return lambda arrays: np.put(arrays[leaf.name], 0, np.array(value).astype(leaf.dtype))


def _list_structure_properties(leaf: Leaf) -> Iterator[_Property]:
    """A row is a vector along the last axis, and a column one along the axis before it."""
    name, zero = leaf.name, "false" if leaf.dtype.kind == "b" else "zero"

    def build_property(text: str, axis: int, is_true: Callable, impose: Callable) -> _Property:
        """`is_true` takes a matrix that has the vectors along `axis` as its rows. `impose` takes the first vector."""

        def get_vectors(arrays: ArraysByName) -> np.ndarray:
            return np.moveaxis(np.array(arrays[name], copy=None, ndmin=2), axis, -1)

        def is_true_at_point(arrays: ArraysByName) -> object:
            vectors = get_vectors(arrays)
            return is_true(vectors.reshape(-1, vectors.shape[-1]))

        def impose_on_point(arrays: ArraysByName) -> None:
            vectors = get_vectors(arrays)
            impose(vectors[(0,) * (vectors.ndim - 1)])

        return _Property(text, is_true_at_point, impose_on_point)

    if leaf.size < 2:
        return
    row = f"a row of {name}" if len(leaf.shape) > 1 else name
    if leaf.shape[-1] > 1 and leaf.dtype.kind not in "cb":
        yield build_property(f"{row} has two equal elements", -1, _has_tie, lambda row: _tie_elements(row, 0))
        yield build_property(f"{row} has a tie for its maximum", -1, _has_max_tie, lambda row: _tie_elements(row, -2))
        yield build_property(f"{row} is constant", -1, _has_constant_row, lambda row: row.fill(row[0]))
    yield build_property(f"{row} is all {zero}", -1, _has_zero_row, lambda row: row.fill(0))
    if len(leaf.shape) > 1:
        yield build_property(f"a column of {name} is constant", -2, _has_constant_row, lambda row: row.fill(row[0]))
        yield build_property(f"a column of {name} is all {zero}", -2, _has_zero_row, lambda row: row.fill(0))
        yield _Property(
            f"two rows of {name} are equal",
            lambda arrays: _has_equal_rows(arrays[name]),
            lambda arrays: np.copyto(arrays[name][..., -1, :], arrays[name][..., 0, :]),
        )
        yield _Property(f"{name} is all {zero}", lambda arrays: not arrays[name].any(), lambda a: a[name].fill(0))


def _list_pair_properties(first_leaf: Leaf, second_leaf: Leaf) -> Iterator[_Property]:
    first, second = first_leaf.name, second_leaf.name

    def have_equal_element(arrays: ArraysByName) -> object:
        return arrays[first].shape == arrays[second].shape and (arrays[first] == arrays[second]).any()

    def zero_both(arrays: ArraysByName) -> None:
        arrays[first].fill(0)
        arrays[second].fill(0)

    if (first_leaf.shape, first_leaf.dtype) == (second_leaf.shape, second_leaf.dtype):
        yield _Property(
            f"{first} and {second} are equal at some index",
            have_equal_element,
            lambda arrays: np.put(arrays[second], 0, arrays[first].flat[0]),
        )
        yield _Property(
            f"{first} equals {second}",
            lambda arrays: np.array_equal(arrays[first], arrays[second]),
            lambda arrays: np.copyto(arrays[second], arrays[first]),
        )
    yield _Property(
        f"{first} and {second} are all zero",
        lambda arrays: not (arrays[first].any() or arrays[second].any()),
        zero_both,
    )


def _tie_elements(row: np.ndarray, rank: int) -> None:
    """Raise the element that has `rank` in ascending order to the value of the next."""
    order = np.argsort(row.astype(float))
    row[order[rank]] = row[order[rank + 1]]


def _has_tie(rows: np.ndarray) -> object:
    return (np.diff(np.sort(rows.astype(float))) == 0).any()


def _has_max_tie(rows: np.ndarray) -> object:
    return ((rows == rows.max(axis=1, keepdims=True)).sum(axis=1) > 1).any()


def _has_constant_row(rows: np.ndarray) -> object:
    return (rows == rows[:, :1]).all(axis=1).any()


def _has_zero_row(rows: np.ndarray) -> object:
    return (rows == 0).all(axis=1).any()


def _has_equal_rows(array: np.ndarray) -> bool:
    rows = (array + 0).reshape(-1, array.shape[-1] if array.ndim else 1)  # Adding 0 turns -0 into 0.
    return len({row.tobytes() for row in rows}) < len(rows)
