"""A run of `opcheck exec`: record the script, check its rules, write the reports and compute the exit status."""

import signal
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from opcheck.auditing.session import NO_RULES_MESSAGE, RecordingSession
from opcheck.commands.script import Script
from opcheck.findings import LoadError, Report
from opcheck.reporting.report_files import write_reports
from opcheck.reporting.reproducer_files import write_reproducers
from opcheck.settings import Settings, SpecError
lazy from opcheck.commands import github
lazy from opcheck.reporting.terminal import Terminal


def check_script(
    script: Script,
    settings: Settings,
    report_paths: Mapping[str, Path],
    reproducer_directory: Path | None,
    is_verbose: bool,
) -> int:
    session = RecordingSession(settings, script.directory)
    session.start_recording()
    script_status = script.run_script()

    report = Report(settings.seed, interrupted=script_status in (128 + signal.SIGINT, 128 + signal.SIGTERM))
    start_time = time.monotonic()
    terminal = Terminal(is_verbose)
    terminal.console.file = sys.stderr  # The script's stdout may be data.
    with redirect_stdout(sys.stderr), github.suspend_workflow_commands():
        try:
            for _ in session.check_rules(report):
                terminal.print_event(report.ops[-1], report.device)
            session.validate_names(report)
            _require_checked_rule(report, settings)
        except SpecError as error:
            report.errors.append(LoadError(script.name, str(error)))
            terminal.print_event(report.errors[0], "")
        except KeyboardInterrupt:
            report.interrupted, script_status = True, 128 + signal.SIGINT
    report.seconds = round(time.monotonic() - start_time, 3)

    has_written_reports = write_reports(report, report_paths)
    if reproducer_directory and not report.interrupted:
        for line in write_reproducers(report.ops, reproducer_directory):
            print(line, file=sys.stderr)
    check_status = 2 if report.errors or not has_written_reports else int(not all(result.ok for result in report.ops))
    terminal.print_totals(report, is_success=check_status == 0)
    if github.is_github_actions():
        with redirect_stdout(sys.stderr):
            github.publish_report(report)
    return script_status or check_status


def _require_checked_rule(report: Report, settings: Settings) -> None:
    if not report.ops:
        raise SpecError(NO_RULES_MESSAGE)
    if not any(result.checks or result.findings or result.name in settings.ignore for result in report.ops):
        raise SpecError("None of the custom rules that the run reached could be checked.")
