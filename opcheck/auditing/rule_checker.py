"""Checking recorded rules in isolation. The audit, `opcheck exec` and `pytest --opcheck` all use it."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import zip_longest

import jax

from opcheck import wording
from opcheck.array_types import format_array_type
from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.isolation import IsolatedRule, needs_concrete_values
from opcheck.auditing.perturbation import find_projection
from opcheck.auditing.sites import RuleUsage, Variant
from opcheck.checks.result import Counterexample
from opcheck.execution.placement import DevicePlacement
from opcheck.findings import BadGradient, BadSignature, Finding, OpError, Result
from opcheck.generation.examples import group_examples_by_signature
from opcheck.runner.check_runner import RunOutcome, run_checks
from opcheck.settings import Settings, SpecError
from opcheck.spec.op import Op

RULE_CHECKS = ("signature", "values", "gradient")
_MAX_CONFIGURATIONS = 64  # For one rule. Each variant needs its own compiles.
_MAX_SHAPES = 16  # For one rule, beyond the first of each configuration.
_MAX_LIBRARY_POINTS = 4  # A dependency's rule gives only a note, and may wrap a whole solver.
_RECHECK_REPEAT_COUNT = 4  # Each copy of a point meets other random directions.
_MAX_REASON_LENGTH = 200  # Characters. Each rule gets one line of the report.


class RuleStatus(StrEnum):
    """The values appear in `Result.rules` and in the JSON report."""

    PASSED = "right"
    FAILED = "wrong"
    LIBRARY_MISMATCH = "no true derivative"  # A library's rule may differ from the derivative on purpose.
    IGNORED = "ignored"
    SKIPPED = "not judged"
    INCONCLUSIVE = "not checked"


@dataclass(frozen=True)
class RuleVerdict:
    status: RuleStatus
    reason: str | None = None  # Set if the status is SKIPPED or INCONCLUSIVE.
    failure: Counterexample | None = None  # Set if the rule differs from the derivative, or raises in isolation.
    isolated: IsolatedRule | None = None  # The variant that has the failure.
    results: list[Result] = field(default_factory=list)  # One for each variant that passed or failed.
    skipped_variants: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    needs_context: bool = False  # Whether it is INCONCLUSIVE because it cannot be called outside its program.
    seconds: float = 0.0

    def __str__(self) -> str:
        return self.status.value if self.reason is None else f"{self.status}: {self.reason}"


@dataclass
class RuleChecker:
    settings: Settings
    placement: DevicePlacement
    is_own_file: Callable[[str], bool]
    checks_inactive_inputs: bool = False
    tolerance: float = 0.0  # For every rule.
    verdicts: dict[CustomRule, RuleVerdict] = field(default_factory=dict)

    @property
    def failures(self) -> dict[CustomRule, RuleVerdict]:
        """The project's rules that are wrong, the innermost rule first."""
        return {rule: verdict for rule, verdict in self.verdicts.items() if verdict.status is RuleStatus.FAILED}

    def __post_init__(self) -> None:
        checks = tuple(name for name in RULE_CHECKS if name in self.settings.checks)
        self.settings = replace(self.settings, checks=checks or RULE_CHECKS)

    def check_rules(self, usages: Mapping[CustomRule, RuleUsage]) -> None:
        """Give each rule a verdict. In `usages`, each rule must follow those that are nested in it."""
        for rule, usage in usages.items():
            start_time = time.monotonic()
            failed_nested_names = sorted(nested.name for nested in usage.nested_rules if nested in self.failures)
            if rule.name in self.settings.ignore:
                verdict = RuleVerdict(RuleStatus.IGNORED)
            elif failed_nested_names:
                verdict = RuleVerdict(RuleStatus.SKIPPED, f"it holds {failed_nested_names[0]}, which is wrong")
            else:
                verdict = self._check_rule(rule, usage)
            self.verdicts[rule] = replace(verdict, seconds=time.monotonic() - start_time)

    def run_op(self, op: Op, variant: Variant) -> RunOutcome:
        op.tolerance = max(op.tolerance, self.tolerance)
        with jax.enable_x64(variant.enable_x64):
            return run_checks(op, self.settings, self.placement, draws_points=False)

    def _check_rule(self, rule: CustomRule, usage: RuleUsage) -> RuleVerdict:
        """A mismatch in any variant decides. Otherwise each static configuration must pass at one shape at least."""
        is_own = self.is_own_file(rule.file)
        selected, omitted = _select_variants(usage, self.checks_inactive_inputs, is_own)
        results, notes = [], []
        skipped = [f"{_format_variant(variant)}: over the limit on variants" for variant in omitted]
        passed_configurations, unverified = set(), {}
        for variant in selected:
            verdict = self._check_variant(variant, is_own)
            results += verdict.results
            notes += verdict.notes
            if verdict.status in (RuleStatus.FAILED, RuleStatus.LIBRARY_MISMATCH):
                return replace(verdict, results=results)
            if verdict.status is RuleStatus.PASSED:
                passed_configurations.add(variant.configuration)
            elif verdict.status is RuleStatus.INCONCLUSIVE:
                unverified[variant.configuration] = verdict
                skipped.append(f"{_format_variant(variant)}: {verdict.reason}")

        verdict = next((item for key, item in unverified.items() if key not in passed_configurations), None)  # type: ignore[assignment]
        if not verdict and usage.failure_reason and not results:
            verdict = _build_context_verdict(usage.failure_reason)
        elif not verdict and not results:
            verdict = RuleVerdict(RuleStatus.SKIPPED, self._describe_skip_reason(usage))
        elif is_own and usage.failure_reason:
            notes.append(f"Some calls of {rule.name} were not recorded. {usage.failure_reason}.")
        elif is_own and skipped:
            notes.append(f"Not verified: {len(skipped)} of its {len(usage.variants)} variants, such as {skipped[0]}.")
        verdict = verdict or RuleVerdict(RuleStatus.PASSED)
        return replace(verdict, results=results, skipped_variants=skipped, notes=list(dict.fromkeys(notes)))

    def _describe_skip_reason(self, usage: RuleUsage) -> str:
        if not self.checks_inactive_inputs:
            return "no gradient or no value reaches it"
        if any(variant.has_samples for variant in usage.variants.values()):
            return "the program does not differentiate it, and its rule returns no nonzero gradient"
        return "no value reached it"

    def _check_variant(self, variant: Variant, is_own: bool) -> RuleVerdict:
        if variant.failure_reason:
            return _build_context_verdict(variant.failure_reason)
        with jax.enable_x64(variant.enable_x64):
            isolated = IsolatedRule(variant, self.settings.seed, self.checks_inactive_inputs)
            if not any(isolated.is_differentiated):
                return RuleVerdict(RuleStatus.SKIPPED)
            if not is_own:
                isolated.examples = isolated.recorded = isolated.recorded[:_MAX_LIBRARY_POINTS]
            try:
                outcome, notes = self._run_isolated_rule(isolated)
            except SpecError as error:
                return _build_context_verdict(str(error))

        if failure := outcome.counterexample:
            finding = failure.finding
            if isinstance(finding, OpError) or (isinstance(finding, BadSignature) and not is_own):
                return replace(_build_context_verdict(finding.message), failure=failure, isolated=isolated)
            status = RuleStatus.FAILED if is_own else RuleStatus.LIBRARY_MISMATCH
            if not isolated.find_example(failure).is_recorded:
                failure = _find_recorded_failure(outcome, isolated) or failure
            return RuleVerdict(status, failure=failure, isolated=isolated, results=[outcome.summary])
        if inconclusive := outcome.inconclusive_finding:
            # The rest of the message is advice on the options of a spec.
            return RuleVerdict(RuleStatus.INCONCLUSIVE, re.split(r"\. |, or assume=", inconclusive.message)[0])
        if "gradient" not in outcome.summary.checks:
            skip_reason = outcome.summary.skipped["gradient"]
            return RuleVerdict(RuleStatus.INCONCLUSIVE, f"the gradient check did not run ({skip_reason})")
        return RuleVerdict(RuleStatus.PASSED, results=[outcome.summary], notes=notes)

    def _run_isolated_rule(self, isolated: IsolatedRule) -> tuple[RunOutcome, list[str]]:
        """Return the outcome in the first mode that the rule supports, and any notes."""
        variant, mode = isolated.variant, "reverse"
        outcome = self.run_op(isolated.build_op(isolated.examples), variant)
        if not variant.function:
            return outcome, []
        error = _get_finding(outcome)
        if isinstance(error, OpError) and error.stage != "trace" and isolated.drop_rejected_examples():
            return self._run_isolated_rule(isolated)
        if isinstance(error, OpError):
            mode = "eager" if needs_concrete_values(error) else "forward" if variant.mesh.empty else "sharded"
            other_outcome = self.run_op(isolated.build_op(isolated.examples, mode), variant)
            outcome = outcome if isinstance(_get_finding(other_outcome), OpError) else other_outcome
        if not isinstance(_get_finding(outcome), BadGradient):
            return outcome, []

        # A rule for symmetric matrices, for example, need not be right in a direction that breaks the symmetry.
        columns = list(zip(*(example.arrays for example in isolated.recorded)))
        found = {i: find_projection(column) for i, column in enumerate(columns) if isolated.is_differentiated[i]}
        if kinds := {index: kind for index, kind in found.items() if kind}:
            op = isolated.build_op(isolated.examples, mode, {index: project for index, (_, project) in kinds.items()})
            if (projected_outcome := self.run_op(op, variant)).has_passed:
                conditions = wording.format_name_list([f"{isolated.names[i]} stays {kinds[i][0]}" for i in kinds])
                return projected_outcome, [f"The rule of {variant.rule.label} is right only while {conditions}."]
        return outcome, []


