"""The limit on the calls of the op that one step of a diagnosis may make."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from opcheck import journal
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.journal import CallLimitError, UserCodeError
from opcheck.runner import cost

_STEP_COST = 4.0  # In the unit of the runner's cost model: estimated seconds in the op's own code.
_CALLS_PER_POINT = 2  # The forward and the rule.
_MIN_POINT_COUNT = 4  # However costly the op, so that a whole gradient can be compared with autodiff.


def count_affordable_points(evaluation: BatchEvaluation) -> int:
    """Return the number of points at which one step may evaluate the op and its rule."""
    return max(int(_STEP_COST / _estimate_point_cost(evaluation)), _MIN_POINT_COUNT)


class CallBudget:
    """A count of calls, each weighted by the cost of its signature."""

    def __init__(self, step_count: int = 1) -> None:
        self._remaining_cost = step_count * _STEP_COST

    @property
    def is_exhausted(self) -> bool:
        return self._remaining_cost <= 0

    @contextmanager
    def limit_calls(self, evaluation: BatchEvaluation) -> Iterator[None]:
        """Leave the block at the limit, or when the op raises at a new point. The finding is valid in either case."""
        point_cost = _estimate_point_cost(evaluation)
        max_point_count = max(int(self._remaining_cost / point_cost), _MIN_POINT_COUNT)
        initial_call_count = journal.current.call_count
        journal.current.max_call_count = initial_call_count + _CALLS_PER_POINT * max_point_count
        try:
            with suppress(CallLimitError, UserCodeError):
                yield
        finally:
            journal.current.max_call_count = None
            point_count = (journal.current.call_count - initial_call_count) / _CALLS_PER_POINT
            # A vectorized call evaluates many points, so the count of calls alone would underestimate its cost.
            batch_cost = cost.estimate_check_seconds(len(evaluation.batch), point_cost)
            self._remaining_cost -= max(point_count * point_cost, batch_cost)


def _estimate_point_cost(evaluation: BatchEvaluation) -> float:
    return max(cost.estimate_min_seconds_per_point(evaluation.instance, evaluation.batch.arguments), 1e-9)
