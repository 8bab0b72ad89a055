"""Running a failed check again at other points and shapes, within counts of compiles and calls."""

from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from opcheck.checks.registry import Check
from opcheck.checks.result import CheckStatus, Counterexample
from opcheck.diagnostics.budget import CallBudget
from opcheck.diagnostics.smoothness import find_smooth_rows
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.findings import Finding, OpError
from opcheck.generation.plan import MIN_POINT_COUNT
from opcheck.generation.signature import Points, Signature
from opcheck.generation.space import Choice
from opcheck.ir.compat_diagnostics import silence_callback_errors
from opcheck.journal import UserCodeError
from opcheck.runner import cost
from opcheck.runner.scheduler import BatchScheduler

SINGLE_POINT_REPEATS = 8  # A point is repeated so that it meets several random cotangents and tangents.
_MAX_UNRELATED_FAILURES = 12  # In one batch. Each one costs another run of the check on the remaining points.
_MAX_ELEMENTS = 2**20  # In the inputs of one point. Confirming a failure takes about a hundred evaluations.
_MAX_BATCH_POINTS = 64  # At a new signature. They include the edge cases.
_MAX_BATCH_ELEMENTS = 2**17
_MAX_RUN_COUNT = 96  # For each phase, as are the next two.
_MAX_SIGNATURE_COUNT = 16  # Each needs its own compiles...
_MAX_EQUATION_COUNT = 4000  # ...whose cost grows with the size of its graphs.


class Outcome(Enum):
    REPRODUCED = auto()
    PASSED = auto()
    REJECTED = auto()  # The op does not accept these inputs: `assume` is false, it raises, or it has no finite output.
    UNKNOWN = auto()  # There was a different failure, or a limit was reached.


class Rerun(NamedTuple):
    outcome: Outcome
    failure: Counterexample | None = None  # Set if it was reproduced.


