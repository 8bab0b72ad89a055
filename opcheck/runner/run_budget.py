"""How many optional points and signatures an op gets. Only foreign code is limited by wall time."""

import time

from opcheck.execution.named_arrays import NamedArrays
from opcheck.execution.op_instance import OpInstance
from opcheck.generation.plan import Plan
from opcheck.runner import cost

_CALL_SECONDS = 10.0  # For the op's own code, over all signatures.
_POINTS_PER_SECOND = 200  # A request for more points than `_CALL_SECONDS` holds at this rate raises the budget.
_MAX_OVERRUN = 1.5  # Each signature gets a few points at least. At this multiple of the budget, optional ones stop.
_MAX_EQUATION_COUNT = 30_000  # Over all signatures. It stands for the time to trace and compile.
_SLOW_SECONDS_PER_POINT = 2e-3
_DEADLINE_SECONDS = 90.0  # For foreign code that is not slow to call, where compiling takes most of the time.


class RunBudget:
    def __init__(self, plan: Plan) -> None:
        self.note: str | None = None  # Set once an optional point or signature is dropped.
        call_seconds = max(_CALL_SECONDS, plan.draw_count / _POINTS_PER_SECOND)
        self._seconds_per_signature = call_seconds / max(len(plan.generated_sources) or len(plan.example_sources), 1)
        self._max_seconds = _MAX_OVERRUN * call_seconds
        self._estimated_seconds = 0.0  # Of the code that is not foreign.
        self._equation_count = 0
        self._deadline_seconds = max(_DEADLINE_SECONDS, self._max_seconds)
        self._start_time = time.monotonic()

    def restart_clock(self) -> None:
        self._start_time = time.monotonic()

    def get_point_limit(self, instance: OpInstance, arguments: NamedArrays) -> int:
        """For foreign code the result depends on wall time."""
        seconds_per_point = cost.estimate_seconds_per_point(instance, arguments)
        return cost.compute_point_budget(self._seconds_per_signature, seconds_per_point)

    def allocate_points(self, instance: OpInstance, arguments: NamedArrays, requested_count: int) -> int:
        """Return how many of `requested_count` points fit in the budget of one signature, and charge for them."""
        seconds_per_point = cost.estimate_seconds_per_point(instance, arguments)
        point_count = min(requested_count, self.get_point_limit(instance, arguments))
        if point_count < requested_count:
            is_large = seconds_per_point < 2 * cost.estimate_array_seconds(instance)
            cause = "its arrays are large" if is_large else f"a call is estimated at {seconds_per_point * 1e3:,.1f} ms"
            self.note = f"{cause}, so it got fewer points"
        if not cost.has_foreign_code(instance):
            self._estimated_seconds += cost.estimate_check_seconds(point_count, seconds_per_point)
        elif seconds_per_point > _SLOW_SECONDS_PER_POINT:
            self._deadline_seconds = self._max_seconds
        return point_count

    def charge_graphs(self, instance: OpInstance) -> None:
        self._equation_count += sum(len(graph.equations) for graph in cost.list_graphs(instance))

    def get_skip_reason(self, is_foreign: bool) -> str | None:
        """Return why no further optional signature is started, or None if one may be."""
        if self._equation_count > _MAX_EQUATION_COUNT:
            reason = f"the graphs of the earlier signatures exceed {_MAX_EQUATION_COUNT:,} equations"
        elif self._estimated_seconds > self._max_seconds:
            reason = f"the estimated cost of the earlier signatures exceeds {self._max_seconds:.0f} s"
        elif is_foreign and time.monotonic() - self._start_time > self._deadline_seconds:
            reason = f"the earlier signatures took more than {self._deadline_seconds:.0f} s"
        else:
            return None
        self.note = self.note or "it is slow, so it got fewer shapes"
        return reason
