"""Messages, tables and progress bars. User text is never interpreted as markup or control codes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

EXIT_NORMAL, EXIT_EVENTS, EXIT_ERROR = 0, 1, 2
MAX_GAPS_SHOWN = 5


@cache
def get_console(*, stderr: bool) -> Console:
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # do not wrap lines in files and pipes
    return console


def sanitize_text(text: str) -> str:
    """Replace control characters other than newline, and lone surrogates, with U+FFFD."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def print_line(text: str = "", style: str = "", stderr: bool = False) -> None:
    get_console(stderr=stderr).print(sanitize_text(text), style=style, soft_wrap=True)


def print_warning(text: str) -> None:
    print_line(f"Warning: {text}", "yellow", stderr=True)


def print_warnings(texts: Iterable[str]) -> None:
    for text in texts:
        print_warning(text)


def print_error(text: str) -> None:
    print_line(f"Error: {text}", "bold red", stderr=True)


def print_coverage_gaps(gaps: Sequence[object], overflow_hint: str, stderr: bool = False) -> None:
    """Print the first `MAX_GAPS_SHOWN` gaps. `overflow_hint` says where to find the others."""
    for gap in gaps[:MAX_GAPS_SHOWN]:
        print_line(f"  Not scored: {gap}", "yellow", stderr)
    if omitted := gaps[MAX_GAPS_SHOWN:]:
        print_line(f"  and {len(omitted)} more, {overflow_hint}", "yellow", stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.padding import Padding
    from rich.table import Column, Table

    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=None, header_style="dim", pad_edge=False)
    for row in rows:
        table.add_row(*(sanitize_text(str(cell)) for cell in row))
    with get_console(stderr=False).capture() as capture:
        get_console(stderr=False).print(Padding.indent(table, 2))
    print(re.sub(r"(?m) +$", "", capture.get()), end="", flush=True)  # strips rich's trailing padding


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback `(task, fraction)` that draws a progress bar if standard error is a terminal."""
    if not get_console(stderr=True).is_terminal:
        yield lambda task, fraction: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=get_console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task_id = bar.add_task("Starting", total=1.0)

        def report_progress(task: str, fraction: float) -> None:
            if bar.tasks[0].description != sanitize_text(task):
                bar.reset(task_id, description=sanitize_text(task))
            bar.update(task_id, completed=fraction)

        yield report_progress
