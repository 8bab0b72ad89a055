"""Validating and writing the paths of `--json`, `--junit` and `--html`, without destroying any other data."""

import errno
import fcntl
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from opcheck.files import write_file_atomically
from opcheck.findings import Report
from opcheck.settings import SpecError
lazy from opcheck.reporting import formats
lazy from opcheck.reporting.json_report import format_json
lazy from opcheck.reporting.page import format_html

_DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<descriptor>\d+)")
_MAX_LINK_DEPTH = 40  # Linux gives ELOOP beyond this.
_REPORT_SUFFIXES = (".json", ".xml", ".html", ".htm")
_REPORT_HEADER = re.compile(
    rb'\s*(\{\s*"schema": ?\d+,\s*"seed"|(<\?xml[^>]*>\s*)?<testsuite|<!doctype html>.*<title>opcheck report<)',
    re.DOTALL,
)
_HEADER_BYTES = 1024  # Includes the title of an HTML report.


def validate_report_paths(report_paths: Mapping[str, Path], option_prefix: str = "--") -> None:
    """Raise `SpecError` before a run if `write_report_file` would fail after it. The keys are format names."""
    targets = set()
    for format_name, path in report_paths.items():
        option = option_prefix + format_name
        if path.suffix == ".py":
            raise SpecError(
                f"{option} {path} would overwrite a Python file. Name the report's own file after {option}."
            )
        try:
            target = _resolve_target(path)
            _require_writable(target)
        except OSError as error:
            raise SpecError(f"{option} {path} cannot be written: {error.strerror}.") from None
        if target in targets:
            raise SpecError(f"Two reports have the same path, {path}. Give each its own.")
        targets.add(target)


def write_reports(report: Report, report_paths: Mapping[str, Path]) -> bool:
    """Try to write every report, and return whether all succeeded."""
    formatters = {"json": format_json, "junit": formats.format_junit, "html": format_html}
    has_succeeded = True
    for format_name, path in report_paths.items():
        try:
            write_report_file(path, formatters[format_name](report).encode())
        except OSError as error:
            print(f"Error: {path} could not be written: {error.strerror}.", file=sys.stderr)
            has_succeeded = False
    return has_succeeded


def write_report_file(path: Path, content: bytes) -> None:
    """Append to a stream such as /dev/stdout, and replace a regular file."""
    target = _resolve_target(path)
    descriptor = _get_own_descriptor(target)
    if descriptor is not None:
        # Reopening the path would truncate a redirected log, and would not share the shell's file offset.
        sys.stdout.flush()
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(content)
    elif _is_stream(target):
        with target.open("ab") as stream:
            stream.write(content)
    else:
        write_file_atomically(target, content)


def _resolve_target(path: Path) -> Path:
    """Follow symbolic links as far as a file or a descriptor. Raise `OSError` if they lead to an unrelated file."""
    target = path
    for _ in range(_MAX_LINK_DEPTH):
        target = target.parent.resolve() / target.name
        if _DESCRIPTOR_PATH.fullmatch(str(target)) or not target.is_symlink():
            break
        target = target.parent / target.readlink()
    else:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    if path.is_symlink() and not _is_stream(target) and not _is_report_file(target):
        message = f"it is a symbolic link, and would overwrite {target}, which is not a report"
        raise PermissionError(errno.EPERM, message)
    return target


def _is_stream(target: Path) -> bool:
    return bool(_DESCRIPTOR_PATH.fullmatch(str(target))) or (target.exists() and not target.is_file())


def _is_report_file(target: Path) -> bool:
    """Decide by content, since `package.json` and `pom.xml` have a report's suffix. Without content, by suffix."""
    if not target.exists() or target.stat().st_size == 0:
        return target.suffix in _REPORT_SUFFIXES
    with target.open("rb") as file:
        return bool(_REPORT_HEADER.match(file.read(_HEADER_BYTES)))


def _get_own_descriptor(target: Path) -> int | None:
    match = _DESCRIPTOR_PATH.fullmatch(str(target))
    if match and match["pid"] in (None, str(os.getpid())):
        return int(match["descriptor"])
    return None


def _require_writable(target: Path) -> None:
    descriptor = _get_own_descriptor(target)
    if descriptor is not None:
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise PermissionError(errno.EBADF, f"descriptor {descriptor} is read-only")
        return
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a directory")
    if not _is_stream(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
