"""The findings, notes and coverage of rules that were checked in isolation."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from opcheck import wording
from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.flat_call import FlatCall
from opcheck.auditing.intent import recognize_intent
from opcheck.auditing.isolation import Example
from opcheck.auditing.rule_checker import RULE_CHECKS, RuleChecker, RuleStatus, RuleVerdict
from opcheck.auditing.rule_reproducer import retarget_reproducer
from opcheck.auditing.sites import RuleUsage
from opcheck.authorship import is_framework_file, is_library_file
from opcheck.diagnostics.description import describe_failure
from opcheck.findings import BadGradient, Finding, Inconclusive, Result


def build_rule_result(rule: CustomRule, usage: RuleUsage, checker: RuleChecker) -> Result:
    """Return the result of one rule of a recorded program."""
    verdict = checker.verdicts[rule]
    result = replace(
        sum_coverage(rule.name, [verdict]),
        file=wording.format_source_location(rule.file, rule.line).rpartition(":")[0],
        line=rule.line,
        seconds=round(verdict.seconds, 3),
        notes=list_rule_notes(rule, verdict),
        undifferentiated=list(dict.fromkeys([*result.undifferentiated for result in verdict.results])),
    )
    is_own_unverified = verdict.status is RuleStatus.INCONCLUSIVE and checker.is_own_file(rule.file)
    findings = []
    if verdict.status is RuleStatus.FAILED:
        findings = [describe_rule_failure(rule, verdict)]
    elif is_own_unverified and usage.is_differentiated and not verdict.needs_context:
        advice = f"Check it with a spec that says where it is smooth.\n{_format_ignore_advice(rule)}"
        message = f"The rule of {rule.label} could not be verified. {verdict.reason}."
        findings = [Inconclusive(message, check="gradient", reason=rule.label, diagnosis=[advice])]
    elif verdict.status is not RuleStatus.PASSED:
        notes = [f"The rule of {rule.label} was not checked."] if is_own_unverified else result.notes
        result = replace(result, status="skipped", reason=str(verdict), notes=notes)
    return result.apply_findings(findings, strict=checker.settings.strict)


def describe_rule_failure(rule: CustomRule, verdict: RuleVerdict) -> Finding:
    failure, isolated = verdict.failure, verdict.isolated
    assert failure and isolated
    variant = isolated.variant
    with jax.enable_x64(variant.enable_x64):
        finding = describe_failure([failure])
        finding = finding.replace_fields(reproducer=retarget_reproducer(finding.reproducer, isolated))
        intent = recognize_intent(isolated) if isinstance(finding, BadGradient) else None
    message, diagnosis = f"In the rule of {rule.label}: {finding.message}", list(finding.diagnosis)
    if intent:
        message += f" This looks like {intent}."
        diagnosis = [_format_ignore_advice(rule)]
    code = variant.rule.derivative_code
    if code and not is_framework_file(code.co_filename):  # The derivative of a `custom_gradient` is a closure.
        location = wording.format_source_location(code.co_filename, code.co_firstlineno)
        diagnosis.append(f"The derivative is computed at {location}.")
    diagnosis.append(_describe_origin(isolated.find_example(failure)))
    static_arguments = variant.call.format_static_arguments() if isinstance(variant.call, FlatCall) else {}
    # The example would have the rule's arguments, which no spec takes.
    return finding.replace_fields(
        message=message, reason=rule.label, inputs=finding.inputs | static_arguments, diagnosis=diagnosis, example=None
    )


def list_rule_notes(rule: CustomRule, verdict: RuleVerdict) -> list[str]:
    if verdict.status is RuleStatus.LIBRARY_MISMATCH:
        owner = "in an installed package" if is_library_file(rule.file) else "outside the selected sources"
        return [f"The rule of {rule.label}, {owner}, differs from the true derivative."]
    return verdict.notes


def sum_coverage(name: str, verdicts: Sequence[RuleVerdict]) -> Result:
    results = [*verdict.results for verdict in verdicts]
    point_counts = {check: sum(result.checks.get(check, 0) for result in results) for check in RULE_CHECKS}
    return Result(
        name,
        points=sum(result.points for result in results),
        shapes=sum(result.shapes for result in results),
        set_aside=sum(result.set_aside for result in results),
        resolution=max((result.resolution for result in results if result.resolution), default=None),
        checks={check: point_count for check, point_count in point_counts.items() if point_count},
        compile_count=sum(result.compile_count for result in results),
        signatures=[*result.signatures for result in results],
        skipped_signatures=[*verdict.skipped_variants for verdict in verdicts],
    )


def _format_ignore_advice(rule: CustomRule) -> str:
    return f'To leave it unchecked, add this line to [tool.opcheck] in pyproject.toml:\nignore = ["{rule.name}"]'


def _describe_origin(example: Example) -> str:
    location = wording.format_source_location(*example.call_site.location)
    caller = f"{example.sample.origin}, at {location}" if example.sample.origin else location
    if example.is_recorded:
        return f"These values reached it from {caller}."
    return f"These values are a perturbation of those that reached it from {caller}."
