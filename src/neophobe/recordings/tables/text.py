"""Parses delimited text in chunks: CSV, TSV, and the JointState rows that ROS's echo commands print."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import polars as pl
import zstandard

from neophobe.errors import NeophobeError
from neophobe.recordings.reader import DataLossWarning, ReadOptions, make_skipped_rows_warning
from neophobe.recordings.tables.cells import ColumnParser
from neophobe.recordings.tables.columns import JOINT_FIELDS, Chunks, flatten_columns, require_channel_count
from neophobe.recordings.tables.header import STAMP_COLUMNS, Header, quote_lists, split_line
from neophobe.recordings.truncation import is_zstd_truncated
from neophobe.support.limits import MAX_LINE_CHARACTERS, require_compression_ratio

_HEAD_LINES = 200
_CHUNK_CHARACTERS = 4 << 20
_DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
}
_END_MARKER = "\x1e"
_NON_NAME_PATTERN = r"(?i)^\s*([-+]?([\d.,]+e[-+]?\d+|nan|inf|infinity)|n/a|#.*)\s*$"


class TextTable:
    """A delimited text file, optionally compressed."""

    def __init__(self, path: Path, options: ReadOptions, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        with self._open() as (file, _):
            lines = list(islice(iter(lambda: _read_line(file), ""), _HEAD_LINES))
        self._header = header = Header.from_lines(lines)
        if not (header.has_names or header.names[0] in STAMP_COLUMNS or options.rate or options.time_column):
            raise NeophobeError(
                "it has no header. Add a first line that names the columns, or give --rate or "
                "--time-column column_0 to read them by their numbers."
            )
        if header.skipped_row_count > 1:  # a single one may be a date, or column numbers
            message = "Rows at the start do not fit the table, and were skipped."
            warn(make_skipped_rows_warning(header.skipped_row_count, message))
        self._joint_layout = _JointStateLayout.from_header(header)
        self._text_columns = [*filter(None, [options.split_by, *(options.source_column or "").split(",")])]
        if self._joint_layout:
            self._text_columns += _list_joint_columns("name", self._joint_layout.joint_count)

    def read_chunks(self) -> Chunks:
        size = self._path.stat().st_size
        parser = ColumnParser(self._header.decimal_marks, self._text_columns, self._warn)
        with self._open() as (file, raw_file):
            for _ in range(self._header.line_count):
                file.readline()
            character_count = row_count = 0
            while text := file.read(_CHUNK_CHARACTERS) + _read_line(file):
                require_compression_ratio(character_count := character_count + len(text), raw_file.tell())
                for _ in range(_HEAD_LINES):  # complete a quoted cell that contains line breaks
                    if text.count('"') % 2 == 0:
                        break
                    text += _read_line(file)
                self._header.require_same_names(text)
                names, cells = self._split_cells(self._normalize_text(text), row_count)
                row_count += cells.height
                if cells.height:
                    names = [name or f"unnamed {index}" for index, name in enumerate(names)]
                    columns = zip(names, map(parser.parse_untyped, names, cells), strict=True)
                    yield min(raw_file.tell() / size, 1.0), flatten_columns(columns, self._warn)
        if self._path.suffix.lower() == ".zst" and is_zstd_truncated(self._path):
            self._warn(DataLossWarning("The compressed file is truncated, and its last rows are lost."))

    @contextmanager
    def _open(self) -> Iterator[tuple[TextIO, BinaryIO]]:
        """Yield the decompressed text, and the raw file, whose position gives the progress."""
        decompress = _DECOMPRESSORS.get(self._path.suffix.lower())
        with self._path.open("rb") as raw_file:
            binary_file = decompress(raw_file, "rb") if decompress else raw_file
            with io.TextIOWrapper(binary_file, encoding="utf-8-sig", errors="replace") as file:
                yield file, raw_file

    def _normalize_text(self, text: str) -> str:
        """Convert to standard CSV: quote lists, and remove a truncated last row, comments and padding."""
        separator = self._header.separator
        if self._header.has_unquoted_lists:
            text = quote_lists(text)
        complete_lines, _, last_line = text.rpartition("\n")
        if last_line.count('"') % 2:  # it opens a quoted cell, or closes one that contains line breaks
            is_truncated = text.count('"') % 2 == 1
        else:
            is_truncated = not self._joint_layout and len(split_line(last_line, separator)) < len(
                self._header.names
            )
        if last_line.strip() and is_truncated:
            self._warn(DataLossWarning("The last row is truncated and was skipped."))
            text = complete_lines
        if "\n\n\n" in text:  # Polars would build a row for each empty line
            text = re.sub(r"\n\n+", "\n", text)
        if text.startswith("#") or "\n#" in text:
            text = re.sub(r"(?m)^#(?![A-Z/0]+[!?A]).*\n?", "", text)  # a comment, but not #N/A or #DIV/0!
        if separator == " ":
            text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", text))
        return text.replace(f'{separator} "', f'{separator}"') if '"' in text else text

    def _split_cells(self, text: str, row_offset: int) -> tuple[list[str], pl.DataFrame]:
        """Return the column names, and a frame of strings whose first columns correspond to them."""
        names, separator = self._header.names, self._header.separator
        if self._joint_layout:
            width = max(len(names), 1 + max(line.count(separator) for line in text.split("\n")))
            require_channel_count(width)
            cells = self._joint_layout.align_rows(_parse_csv(text, separator, width), self._warn)
            return cells.columns, cells
        cells = _parse_csv(text, separator, len(names) + 1)  # the extra column detects rows that are too long
        is_invalid = (cells.to_series(-1).str.strip_chars() != "").fill_null(False)
        if is_invalid.sum() > len(cells) / 2:
            raise NeophobeError(f"its rows have more cells than the {len(names)} names in its header.")
        if cells.to_series(-2).has_nulls() and (
            '"' in text or text.count(separator) != len(cells) * (len(names) - 1) or is_invalid.any()
        ):
            is_invalid |= _find_short_rows(text, separator, len(names))
        if is_invalid.any():  # it is unknown which cell is missing or extra
            message = (
                f"Rows with fewer or more cells than the header's {len(names)} were skipped, "
                f"first at row {row_offset + is_invalid.arg_true()[0] + 1}."
            )
            self._warn(make_skipped_rows_warning(int(is_invalid.sum()), message))
            cells = cells.filter(~is_invalid)
        has_empty_rows = cells["0"].has_nulls()
        return names, cells.filter(~pl.all_horizontal(pl.all().is_null())) if has_empty_rows else cells


@dataclass(frozen=True)
class _JointStateLayout:
    """JointState messages as `rostopic echo -p` and `ros2 topic echo --csv` print them.

    A row holds the joint names, then the positions, velocities and efforts. With two publishers on a topic
    the rows differ in length, so each row's own cells determine its columns.
    """

    leading_columns: Sequence[str]  # the columns before the joint names
    fields: Sequence[str]  # the JOINT_FIELDS that the first message has; all if there is no header
    joint_count: int  # in the first message

    @classmethod
    def from_header(cls, header: Header) -> _JointStateLayout | None:
        """Return None if the table does not hold JointState messages."""
        names = [name.lower() for name in header.names]
        if not header.has_names:
            cells = split_line(header.first_row, header.separator)[3:]
            joint_count = [*_is_joint_name(pl.Series(cells, dtype=pl.String)), False].index(False)
            layout = cls((*STAMP_COLUMNS, "frame_id"), JOINT_FIELDS, joint_count)
            is_complete = joint_count and len(layout._assign_columns(cells, joint_count)) == len(cells)
            return layout if is_complete and tuple(names[:2]) == STAMP_COLUMNS else None
        if "field.name0" not in names:
            return None
        start = names.index("field.name0")
        stems = [name.removeprefix("field.").rstrip("0123456789") for name in names[start:]]
        fields, joint_count = [field for field in JOINT_FIELDS if field in stems], stems.count("name")
        is_ordered = stems == [stem for stem in ("name", *fields) for _ in range(joint_count)]
        return cls(header.names[:start], fields, joint_count) if fields and is_ordered else None

    def align_rows(self, cells: pl.DataFrame, warn: Callable[[str], None]) -> pl.DataFrame:
        """Move each row's `cells` to columns such as `field.name0` and `field.effort0`."""
        list_columns = cells.columns[len(self.leading_columns) :]
        joint_counts, is_in_names = pl.zeros(len(cells), pl.Int32, eager=True), pl.Series([True])
        for column in list_columns:
            is_in_names = is_in_names & _is_joint_name(cells[column])
            if not is_in_names.any():
                break
            joint_counts += is_in_names.cast(pl.Int32)
        filled_masks = [pl.col(column).is_not_null() for column in list_columns]
        annotated = cells.with_row_index().with_columns(
            joint_count=joint_counts,
            filled_count=pl.sum_horizontal(filled_masks),
            last_index=pl.max_horizontal(mask * index for index, mask in enumerate(filled_masks)),
        )
        groups = []
        for rows in annotated.partition_by("joint_count", "filled_count", "last_index"):
            joint_count = rows["joint_count"][0] or self.joint_count
            if assigned := self._assign_columns(rows.select(list_columns).row(0), joint_count):
                renames = zip(cells.columns, [*self.leading_columns, *assigned], strict=False)
                groups.append(rows.select("index", *(pl.col(old).alias(new) for old, new in renames if new)))
            elif rows["filled_count"][0] and rows[cells.columns[0]].cast(pl.Float64, strict=False).count():
                message = "Rows whose number of values does not match their joint names were skipped."
                warn(make_skipped_rows_warning(len(rows), message))
        return pl.concat(groups, how="diagonal").sort("index").drop("index") if groups else pl.DataFrame()

    def _assign_columns(self, row: Sequence[str | None], joint_count: int) -> list[str]:
        """Return the column name of each cell of `row`, which starts at the joint names; [] if it is invalid.

        ROS 1 omits an empty list. ROS 2 prints one empty cell for it, whose column name is "".
        """
        value_count = sum(map(bool, row[joint_count:]))
        full = [name for field in ("name", *self.fields) for name in _list_joint_columns(field, joint_count)]
        if joint_count == self.joint_count and any(row[len(full) - 1 :][:1]) and not any(row[len(full) :]):
            return full
        names = _list_joint_columns("name", joint_count)
        for field in self.fields if value_count == joint_count * len(self.fields) else JOINT_FIELDS:
            values = row[len(names) : len(names) + joint_count]
            if len(values) == joint_count and all(values):
                names += _list_joint_columns(field, joint_count)
            elif values and values[0]:
                return []
            else:
                names.append("")
        return names if value_count and not any(row[len(names) :]) else []