class CheckRerunner:
    def __init__(self, failure: Counterexample, check: Check, scheduler: BatchScheduler) -> None:
        self.original = failure
        self.plan = scheduler.plan
        self.choice_outcomes: list[tuple[Choice, Outcome]] = []  # Of each call of `run_choice`.
        self._check = check
        self._scheduler = scheduler
        self._instances = {failure.evaluation.signature.key: failure.evaluation.instance}
        self.start_phase()

    def start_phase(self) -> None:
        """Reset the limits, so that a costly phase does not starve the next."""
        self._budget = CallBudget()
        self._run_count = self._signature_count = self._equation_count = 0

    def is_affordable(self, signature: Signature) -> bool:
        if self._budget.is_exhausted or self._run_count >= _MAX_RUN_COUNT or signature.size > _MAX_ELEMENTS:
            return False
        can_compile = self._signature_count < _MAX_SIGNATURE_COUNT and self._equation_count < _MAX_EQUATION_COUNT
        return can_compile or signature.key in self._instances

    def list_choices(self, outcome: Outcome) -> list[Choice]:
        return [choice for choice, choice_outcome in self.choice_outcomes if choice_outcome is outcome]

    def infer_block_size(self, accepted_choice: Choice, name: str) -> int:
        """Return the smallest divisor of the accepted size of the dimension `name` that divides no rejected size."""
        rejected_sizes = [
            choice[name]
            for choice in self.list_choices(Outcome.REJECTED)
            if choice[name] and choice == accepted_choice | {name: choice[name]}
        ]
        size = accepted_choice[name]
        divisors = (divisor for divisor in range(1, size) if size % divisor == 0)
        return next((divisor for divisor in divisors if all(other % divisor for other in rejected_sizes)), size or 1)

    def run_choice(self, choice: Choice, first_point: Points | None = None, only_smooth: bool = False) -> Rerun:
        """Run the check on generated points of the signature `choice`, after `first_point` if that is given."""
        space = self.plan.space
        assert space
        if not (space.is_valid_choice(choice) and space.is_within_limit(choice)):
            return Rerun(Outcome.REJECTED)
        signature = space.build_signature(choice)
        if not self.is_affordable(signature):
            return Rerun(Outcome.UNKNOWN)
        point_count = min(max(_MAX_BATCH_ELEMENTS // max(signature.size, 1), MIN_POINT_COUNT), _MAX_BATCH_POINTS)
        points = self.plan.create_source(signature, 0, 0).generate_first_points(point_count)
        rerun = self.run_points(first_point + points if first_point else points, only_smooth=only_smooth)
        self.choice_outcomes.append((choice, rerun.outcome))
        return rerun

    def run_points(self, points: Points, repeats: int = 1, only_smooth: bool = False) -> Rerun:
        """Run the check at `points` until it reproduces the original failure. `only_smooth` skips kinks and jumps."""
        if not self.is_affordable(points.signature):
            return Rerun(Outcome.UNKNOWN)
        self._run_count += 1
        is_new_signature = points.signature.key not in self._instances
        rerun = self._run_batches(points, repeats, only_smooth)
        if is_new_signature and rerun.outcome is not Outcome.REJECTED:
            graphs = cost.list_graphs(self._instances[points.signature.key])
            self._signature_count += 1
            self._equation_count += sum(len(graph.equations) for graph in graphs)
        return rerun

    def select_smooth_points(self, points: Points) -> Points:
        if evaluation := self._build_evaluation(points, 1):
            with self._budget.limit_calls(evaluation):
                return evaluation.batch.points[find_smooth_rows(evaluation)]
        return points

    def _run_batches(self, points: Points, repeats: int, only_smooth: bool) -> Rerun:
        if only_smooth:
            points = self.select_smooth_points(points)
        outcome = Outcome.REJECTED
        for _ in range(_MAX_UNRELATED_FAILURES):
            if self._budget.is_exhausted:
                return Rerun(Outcome.UNKNOWN)
            if not (evaluation := self._build_evaluation(points, repeats)):
                break
            result = None
            with self._budget.limit_calls(evaluation), silence_callback_errors():
                result = self._check.run_batch(evaluation)
            if result is None:
                return Rerun(Outcome.UNKNOWN)
            if not (failure := result.counterexample):
                is_pass = result.status is CheckStatus.PASSED and outcome is Outcome.REJECTED
                return Rerun(Outcome.PASSED if is_pass else outcome)
            if _is_same_fault(failure.finding, self.original.finding):
                return Rerun(Outcome.REPRODUCED, failure)
            if failure.row is None:
                return Rerun(Outcome.REJECTED if isinstance(failure.finding, OpError) else Outcome.UNKNOWN)
            outcome = Outcome.UNKNOWN
            points = points[np.arange(failure.row // repeats + 1, len(points))]  # Those after the different failure.
        return Rerun(outcome)

    def _build_evaluation(self, points: Points, repeats: int) -> BatchEvaluation | None:
        signature = points.signature
        if signature.key not in self._instances:
            self._instances[signature.key] = OpInstance(self.plan.op, signature, self._scheduler.placement)
        instance, evaluation = self._instances[signature.key], None
        if len(points):
            with suppress(UserCodeError):
                evaluation = self._scheduler.build_shrinking_batch(instance, points, repeats, self.original.evaluation)
        if evaluation and isinstance(self.original.finding, OpError):
            # Calibrating with the original batch would raise its exception again, whatever these points are.
            return BatchEvaluation(instance, evaluation.batch, is_random_sample=False)
        return evaluation


def _is_same_fault(finding: Finding, original: Finding) -> bool:
    # A kernel's assertion on its sizes may raise the same type of exception as the fault, but from another line.
    if isinstance(original, OpError) and finding.evidence[-1:] != original.evidence[-1:]:
        return False
    return (finding.kind, finding.reason, finding.input) == (original.kind, original.reason, original.input)
