"""Running the checks over an op's plan. The command line, pytest and `opcheck.check` all call `run_checks`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from opcheck.checks.exceptions import convert_exception_to_finding
from opcheck.checks.optimization import rewrites
from opcheck.checks.registry import CHECKS, Check
from opcheck.checks.result import CheckResult, Counterexample
from opcheck.execution import compile_tasks
from opcheck.execution.batch import Depth
from opcheck.execution.device_context import disable_debug_options, start_bundle_compiles
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement
from opcheck.findings import Finding, Inconclusive, OpError, Result
from opcheck.generation.plan import Plan
from opcheck.journal import UserCodeError
from opcheck.runner.exploration import explore_signatures
from opcheck.runner.inconclusive import list_inconclusive_reasons
from opcheck.runner.residuals import measure_residual_bytes
from opcheck.runner.scheduler import BatchScheduler
from opcheck.runner.statistics import CoverageStatistics
from opcheck.runner.summary import summarize_statistics
from opcheck.settings import Settings, SpecError
from opcheck.spec.op import Op


@dataclass(frozen=True)
class RunOutcome:
    summary: Result  # Without its findings.
    scheduler: BatchScheduler  # Shrinking takes further batches from it.
    counterexample: Counterexample | None
    failed_check: Check | None
    inconclusive_finding: Finding | None  # Why a run with no counterexample is still not a pass.

    @property
    def has_passed(self) -> bool:
        return not self.counterexample and not self.inconclusive_finding


def run_checks(
    op: Op,
    settings: Settings,
    placement: DevicePlacement,
    saved_path: Path | None = None,
    draws_points: bool = True,
    explore_seconds: float | None = None,
    on_counterexample: Callable[[Counterexample], None] | None = None,
) -> RunOutcome:
    """Run the selected checks. Shrinking and explaining a counterexample is left to the caller."""
    max_points = min(filter(None, (op.points, settings.points)), default=None)
    scheduler = BatchScheduler(
        Plan(op, settings.seed, max_points, saved_path, draws_points), placement, settings.memory
    )
    checks = [check for check in CHECKS if check.name in settings.checks and check.name not in op.skip]
    if op.rewrites:
        checks = list(map(_defer_to_rewritten_op, checks))
    runner = CheckRunner(checks, scheduler)
    runner.on_counterexample = on_counterexample
    initial_compile_count = compile_tasks.CompileTask.used_count
    error_finding = None
    try:
        runner.run_plan(explore_seconds)
        if not runner.counterexample:
            check_names = list(dict.fromkeys(check.name for check in checks))
            error_finding = scheduler.run_large_signatures(check_names, runner.statistics)
    except UserCodeError as raised:  # Outside any check, so in `assume` or `via`.
        error_finding = convert_exception_to_finding(raised)
    except SpecError:
        if not runner.counterexample:  # Otherwise a run with fewer checks would have stopped before this signature.
            raise
    finally:
        compile_tasks.defer_queued_compiles()

    statistics = replace(runner.statistics, rejected_count=scheduler.rejected_count)
    summary = replace(
        summarize_statistics(op, settings, statistics, has_failed=bool(runner.counterexample or error_finding)),
        points=statistics.point_count + runner.explored_count,
        shapes=len(scheduler.signatures),
        budget=scheduler.budget.note,
        compile_count=compile_tasks.CompileTask.used_count - initial_compile_count,
        signatures=list(scheduler.signatures.values()),
        skipped_signatures=scheduler.skipped_signatures,
        branch_coverage=scheduler.branches.summarize_coverage(),
        residual_bytes=measure_residual_bytes(op, statistics, placement),
    )
    inconclusive_finding = (
        error_finding
        or _describe_unmet_requirements(scheduler.unmet_requirements)
        or next(list_inconclusive_reasons(op, statistics), None)
    )
    return RunOutcome(summary, scheduler, runner.counterexample, runner.failed_check, inconclusive_finding)


def _defer_to_rewritten_op(check: Check) -> Check:
    if check.check_batch is rewrites.check_batch:
        return check
    return replace(check, check_batch=partial(rewrites.check_with_rewrites, check.check_batch))


def _is_explorable(evaluation: BatchEvaluation) -> bool:
    """Only a signature that was generated from descriptions has bounds within which every value is valid."""
    return evaluation.batch.is_thorough and evaluation.signature.choice is not None and not evaluation.batch.is_replay


def _describe_unmet_requirements(descriptions: list[str]) -> Inconclusive | None:
    if not descriptions:
        return None
    first, *others = descriptions
    return Inconclusive(
        f"A required point could not be run. {first}. Remove it from the declaration, or change what excludes it.",
        check="values",
        evidence=others,
    )


class CheckRunner:
    def __init__(self, checks: list[Check], scheduler: BatchScheduler) -> None:
        self.checks = checks  # Those that are still to be run.
        self.scheduler = scheduler
        self.statistics = CoverageStatistics()
        self.explored_count = 0
        self.counterexample: Counterexample | None = None
        self.failed_check: Check | None = None
        self.on_counterexample: Callable[[Counterexample], None] | None = None

    def run_plan(self, explore_seconds: float | None = None) -> None:
        calibrations: dict[OpInstance, BatchEvaluation] = {}
        for evaluation in self.scheduler.schedule_batches():
            if self.counterexample and evaluation.has_large_inputs:  # Its arrays would double the memory.
                continue
            if explore_seconds and _is_explorable(evaluation):
                calibrations.setdefault(evaluation.instance, evaluation)
            results = self._run_checks(evaluation, is_trace_only=True)
            if evaluation.batch.depth is not Depth.TRACE_ONLY:
                self._compile_ahead(evaluation)
                if evaluation.batch.is_thorough:
                    start_bundle_compiles()
                results += self._run_checks(evaluation, is_trace_only=False)
            # A saved failure can reproduce a finding, but must not add to the evidence for a pass.
            if self.counterexample or not evaluation.batch.is_replay:
                self.statistics.add_batch(evaluation, results)
            if not self.checks:
                return
        if explore_seconds and calibrations and not self.counterexample:
            self.explored_count = explore_signatures(
                self.scheduler.plan, list(calibrations.values()), explore_seconds, self._has_failure
            )

    def _has_failure(self, evaluation: BatchEvaluation) -> bool:
        """The results stay out of the statistics, so that a pass never depends on how far a search got."""
        self._run_checks(evaluation, is_trace_only=False)
        return self.counterexample is not None

    def _run_checks(self, evaluation: BatchEvaluation, is_trace_only: bool) -> list[tuple[str, CheckResult]]:
        results = []
        for index, check in enumerate(self.checks):
            if check.is_trace_only != is_trace_only:
                continue
            result = check.run_batch(evaluation)
            results.append((check.name, result))
            if result.counterexample:
                self.counterexample, self.failed_check = result.counterexample, check
                if self.on_counterexample:
                    self.on_counterexample(result.counterexample)
                # The earlier checks continue, since one of them may find the cause of this failure.
                self.checks = [] if isinstance(result.counterexample.finding, OpError) else self.checks[:index]
                compile_tasks.defer_queued_compiles()
                break
        return results

    def _compile_ahead(self, evaluation: BatchEvaluation) -> None:
        """Start the compiles for this batch and for the next signatures, so that they overlap with the checks."""
        if not self.checks or not self._start_compiles(evaluation.instance, evaluation.batch.depth):
            return
        # An accelerator compiles several signatures as one program, whether or not a core is idle.
        is_useful = (
            evaluation.instance.placement.target_context.is_accelerator or not compile_tasks.all_cores_busy.value
        )
        if not is_useful or evaluation.op.assume:  # `assume` may rule out a whole signature.
            return
        for instance in self.scheduler.prefetch_instances():
            self._start_compiles(instance, Depth.STANDARD)
        evaluation.instance.record_signature()

    def _start_compiles(self, instance: OpInstance, depth: Depth) -> bool:
        """Return whether they were started. A kernel may crash its compiler, so it must compile in journal order."""
        try:
            if instance.is_host or any(item.capabilities.has_foreign_code for item in instance.build_evaluators()):
                return False
        except UserCodeError:  # A check will raise it again, and report it.
            return False
        for check in self.checks:
            if check.start_compiles:
                with suppress(UserCodeError):
                    check.start_compiles(instance, depth)
        return True


@contextmanager
def suppress_numerical_warnings() -> Iterator[None]:
    """Edge values overflow and divide by zero on purpose."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), disable_debug_options():
        yield
