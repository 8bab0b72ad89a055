"""Recording the rules of a whole program, such as a script or a test suite, and reporting each as one result."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

import jax

from opcheck import wording
from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.ownership import ProjectSources
from opcheck.auditing.recorder import RuleRecorder, pause_recording
from opcheck.auditing.replay_queue import ReplayQueue
from opcheck.auditing.sites import RuleUsage
from opcheck.authorship import is_framework_file
from opcheck.findings import Report, Result
from opcheck.ir.compat_jit import sample_program_runs
from opcheck.settings import Settings
lazy from opcheck.auditing.rule_checker import RuleChecker, RuleStatus, RuleVerdict
lazy from opcheck.auditing.rule_report import build_rule_result
lazy from opcheck.execution.placement import describe_device, select_placement
lazy from opcheck.runner.check_runner import suppress_numerical_warnings


class ProgramRecording:
    def __init__(self, settings: Settings, sources: ProjectSources) -> None:
        self.recorder = RuleRecorder(self._should_record)
        self.replay_queue = ReplayQueue()
        self._settings = settings
        self._sources = sources

    @contextmanager
    def record_rules(self) -> Iterator[None]:
        with self.recorder.intercept_calls(), sample_program_runs(self.replay_queue.add_run):
            yield

    def collect_usages(self) -> dict[CustomRule, RuleUsage]:
        self.replay_queue.replay_runs()
        return {rule: usage for rule, usage in self.recorder.usages.items() if self._is_reported(rule)}

    def check_rules(self, report: Report) -> Iterator[None]:
        """Add each rule's result to `report`, and yield after each."""
        if not (usages := self.collect_usages()):
            return
        placement = select_placement(self._settings.device, None, reference_mode=self._settings.reference_device)
        assert placement
        report.device, report.jax = describe_device(placement.target), jax.__version__
        checker = RuleChecker(self._settings, placement, self._sources.is_own_file, checks_inactive_inputs=True)
        for rule, usage in usages.items():
            result = _check_rule(rule, usage, checker)
            # Libraries also use rules as guards, which have no derivative to check.
            if self._sources.is_own_file(rule.file) or checker.verdicts[rule].status is not RuleStatus.SKIPPED:
                report.ops.append(replace(result, device=report.device))
                yield

    def _is_reported(self, rule: CustomRule) -> bool:
        """Nearly every program calls some of JAX's own rules, and JAX tests them."""
        return not is_framework_file(rule.file) or self._sources.is_own_file(rule.file)

    def _should_record(self, rule: CustomRule, usage: RuleUsage) -> bool:
        if rule.name in self._settings.ignore or not self._is_reported(rule):
            return False
        # Only one variant of a dependency's rule is checked, and each program with a marker costs a compile.
        has_samples = any(variant.has_samples for variant in usage.variants.values())
        return self._sources.is_own_file(rule.file) or not has_samples


def _check_rule(rule: CustomRule, usage: RuleUsage, checker: RuleChecker) -> Result:
    with _isolate_from_program():
        try:
            checker.check_rules({rule: usage})
            return build_rule_result(rule, usage, checker)
        except Exception as error:  # The program has ended, so the other rules cannot be recorded again.
            reason = f"opcheck could not finish checking it. {wording.summarize_exception(error)}"
            checker.verdicts[rule] = RuleVerdict(RuleStatus.INCONCLUSIVE, reason)
            return build_rule_result(rule, usage, checker)


@contextmanager
def _isolate_from_program() -> Iterator[None]:
    """Drop what the rules print, and lift the restrictions that a test suite may have put on JAX."""
    with (
        pause_recording(),
        suppress_numerical_warnings(),
        redirect_stdout(io.StringIO()),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.check_tracer_leaks(False),
    ):
        yield
