"""Output for GitHub Actions: annotations and the step summary."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from opcheck.findings import Report, Result
from opcheck.reporting import formats, text

_MAX_ANNOTATIONS = 10  # Of each level. GitHub drops a step's later ones.


class _Annotation(NamedTuple):
    file: str
    line: int
    title: str
    message: str


def is_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextmanager
def suspend_workflow_commands() -> Iterator[None]:
    """Stop GitHub's runner from interpreting printed lines as commands, since results contain the user's text."""
    if not is_github_actions():
        yield
        return
    token = uuid.uuid4().hex
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)


def publish_report(report: Report) -> None:
    """Print annotations for the errors, failures and notes, and append the step summary."""
    errors = [_Annotation(error.file, error.line, "opcheck", error.message) for error in report.errors]
    errors += [_annotate_result(result, result.findings[0].kind) for result in report.ops if not result.ok]
    _print_annotations("error", errors)
    _print_annotations(
        "notice", [_annotate_result(result, "note") for result in report.ops if result.ok and result.notes]
    )
    with suppress(KeyError, OSError), open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(formats.format_step_summary(report, formats.MAX_SUMMARY_BYTES - summary.tell()))


def _annotate_result(result: Result, kind: str) -> _Annotation:
    return _Annotation(result.file, result.line, f"{result.name}: {kind}", "\n".join(text.format_detail_lines(result)))


def _print_annotations(level: str, annotations: list[_Annotation]) -> None:
    """If there are too many, the last one lists the rest."""
    if len(annotations) > _MAX_ANNOTATIONS:
        annotations, rest = annotations[: _MAX_ANNOTATIONS - 1], annotations[_MAX_ANNOTATIONS - 1 :]
        message = "\n".join(f"{item.file}:{item.line}: {item.title}" for item in rest)
        annotations.append(rest[0]._replace(title=f"opcheck: {len(rest)} more", message=message))
    for file, line, title, message in annotations:
        relative_path = os.path.relpath(file or ".", os.environ.get("GITHUB_WORKSPACE", "."))
        print(formats.format_annotation(level, relative_path, line, title, message))
