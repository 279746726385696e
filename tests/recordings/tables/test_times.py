from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError

UNIX = 1_700_000_000
STEPS = [0, 250, 1500 // 2]  # milliseconds


def read_columns(directory, columns, suffix="csv", **options):
    table = pl.DataFrame(columns)
    table = table.with_columns(a=pl.int_range(len(table)))
    getattr(table, f"write_{suffix}")(directory / f"run.{suffix}")
    return LoadedRecording(directory / f"run.{suffix}", **options)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "values", "origin"),
    [
        ("t", [5 + ms / 1e3 for ms in STEPS], None),
        (" Time (s) ", [ms / 1e3 for ms in STEPS], None),
        ("TIME_MS", STEPS, None),
        ("millis", STEPS, None),
        ("time [µs]", [ms * 10**3 for ms in STEPS], None),
        ("timeStampNs", [ms * 10**6 for ms in STEPS], None),
        ("elapsed_time", [ms / 1e3 for ms in STEPS], None),
        ("Timestamp", [UNIX + ms / 1e3 for ms in STEPS], UNIX),
        ("ts", [UNIX * 10**3 + ms for ms in STEPS], UNIX),
        ("stamp", [UNIX * 10**6 + ms * 10**3 for ms in STEPS], UNIX),
        ("#timestamp", [UNIX * 10**9 + ms * 10**6 for ms in STEPS], UNIX),
        ("datetime", [datetime(2023, 11, 14, 22, 13, 20) + timedelta(milliseconds=ms) for ms in STEPS], UNIX),
        ("Date", [f"2023-11-14T23:13:20.{ms:03}+01:00" for ms in STEPS], UNIX),
        ("time", [f"2023/11/14 22:13:20.{ms:03}Z" for ms in STEPS], UNIX),
        ("time", [f"14.11.2023 22:13:20,{ms:03}" for ms in STEPS], UNIX),
        ("time", [f"9:13:20.{ms:03}" for ms in STEPS], None),
    ],
)
def test_time_column_names_and_units_give_the_same_times(tmp_path, suffix, name, values, origin):
    table = read_columns(tmp_path, {name: values}, suffix)
    assert (table.times, table.recording.origin) == ({"a": [0, 0.25, 0.75]}, origin)


def test_ros_stamp_in_two_columns_is_combined(tmp_path):
    table = read_columns(
        tmp_path, {"header.stamp.nanosec": [750_000_000, 0, 500_000_000], "header.stamp.sec": [7, 8, 9]}
    )
    assert table.times == {"a": [0, 0.25, 1.75]}


@pytest.mark.parametrize(
    ("columns", "option", "options", "step"),
    [
        ({"time": [0, 10, 20]}, "--time-unit", {"time_unit": "ms"}, 0.01),
        ({"timestamp": [UNIX, UNIX + 4000, UNIX + 8000]}, "--time-unit", {"time_unit": "us"}, 0.004),
        ({"time": [45_000 + i / 86_400 for i in range(3)]}, "day numbers", {"rate": 1}, 1),
        ({"zeit": [0.0, 0.5, 1.0]}, "--time-column", {"time_column": "Zeit"}, 0.5),
        ({"b": [3, 4, 5]}, "--rate", {"rate": 50}, 0.02),
        ({"time": [UNIX + i // 10 for i in range(30)]}, "repeat the time.*--rate", {"rate": 10}, 0.1),
        ({"time": [f"03/04/2024 10:00:0{i}" for i in range(3)]}, "03/04/2024.*--rate", {"rate": 1}, 1),
    ],
)
def test_ambiguous_times_error_names_the_option(tmp_path, columns, option, options, step):
    with pytest.raises(NeophobeError, match=option):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, **options).times["a"][:3] == pytest.approx([0, step, 2 * step])


def test_missing_time_column_error_lists_the_columns(tmp_path):
    with pytest.raises(NeophobeError, match=r"no column 'clock'\. It has: time, a"):
        read_columns(tmp_path, {"time": [0.0, 0.1]}, time_column="clock")


def test_slightly_unordered_rows_are_sorted_with_warning(tmp_path):
    table = read_columns(tmp_path, {"time": [0.25, 0.0, 0.75, 0.5]})
    assert (table.times["a"], table.values["a"]) == ([0, 0.25, 0.5, 0.75], [1, 0, 3, 2])
    assert "'time' are out of order at row 2" in table.warnings


def test_clock_reset_does_not_interleave_rows(tmp_path):
    table = read_columns(tmp_path, {"time": [9.0, 9.5, 10.0, 0.0, 0.5]})
    assert (table.times["a"], table.values["a"]) == ([0, 0.5, 1, 1.5, 2], [0, 1, 2, 3, 4])
    assert "'time' step back by 10 s at row 4" in table.warnings


def test_outlier_timestamp_drops_one_row(tmp_path):
    table = read_columns(tmp_path, {"time": [9.0, 9.25, 0.0, 9.75, 777.0, 10.25]}, time_unit="s")
    assert (table.times["a"], table.values["a"]) == ([0, 0.25, 0.75, 1.25], [0, 1, 3, 5])
    assert "skipped" in table.warnings


def test_repeatedly_decreasing_times_are_refused(tmp_path):
    with pytest.raises(NeophobeError, match="Sort the rows"):
        read_columns(tmp_path, {"time": [(100 - i) / 2 for i in range(100)]})


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d/%H:%M:%S.%f",
        "%m/%d/%Y %H:%M:%S.%f",
        "%d/%m/%Y %H:%M:%S.%f",
        "%m/%d/%Y, %I:%M:%S.%f %p",
        "%d-%b-%Y %H:%M:%S.%f",
        "%B %d, %Y %H:%M:%S.%f",
        "%Y%m%dT%H%M%S.%fZ",
        "%Y-%m-%d-%H-%M-%S-%f",
        "%Y-%m-%d %H:%M:%S:%f",
        "%Y-%m-%d|%H:%M:%S.%f",
        "%d.%m.%Y|%H:%M:%S,%f",
    ],
)
def test_dates_cross_midnight(tmp_path, form):
    first = datetime(2021, 1, 20, 23, 59, 59)
    cells = [f"{first + timedelta(seconds=index / 2):{form}}".split("|") for index in range(5)]
    table = read_columns(tmp_path, dict(zip(("Date", "Time"), zip(*cells, strict=True), strict=False)))
    assert (table.times["a"], table.recording.origin, table.warnings) == ([0, 0.5, 1, 1.5, 2], 1611187199, "")


