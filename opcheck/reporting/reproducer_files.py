"""`--repro DIR`: writing a script for each finding, and confirming that the script shows the fault."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from opcheck.files import write_file_atomically
from opcheck.findings import Finding, Result
from opcheck.plain_text import sanitize_line
from opcheck.settings import DEFAULT_TIMEOUT, SpecError
lazy from opcheck.reporting import reproducer

_MAX_NAME_LENGTH = 80


def prepare_reproducer_directory(directory: Path) -> None:
    """Raise `SpecError` before a run if `write_reproducers` would fail after it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SpecError(f"--repro {directory} cannot be written as a directory: {error.strerror}.") from None


def write_reproducers(results: Iterable[Result], directory: Path) -> Iterator[str]:
    """Yield a line of text for each finding of a failed op. No existing file is replaced."""
    for result in results:
        for finding in result.findings if result.status == "failed" else ():
            yield sanitize_line(_write_reproducer(finding, result.name, directory))


def _write_reproducer(finding: Finding, op_name: str, directory: Path) -> str:
    if not finding.reproducer:
        return f"No reproducer for {op_name}: its {finding.kind} cannot be written as a script in plain JAX."
    base_stem = "repro_" + re.sub(r"\W+", "_", op_name, flags=re.ASCII).strip("_")[:_MAX_NAME_LENGTH]
    stems = (f"{base_stem}_{number}" if number > 1 else base_stem for number in count(1))
    stem = next(stem for stem in stems if not any(directory.glob(f"{stem}.*")))
    contents = reproducer.format_reproducer(finding, stem)
    script_path = directory / f"{stem}.py"
    try:
        for file_name, content in contents.items():
            write_file_atomically(directory / file_name, content)
    except OSError as error:
        return f"No reproducer for {op_name}: {script_path} could not be written: {error.strerror}."
    if not (reason := _find_script_problem(script_path)):
        return f"Reproducer for {op_name}: {script_path}"
    for file_name in contents:
        (directory / file_name).unlink()
    return f"No reproducer for {op_name}: in plain JAX, {reason}"


def _find_script_problem(script_path: Path) -> str | None:
    """Run the script, and return why it does not show the fault."""
    try:
        command = [sys.executable, str(script_path.resolve())]
        environment = os.environ | {"JAX_TRACEBACK_FILTERING": "off"}  # So that the last line is the exception.
        process = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=DEFAULT_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish within {DEFAULT_TIMEOUT:g} s."
    if reproducer.FAULT_LINE in process.stdout:
        return None
    if process.returncode == 0:
        return "the fault did not show at the reported point."
    last_line = process.stderr.strip().rpartition("\n")[2]
    return f"it ended with status {process.returncode}: {last_line}"
