"""Finds a table's time column and its unit, and parses numbers, dates and times of day to nanoseconds."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.clock import (
    MAX_RATE_HZ,
    NANOSECONDS_PER_UNIT,
    infer_unix_unit,
    require_plausible_rate,
)
from neophobe.recordings.reader import ReadOptions
from neophobe.recordings.tables.columns import Columns, find_column, is_numeric, to_floats

_DATE = r"(?:[0-9]{1,4}|[A-Za-z]{3,9})[-/._ ](?:[0-9]{1,2}|[A-Za-z]{3,9})(?:[-/._ ]|, )[0-9]{1,4}|[0-9]{8}"
DATE_PATTERN = rf"^\s*(?:{_DATE})\s*$"
_TIME_OF_DAY_PATTERN = r"^\s*\d\d?:\d\d:\d\d(?:[.,:]\d+)?\s*(?i:[AP]M)?\s*$"
_DATETIME_PATTERN = (
    rf"^(?:(?:(?<date>{_DATE})|(?<days>[0-9]{{1,4}}) days?),?[-T_/ ]+)?"
    r"(?<hour>[0-9]{1,2})[-:_.]?(?<minute>[0-9]{2})(?:[-:_.]?(?<second>[0-9]{2}))?"
    r"(?:[.,](?<decimals>[0-9]+)|[-:_](?<thousandths>(?:[0-9]{3}){1,3}))? ?(?<meridiem>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT)?(?:(?<sign>[-+])(?<zone_hours>[0-9]{2}):?(?<zone_minutes>[0-9]{2})?)?$"
)
_DATE_FORMATS = {"ymd": "%Y-%m-%d", "dmy": "%d-%m-%Y", "mdy": "%m-%d-%Y"}

_UNIT_SPELLINGS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uµμ]s|[uµμ]secs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds?",
}
_UNIT_PATTERN = "|".join(f"(?P<{unit}>{spellings})" for unit, spellings in _UNIT_SPELLINGS.items())
# Names of time columns, in order of preference. They are matched against a name's lowercased letters.
_NAME_PATTERNS = (
    "time|timestamp",
    "t|ts|stamp|datetime|elapsed|epoch|unix|utc|(elapsed|unix|epoch|utc|ros|sim|log|host|system|wall|rel|"
    "relative|sample)(time|timestamp)|time(stamp)?(utc|unix|epoch|elapsed|boot)",
    "(field)?headerstamp|date|",
    "(receive|publish|recv)(time|timestamp)",
)
_ANY_NAME_PATTERN = "|".join(_NAME_PATTERNS)
_KNOWN_UNITS = {"%time": "ns", "__time": "s"}  # rostopic echo -p, PlotJuggler
_MAX_TIMESTAMP_NS = 4.6e18  # the difference of two timestamps must fit in int64
# A unit in a name may be wrong by a factor of 1,000. A rate above this must be confirmed by `--time-unit`.
_MAX_UNCONFIRMED_RATE_HZ = 8000
_YEAR_2015_NS, _YEAR_2039_NS = 1.42e18, 2.2e18


@dataclass(frozen=True)
class TimeColumn:
    """The column, or pair of columns, that holds a table's timestamps."""

    name: str
    unit: str = ""  # of numeric values; empty until `resolve_unit`
    is_unix: bool = False
    nanosecond_column: str | None = None  # added to the whole seconds in `name`, as in a ROS stamp
    date_column: str | None = None  # the dates of the times of day in `name`
    date_order: str = "ymd"
    is_time_of_day: bool = False  # there is no date, so the values wrap at midnight

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.name, self.nanosecond_column, self.date_column

    def to_nanoseconds(self, chunk: Columns) -> pl.Series:
        """Return Int64 timestamps, with null for a row that has no valid one."""
        cells = self.get_cells(chunk)
        if not cells.dtype.is_numeric():
            return _parse_datetimes(cells, self.date_order)
        timestamps = self._scale_numbers(cells)
        if self.nanosecond_column:
            return timestamps + chunk[self.nanosecond_column].cast(pl.Int32, strict=False)
        return timestamps

    def get_cells(self, chunk: Columns) -> pl.Series:
        """Return the unparsed cells, each prefixed with its date if there is a `date_column`."""
        cells = chunk[self.name]
        if self.date_column is None:
            return cells
        cells = cells.dt.to_string("%H:%M:%S%.f") if cells.dtype == pl.Time else cells.str.strip_chars()
        return chunk[self.date_column].cast(pl.String).str.strip_chars() + " " + cells

    def to_raw_times(self, chunk: Columns) -> Array:
        """Return floats in the column's unit, which may be unknown, with NaN for invalid cells."""
        cells = chunk[self.name]
        is_scalar = cells.dtype.is_numeric() and not self.nanosecond_column
        times = to_floats(cells if is_scalar else self.to_nanoseconds(chunk))
        if np.isfinite(times).sum() < max(cells.count() / 2, 1):
            raise NeophobeError(
                f"the column '{self.name}' holds '{next(iter(cells.drop_nulls()), '')}', not a time. "
                "Write numbers or dates such as 2024-03-01 12:30:00.250, or give --time-column or --rate."
            )
        return times

    def resolve_unit(self, times: Array, requested_unit: str | None) -> TimeColumn:
        """Return a copy with `unit` and `is_unix` set. `times` are the valid raw times of one source."""
        if self.nanosecond_column:
            return self
        median_time, steps = float(np.median(times)), np.abs(np.diff(times))
        period = float(np.median(steps[steps > 0])) if steps.any() else 0.0
        unit = (
            self.unit
            or requested_unit
            or _parse_unit(self.name)
            or _infer_unit(self.name, median_time, period)
        )
        is_unix = infer_unix_unit(median_time) == unit
        is_confirmed = self.unit or requested_unit or is_unix or unit == "s"
        max_rate_hz = MAX_RATE_HZ if is_confirmed else _MAX_UNCONFIRMED_RATE_HZ
        require_plausible_rate(
            times * NANOSECONDS_PER_UNIT[unit],
            f"as {unit}, the times in '{self.name}'",
            max_rate_hz,
            "Give --time-unit s, ms, us or ns, or another --time-column.",
        )
        return replace(self, unit=unit, is_unix=is_unix)

    def _scale_numbers(self, numbers: pl.Series) -> pl.Series:
        scale = NANOSECONDS_PER_UNIT[self.unit]
        numbers = numbers.cast(pl.Int64 if numbers.dtype.is_integer() else pl.Float64, strict=False)
        is_in_range = numbers.cast(pl.Float64).abs() < _MAX_TIMESTAMP_NS / scale
        numbers = numbers.set(~is_in_range.fill_null(False), None)
        if self.is_unix:  # some loggers write 0 until their clock is set
            numbers = numbers.set((numbers <= 0).fill_null(False), None)
        if numbers.dtype.is_integer():
            return numbers * scale
        # float64 resolves a Unix time to about a microsecond, so finer digits are rounding error.
        tick_ns = min(1000, scale) if self.is_unix else 1
        integer_part = numbers.floor()
        ticks = ((numbers - integer_part) * (scale // tick_ns)).round().cast(pl.Int64)
        return integer_part.cast(pl.Int64) * scale + ticks * tick_ns


def list_time_candidates(head: Columns, options: ReadOptions) -> list[str]:
    """Return the columns that may hold the timestamps, in order of preference."""
    if options.time_column is not None:
        return [find_column(options.time_column, head)]
    names = [name for name in head if is_time_name(name)]
    names = [name for pattern in _NAME_PATTERNS for name in names if _match_name(name, pattern)]
    return list(dict.fromkeys([*names, *(name for name in head if head[name].dtype == pl.Datetime)]))


def is_time_name(name: str) -> bool:
    return _match_name(name, _ANY_NAME_PATTERN) is not None


def describe_time_column(head: Columns, name: str, options: ReadOptions) -> TimeColumn:
    """Pair column `name` with its date or nanosecond column, if any. The unit of numbers stays unresolved."""
    if column := _find_ros_stamp(head, name):
        return column
    if head[name].dtype.is_numeric():
        return TimeColumn(name)
    dates = [other for other in head if _has_type(head[other], pl.Date, DATE_PATTERN)]
    times_of_day = [other for other in head if _has_type(head[other], pl.Time, _TIME_OF_DAY_PATTERN)]
    column = TimeColumn(name, "ns", is_time_of_day=name in times_of_day)
    if name in times_of_day and (
        matches := [date for date in dates if len(dates) == 1 or is_time_name(date)]
    ):
        column = TimeColumn(name, "ns", date_column=matches[0])
    elif name in dates and times_of_day:
        column = TimeColumn(times_of_day[0], "ns", date_column=name)
    try:
        order = options.date_order or _infer_date_order(column.get_cells(head), column.date_column or name)
    except NeophobeError:
        if column.date_column is None:
            raise
        return TimeColumn(column.name, "ns", is_time_of_day=True)  # relative times do not need the date
    return replace(column, date_order=order)


def _has_type(cells: pl.Series, dtype: type[pl.DataType], pattern: str) -> bool:
    """Whether `cells` have `dtype`, or are strings of which the majority match `pattern`."""
    if cells.dtype != pl.String:
        return cells.dtype == dtype
    sample = cells.head(100).drop_nulls()
    return 2 * sample.str.contains(pattern).sum() > len(sample)


def _match_name(name: str, pattern: str) -> re.Match[str] | None:
    """Match the letters of `name` against `pattern` and an optional unit."""
    if re.search(r"\d", name) or not (letters := re.sub(r"[\W_]", "", name.lower())):
        return None
    # "ts" is a timestamp in any unit, whereas "t_s" is in seconds.
    unitless_match = re.fullmatch(f"(?:{pattern})", letters) if name.isalpha() else None
    return unitless_match or re.fullmatch(f"(?:{pattern})(?:in)?(?:{_UNIT_PATTERN})?", letters)


def _parse_unit(name: str) -> str | None:
    """Return the unit that a column's `name` states, as in `time_ms`."""
    match = _match_name(name, _ANY_NAME_PATTERN) or re.search(rf"[\W_](?:{_UNIT_PATTERN})\W*$", name.lower())
    units = [unit for unit, spelling in match.groupdict().items() if spelling] if match else []
    return _KNOWN_UNITS.get(name.lower()) or next(iter(units), None)


def _infer_unit(name: str, median_time: float, period: float) -> str:
    """Infer the unit from the values, or raise NeophobeError if they are ambiguous."""
    if 36_526 < median_time < 73_050 and period < 5e-5:  # days since 1900, in the years 2000 to 2099
        raise NeophobeError(
            f"the times in '{name}' look like a spreadsheet's day numbers. Save them as dates, or give "
            "--time-unit s if they are seconds."
        )
    # After 11 days a millisecond counter is in the range of Unix seconds, but it implies a long period.
    if unit := infer_unix_unit(median_time):
        period_s = period * NANOSECONDS_PER_UNIT[unit] / 1e9
        is_recent = _YEAR_2015_NS < median_time * NANOSECONDS_PER_UNIT[unit] < _YEAR_2039_NS
        has_time_name = is_time_name(name) or re.search("(?i)stamp|time|date", name)
        is_date = (is_recent and has_time_name) or re.search("(?i)unix|epoch|utc", name)
        if period_s < 0.9 or (is_date and period_s <= 60):
            return unit
    if period < 0.9:
        return "s"
    raise NeophobeError(
        f"the times in '{name}' increase by {period:g} per row, which could be in several units. "
        "Give --time-unit s, ms, us or ns."
    )


def _find_ros_stamp(head: Columns, name: str) -> TimeColumn | None:
    """Return the pair such as `stamp.sec` and `stamp.nanosec` that `name` belongs to, if any."""
    if not name.lower().endswith(("sec", "secs")):
        return None
    stem = re.sub(r"(nano|n)?secs?$", "", name.lower())
    numeric_names = {
        other.lower(): other for other in head if is_numeric(head[other]) and head[other].count()
    }
    for suffixes in (("sec", "nanosec"), ("sec", "nsec"), ("secs", "nsecs")):
        seconds, nanoseconds = (numeric_names.get(stem + suffix) for suffix in suffixes)
        # A publisher that does not set the stamp leaves it at 0.
        if (
            seconds
            and nanoseconds
            and any(np.nansum(to_floats(head[part])) for part in (seconds, nanoseconds))
        ):
            median_time = float(np.median(to_floats(head[seconds].drop_nulls())))
            return TimeColumn(seconds, "s", infer_unix_unit(median_time) == "s", nanoseconds)
    return None


def _infer_date_order(cells: pl.Series, name: str) -> str:
    """Return the only key of _DATE_FORMATS under which the dates in `cells` are valid and consecutive."""
    if cells.dtype != pl.String:
        return "ymd"
    dates = (
        cells.str.strip_chars().str.extract(rf"^({_DATE})[-T_/, ]").drop_nulls().unique(maintain_order=True)
    )
    if dates.is_empty() or dates.str.contains(r"^\d{4}").any():
        return "ymd"
    if dates.str.contains(r"^\d\d?\.\d\d?\.\d{4}$").all():  # month first is written only with slashes
        return "dmy"
    ends_with_year = dates.str.contains(r"\d{4}$").any()
    parsed = {
        order: _parse_dates(dates, order) for order in _DATE_FORMATS if order != "ymd" or not ends_with_year
    }
    max_valid_count = max(days.count() for days in parsed.values())
    parsed = {order: days for order, days in parsed.items() if days.count() == max_valid_count}
    # At midnight the day increases by one, and the month does not.
    orders = [order for order, days in parsed.items() if (days.diff().drop_nulls() == 1).any()] or [*parsed]
    if max_valid_count and any(not parsed[order].equals(parsed[orders[0]]) for order in orders):
        raise NeophobeError(
            f"'{dates[0]}' in the column '{name}' could be in several orders. Give --date-order "
            f"{' or '.join(orders)}, or --rate."
        )
    return orders[0]


def _parse_datetimes(cells: pl.Series, date_order: str) -> pl.Series:
    """Convert datetimes (UTC by default), durations and times of day to nanoseconds; all else to null."""
    if cells.dtype == pl.Datetime:
        return cells.dt.epoch("ns")
    if cells.dtype == pl.Duration:
        return cells.dt.total_nanoseconds()
    if cells.dtype == pl.Time:
        return cells.cast(pl.Int64)
    if cells.dtype != pl.String:
        return pl.Series([None] * len(cells), dtype=pl.Int64)
    text = cells.str.strip_chars()
    fields = text.str.extract_groups(_DATETIME_PATTERN).struct.unnest()
    numbers = (
        fields.select("days", "minute", "second", "zone_hours", "zone_minutes").cast(pl.Int64).fill_null(0)
    )
    hour, meridiem = fields["hour"].cast(pl.Int64), fields["meridiem"].str.to_lowercase()
    hour = (hour % 12 + 12 * (meridiem == "pm").cast(int)).zip_with(meridiem.is_not_null(), hour)
    zone_sign = (1 - 2 * (fields["sign"] == "-").cast(int)).fill_null(0)
    zone_minutes = zone_sign * (60 * numbers["zone_hours"] + numbers["zone_minutes"])
    days = _parse_dates(fields["date"], date_order).zip_with(fields["date"].is_not_null(), numbers["days"])
    seconds = ((days * 24 + hour) * 60 + numbers["minute"] - zone_minutes) * 60 + numbers["second"]
    fraction_digits = fields["decimals"].fill_null(fields["thousandths"]).fill_null("")
    # Without a date, 12:30 could be minutes and seconds.
    is_valid = fields["date"].is_not_null() | text.str.contains(r"\d:\d\d:\d\d")
    is_valid &= (
        (numbers["minute"] < 60) & (numbers["second"] <= 60) & (seconds.abs() < _MAX_TIMESTAMP_NS / 1e9)
    )
    seconds = seconds.set(~is_valid.fill_null(False), None)
    return seconds * 10**9 + fraction_digits.str.pad_end(9, "0").str.head(9).cast(pl.Int64)


def _parse_dates(dates: pl.Series, date_order: str) -> pl.Series:
    """Convert to days since 1970. Each distinct date is parsed once."""
    distinct_dates = dates.drop_nulls().unique()
    text = distinct_dates.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3").str.replace_all(r"[-/._, ]+", "-")
    text = text.str.replace(r"([A-Za-z]{3})[A-Za-z]+", "$1")
    text = (
        text.str.replace(r"^(\d\d)-", "20$1-")
        if date_order == "ymd"
        else text.str.replace(r"-(\d\d)$", "-20$1")
    )
    date_formats = (_DATE_FORMATS[date_order], _DATE_FORMATS[date_order].replace("%m", "%b"))
    by_month_number, by_month_name = (text.str.to_date(form, strict=False) for form in date_formats)
    days = by_month_number.fill_null(by_month_name).cast(pl.Int64)
    return dates.replace_strict(distinct_dates, days, default=None, return_dtype=pl.Int64)
