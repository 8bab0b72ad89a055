"""Results as plain text. Every other report format takes its wording from here."""

import html
import textwrap
from collections import Counter, defaultdict

from opcheck.findings import LoadError, Report, Result
from opcheck.plain_text import (
    DEFAULT_WIDTH,
    format_finding_lines,
    sanitize_line,
    sanitize_text,
    wrap_text,
)

STATUS_LABELS = {
    "passed": "PASS",
    "failed": "FAIL",
    "inconclusive": "INCONCLUSIVE",
    "xfailed": "XFAIL",
    "skipped": "SKIP",
}
_NAME_INDENT = "     "  # Aligns with the op's name after "PASS ".


def escape_html(text: str) -> str:
    return html.escape(sanitize_text(text))


def format_count(number: int, noun: str) -> str:
    """Return `1 point` or `1,024 points`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def format_location(item: Result | LoadError) -> str:
    return sanitize_line(f"{item.file}:{item.line}" if item.line else item.file)


def format_coverage(result: Result) -> str:
    """Return what was and was not verified in `result`, or the reason why it was skipped."""
    if result.status == "skipped":
        return result.reason or ""
    parts = [format_count(result.points, "point"), format_count(result.shapes, "shape")]
    if result.set_aside:
        parts.append(f"{result.set_aside} set aside")
    if result.resolution:
        parts.append(f"resolution {result.resolution:.1e}".replace("e-0", "e-"))
    counts = ", ".join(parts)
    if result.undifferentiated:  # Before the counts, so that wrapping keeps the names beside the status.
        return f"not differentiated: {', '.join(result.undifferentiated)}; {counts}"
    return counts


def list_remarks(result: Result) -> list[str]:
    """Return one line for each fact that qualifies the status of `result`."""
    lines = []
    if result.status == "xfailed":
        lines.append(f"Expected to fail: {result.reason}")
    lines += [f"Rule {name}: {verdict}" for name, verdict in result.rules.items()]
    if result.status == "passed":
        for description in dict.fromkeys(result.kernels.values()):
            names = [name for name in result.kernels if result.kernels[name] == description]
            lines.append(f"Kernels: {', '.join(names)} ({description})")
        if result.skipped:
            lines.append(f"Skipped: {_format_skipped_checks(result.skipped)}")
        if result.budget:
            lines.append(f"Cut short: {result.budget}")
    return lines + [f"Note: {note}" for note in result.notes]


def _format_skipped_checks(reason_by_check: dict[str, str]) -> str:
    checks_by_reason = defaultdict(list)
    for check, reason in reason_by_check.items():
        checks_by_reason[reason].append(check)
    return "; ".join(f"{', '.join(checks)} ({reason})" for reason, checks in checks_by_reason.items())


def _list_verbose_remarks(result: Result) -> list[str]:
    lines = [f"Check {name}: {format_count(point_count, 'point')}" for name, point_count in result.checks.items()]
    if coverage := result.branch_coverage:
        lines += [f"Branches: {coverage.covered_count} of {coverage.total_count}"] if coverage.total_count else []
        lines += [f"Missed branch: {location}" for location in coverage.missed_locations]
        lines += [f"Unmeasured branch: {location}" for location in coverage.unmeasured_locations]
    lines += [f"Signature: {signature}" for signature in result.signatures]
    return lines + [f"Skipped signature: {signature}" for signature in result.skipped_signatures]


def format_outcome(result: Result) -> str:
    """Return the kind of the finding in `result`, or its coverage if it has none."""
    return result.findings[0].kind if result.findings else format_coverage(result)


def format_headline_lines(result: Result, width: int) -> list[str]:
    """Return the status, the name and the outcome, wrapped at `width`."""
    prefix = f"{STATUS_LABELS[result.status]} {sanitize_line(result.name)}  "
    wrapper = textwrap.TextWrapper(
        width, initial_indent=prefix, subsequent_indent=_NAME_INDENT, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(sanitize_line(format_outcome(result))) or [prefix.rstrip()]


def format_detail_lines(result: Result, width: int = DEFAULT_WIDTH, *, is_verbose: bool = False) -> list[str]:
    """Return the lines below the headline: the findings of a failed op, then the remarks."""
    findings = [] if result.ok else result.findings
    lines = [*format_finding_lines(finding, width) for finding in findings]
    indent = "  " if lines else _NAME_INDENT
    remarks = list_remarks(result)
    if is_verbose:
        remarks += _list_verbose_remarks(result)
    return lines + [*wrap_text(remark, width, indent, is_hanging=True) for remark in remarks]


def format_result(result: Result, *, is_verbose: bool = False) -> str:
    first_line, *continuation_lines = format_headline_lines(result, DEFAULT_WIDTH)
    first_line = f"{first_line}  {format_location(result)}".rstrip()
    return "\n".join([first_line, *continuation_lines, *format_detail_lines(result, is_verbose=is_verbose)])


def format_totals(report: Report) -> str:
    status_counts = Counter[str](result.status for result in report.ops)
    parts = [f"{status_counts[status]} {status}" for status in STATUS_LABELS if status_counts[status]]
    if report.errors:
        parts.append(format_count(len(report.errors), "error"))
    if report.interrupted:
        parts.append("interrupted")
    environment = f" on {report.device} (JAX {report.jax}, seed {report.seed})" if report.device else ""
    return f"{', '.join(parts) or 'no ops'} in {report.seconds:.1f} s{environment}"
