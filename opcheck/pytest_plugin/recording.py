"""`pytest --opcheck`: recording the custom rules that the tests call, and checking them when the session ends."""

import pickle
import time
from collections.abc import Generator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pytest

from opcheck.auditing.session import NO_RULES_MESSAGE, RecordingSession
from opcheck.findings import LoadError, Report, Result
from opcheck.plain_text import sanitize_text
from opcheck.reporting import text
from opcheck.reporting.report_files import validate_report_paths, write_reports
from opcheck.reporting.reproducer_files import prepare_reproducer_directory, write_reproducers
from opcheck.settings import Settings, SpecError

_REPORT_FORMATS = ("json", "html")
_STATUS_PRECEDENCE = ("failed", "inconclusive", "passed", "skipped")
_WORKER_OUTPUT_KEY = "opcheck_report"


class RecordingPlugin:
    """Under pytest-xdist, each worker checks the rules that it recorded, and the controller merges the results."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        options = {field.name: config.getoption(f"opcheck_{field.name}", None) for field in fields(Settings)}
        directory = config.invocation_params.dir
        settings = Settings.from_project(config.rootpath, directory).apply_options(options)
        paths = {name: config.getoption(f"opcheck_{name}") for name in _REPORT_FORMATS}
        self._report_paths: dict[str, Path] = {name: directory / path for name, path in paths.items() if path}
        validate_report_paths(self._report_paths, option_prefix="--opcheck-")
        repro = config.getoption("opcheck_repro")
        self._reproducer_directory: Path | None = directory / repro if repro else None
        if self._reproducer_directory:
            prepare_reproducer_directory(self._reproducer_directory)
        self._reproducer_lines: list[str] = []
        self._report = Report(settings.seed)
        self._session = RecordingSession(settings, config.rootpath)
        self._session.start_recording()
        config.add_cleanup(self._session.stop_recording)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._session.set_origin(item.nodeid)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if not (content := getattr(node, "workeroutput", {}).get(_WORKER_OUTPUT_KEY)):
            self._report.errors.append(LoadError(node.gateway.id, "The worker died before it checked its rules."))
            return
        worker_report = pickle.loads(content)
        self._report.ops += worker_report.ops
        self._report.errors += worker_report.errors
        self._report.seconds = max(self._report.seconds, worker_report.seconds)
        if worker_report.device:
            self._report.device, self._report.jax = worker_report.device, worker_report.jax

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report, start_time = self._report, time.monotonic()
        is_worker = hasattr(self._config, "workeroutput")
        try:
            list(self._session.check_rules(report))
            if not is_worker:
                self._session.validate_names(report)
        except SpecError as error:
            report.errors.append(LoadError("--opcheck", str(error)))
        report.seconds = round(report.seconds + time.monotonic() - start_time, 3)
        if is_worker:
            self._config.workeroutput[_WORKER_OUTPUT_KEY] = pickle.dumps(report)  # type: ignore[attr-defined]
            return

        report.ops = _merge_results(report.ops)
        report.interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        has_written_reports = write_reports(report, self._report_paths)
        if self._reproducer_directory and not report.interrupted:
            self._reproducer_lines += write_reproducers(report.ops, self._reproducer_directory)
        if session.exitstatus != pytest.ExitCode.OK:
            return
        if report.errors or not has_written_reports:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif not all(result.ok for result in report.ops):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        report = self._report
        terminalreporter.section("opcheck")
        for result in report.ops:
            content = text.format_result(result, is_verbose=self._config.get_verbosity() > 1)
            terminalreporter.write_line(content if result.ok else f"\n{content}\n")
        for line in self._reproducer_lines:
            terminalreporter.write_line(line)
        for error in report.errors:
            terminalreporter.write_line(f"ERROR {error.file}: {sanitize_text(error.message)}", red=True)
        is_success = not report.errors and all(result.ok for result in report.ops)
        totals = f"Custom rules: {text.format_totals(report)}" if report.ops else NO_RULES_MESSAGE
        terminalreporter.write_line(totals, red=not is_success, bold=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_count_failed_rules(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        """Add the failed rules to pytest's last line, which would otherwise show only tests that passed."""
        yield
        for result in self._report.ops:
            if not result.ok:
                terminalreporter._add_stats("failed by opcheck", [result])


def _merge_results(results: Sequence[Result]) -> list[Result]:
    """Return one result for each rule: the worst that any worker had, with the coverage of all that agree."""
    merged: dict[tuple[str, int, str], Result] = {}
    for result in sorted(results, key=lambda result: (_STATUS_PRECEDENCE.index(result.status), result.signatures)):
        key = result.file, result.line, result.name
        first = merged.setdefault(key, result)
        if first is not result and first.status == "passed":
            signatures = list(dict.fromkeys(first.signatures + result.signatures))
            merged[key] = replace(
                first,
                points=first.points + result.points,
                set_aside=first.set_aside + result.set_aside,
                shapes=len(signatures),
                signatures=signatures,
                checks={name: count + result.checks.get(name, 0) for name, count in first.checks.items()},
                resolution=max(filter(None, (first.resolution, result.resolution)), default=None),
                notes=list(dict.fromkeys(first.notes + result.notes)),
            )
    return [merged[key] for key in sorted(merged)]
