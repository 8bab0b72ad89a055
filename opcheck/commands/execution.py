"""A run from the command line: check the ops, print the results, write the reports and compute the exit status."""

import io
import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcheck.auditing.ownership import ProjectSources
from opcheck.commands import github
from opcheck.findings import LoadError, Report
from opcheck.plain_text import sanitize_line
from opcheck.reporting.report_files import write_reports
from opcheck.reporting.reproducer_files import write_reproducers
from opcheck.reporting.terminal import Terminal
from opcheck.settings import Settings, SpecError
from opcheck.workers.environment import is_jax_variable
from opcheck.workers.pool import Pool
from opcheck.workers.selection import Selection
from opcheck.workers.spec_config import SpecConfig


@dataclass(frozen=True)
class RunOptions:
    settings: Settings  # For `jobs` and the report's `seed`. Each spec is checked with its own settings.
    report_paths: Mapping[str, Path]  # By format.
    is_audit: bool
    is_verbose: bool
    allows_empty: bool
    reproducer_directory: Path | None = None


def execute_run(selection: Selection, configs: Mapping[str, SpecConfig], options: RunOptions) -> int:
    """Check the ops of `selection`, and return the exit status. `configs` has an entry for each of its files."""
    _ignore_stdout_errors()
    start_time = time.monotonic()
    report = Report(options.settings.seed)
    terminal = Terminal(options.is_verbose)
    pool = Pool(selection, configs, options.settings.jobs, options.is_audit, report)
    received_signals = _record_stop_signals()

    with github.suspend_workflow_commands(), terminal.progress, closing(pool.stream_events()) as events:
        _print_exclusions(selection)
        _print_conftest_assignments(configs)
        for event in events:
            if event:
                report.add_event(event)
                terminal.print_event(event, report.device)
            preliminary_results = pool.list_preliminary_results()
            terminal.update_progress(list(pool.running_ops.values()), len(pool.op_indices), preliminary_results)
            if received_signals:
                for result in preliminary_results:
                    report.add_event(result)
                    terminal.print_event(result, report.device)
                break
        report.interrupted = bool(received_signals)
        report.seconds = round(time.monotonic() - start_time, 3)
        if not (selection.match_count or report.errors or received_signals):
            report.errors.append(_create_no_ops_error(selection))
            terminal.print_event(report.errors[0], "")

    if options.is_audit and options.settings.ignore and not received_signals:
        _validate_ignored_names(report, options.settings, terminal)
    report.ops.sort(key=lambda result: pool.op_indices[result.file, result.name])
    report.errors.sort(key=lambda error: error.file)
    has_written_reports = write_reports(report, options.report_paths)
    if options.reproducer_directory and not received_signals:
        for line in write_reproducers(report.ops, options.reproducer_directory):
            print(line)
    # A shard without ops has no results, and succeeds.
    is_empty = {result.status for result in report.ops} == {"skipped"} and not options.allows_empty
    if received_signals:
        exit_status = 128 + received_signals[0]
    elif report.errors or not has_written_reports:
        exit_status = 2
    elif is_empty:
        print("Error: every op was skipped. To exit with 0 in this case, pass --allow-empty.")
        exit_status = 2
    else:
        exit_status = 0 if all(result.ok for result in report.ops) else 1
    terminal.print_totals(report, is_success=exit_status == 0)
    if github.is_github_actions():
        github.publish_report(report)
    return exit_status


def _validate_ignored_names(report: Report, settings: Settings, terminal: Terminal) -> None:
    rule_names = {label.partition(" (")[0] for result in report.ops for label in result.rules}
    try:
        ProjectSources(settings.source, Path.cwd()).validate_ignored_names(settings.ignore, rule_names)
    except SpecError as error:
        report.errors.append(LoadError("ignore", str(error)))
        terminal.print_event(report.errors[-1], "")


def _record_stop_signals() -> list[int]:
    """Return a list to which each stop signal is appended, so that the run can still write its reports."""
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup ignores SIGHUP on purpose, whereas a shell ignores SIGINT in every background job.
        if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda number, frame: received_signals.append(number))
    return received_signals


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _ignore_stdout_errors() -> None:
    """Keep a closed pipe, a full disk or an encoding error on stdout from aborting the run and losing its reports."""
    if sys.stdout is not sys.__stdout__:
        return
    if sys.stdout is None:
        raw_file, encoding = _ErrorIgnoringFile(os.devnull, "w"), None
    else:
        raw_file, encoding = _ErrorIgnoringFile(1, "w", closefd=False), sys.stdout.encoding
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw_file), encoding, "backslashreplace", line_buffering=True)


def _print_exclusions(selection: Selection) -> None:
    for path, reason in selection.exclusions.items():
        print(f"Not loaded: {sanitize_line(str(path))}: {reason}.")
    if selection.exclusions:
        print("To check the ops in such a file, name it on the command line.")


def _print_conftest_assignments(configs: Mapping[str, SpecConfig]) -> None:
    lines = []
    for config in configs.values():
        values = config.environment.variables | config.environment.jax_config
        for assignment in config.conftest_assignments:
            name = assignment.name
            location = f"{os.path.relpath(assignment.path)}:{assignment.line}"
            if name not in values:
                option = "--env" if is_jax_variable(name) else "--jax-config"
                lines.append(f"Not applied: {location} computes {name}. Pass {option} {name}=VALUE.")
            elif assignment.is_static and values[name] == assignment.value:
                lines.append(f"From {location}: {name}={assignment.value!r}")
    for line in dict.fromkeys(lines):
        print(sanitize_line(line))


def _create_no_ops_error(selection: Selection) -> LoadError:
    location = ", ".join(map(str, list(selection.files or selection.exclusions)[:3]))
    if selection.keyword:
        return LoadError(location, f"No op has {selection.keyword!r} in its name.")
    message = "No ops were found. Declare one at the top level of a .py file: name = opcheck.op(fn, inputs={...})."
    return LoadError(location, message)