def _select_variants(usage: RuleUsage, includes_inactive: bool, is_own: bool) -> tuple[list[Variant], list[Variant]]:
    """Return the variants to check, with one of each static configuration first, and those to omit."""
    groups: dict[Hashable, list[Variant]] = defaultdict(list)
    for variant in sorted(usage.variants.values(), key=lambda variant: not variant.active_inputs.any()):
        if variant.failure_reason or (variant.has_samples and (includes_inactive or variant.active_inputs.any())):
            groups[variant.configuration].append(variant)
    variants = [*filter(None, row) for row in zip_longest(*groups.values())]
    limit = min(len(groups) + _MAX_SHAPES, _MAX_CONFIGURATIONS) if is_own else 1
    return variants[:limit], variants[limit:]


def _format_variant(variant: Variant) -> str:
    samples = variant.list_samples()
    return ", ".join(map(format_array_type, samples[0][1].arrays)) if samples else "a call"


def _find_recorded_failure(outcome: RunOutcome, isolated: IsolatedRule) -> Counterexample | None:
    """A failure at the program's own values is better evidence than one at a perturbation of them."""
    assert outcome.counterexample and outcome.failed_check
    evaluation = outcome.counterexample.evaluation
    points = group_examples_by_signature(evaluation.op, evaluation.op.examples[: len(isolated.recorded)])[0]
    batch = outcome.scheduler.build_shrinking_batch(evaluation.instance, points, _RECHECK_REPEAT_COUNT, evaluation)
    return outcome.failed_check.run_batch(batch).counterexample if batch else None


def _get_finding(outcome: RunOutcome) -> Finding | None:
    return outcome.counterexample.finding if outcome.counterexample else None


def _build_context_verdict(message: str) -> RuleVerdict:
    reason = f"it cannot be called outside its program. {message.splitlines()[0]}"[:_MAX_REASON_LENGTH]
    return RuleVerdict(RuleStatus.INCONCLUSIVE, reason, needs_context=True)
