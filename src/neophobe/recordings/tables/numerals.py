"""Detects the decimal mark and the thousands separator of a file: 1,250.5 or 1.250,5."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from neophobe.errors import NeophobeError

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d?\d?[.,]\d{3}")  # 1,250
_GROUPED_NUMBER = re.compile(r"[-+]?\d+(?:[\s'.,]\d{3})*(?:[.,]\d+)?")
_GROUPED_DECIMAL = re.compile(r"[-+]?\d+(?:[.,]\d{3})+([.,])\d\d?")  # 1,250.5


def infer_decimal_marks(cells: Sequence[str], separator: str) -> str:
    """Return the decimal marks in `cells`: ".", "," or both. An unused one may separate thousands."""

    def is_decimal_mark(mark: str, cell: str) -> bool:
        if match := _GROUPED_DECIMAL.fullmatch(cell):
            return match[1] == mark
        return bool(NUMBER.fullmatch(cell)) and not AMBIGUOUS_NUMBER.fullmatch(cell)

    if marks := [mark for mark in ".," if any(is_decimal_mark(mark, cell) for cell in cells if mark in cell)]:
        return "".join(marks)
    ambiguous_cell = next((cell for cell in cells if "," in cell and AMBIGUOUS_NUMBER.fullmatch(cell)), None)
    if ambiguous_cell and separator != ";":
        raise NeophobeError(
            f"'{ambiguous_cell}' could have a decimal or a thousands comma. Save it with decimal points."
        )
    return "," if ambiguous_cell else "."


def build_grouping_patterns(decimal_marks: str) -> tuple[str, str]:
    """Return regular expressions for a thousands separator and for a number that contains one."""
    other_marks = "".join(mark for mark in ".," if mark not in decimal_marks)
    separator = rf"[\s'{other_marks}]"
    return separator, rf"^[-+]?[1-9]\d?\d?({separator}\d{{3}})+([{decimal_marks}]\d*)?$"


def is_number(cell: str) -> bool:
    """Whether `cell` is a number with either decimal mark and any thousands separator."""
    return bool(NUMBER.fullmatch(cell) or _GROUPED_NUMBER.fullmatch(unicodedata.normalize("NFKC", cell)))
