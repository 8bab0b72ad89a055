"""The audit: checking each custom rule inside an op in isolation, at the arguments that the op passes to it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from opcheck import wording
from opcheck.array_types import is_floating
from opcheck.auditing.custom_rule import CustomRule, identify_rule
from opcheck.auditing.model_recording import record_function
from opcheck.auditing.ownership import ProjectSources
from opcheck.auditing.perturbation import generate_perturbed_points
from opcheck.auditing.recorder import RuleRecorder
from opcheck.auditing.rule_checker import RULE_CHECKS, RuleChecker, RuleStatus, RuleVerdict
from opcheck.auditing.rule_report import describe_rule_failure, list_rule_notes, sum_coverage
from opcheck.checks.exceptions import convert_exception_to_finding
from opcheck.diagnostics.description import describe_failure
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadGradient, Finding, Inconclusive, OpError, Result
from opcheck.generation.examples import group_examples_by_signature
from opcheck.generation.plan import Plan
from opcheck.ir import compat_interception
from opcheck.ir.graph import disable_trace_cache
from opcheck.journal import UserCodeError
from opcheck.runner.check_runner import RunOutcome, run_checks
from opcheck.settings import Settings, validate_choices
from opcheck.spec.op import Op

__all__ = ["RULE_CHECKS", "Audit"]

_RECORDED_POINT_COUNT = 16  # For each generated signature of the model.
_PERTURBED_POINT_COUNT = 2  # For each signature of the model's examples.
_PERTURBATION_STRENGTH = 0.02  # A model's weights must keep their distribution, or its activations would not.
_MODEL_POINT_COUNT = 128  # For the check of the whole model, unless the user sets `points`.
_MAX_CANCELLATION_RESOLUTION = 1e-4  # A coarser pass of the whole model does not show that its rules' errors cancel.


class Audit:
    def __init__(
        self, op: Op, settings: Settings, placement: DevicePlacement, ignored_names: Sequence[str] = ()
    ) -> None:
        checks = tuple(name for name in RULE_CHECKS if name in settings.checks and name not in op.skip)
        self._declared_op = op
        self._op = _add_perturbed_examples(op, settings.seed)
        self._settings = replace(settings, checks=checks or RULE_CHECKS, ignore=(*settings.ignore, *ignored_names))
        self._placement = placement
        self._ignored_names = ignored_names
        self._sources = ProjectSources(settings.source, Path.cwd())
        self._checker = RuleChecker(self._settings, placement, self._sources.is_own_file)
        self._has_differentiation = False  # Whether the model takes gradients itself, as a training step does.

    def audit_model(self) -> tuple[Result, Finding | None]:
        self._sources.validate_sources()
        try:
            recorder = self._record_rules()
        except UserCodeError as raised:
            return Result(self._op.display_name), convert_exception_to_finding(raised)
        validate_choices("rule to ignore", self._ignored_names, dict.fromkeys(rule.name for rule in recorder.usages))
        usages = recorder.usages
        own_usages = {rule: usage for rule, usage in usages.items() if self._sources.is_own_file(rule.file)}
        self._checker.verdicts = dict.fromkeys(usages, RuleVerdict(RuleStatus.SKIPPED, "another rule is wrong"))
        self._checker.check_rules(own_usages)
        failures = self._checker.failures
        if failures and not self._is_model_unaffected(failures):
            return self._build_result(), describe_rule_failure(*next(iter(failures.items())))

        # A dependency's rule can only add a note, and one that wraps a solver takes longer than all the others.
        self._checker.check_rules({rule: usage for rule, usage in usages.items() if rule not in own_usages})
        result = self._build_result()
        if failures:
            labels = wording.format_name_list([rule.label for rule in failures])
            note = f"{labels}: wrong in isolation, although the whole gradient is right."
            result = replace(result, notes=[*result.notes, note])
        return self._judge_unverified_rules(result)

    def _record_rules(self) -> RuleRecorder:
        recorder = RuleRecorder(lambda rule, usage: rule.name not in self._settings.ignore)
        try:
            self._record_model(recorder, self._op)
        except UserCodeError:
            if self._op is self._declared_op:
                raise
            # The model may reject a perturbed example.
            self._op = self._declared_op
            return self._record_rules()
        return recorder

    def _record_model(self, recorder: RuleRecorder, op: Op) -> None:
        plan = Plan(op, self._settings.seed, self._settings.points)
        for source in plan.sources:
            if source.given_points is None and not (source.is_leading or source.requirements):
                continue
            instance = OpInstance(op, source.signature, self._placement)
            points = next(source.generate_blocks())
            is_example = source in plan.example_sources
            points, arguments = instance.filter_valid_points(points if is_example else points[:_RECORDED_POINT_COUNT])
            if len(points):
                assert isinstance(instance.forward, TracedEvaluator)
                graph = record_function(recorder, instance.forward, arguments, instance.differentiated_inputs)
                self._has_differentiation |= any("jvp" in str(eqn.source_info.name_stack) for eqn in graph.equations)

    @cached_property
    def _model_outcome(self) -> RunOutcome:
        return self._check_model()

    def _check_model(self) -> RunOutcome:
        settings = replace(self._settings, points=self._settings.points or _MODEL_POINT_COUNT)
        return run_checks(self._op, settings, self._placement)

    def _is_model_unaffected(self, failures: dict[CustomRule, RuleVerdict]) -> bool:
        """Whether the errors cancel, or lie in directions in which the model never moves the inputs of the rules."""
        # If the model differentiates its rules itself, a wrong rule corrupts its value, which no gradient check sees.
        if self._has_differentiation or not self._model_outcome.has_passed:
            return False
        failures = {rule: verdict for rule, verdict in failures.items() if not self._fails_only_for_constants(verdict)}
        if failures and (self._model_outcome.summary.resolution or 1) > _MAX_CANCELLATION_RESOLUTION:
            return False
        # A pass also results if an error is at a rare value, or if a zero weight hides the rule.
        return all(self._fails_everywhere(verdict) and self._reaches_output(rule) for rule, verdict in failures.items())

    def _fails_only_for_constants(self, verdict: RuleVerdict) -> bool:
        """Whether the rule passes without the inputs that stay the same when the model's own inputs change."""
        assert verdict.isolated
        isolated = copy.copy(verdict.isolated)
        columns = zip(*(example.arrays for example in isolated.recorded))
        is_varying = [any(not np.array_equal(array, column[0]) for array in column) for column in columns]
        isolated.is_differentiated = list(np.logical_and(isolated.is_differentiated, is_varying))
        if not isolated.variant.function or not any(isolated.is_differentiated):
            return False
        return self._checker.run_op(isolated.build_op(isolated.examples), isolated.variant).has_passed

    def _fails_everywhere(self, verdict: RuleVerdict) -> bool:
        isolated = verdict.isolated
        assert isolated
        examples = isolated.recorded[:3] + isolated.recorded[3:][-1:]
        return all(
            self._checker.run_op(isolated.build_op([item]), isolated.variant).counterexample for item in examples
        )

    def _reaches_output(self, rule: CustomRule) -> bool:
        """Whether the check of the whole model detects an error that is planted in `rule`."""
        with _double_gradient(rule), disable_trace_cache():
            return self._check_model().counterexample is not None

    def _judge_unverified_rules(self, result: Result) -> tuple[Result, Finding | None]:
        """A rule of the project's that was not verified in isolation must be verified as a part of the whole model."""
        verdicts = self._checker.verdicts
        unverified = {rule: verdict for rule, verdict in verdicts.items() if verdict.status is RuleStatus.INCONCLUSIVE}
        own_unverified = {rule: verdict for rule, verdict in unverified.items() if self._sources.is_own_file(rule.file)}
        evidence = [f"{rule.label}: {verdict}" for rule, verdict in unverified.items()]
        if not own_unverified:
            message = "None of its custom rules could be checked."
            is_empty = unverified and not result.checks
            return result, Inconclusive(message, check="gradient", evidence=evidence) if is_empty else None

        labels = wording.format_name_list([rule.label for rule in own_unverified])
        outcome, failure = self._model_outcome, self._model_outcome.counterexample
        if failure and isinstance(failure.finding, OpError):
            for rule, verdict in own_unverified.items():
                if verdict.failure:
                    return result, describe_rule_failure(rule, verdict)
        has_other_cause = any(v.status in (RuleStatus.IGNORED, RuleStatus.LIBRARY_MISMATCH) for v in verdicts.values())
        if failure and isinstance(failure.finding, BadGradient) and not has_other_cause:
            finding = describe_failure([failure])
            diagnosis = [*finding.diagnosis, f"Every rule is right in isolation, except possibly {labels}."]
            return result, finding.replace_fields(reason=labels, diagnosis=diagnosis)
        is_model_verified = outcome.has_passed and "gradient" in outcome.summary.checks
        if is_model_verified and not self._has_differentiation and all(map(self._reaches_output, own_unverified)):
            note = f"{labels}: checked only as a part of the whole gradient, which is right."
            return replace(outcome.summary, rules=result.rules, notes=[*result.notes, note]), None
        return result, Inconclusive(f"The rule of {labels} could not be checked.", check="gradient", evidence=evidence)

    def _build_result(self) -> Result:
        verdicts = self._checker.verdicts
        result = sum_coverage(self._op.display_name, list(verdicts.values()))
        skip_reason = "it holds no custom rule that could be judged" if verdicts else "it holds no custom rule"
        return replace(
            result,
            rules={rule.label: str(verdict) for rule, verdict in verdicts.items()},
            notes=[*list_rule_notes(rule, verdict) for rule, verdict in verdicts.items()],
            reason=None if result.checks else skip_reason,
        )


