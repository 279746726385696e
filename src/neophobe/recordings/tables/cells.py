"""Infers whether a column of strings holds numbers, lists or text, and parses its cells."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Literal

import polars as pl

from neophobe.recordings.sources import is_value_column
from neophobe.recordings.tables.numerals import AMBIGUOUS_NUMBER, build_grouping_patterns
from neophobe.recordings.tables.times import DATE_PATTERN

ColumnType = Literal["number", "number_list", "string_list", "text"]

NULL_VALUES = ["", "-", "--", "?", "na", "n/a", "#n/a", "null", "none", "nan", "-nan"]
_BOOLEANS = {"true": "1", "false": "0"}

# Lists as Python, NumPy, ROS, MATLAB and databases print them: [1, 2], [1. 2.], array('d', [1, 2]), {1,2}.
_ITEM = (
    r"(?:[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:[-+]?nan|[-+]?inf(?:inity)?|none|null|true|false))"
)
_LIST_OPENING = r"(?:(?:array|tensor)\((?:'\w', *)?)?[\[({]"
_LIST_SYNTAX = r"(?:np\.\w+|array|tensor)\((?:'\w',)?|(?:dtype|device)=[^,)]+|[\[\](){}]"
NUMBER_LIST = re.compile(rf"{_LIST_OPENING}[\[(\s]*(?:np\.\w+\()?{_ITEM}\)?[,;\s]+(?:np\.|{_ITEM})")
_ONLY_ITEMS = rf"^(?:[\s,;|]|{_ITEM}|\.\.\.)*$"
_UNBRACKETED_LIST = rf"^{_ITEM}(?:(?:\s*[;|]\s*|,\s+|\s+){_ITEM})+$|^[-+]?\d+\.\d[-+\deE]*(?:,{_ITEM})+$"
_DECORATED_NUMBER = re.compile(r"[-+]?[^\w\s/]?\d[\d.,'\s]*[^\d\s]{0,6}|\{.*: *-?\d.*")  # 2.5 N, {"x": 1}
_SAMPLE_SIZE = 200  # cells from which a column's type is inferred
_MAX_CATEGORY_COUNT = 20  # distinct integers in a string column that are treated as identifiers


class ColumnParser:
    """Parses the string columns of successive chunks. A column keeps the type of most of its first cells."""

    def __init__(
        self, decimal_marks: str, text_columns: Collection[str], warn: Callable[[str], None]
    ) -> None:
        """`text_columns` are never converted."""
        self._decimal_marks, self._warn = decimal_marks, warn
        self._text_columns = {name.strip().casefold() for name in text_columns}
        self._types: dict[str, ColumnType] = {}

    def parse_untyped(self, name: str, cells: pl.Series) -> pl.Series:
        """Parse a column of a text file."""
        column_type = "text" if name.casefold() in self._text_columns else self._types.get(name)
        if column_type in (None, "number"):
            numbers, invalid_cells = self._parse_numbers(name, cells)
            is_numeric = len(invalid_cells) <= numbers.count() or (numbers.count() and is_value_column(name))
            if column_type or (
                is_numeric and not (len(invalid_cells) and _infer_type(cells) == "number_list")
            ):
                self._warn_invalid_cells(name, invalid_cells)
                if numbers.count() and not column_type:
                    self._warn_ambiguous_marks(name, cells)
                    self._types[name] = "number"
                return numbers
            column_type = self._types[name] = _infer_type(cells)
            example = invalid_cells[0].strip()
            if (
                column_type == "text"
                and _DECORATED_NUMBER.fullmatch(example)
                and not re.match(DATE_PATTERN, example)
            ):
                self._warn(f"The column '{name}' is skipped: '{example[:40]}' is not a plain number.")
        if column_type == "string_list":
            return cells.str.extract_all(r"""[^\s,'"\[\]()](?:[^,'"\[\]()]*[^\s,'"\[\]()])?""")
        return self._parse_lists(name, cells) if column_type == "number_list" else cells

    def parse_typed(self, name: str, cells: pl.Series) -> pl.Series:
        """Parse a string column of a typed table, if it holds lists or numbers that are not identifiers.

        pandas leaves a CSV file's lists as strings, and also a numeric column that has one invalid cell.
        """
        if name not in self._types and cells.count():
            sample = cells.drop_nulls().head(_SAMPLE_SIZE).str.strip_chars()
            numbers = sample.cast(pl.Float64, strict=False)
            is_categorical = (
                numbers.n_unique() <= _MAX_CATEGORY_COUNT and not sample.str.contains(r"\d\.\d").any()
            )
            if (
                2 * numbers.count() > len(sample)
                and not is_categorical
                and not sample.str.contains(r"^0\d").any()
            ):
                self._types[name] = "number"
            else:
                self._types[name] = _infer_type(cells) if re.match(_LIST_OPENING, sample[0]) else "text"
        return self.parse_untyped(name, cells) if name in self._types else cells

    def _parse_numbers(self, name: str, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return the numbers, and the cells that are neither numbers nor null values."""
        numbers, invalid_cells = cells.cast(pl.Float64, strict=False), cells.clear()
        if numbers.null_count() > cells.null_count() or self._decimal_marks == ",":
            text = cells.str.strip_chars().str.to_lowercase().replace(_BOOLEANS)
            if text.str.contains(r"[^\x00-\x7f]|^\(|-$").any():  # accounting notation: (2.5) or 2.5- is -2.5
                text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-", literal=True)
                text = text.str.replace(r"^\(([\d.]+)\)$|^(\d[\d.,]*)-$", "-${1}${2}")
            separator_pattern, grouped_pattern = build_grouping_patterns(self._decimal_marks)
            is_grouped = text.str.contains(grouped_pattern).fill_null(False)
            text = text.str.replace_all(separator_pattern, "").zip_with(is_grouped, text)
            if "," in self._decimal_marks:
                text = text.str.replace(",", ".", literal=True)
            numbers = text.cast(pl.Float64, strict=False)
            invalid_cells = cells.filter(numbers.is_null() & ~text.is_in(NULL_VALUES) & (cells != name))
            cells = text
        if any(isinstance(bound, float) and abs(bound) > 2**53 for bound in (numbers.min(), numbers.max())):
            integers = cells.cast(pl.Int64, strict=False)  # float64 would round nanosecond timestamps
            numbers = integers if integers.count() == numbers.count() else numbers
        return numbers, invalid_cells

    def _parse_lists(self, name: str, cells: pl.Series) -> pl.Series:
        items = cells.str.replace_all(_LIST_SYNTAX, " ")
        if "," in self._decimal_marks:  # [0,5 2,5]
            has_decimal_commas = items.str.contains(r"\d[\s;|]+[-+]?\d") & ~items.str.contains(r"\.|,\s")
            items = items.str.replace_all(",", ".").zip_with(has_decimal_commas.fill_null(False), items)
        # NumPy abbreviates a long array with "...".
        is_valid = items.str.contains(_ONLY_ITEMS) & ~items.str.contains("...", literal=True)
        is_null = cells.str.strip_chars().str.to_lowercase().is_in(NULL_VALUES)
        self._warn_invalid_cells(name, cells.filter(~is_valid & ~is_null & (cells != name)))
        items = items.set(~is_valid.fill_null(False), None).str.to_lowercase().str.replace_many(_BOOLEANS)
        return items.str.extract_all(r"[^\s,;|]+").cast(pl.List(pl.Float64), strict=False)

    def _warn_ambiguous_marks(self, name: str, cells: pl.Series) -> None:
        """Warn if the file uses both decimal marks, so that 1.250 in this column could also be 1250."""
        sample = cells.drop_nulls().head(_SAMPLE_SIZE).to_list() if len(self._decimal_marks) > 1 else []
        marked_cells = [cell.strip() for cell in sample if "." in cell or "," in cell]
        if marked_cells and all(map(AMBIGUOUS_NUMBER.fullmatch, marked_cells)):
            self._warn(
                f"The table has both decimal points and decimal commas, so '{marked_cells[0]}' in '{name}' "
                "was read as a decimal. If that mark separates thousands, save the table without it."
            )

    def _warn_invalid_cells(self, name: str, invalid_cells: pl.Series) -> None:
        if len(invalid_cells):
            self._warn(
                f"In '{name}', cells such as '{invalid_cells[0][:40]}' are not numbers and count as empty."
            )


def _infer_type(cells: pl.Series) -> ColumnType:
    """Return the majority type of a column that does not hold scalar numbers."""
    cells = cells.drop_nulls().str.strip_chars()
    if (cells != "[]").any():
        cells = cells.filter(~cells.is_in([*NULL_VALUES, "[]"])).head(_SAMPLE_SIZE)
    if 2 * cells.str.contains(r"""^[\[(]\s*['"]""").sum() > len(cells):
        return "string_list"
    has_only_items = cells.str.replace_all(_LIST_SYNTAX, " ").str.contains(_ONLY_ITEMS)
    is_list = (cells.str.contains(f"^{_LIST_OPENING}") & has_only_items) | cells.str.contains(
        _UNBRACKETED_LIST
    )
    return "number_list" if 2 * is_list.sum() > len(cells) else "text"
