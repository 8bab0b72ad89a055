"""From an op to its result: run the checks, shrink and diagnose a failure, and save the failing input."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.auditing.audit import RULE_CHECKS, Audit
from opcheck.auditing.backward_blame import name_backward_function
from opcheck.auditing.blame import attribute_to_rule, is_fixed_by_summing
from opcheck.auditing.inner_rules import find_wrong_inner_rule
from opcheck.checks.details import MissingSum
from opcheck.checks.result import Counterexample
from opcheck.diagnostics.budget import CallBudget
from opcheck.diagnostics.condition import add_condition
from opcheck.diagnostics.description import describe_failure, describe_inputs
from opcheck.diagnostics.kernel_dims import suggest_kernel_dims
from opcheck.diagnostics.rerun import CheckRerunner
from opcheck.diagnostics.shrinking import Shrinker, get_point
from opcheck.execution.meshes import place_on_mesh
from opcheck.execution.placement import DevicePlacement, describe_device, select_placement
from opcheck.findings import BadGradient, Finding, Result
from opcheck.generation import saved_failures
from opcheck.runner.check_runner import RunOutcome, run_checks, suppress_numerical_warnings
from opcheck.runner.cross_compilation import apply_cross_compilation
from opcheck.runner.sanitizer import SanitizedProcess, apply_sanitizer
from opcheck.settings import CHECKS, Settings, SpecError
from opcheck.spec.op import Op

type Outcome = tuple[Result, Finding | None]  # The coverage statistics, and the finding that will decide the status.

_PRELIMINARY_NOTICE = "The run ended before this finding was fully shrunk and diagnosed."
_BLAME_STEP_COUNT = 4  # Blame checks each inner rule in isolation, so it needs the calls of several steps.


def check_op(
    op: Op,
    settings: Settings,
    *,
    slot: int = 0,
    saved_at: Path | None = None,
    on_finding: Callable[[Result], None] | None = None,
    sanitized: SanitizedProcess | None = None,
) -> Result:
    """Check `op`, and shrink and diagnose its failure.

    Args:
        slot: The worker's index, which selects a GPU.
        saved_at: The path of the op's saved failing input.
        on_finding: Receives a preliminary result as soon as a failure is confirmed, and again when it is shrunk.
        sanitized: The process that runs the op's kernels under the sanitizer.
    """
    preliminary_findings: list[Finding] = []

    def publish_failure(failure: Counterexample) -> None:
        finding = describe_inputs(failure.finding, failure)
        finding = finding.replace_fields(diagnosis=[*finding.diagnosis, _PRELIMINARY_NOTICE])
        preliminary_findings.append(finding)
        if saved_at and failure.row is not None:
            saved_failures.save_failure(saved_at, get_point(failure))
        if on_finding:
            on_finding(Result(op.display_name).apply_findings([finding], xfail=op.xfail, raises=op.raises))

    def check_and_diagnose(placement: DevicePlacement) -> Outcome:
        outcome = run_checks(
            op, settings, placement, saved_at, explore_seconds=settings.explore, on_counterexample=publish_failure
        )
        result, finding = diagnose_outcome(outcome, placement)
        if outcome.scheduler.has_external_kernel and "purity" in settings.checks and "purity" not in op.skip:
            return apply_sanitizer(result, finding, settings.sanitize, sanitized)
        return result, finding

    def diagnose_outcome(outcome: RunOutcome, placement: DevicePlacement) -> Outcome:
        if not (outcome.counterexample and outcome.failed_check):
            return outcome.summary, find_wrong_inner_rule(outcome, settings) or outcome.inconclusive_finding
        rerunner = CheckRerunner(outcome.counterexample, outcome.failed_check, outcome.scheduler)
        shrinker = Shrinker(rerunner)
        shrinker.shrink_failure()
        if shrinker.simplest_failure is not outcome.counterexample:
            publish_failure(shrinker.simplest_failure)
        return outcome.summary, _diagnose_failure(shrinker.history, rerunner, settings, placement)

    try:
        return _run_on_device(op, settings, slot, check_and_diagnose)
    except KeyboardInterrupt as interrupt:
        if preliminary_findings:
            interrupt.add_note(f"{preliminary_findings[-1].kind}: {preliminary_findings[-1]}")
        raise


def audit_op(op: Op, settings: Settings, *, slot: int = 0, ignore: Sequence[str] = ()) -> Result:
    checks = tuple(name for name in RULE_CHECKS if name in settings.checks)
    if not checks:
        raise SpecError(f"An audit runs only the checks {', '.join(RULE_CHECKS)}.")
    if "gradient" in op.skip:
        return Result(op.display_name, status="skipped", reason="skip= names the gradient check")
    if op.host:  # A host op is not traced, so its own rule is the only one.
        return check_op(op, replace(settings, checks=checks), slot=slot)

    # The expected failure need not be in a custom rule, so a passing audit must not be reported as an unexpected pass.
    op_without_xfail = copy.copy(op)
    op_without_xfail.xfail = None
    result = _run_on_device(
        op_without_xfail, settings, slot, lambda placement: Audit(op, settings, placement, ignore).audit_model()
    )
    return result.apply_findings(result.findings, xfail=op.xfail, raises=op.raises) if result.findings else result


def _diagnose_failure(
    history: Sequence[Counterexample], rerunner: CheckRerunner, settings: Settings, placement: DevicePlacement
) -> Finding:
    original, op = history[0], history[0].evaluation.op
    finding = add_condition(describe_failure(history), history, rerunner)
    if dims_advice := suggest_kernel_dims(history[-1].evaluation.instance):
        finding = finding.replace_fields(diagnosis=[*finding.diagnosis, dims_advice])
    lacks_sum = isinstance(history[-1].details, MissingSum)
    with CallBudget(_BLAME_STEP_COUNT).limit_calls(original.evaluation):
        if lacks_sum and "grad" in op.rules and is_fixed_by_summing(op, settings, placement):
            finding = finding.replace_fields(diagnosis=["With that sum, the gradient is right."])
        if isinstance(finding, BadGradient) and not finding.reason:
            finding = name_backward_function(attribute_to_rule(finding, original, settings, placement), original)
    return finding


def _run_on_device(op: Op, settings: Settings, worker_index: int, run: Callable[[DevicePlacement], Outcome]) -> Result:
    """Select a device, call `run` with it, and derive the status from the outcome."""
    start_time = time.monotonic()
    platforms = op.devices and [*op.devices, *op.impls]
    placement = select_placement(settings.device, platforms, worker_index, settings.reference_device)
    reason = f"it runs only on {' or '.join(platforms or ())}"
    placement = placement and place_on_mesh(placement, op.mesh)
    if placement and platforms and placement.target.platform not in platforms:
        placement, reason = None, f"its mesh needs more {' or '.join(platforms)} devices"
    with suppress_numerical_warnings():
        result, finding = run(placement) if placement else (Result(op.display_name, reason=reason), None)
        if settings.compile_for and not finding:
            result, finding = apply_cross_compilation(result, op, settings)
    device = describe_device(placement.target) if placement else ""
    result = replace(result, device=device, seconds=round(time.monotonic() - start_time, 3))

    if finding:
        return result.apply_findings([finding], xfail=op.xfail, raises=op.raises, strict=settings.strict)
    if not result.checks:
        skip_reasons = dict.fromkeys(reason for name, reason in result.skipped.items() if name in settings.checks)
        return replace(result, status="skipped", reason=result.reason or f"no check ran: {'; '.join(skip_reasons)}")
    # A pass contradicts `xfail` only if every check was selected: the op may fail one that was not.
    runs_all_checks = placement is not None and set(settings.checks) == set(CHECKS)
    xfail = op.xfail if runs_all_checks else None
    return result.apply_findings([], xfail=xfail, raises=op.raises, strict=settings.strict)
