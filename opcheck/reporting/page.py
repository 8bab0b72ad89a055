"""The HTML report: one self-contained page, with no scripts."""

from importlib.resources import files

from opcheck.findings import LoadError, Report, Result
from opcheck.plain_text import format_finding_lines
from opcheck.reporting import text
from opcheck.reporting.plots import render_plots, render_region_plots
from opcheck.reporting.text import escape_html

_MAX_TABLE_MESSAGE_LENGTH = 200  # Characters. The failure's own section has the full message.


def format_html(report: Report) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    errors = "".join(map(_render_load_error, report.errors))
    rows = "".join(_render_table_row(index, result) for index, result in enumerate(report.ops))
    failures = "".join(_render_failure(index, result) for index, result in enumerate(report.ops) if not result.ok)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>opcheck report</title><style>{style}</style></head>
<body><h1>opcheck</h1><p>{escape_html(text.format_totals(report))}</p>{errors}
<table><tr><th>Verdict</th><th>Op</th><th>Details</th><th>Time</th></tr>{rows}</table>
{failures}</body></html>
"""


def _render_load_error(error: LoadError) -> str:
    heading = f'<span class="status failed">ERROR</span> {escape_html(text.format_location(error))}'
    return f"<section><h2>{heading}</h2><pre>{escape_html(error.message)}</pre></section>"


def _render_status(result: Result) -> str:
    return f'<span class="status {result.status}">{text.STATUS_LABELS[result.status]}</span>'


def _render_table_row(index: int, result: Result) -> str:
    name = escape_html(result.name)
    if result.ok:
        detail = text.format_coverage(result)
    else:
        name = f'<a href="#op{index}">{name}</a>'
        finding = result.findings[0]
        detail = f"{finding.kind}: {finding.message[:_MAX_TABLE_MESSAGE_LENGTH]}"
    remarks = "".join(f"<small>{escape_html(remark)}</small>" for remark in text.list_remarks(result))
    return (
        f"<tr><td>{_render_status(result)}</td>"
        f"<td>{name}<small>{escape_html(text.format_location(result))}</small></td>"
        f"<td>{escape_html(detail)}{remarks}</td>"
        f"<td>{result.seconds:.1f}&nbsp;s</td></tr>"
    )


def _render_failure(index: int, result: Result) -> str:
    finding = result.findings[0]
    subtitle = f"{finding.kind}, {escape_html(text.format_location(result))}"
    heading = f"{_render_status(result)} {escape_html(result.name)} <small>{subtitle}</small>"
    content = escape_html("\n".join(format_finding_lines(finding)))
    plots = render_region_plots(finding.region_plots) + (render_plots(finding.plot) if finding.plot else "")
    return f'<section id="op{index}"><h2>{heading}</h2><pre>{content}</pre>{plots}</section>'