@pytest.mark.parametrize(
    "cells",
    [
        ["23:59:59.5", "00:00:00.0", "00:00:02.0"],
        ["0 days 23:59:59.500000", "1 days 00:00:00", "1 days 00:00:02"],
        ["03/04/2024 23:59:59.5", "03/05/2024 00:00:00", "03/05/2024 00:00:02"],
    ],
)
def test_midnight_is_unwrapped_without_date_or_with_ambiguous_date(tmp_path, cells):
    table = read_columns(tmp_path, {"time": cells})
    assert (table.times["a"], table.warnings) == ([0, 0.5, 2.5], "")


def test_date_order_option_resolves_ambiguous_dates(tmp_path):
    columns = {"time": [f"03/04/2024 00:00:0{second}" for second in range(3)]}
    with pytest.raises(NeophobeError, match="--date-order dmy or mdy"):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, date_order="mdy").recording.origin == 1709510400


@pytest.mark.parametrize(
    ("name", "first", "step"), [("IPOC", 1_210_000_000, 12), ("IPOC", UNIX, 1), ("time", 1_210_000_000, 4)]
)
def test_millisecond_counter_is_not_parsed_as_unix_time(tmp_path, name, first, step):
    columns = {name: [first + step * index for index in range(3)]}
    with pytest.raises(NeophobeError, match="--time-unit"):
        read_columns(tmp_path, columns, time_column=name)
    table = read_columns(tmp_path, columns, time_column=name, time_unit="ms")
    assert (table.times["a"][1], table.recording.origin) == (step / 1000, None)


def test_low_rate_unix_seconds_are_accepted(tmp_path):
    assert read_columns(tmp_path, {"time": [UNIX, UNIX + 10]}).times["a"] == [0, 10]


@pytest.mark.parametrize(
    ("name", "step", "unit"),
    [("time_us", 0.02, "s"), ("time_ms", 0.02, "s"), ("time_us", 20, "ms"), ("time_s", 20_000, "us")],
)
def test_wrong_unit_in_column_name_is_refused(tmp_path, name, step, unit):
    columns = {name: step * np.arange(500)}
    with pytest.raises(NeophobeError, match=f"'{name}'.*--time-unit"):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, time_unit=unit).until == pytest.approx(9.98)


def test_time_unit_option_confirms_high_rate_but_not_impossible_one(tmp_path):
    columns = {"time_us": 20 * np.arange(500)}
    assert read_columns(tmp_path, columns, time_unit="us").until == pytest.approx(0.00998)
    for unit in ("ns", "s"):
        with pytest.raises(NeophobeError, match="not a plausible sampling period"):
            read_columns(
                tmp_path, {"time": 20 * np.arange(500) * (1000 if unit == "s" else 1)}, time_unit=unit
            )


@pytest.mark.parametrize("rate", [10, 50, 500])
@pytest.mark.parametrize("template", ["170000{:04}.{}", "2024-03-01 09:15:{:02}.{}"])
def test_unpadded_fractions_are_refused_and_rate_overrides_them(tmp_path, rate, template):
    columns = {
        "time": [template.format(*divmod(3 + index * 1000 // rate, 1000)) for index in range(20 * rate)]
    }
    with pytest.raises(NeophobeError, match=r"'time'.* row \d+"):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, rate=rate).values["a"] == list(range(20 * rate))


@pytest.mark.parametrize("chunk_characters", [50, 1 << 22])
@pytest.mark.parametrize("step_s", [0.08, 0.5])
def test_subsecond_reset_keeps_row_order(tmp_path, monkeypatch, chunk_characters, step_s):
    monkeypatch.setattr("neophobe.recordings.tables.text._CHUNK_CHARACTERS", chunk_characters)
    indices = np.arange(200)
    table = read_columns(tmp_path, {"time": np.round(indices / 50 - step_s * (indices >= 100), 2)})
    assert table.values["a"] == indices.tolist()
    assert table.times["a"] == pytest.approx(indices / 50)
    assert "at row 101" in table.warnings


def test_topics_of_sparse_table_may_lag_each_other(tmp_path):
    rows = "".join(f"{index / 10 + 0.25},{index},\n{index / 10},,{index}\n" for index in range(50))
    (tmp_path / "run.csv").write_text("time,a,b\n" + rows)
    table = LoadedRecording(tmp_path / "run.csv")
    assert (table.values, table.warnings) == ({"a": list(range(50)), "b": list(range(50))}, "")


def test_one_repeated_time_emits_warning(tmp_path):
    times = np.arange(100) / 50
    times[70] = times[69]
    assert "repeat the time in 'time'" in read_columns(tmp_path, {"time": times}).warnings
