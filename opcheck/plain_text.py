"""One finding as plain text. `Finding.__str__` and the reports both use it."""

import re
import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcheck.findings import Finding

DEFAULT_WIDTH = 100  # Columns, for text that is not written to a terminal.
_DETAIL_INDENT = "    "
_INPUT_SEPARATOR = "   "
# Control codes, bidirectional overrides, and code points that are invalid in UTF-8 or XML.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def sanitize_text(text: str) -> str:
    """Replace the characters that could corrupt a terminal or an XML file with backslash escapes."""
    return _UNSAFE_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def sanitize_line(text: str) -> str:
    """Like `sanitize_text`, but also escape newlines."""
    return sanitize_text(text).replace("\n", "\\n")


def wrap_text(text: str, width: int, indent: str = "  ", *, is_hanging: bool = False) -> list[str]:
    """Sanitize and wrap `text`. Lines break only at spaces, so that paths and numbers stay intact.

    If `is_hanging`, continuation lines are indented further, which separates the entries of a list.
    """
    subsequent_indent = f"{indent}  " if is_hanging else indent
    wrapper = textwrap.TextWrapper(
        width,
        initial_indent=indent,
        subsequent_indent=subsequent_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [*wrapper.wrap(paragraph) for paragraph in sanitize_text(text).split("\n")]


def format_finding(finding: Finding) -> str:
    return "\n".join(format_finding_lines(finding)).lstrip()


def format_finding_lines(finding: Finding, width: int = DEFAULT_WIDTH) -> list[str]:
    """Return the message, the inputs with the evidence, and the diagnosis, separated by blank lines."""
    message = wrap_text(finding.message, width)
    evidence = [f"{_DETAIL_INDENT}{sanitize_line(line)}".rstrip() for line in finding.evidence]
    details = _format_inputs(finding, width) + evidence
    conclusion = _format_diagnosis(finding, width) + _format_reproducers(finding)

    lines: list[str] = []
    for block in (message, details, conclusion):
        if lines and block:
            lines.append("")
        lines += block
    return lines


def _format_inputs(finding: Finding, width: int) -> list[str]:
    lines = [f"{name} = {value}" for name, value in finding.inputs.items()]
    joined_length = sum(len(line) + len(_INPUT_SEPARATOR) for line in lines)
    if lines and joined_length < width - len(_DETAIL_INDENT):
        lines = [_INPUT_SEPARATOR.join(lines)]
    if finding.shrunk_from:
        lines.append(f"(shrunk from {finding.shrunk_from})")
    return [*wrap_text(sanitize_line(line), width, _DETAIL_INDENT, is_hanging=True) for line in lines]


def _format_diagnosis(finding: Finding, width: int) -> list[str]:
    locations = {"Fails when": finding.condition, "Wrong in": finding.region}
    paragraphs = [f"{label}: {text}" for label, text in locations.items() if text] + finding.diagnosis
    explanation = " ".join([finding.message, *finding.diagnosis])
    if finding.reason and finding.reason not in explanation:
        paragraphs.append(f"Blame: {finding.reason}")
    return [*wrap_text(paragraph, width) for paragraph in paragraphs]


def _format_reproducers(finding: Finding) -> list[str]:
    """These lines are never wrapped, so that they can be copied."""
    reproducers = {"Keep": finding.example, "Replay": finding.replay}
    return [f"  {label}: {sanitize_line(code)}" for label, code in reproducers.items() if code]
