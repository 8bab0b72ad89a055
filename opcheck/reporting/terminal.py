"""The terminal report, with live progress. Piped output has the same text, without color or progress."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from opcheck.findings import LoadError, Report, Result
from opcheck.plain_text import sanitize_line, wrap_text
from opcheck.reporting import text

_COLORS = {"passed": "green", "failed": "red", "inconclusive": "yellow", "xfailed": "yellow", "skipped": "yellow"}
_MAX_WIDTH = 110  # Columns. Longer lines are hard to read.
_COLUMN_GAP = 2
_PROGRESS_WIDTH = 44  # Columns that the spinner, bar, count and elapsed time occupy.


class Terminal:
    def __init__(self, is_verbose: bool) -> None:
        self.is_verbose = is_verbose
        self.console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self.width = min(self.console.width, _MAX_WIDTH)
        self.progress = Progress(
            SpinnerColumn(),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=6,
            disable=not self.console.is_interactive,
        )
        self.task = self.progress.add_task("loading", total=None)

    def update_progress(self, running_names: list[str], op_count: int, preliminary_results: list[Result]) -> None:
        states = {result.name: f" ({result.findings[0].kind}, shrinking)" for result in preliminary_results}
        description = sanitize_line(", ".join(name + states.get(name, "") for name in running_names))[
            : self.width - _PROGRESS_WIDTH
        ]
        self.progress.update(self.task, description=description, total=op_count or None)

    def print_event(self, event: Result | LoadError, default_device: str) -> None:
        """Print `event`. A result names its device only if that is not `default_device`."""
        if isinstance(event, LoadError):
            self._print_load_error(event)
        else:
            self.progress.advance(self.task)
            self._print_result(event, default_device)

    def print_totals(self, report: Report, is_success: bool) -> None:
        self.console.print(text.format_totals(report), style="bold green" if is_success else "bold red")

    def _print_load_error(self, error: LoadError) -> None:
        self.console.print(Text.assemble(("ERROR", "bold red"), " ", text.format_location(error)))
        self.console.print("\n".join(wrap_text(error.message, self.width)))

    def _print_result(self, result: Result, default_device: str) -> None:
        headline = self._render_headline(result, default_device)
        details = "\n".join(text.format_detail_lines(result, self.width, is_verbose=self.is_verbose))
        if result.ok:
            self.console.print(headline)
            if details:
                self.console.print(details, style=None if result.notes else "dim")
        else:
            self.console.print(Text("\n") + headline)
            if details:
                self.console.print(details + "\n")

    def _render_headline(self, result: Result, default_device: str) -> Text:
        right_column = _format_right_column(result, default_device)
        # A failure's outcome is one word, which stays beside the name however long the location is.
        width = self.width - len(right_column) - _COLUMN_GAP if result.ok else self.width
        first_line, *continuation_lines = text.format_headline_lines(result, width)
        status_label, _, summary = first_line.partition(" ")
        status_style = f"bold {_COLORS[result.status]}"
        summary_style = "" if result.ok else "bold"
        line = Text.assemble((status_label, status_style), " ", (summary, summary_style))
        if right_column:
            padding = max(self.width - line.cell_len - len(right_column), _COLUMN_GAP)
            line.append(" " * padding + right_column, "dim")
        return Text("\n").join([line, *map(Text, continuation_lines)])


def _format_right_column(result: Result, default_device: str) -> str:
    if not result.ok:
        content = text.format_location(result)
    elif result.status == "skipped":
        content = ""
    else:
        content = f"{result.seconds:.1f} s"
    return content if result.device in ("", default_device) else f"on {result.device}, {content}"
