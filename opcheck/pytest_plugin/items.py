"""Specs as pytest collectors, and ops as tests. Each op is checked in a worker, as on the command line."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest

from opcheck.findings import LoadError
from opcheck.plain_text import sanitize_line, sanitize_text
from opcheck.pytest_plugin import OP_IDENTITY_KEY
from opcheck.pytest_plugin.session import get_session_state
from opcheck.reporting import text
from opcheck.settings import SpecError
from opcheck.workers.messages import OpInfo


class OpcheckNote(UserWarning):
    """A note on an op that passed."""


class SpecFile(pytest.File):
    """A file on pytest's command line. Unless `is_known_spec`, it may belong to another tool."""

    def __init__(self, *, is_known_spec: bool, **options: Any) -> None:
        super().__init__(**options)
        self.is_known_spec = is_known_spec

    def collect(self) -> Iterator[pytest.Item]:
        return collect_ops(self, self.is_known_spec)


def collect_ops(file: pytest.File, is_known_spec: bool) -> Iterator[pytest.Item]:
    """Load `file` in a worker, and yield an item for each op, or one for the error."""
    try:
        reply = get_session_state(file.config).get_worker(file.path).load_spec()
    except SpecError as error:
        raise file.CollectError(sanitize_text(str(error))) from None
    if isinstance(reply, LoadError):
        # pytest.importorskip raises Skipped.
        is_skipped = reply.message.startswith("Skipped:") or not is_known_spec
        yield LoadErrorItem.from_parent(file, name="load", error=reply, is_skipped=is_skipped)
        return
    for op in reply.ops:
        yield OpItem.from_parent(file, name=sanitize_line(op.name), op=op)


class LoadErrorItem(pytest.Item):
    """The test for a spec that does not load. A collection error would stop every other spec too."""

    def __init__(self, *, error: LoadError, is_skipped: bool, **options: Any) -> None:
        super().__init__(**options)
        self.error = error
        self.is_skipped = is_skipped
        self.add_marker("opcheck")

    def runtest(self) -> None:
        if self.is_skipped:
            _skip_test(self.error.message.partition("\n")[0])
        _report_load_error(self.error)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, max(self.error.line - 1, 0), self.path.name


class OpItem(pytest.Item):
    def __init__(self, *, op: OpInfo, **options: Any) -> None:
        super().__init__(**options)
        self.op = op
        self.stash[OP_IDENTITY_KEY] = op.identity
        self.add_marker("opcheck")

    def runtest(self) -> None:
        worker = get_session_state(self.config).get_worker(self.path)
        try:
            result = worker.check_op(self.op)
        except BaseException:  # After Ctrl-C, for example, the worker is still checking this op.
            worker.close()
            raise
        if isinstance(result, LoadError):
            _report_load_error(result)
        self.user_properties += [(name, getattr(result, name)) for name in ("points", "shapes", "resolution", "device")]
        if result.status == "xfailed":
            pytest.xfail(sanitize_line(result.reason or ""))
        if result.status == "skipped":
            _skip_test(result.reason or "")
        content = text.format_result(result, is_verbose=self.config.get_verbosity() > 0)
        if result.findings:
            pytest.fail(content, pytrace=False)
        self.add_report_section("call", "opcheck", content)
        for note in result.notes:
            warnings.warn_explicit(sanitize_text(note), OpcheckNote, str(self.path), self.op.line)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, max(self.op.line - 1, 0), self.name


def _skip_test(reason: str) -> NoReturn:
    # `pytest.skip` would report this line as the location, instead of the spec's.
    raise pytest.skip.Exception(sanitize_line(reason), _use_item_location=True)


def _report_load_error(error: LoadError) -> NoReturn:
    pytest.fail(f"{text.format_location(error)}: {sanitize_text(error.message)}", pytrace=False)