def _list_joint_columns(field: str, joint_count: int) -> list[str]:
    return [f"field.{field}{index}" for index in range(joint_count)]


def _is_joint_name(cells: pl.Series) -> pl.Series:
    return (cells.str.contains(r"\p{L}") & ~cells.str.contains(_NON_NAME_PATTERN)).fill_null(False)


def _parse_csv(text: str, separator: str, width: int) -> pl.DataFrame:
    """Return `width` string columns, named "0", "1" and so on. Short rows are padded with null."""
    data = f"{separator.join(map(str, range(width)))}\n{text}".encode()
    return pl.read_csv(data, separator=separator, infer_schema=False, truncate_ragged_lines=True)


def _find_short_rows(text: str, separator: str, width: int) -> pl.Series:
    """Return the mask of the rows with under `width` cells, other than empty rows and one-cell notes.

    Polars does not distinguish a missing cell from an empty one, so a marker cell is appended to each row.
    """
    marked_text = (text.removesuffix("\n") + "\n").replace("\n", f"{separator}{_END_MARKER}\n")
    is_short = pl.any_horizontal(pl.all() == _END_MARKER) & (pl.sum_horizontal(pl.all().is_not_null()) > 2)
    return _parse_csv(marked_text, separator, width).select(is_short).to_series().fill_null(False)


def _read_line(file: TextIO) -> str:
    line = file.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise NeophobeError(f"a line is past the limit of {MAX_LINE_CHARACTERS:,} characters.")
    return line
