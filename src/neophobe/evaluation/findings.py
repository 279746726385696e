"""The output of an evaluation: tables, plots and JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from neophobe.results.charts import LinePlot
from neophobe.support import outputs
from neophobe.support.atomic import write_atomic


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def to_markdown(self) -> str:
        rows = [map(_escape_markdown, row) for row in (self.header, ["---"] * len(self.header), *self.rows)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"## {_escape_markdown(self.title)}\n\n{lines}\n\n{self.note}".rstrip()


@dataclass
class EvaluationReport:
    figures: dict[str, Any]  # JSON values
    tables: list[Table] = field(default_factory=list)
    plots: dict[str, LinePlot] = field(default_factory=dict)  # by file name, without the suffix
    warnings: list[str] = field(default_factory=list)
    files: Mapping[str, bytes] = field(default_factory=dict)
    appendix: list[Table] = field(default_factory=list)  # written to the file, but not printed

    def write(self, output_directory: Path) -> None:
        figures = json.dumps({**self.figures, "warnings": self.warnings}, indent=1, allow_nan=False)
        texts = {
            "figures.json": figures + "\n",
            "tables.md": "\n\n".join(table.to_markdown() for table in [*self.tables, *self.appendix]) + "\n",
            **{f"{name}.svg": plot.render_svg() for name, plot in self.plots.items()},
        }
        encoded = {name: text.encode(errors="replace") for name, text in texts.items()}
        files = {output_directory / name: content for name, content in {**encoded, **self.files}.items()}
        for path in files:
            _OUTPUT_KINDS[path.suffix].require_replaceable(path)
        for path, content in files.items():
            write_atomic(path, _OUTPUT_KINDS[path.suffix], content)


def require_writable_findings(output_directory: Path) -> None:
    """Raise if a report could replace a file in `output_directory` that is not an earlier output."""
    _OUTPUT_KINDS[".json"].require_writable(output_directory / "figures.json")
    for pattern in _FILE_PATTERNS:
        for path in output_directory.glob(pattern):
            _OUTPUT_KINDS[path.suffix].require_replaceable(path)


def _is_figures_file(path: Path) -> bool:
    """Return whether `path` has the indentation and the last key that `EvaluationReport.write` produces."""
    last_key = rb'\n "warnings": \[(\]|(\n  "[^\n]*)+\n \])\n\}\n\Z'
    return path.is_file() and bool(re.search(last_key, path.read_bytes()))


def _is_example_sheet(path: Path) -> bool:
    """Return whether `path` has the white top edge of a sheet, and is in a directory with a report."""
    with Image.open(path) as image:
        top_edge = image.convert("L").crop((0, 0, image.width, 1))
    return min(top_edge.tobytes()) > 200 and _is_figures_file(path.with_name("figures.json"))


_FILE_PATTERNS = (
    "tables.md",
    "examples.jpg",
    "examples[0-9].jpg",
    "roc.svg",
    "roc-*.svg",
    "precision.svg",
    "seen.svg",
    "f1.svg",
    "figure[0-9]*.svg",
)
_OUTPUT_KINDS = {
    ".json": outputs.OutputKind("a file of evaluation figures", _is_figures_file),
    ".md": outputs.OutputKind(
        "a file of evaluation tables",
        lambda path: (
            _is_figures_file(path.with_name("figures.json")) and outputs.EVALUATION_TABLES.matches(path)
        ),
    ),
    ".svg": outputs.EVALUATION_PLOT,
    ".jpg": outputs.OutputKind("a sheet of examples", _is_example_sheet),
}


def format_cell(value: float | None, template: str = "{:.3f}") -> str:
    return "-" if value is None else template.format(value)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<>\[\]*`&])", r"\\\1", " ".join(text.split()))
