"""Reads label files, which are CSV with the columns `recording,start,end,label`, and writes CSV safely."""

from __future__ import annotations

import csv
import io
import math
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from neophobe.errors import NeophobeError
from neophobe.recordings.tables.numerals import build_grouping_patterns, infer_decimal_marks

LABEL_COLUMNS = ("recording", "start", "end", "label")
NORMAL, UNSURE = "normal", "unsure"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Label:
    recording: str
    start: float  # seconds from the start of the recording
    end: float
    label: str


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return UTF-8 CSV, with `escape_formula` applied to the strings in `rows`."""
    escaped_rows = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *escaped_rows])
    return text.getvalue().encode(errors="replace")


def read_labels(path: Path) -> list[Label]:
    """Parse a label file. The delimiter and the decimal mark are detected."""
    rows, delimiter = _read_rows(path)
    try:
        decimal_marks = infer_decimal_marks(
            [time for cells in rows.values() for time in cells[1:3]], delimiter
        )
    except NeophobeError as error:
        raise NeophobeError(f"{path}: {error}") from None
    return [_parse_label(cells, decimal_marks, location) for location, cells in rows.items()]


def _read_rows(path: Path) -> tuple[dict[str, list[str]], str]:
    """Return each row's cells in the order of LABEL_COLUMNS, keyed by "PATH, line N", and the delimiter."""
    try:
        lines = list(io.StringIO(path.read_text(encoding="utf-8-sig").replace("\0", "")))
        for (line_number, line), delimiter in product(enumerate(lines, 1), ",;\t"):
            create_reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            header = [_unescape_cell(cell).casefold() for cell in next(create_reader([line]))]
            if set(LABEL_COLUMNS) <= set(header):
                reader = create_reader(lines[line_number:])
                rows = {
                    f"{path}, line {line_number + reader.line_num}": row
                    for row in reader
                    if "".join(row).strip()
                }
                cells = {location: _select_cells(header, row, location) for location, row in rows.items()}
                return cells, delimiter
    except OSError as error:
        raise NeophobeError(f"Cannot open the labels {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise NeophobeError(f"Cannot read the labels {path}. Save them as CSV in UTF-8.") from error
    raise NeophobeError(f"{path} needs a header with the columns {', '.join(LABEL_COLUMNS)}.")


def _unescape_cell(cell: str) -> str:
    """Undo `escape_formula`, and strip whitespace and invisible characters."""
    cell = cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell
    return cell.strip().strip(string.whitespace + "\0\xa0\u200b\ufeff").strip()


def _select_cells(header: list[str], row: list[str], location: str) -> list[str]:
    if "".join(row[len(header) :]).strip():
        raise NeophobeError(f"{location}: it has more cells than the header. Put quotes around any comma.")
    if row[-1].count("\n") > 1 and row[-1].endswith("\n"):
        raise NeophobeError(f"{location}: a quote was opened on an earlier line and never closed.")
    cells: dict[str, str] = {}
    for name, cell in zip(header, map(_unescape_cell, row), strict=False):
        if cells.setdefault(name, cell) != cell and name in LABEL_COLUMNS:
            raise NeophobeError(f"{location}: the two columns called '{name}' differ. Rename one.")
    return [cells.get(column, "") for column in LABEL_COLUMNS]


def _parse_label(cells: list[str], decimal_marks: str, location: str) -> Label:
    recording, start_text, end_text, label = cells
    try:
        start, end = _parse_seconds(start_text, decimal_marks), _parse_seconds(end_text, decimal_marks)
    except ValueError:
        raise NeophobeError(
            f"{location}: start and end must be seconds, not '{start_text}' and '{end_text}'."
        ) from None
    if not (recording and label and math.isfinite(start) and start <= end):
        raise NeophobeError(
            f"{location}: it needs a recording, a label, and an end no earlier than its start."
        )
    keyword = label.casefold().strip(string.punctuation + string.whitespace)
    return Label(recording, start, end, keyword if keyword in (NORMAL, UNSURE) else label)


def _parse_seconds(cell: str, decimal_marks: str) -> float:
    separator_pattern, grouped_pattern = build_grouping_patterns(decimal_marks[0])
    is_grouped = len(decimal_marks) == 1 and re.match(grouped_pattern, cell)
    return float((re.sub(separator_pattern, "", cell) if is_grouped else cell).replace(",", "."))