def _add_perturbed_examples(op: Op, seed: int) -> Op:
    """Return `op` with further examples, in which no weight is still at a constant initial value."""
    if op.inputs is not None or op.assume:
        return op
    perturbed_op = copy.copy(op)
    perturbed_op.examples = list(op.examples)
    for group in group_examples_by_signature(op, op.examples):
        signature, points = group.signature, list(zip(*group.parameters))
        is_active = [leaf.wrt for leaf in signature.leaves]
        for _, arrays in generate_perturbed_points(
            points, is_active, _PERTURBED_POINT_COUNT, seed, _PERTURBATION_STRENGTH
        ):
            perturbed_op.examples.append(signature.build_arguments(list(map(np.asarray, arrays))))
    return perturbed_op


@contextmanager
def _double_gradient(rule: CustomRule) -> Iterator[None]:
    def double_tangent(value: Any) -> Any:
        return 2 * value - jax.lax.stop_gradient(value) if is_floating(value) else value

    def handle_call(custom_function: Any, call_original: Any, args: Any, kwargs: Any) -> Any:
        output = call_original(custom_function, *args, **kwargs)
        return jax.tree.map(double_tangent, output) if identify_rule(custom_function) == rule else output

    with compat_interception.intercept_rule_calls(handle_call):
        yield
