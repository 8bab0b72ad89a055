"""Reports for CI systems: JUnit XML, and the annotations and step summary of GitHub Actions."""

from collections.abc import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from opcheck.findings import Report, Result
from opcheck.plain_text import sanitize_line, sanitize_text
from opcheck.reporting import text

MAX_SUMMARY_BYTES = 2**20  # GitHub drops a larger step summary.
_SUMMARY_RESERVE_BYTES = 1000  # For the title, the table's tags and the last line.


def format_junit(report: Report) -> str:
    root = Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opcheck", time=f"{report.seconds:.3f}")
    for error in report.errors:
        test_case = _add_test_case(suite, error.file, "load", error.line)
        _add_outcome(test_case, "error", error.message, message=error.message.partition("\n")[0])
    for result in report.ops:
        _add_result(suite, result)
    if report.interrupted:
        test_case = _add_test_case(suite, "opcheck", "run")
        _add_outcome(test_case, "error", "The run was interrupted.", message="interrupted")

    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _add_result(suite: Element, result: Result) -> None:
    test_case = _add_test_case(suite, result.file, result.name, result.line, result.seconds)
    content = text.format_result(result)
    if not result.ok:
        finding = result.findings[0]
        _add_outcome(test_case, "failure", content, type=finding.kind, message=finding.message)
    elif result.status == "passed":
        _add_outcome(test_case, "system-out", content)
    else:
        _add_outcome(test_case, "skipped", content, message=result.reason or result.status)


def _add_test_case(suite: Element, file: str, name: str, line: int = 0, seconds: float = 0) -> Element:
    classname = file.removesuffix(".py").replace("/", ".").lstrip(".")  # Jenkins takes the last part as the class.
    attributes = {"classname": classname, "name": name, "file": file, "line": str(line), "time": f"{seconds:.3f}"}
    return ElementTree.SubElement(suite, "testcase", {key: sanitize_line(value) for key, value in attributes.items()})


def _add_outcome(test_case: Element, tag: str, content: str, **attributes: str) -> None:
    outcome = ElementTree.SubElement(test_case, tag, {key: sanitize_text(value) for key, value in attributes.items()})
    outcome.text = sanitize_text(content)


def format_annotation(level: str, file: str, line: int, title: str, message: str) -> str:
    """Return a GitHub workflow command. `level` is "error" or "notice"."""
    property_delimiters = ":,"
    file = _percent_encode(file, property_delimiters)
    title = _percent_encode(title, property_delimiters)
    return f"::{level} file={file},line={line or 1},title={title}::{_percent_encode(message)}"


def _percent_encode(value: str, delimiters: str = "") -> str:
    escapes = {ord(character): f"%{ord(character):02X}" for character in "%\r\n" + delimiters}
    return sanitize_text(value).translate(escapes)


def format_step_summary(report: Report, max_bytes: int = MAX_SUMMARY_BYTES) -> str:
    """Return at most `max_bytes` of UTF-8. The failures have priority over the table's rows."""
    remaining_bytes = max_bytes - _SUMMARY_RESERVE_BYTES
    omitted_count = 0

    def join_fitting_blocks(blocks: Iterable[str]) -> str:
        nonlocal remaining_bytes, omitted_count
        fitting_blocks = []
        for block in blocks:
            if (size := len(block.encode())) <= remaining_bytes:
                remaining_bytes -= size
                fitting_blocks.append(block)
            else:
                omitted_count += 1
        return "".join(fitting_blocks)

    details = [f"{text.format_location(error)}\n{error.message}" for error in report.errors]
    details += [text.format_result(result) for result in report.ops if not result.ok]
    failures = join_fitting_blocks(f"<pre>{_escape_html_block(detail)}</pre>\n\n" for detail in details)
    rows = join_fitting_blocks(map(_format_summary_row, report.ops))
    title = _escape_html_block(text.format_totals(report))
    footer = f"<p>Entries omitted for size: {omitted_count}. The log has all.</p>\n\n" if omitted_count else ""
    return f"<h3>opcheck: {title}</h3>\n<table>{rows}</table>\n\n{failures}{footer}"


def _format_summary_row(result: Result) -> str:
    values = (text.STATUS_LABELS[result.status], result.name, text.format_outcome(result))
    cells = "".join(f"<td>{_escape_html_block(value)}</td>" for value in values)
    return f"<tr>{cells}</tr>"


def _escape_html_block(value: str) -> str:
    """Also escape newlines: a blank line would end the HTML block, and GitHub would parse the rest as Markdown."""
    return text.escape_html(value).replace("\n", "&#10;")
