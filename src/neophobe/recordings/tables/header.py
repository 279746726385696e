"""Infers a text table's separator, column names and decimal mark from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from neophobe.errors import NeophobeError
from neophobe.recordings.clock import infer_unix_unit
from neophobe.recordings.tables.cells import NULL_VALUES, NUMBER_LIST
from neophobe.recordings.tables.columns import require_channel_count
from neophobe.recordings.tables.numerals import NUMBER, infer_decimal_marks, is_number

STAMP_COLUMNS = ("stamp.sec", "stamp.nanosec")  # the first cells of a stamped `ros2 topic echo --csv` row
_SEPARATORS = "\t;,| "  # a tie goes to the earlier one, so "1,5;2,5" has decimal commas
_NUMERIC_LINE = re.compile(r"[-+]?\d[-+.\deE]*[\t;,| ]+[-+.\d][-+.\deE\t;,| ]*")
_NUMERIC_CELL_PATTERN = r"""(^|[\t;,|])[ "]*[-+.]?\d| [-+]?\d+\.\d"""
_MAX_HEADER_CANDIDATES = 1000  # distinct lines without numbers that are examined per chunk
_UNQUOTED_LIST = re.compile(
    r"""(?m)(?:^|(?<=[,;|\t ]))(?=[\[( ]{1,32}(?:[-+.]?\d[-+.\deE]*[, ]+[-+.]?\d|'))"""
    r"""(?:\[(?:[^][\n"]|\[[^][\n"]*\])*\]|\([^()\n"]*\))(?=[,;|\t ]|$)"""
)


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    has_names: bool  # False if the file has no header line and `names` are generated
    line_count: int  # lines before the first data row
    first_row: str
    decimal_marks: str  # ".", "," or both
    skipped_row_count: int  # lines before the first data row that hold only numbers
    has_unquoted_lists: bool  # such as [1, 2]

    @classmethod
    def from_lines(cls, lines: Sequence[str]) -> Header:
        if any(line.count("\0") > (len(line) / 4 if index else 0) for index, line in enumerate(lines[:2])):
            raise NeophobeError("it is not UTF-8 text. Save it as CSV in UTF-8.")
        lines = list(_join_quoted_lines(lines))
        bracketed_lines = (line for line in lines if '"' not in line and ("[" in line or "(" in line))
        list_line_count = sum(bool(_UNQUOTED_LIST.search(line)) for line in bracketed_lines)
        has_unquoted_lists = 2 * list_line_count >= len(lines) > 0
        lines = [quote_lists(line) for line in lines] if has_unquoted_lists else lines
        separator = max(_SEPARATORS, key=lambda separator: _score_separator(lines, separator))
        rows = [split_line(line, separator) for line in lines]
        width, data_row_count = _find_modal_width(rows)
        if not data_row_count:
            raise NeophobeError("the table has no rows of numbers.")
        header_index = _find_header_index(rows, width)
        start = 0 if header_index is None else header_index + 1
        start = next((index for index in range(start, len(rows)) if _has_number(rows[index])), start)
        names = (
            _generate_names(rows[start:], width)
            if header_index is None
            else _clean_names(rows[header_index], width)
        )
        require_channel_count(len(names))
        return cls(
            separator=separator,
            names=names,
            has_names=header_index is not None,
            line_count=sum(line.count("\n") for line in lines[:start]),
            first_row="".join(lines[start:][:1]),
            decimal_marks=infer_decimal_marks([cell for row in rows[start:] for cell in row], separator),
            skipped_row_count=sum(bool(_NUMERIC_LINE.fullmatch(line.strip())) for line in lines[:start]),
            has_unquoted_lists=has_unquoted_lists,
        )

    def require_same_names(self, text: str) -> None:
        """Raise NeophobeError if `text` has another header line, after which values would change columns."""
        names = [name.lower() for name in self.names]
        first_name = next(filter(None, names), "")
        if not self.has_names or first_name not in (text := text.lower()):
            return
        lines = pl.Series(text.split("\n"))
        is_header = lines.str.contains(first_name, literal=True) & ~lines.str.contains(_NUMERIC_CELL_PATTERN)
        for line in lines.filter(is_header).unique(maintain_order=True).head(_MAX_HEADER_CANDIDATES):
            row = _clean_names(split_line(line, self.separator) or [""], len(names))
            if row != names and len(set(row) & set(names)) >= max(2, len(row) / 2):
                raise NeophobeError(
                    f"a second header row has other columns: '{line[:80]}'. Split the file at that row."
                )


def quote_lists(text: str) -> str:
    return _UNQUOTED_LIST.sub(r'"\g<0>"', text)


def split_line(line: str, separator: str) -> list[str]:
    """Return the stripped cells of one CSV record."""
    line = " ".join(line.split()) if separator == " " else line.replace("\0", "")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _join_quoted_lines(lines: Sequence[str]) -> Iterator[str]:
    """Yield records, joining the lines of a quoted cell that contains line breaks."""
    unbalanced_indices = [index for index, line in enumerate(lines) if line.count('"') % 2]
    closing_indices = {
        start: end
        for start, end in pairwise(unbalanced_indices)
        if re.search(r'(^|[,;|\t]) ?"[^"]*$', lines[start])
    }
    start = 0
    while start < len(lines):
        stop = closing_indices.get(start, start) + 1
        yield "".join(lines[start:stop])
        start = stop


def _has_number(row: Sequence[str]) -> bool:
    return any(map(is_number, row)) or any(map(NUMBER_LIST.match, row))


def _find_modal_width(rows: Sequence[list[str]]) -> tuple[int, int]:
    """Return the commonest cell count among rows with numbers, and its frequency, or (0, 0)."""
    return next(iter(Counter(len(row) for row in rows if _has_number(row)).most_common(1)), (0, 0))


def _score_separator(lines: Sequence[str], separator: str) -> int:
    """Count the data rows that `separator` splits to the modal width, with a bonus for a matching header."""
    candidates = (line for line in lines if separator in line or (separator == " " and "\t" in line))
    rows = [row for line in candidates if len(row := split_line(line, separator)) > 1]
    width, row_count = _find_modal_width(rows)
    has_header = any(abs(len(row) - width) <= 1 and not _has_number(row) for row in rows)
    return row_count + len(lines) * has_header


def _find_header_index(rows: Sequence[list[str]], width: int) -> int | None:
    """Return the index of the row of column names, as opposed to titles, comments and units."""
    best_index, best_name_count, has_full_width = None, 0, False
    for index, commented_row in enumerate(rows):
        row = (
            commented_row[1:] if commented_row[:1] == ["#"] and len(commented_row) > width else commented_row
        )
        name_count = len({cell for cell in row if cell not in ("", "#")})
        if row[:1] == ["%time"]:  # rostopic's header has the width of the first message only
            return index
        if not _has_number(row):
            if (
                name_count > best_name_count
                and len(row) >= width / 2
                and (not has_full_width or len(row) == width)
            ):
                best_index, best_name_count, has_full_width = index, name_count, len(row) == width
        elif len(row) == width and 2 * best_name_count >= width:
            break
    return 0 if best_index is None and _has_word_above_number(rows) else best_index


def _has_word_above_number(rows: Sequence[list[str]]) -> bool:
    """Whether a first row that contains numbers, such as `time,0,1,2`, is a header."""
    if len(rows) < 2 or len(rows[0]) < 2 or _has_ros_stamp(rows[0]):
        return False
    return any(
        upper.lower() not in NULL_VALUES and not NUMBER.fullmatch(upper) and NUMBER.fullmatch(lower)
        for upper, lower in zip(rows[0], rows[1], strict=False)
    )


def _clean_names(row: list[str], width: int) -> list[str]:
    """Remove a leading comment mark and trailing separators from the header `row`."""
    names = row[1:] if row[0] == "#" and len(row) > width else [row[0].lstrip("# "), *row[1:]]
    while len(names) > 1 and not names[-1]:
        names.pop()
    return names


def _generate_names(rows: Sequence[list[str]], width: int) -> list[str]:
    """Return `column_0` and so on, starting with STAMP_COLUMNS if the rows start with a ROS 2 header."""
    rows = [row for row in rows if _has_number(row)]
    names = [f"column_{index}" for index in range(width)]
    if width > 2 and all(map(_has_ros_stamp, rows[:-1] or rows)):
        stamps = ((int(row[0]), int(row[1])) for row in rows if _has_ros_stamp(row))
        seconds, nanoseconds = zip(*stamps, strict=True)
        has_subsecond_steps = len(set(seconds)) < len(seconds) and max(nanoseconds) > 10**6
        has_frame_id = not NUMBER.fullmatch(rows[0][2])
        if infer_unix_unit(seconds[0]) == "s" or has_subsecond_steps or has_frame_id:
            names[:2] = STAMP_COLUMNS
    return names


def _has_ros_stamp(row: Sequence[str]) -> bool:
    return len(row) > 2 and bool(re.fullmatch(r"\d{1,10},\d{1,9}", ",".join(row[:2])))
