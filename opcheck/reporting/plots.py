"""Plots of a wrong derivative: heat maps as HTML tables, and a line plot as SVG. page.css defines the colors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opcheck.findings import Plot, RegionPlot
from opcheck.reporting.text import escape_html

type Values = Sequence[float | None]

# The geometry of the line plot, in pixels.
_WIDTH = 560
_HEIGHT = 240
_LEFT_MARGIN = 70  # Wide enough for the labels of the y axis.
_MARGIN = 30

_MAX_OPACITY_PERCENT = 70  # The text in a cell must stay legible.
_MIN_REGION_OPACITY_PERCENT = 30  # One wrong element in a large cell must be visible.
_CELLS_PER_LABEL = 4
_ZERO_THRESHOLD = 1e-6  # Relative to the color scale. Smaller entries are rounding error, and are displayed as 0.
# If the shrunk point has too few Jacobian entries to plot, the diagnostics plot the original point instead.
_POINT_NOTICE = "These plots are at a failing point, which may be the one before shrinking."


def render_plots(plot: Plot) -> str:
    differences = list(map(_subtract_rows, plot.rule, plot.measured))
    shared_scale = _compute_color_scale([*plot.rule, *plot.measured])
    subject = "gradient for the cotangent c * g, divided by c" if plot.varies_cotangent else "Jacobian"
    figures = [
        _render_heat_map(plot, f"The rule's {subject}", plot.rule, shared_scale),
        _render_heat_map(plot, f"The true {subject}", plot.measured, shared_scale),
        _render_heat_map(plot, "Difference (own color scale)", differences, _compute_color_scale(differences)),
        _render_line_plot(plot),
    ]
    return f'<p><small>{_POINT_NOTICE}</small></p><div class="figures">{"".join(figures)}</div>'


def render_region_plots(plots: Sequence[RegionPlot]) -> str:
    return f'<div class="figures">{"".join(map(_render_region_plot, plots))}</div>' if plots else ""


def _render_region_plot(plot: RegionPlot) -> str:
    headers = "".join(
        f'<th colspan="{_CELLS_PER_LABEL}">{label.partition(":")[0]}</th>' for label in plot.columns[::_CELLS_PER_LABEL]
    )
    rows = [f"<tr><th></th>{headers}</tr>"]
    for index, (row_label, fractions) in enumerate(zip(plot.rows, plot.fractions)):
        cells = ""
        for column_label, fraction in zip(plot.columns, fractions):
            opacity_percent = max(100 * fraction, _MIN_REGION_OPACITY_PERCENT) if fraction else 0
            color = f"color-mix(in srgb, var(--failed) {opacity_percent:.0f}%, transparent)"
            location = ", ".join(filter(None, (row_label, column_label)))
            cells += f'<td style="background:{color}" title="{location}: {100 * fraction:.3g}% wrong"></td>'
        rows.append(f"<tr><th>{'' if index % _CELLS_PER_LABEL else row_label.partition(':')[0]}</th>{cells}</tr>")
    table = f'<table class="region">{"".join(rows)}</table>'
    legend = "<small>A cell's opacity shows the fraction of its elements that are wrong.</small>"
    return f"<figure><figcaption>{escape_html(plot.title)}{legend}</figcaption>{table}</figure>"


def _subtract_rows(actual_row: Values, expected_row: Values) -> Values:
    return [
        None if actual is None or expected is None else actual - expected
        for actual, expected in zip(actual_row, expected_row)
    ]


def _compute_color_scale(rows: Iterable[Values]) -> float:
    return max((abs(value) for row in rows for value in row if value), default=1.0)


def _render_heat_map(plot: Plot, title: str, matrix: Sequence[Values], scale: float) -> str:
    column_headers = "".join(f"<th>{escape_html(name)}</th>" for name in plot.columns)
    rows = [f"<tr><th></th>{column_headers}</tr>"]
    for name, values in zip(plot.rows, matrix):
        cells = "".join(_render_cell(value, scale) for value in values)
        rows.append(f"<tr><th>{escape_html(name)}</th>{cells}</tr>")
    return f'<figure><figcaption>{title}</figcaption><table class="heat-map">{"".join(rows)}</table></figure>'


def _render_cell(value: float | None, scale: float) -> str:
    if value is None:
        return '<td class="none" title="not finite, or no derivative">?</td>'
    color_variable = "--positive" if value > 0 else "--negative"
    opacity_percent = _MAX_OPACITY_PERCENT * abs(value) / scale
    color = f"color-mix(in srgb, var({color_variable}) {opacity_percent:.0f}%, transparent)"
    displayed_value = 0 if abs(value) < _ZERO_THRESHOLD * scale else value
    return f'<td style="background:{color}" title="{value:.9g}">{displayed_value:.3g}</td>'


@dataclass(frozen=True)
class _Axes:
    """The data ranges of a line plot, which map data coordinates to pixels."""

    x_min: float
    x_max: float
    y_min: float
    y_max: float

    def project_x(self, x: float) -> float:
        return _LEFT_MARGIN + (_WIDTH - _LEFT_MARGIN - _MARGIN) * (x - self.x_min) / (self.x_max - self.x_min)

    def project_y(self, y: float) -> float:
        fraction = (y - self.y_min) / (self.y_max - self.y_min) if self.y_max > self.y_min else 0.5
        return _HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * fraction

    def project_points(self, x_values: Sequence[float], y_values: Values) -> list[tuple[float, float]]:
        return [(self.project_x(x), self.project_y(y)) for x, y in zip(x_values, y_values) if y is not None]


def _render_line_plot(plot: Plot) -> str:
    derivatives = [value for value in (*plot.rule_slopes, *plot.measured_slopes) if value is not None]
    if not derivatives or len(plot.positions) < 2:
        return ""
    axes = _Axes(plot.positions[0], plot.positions[-1], min(derivatives), max(derivatives))
    top = _MARGIN / 2
    bottom = _HEIGHT - _MARGIN + 6
    vertices = " ".join(f"{x:.1f},{y:.1f}" for x, y in axes.project_points(plot.positions, plot.measured_slopes))
    elements = [
        f'<path class="axis" d="M{_LEFT_MARGIN} {top}V{bottom}H{_WIDTH - _MARGIN}"/>',
        f'<path class="axis" stroke-dasharray="3" d="M{axes.project_x(plot.at):.1f} {top}V{bottom}"/>',
        f'<polyline class="measured" points="{vertices}"/>',
    ]
    for x, y in axes.project_points(plot.positions, plot.rule_slopes):
        elements.append(f'<circle class="rule" cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>')
    for tick in {axes.y_min, axes.y_max}:
        y = axes.project_y(tick) + 4
        elements.append(f'<text x="{_LEFT_MARGIN - 6}" y="{y:.1f}" text-anchor="end">{tick:.3g}</text>')
    for tick in {axes.x_min, plot.at, axes.x_max}:
        x = axes.project_x(tick)
        elements.append(f'<text x="{x:.1f}" y="{_HEIGHT - 8}" text-anchor="middle">{tick:.3g}</text>')

    legend = '<span class="rule">● the rule</span>, <span class="measured">— the true derivative</span>'
    subject = "for the cotangent c * g, as c varies" if plot.varies_cotangent else f"with respect to {plot.along}"
    caption = f"The derivative {escape_html(subject)}: {legend}.<small>The dashed line is the failing point.</small>"
    svg = f'<svg role="img" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(elements)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"
