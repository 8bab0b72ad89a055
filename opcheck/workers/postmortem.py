"""The finding for a worker that crashed or was killed, from its journal and the end of its output."""

import os
import re
import signal
from dataclasses import dataclass
from typing import Any

from opcheck.authorship import is_framework_file, is_opcheck_file
from opcheck.findings import Crash, Finding, Timeout
from opcheck.journal import JournalEntry

# The formats of faulthandler's dump.
_SECTION_START = re.compile(r"^(?=Fatal Python error|Current thread|Thread 0x|Stack \(most recent)", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_C_STACK_HEADER = "Current thread's C stack trace"
_C_FRAME = re.compile(r'  Binary file "(?P<file>.*)", at (?P<symbol>[^+\s]*)\+(?P<offset>0x[0-9a-f]+)')
# The signal handler and the interpreter's calls are on every C stack.
_RUNTIME_LIBRARY = re.compile(r"(lib)?python|lib(c|ffi|pthread)[.-]|_ctypes\.")

# These limits keep a finding within one screen.
_MAX_PYTHON_FRAMES = 8
_MAX_C_FRAMES = 4
_MAX_OUTPUT_LINES = 4
_MAX_LINE_LENGTH = 200


@dataclass(frozen=True)
class Termination:
    """Why a worker ended: it exited, or it exceeded `timeout`, or it was killed while using `memory_bytes`."""

    exit_code: int | None = None
    timeout: float | None = None
    memory_bytes: int | None = None


def describe_termination(termination: Termination, entry: JournalEntry, output: str) -> Finding:
    details: dict[str, Any] = {
        "stage": entry.stage,
        "evidence": _extract_evidence(output),
        "inputs": _format_inputs(entry),
    }
    if termination.timeout:
        message = f"The op did not return within {termination.timeout:g} s, at the stage {entry.stage}."
        advice = "If it needs longer, raise timeout=. If a loop diverges, narrow the inputs with min= and max=."
        return Timeout(f"{message} {advice}", **details)

    signal_name = None
    if termination.memory_bytes:
        cause = f"was stopped when it had taken {termination.memory_bytes / 1e9:.1f} GB of memory"
    elif termination.exit_code is not None and termination.exit_code < 0:
        signal_name = _get_signal_name(-termination.exit_code)
        cause = f"was killed by {signal_name}"
        if signal_name == "SIGKILL":
            cause += " (perhaps for lack of memory)"
    else:
        cause = f"ended its process with status {termination.exit_code}"
    return Crash(f"The op {cause}, at the stage {entry.stage}.", reason=signal_name, signal=signal_name, **details)


def _get_signal_name(signal_number: int) -> str:
    try:
        return signal.Signals(signal_number).name
    except ValueError:  # Most real-time signals have no name.
        return f"signal {signal_number}"


def _format_inputs(entry: JournalEntry) -> dict[str, str]:
    from opcheck.array_text import format_array  # Imports NumPy, which a parent otherwise does not need.

    if not entry.signature:
        return {}
    if not entry.inputs:
        return {"inputs": entry.signature}
    return {name: format_array(value) for name, value in entry.inputs.items()}


def _extract_evidence(output: str) -> list[str]:
    python_output, _, c_stack = output.partition(_C_STACK_HEADER)
    printed_text, *sections = _SECTION_START.split(python_output)
    printed_lines = printed_text.strip().splitlines()[-_MAX_OUTPUT_LINES:]
    printed_evidence = [f"printed: {line[:_MAX_LINE_LENGTH]}" for line in printed_lines]
    return [*_format_python_frames(sections), *_format_c_frames(c_stack), *printed_evidence]


def _format_c_frames(c_stack: str) -> list[str]:
    lines = []
    for frame in _C_FRAME.finditer(c_stack):
        library = os.path.basename(frame["file"])
        if not _RUNTIME_LIBRARY.match(library):
            lines.append(f"native: {library}, at {frame['symbol'][:_MAX_LINE_LENGTH]}+{frame['offset']}")
    return lines[:_MAX_C_FRAMES]


def _format_python_frames(thread_stacks: list[str]) -> list[str]:
    # The main thread comes last. Another thread is relevant only if it crashed or is running the user's code.
    *other_stacks, main_stack = thread_stacks or [""]
    relevant_stacks = [stack for stack in other_stacks if stack.startswith("Current") or _has_user_frame(stack)]
    all_frames = _PYTHON_FRAME.finditer("".join([*relevant_stacks, main_stack]))
    frames = [frame for frame in all_frames if not is_opcheck_file(frame["file"])]
    # The innermost frame shows what was running, even if it is in JAX or in the standard library.
    callers = [
        frame for frame in frames[1:] if not is_framework_file(frame["file"]) and not frame["file"].startswith("<")
    ]
    shown_frames = [*frames[:1], *callers][:_MAX_PYTHON_FRAMES]
    return [f"at {frame['file']}:{frame['line']}, in {frame['function']}" for frame in shown_frames]


def _has_user_frame(stack: str) -> bool:
    return any(not is_framework_file(frame["file"]) for frame in _PYTHON_FRAME.finditer(stack))
