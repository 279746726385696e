import numpy as np
import polars as pl
import pytest
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError

UNIX = 1_700_000_000
ROWS = 120
TIMES = np.arange(ROWS) / 20


def make_signal(source):
    return np.round(np.sin(TIMES + 2 * source) + 3 * source, 4)


def make_long_table(column, keys, offset=0.0, start=0.0):
    parts = [
        pl.DataFrame(
            {"time": start + TIMES + index * offset, column: [key] * ROWS, "load": make_signal(index)}
        )
        for index, key in enumerate(keys)
    ]
    return pl.concat(parts)


def read_table(directory, table, suffix="csv", **options):
    getattr(table, f"write_{suffix}")(directory / f"run.{suffix}")
    return LoadedRecording(directory / f"run.{suffix}", **options)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("offset", [0, 0.003], ids=["simultaneous", "staggered"])
@pytest.mark.parametrize("order", ["interleaved", "concatenated"])
@pytest.mark.parametrize(
    ("column", "keys", "names"),
    [
        ("name", ["hip", "knee", "ankle"], ["hip", "knee", "ankle"]),
        ("Gelenk", ["a", "b"], ["a", "b"]),
        ("I", [0, 1], ["I0", "I1"]),
        ("motor_id", [11, 12, 13], ["motor_id11", "motor_id12", "motor_id13"]),
        ("antrieb", [1, 2, 3], ["antrieb1", "antrieb2", "antrieb3"]),
    ],
)
def test_each_source_has_separate_channels(tmp_path, suffix, offset, order, column, keys, names):
    table = make_long_table(column, keys, offset, UNIX)
    recording = read_table(
        tmp_path, table.sort("time", maintain_order=True) if order == "interleaved" else table, suffix
    )
    assert recording.values == {
        f"{name}/load": make_signal(index).tolist() for index, name in enumerate(names)
    }
    assert recording.times[f"{names[1]}/load"] == pytest.approx(TIMES + offset, abs=1e-6)
    assert not recording.warnings


@pytest.mark.parametrize("seed", range(5))
def test_sources_with_different_rates_are_separated(tmp_path, seed):
    random = np.random.default_rng(seed)
    times = {f"s{index}": np.arange(0, 20, 1 / random.integers(1, 100)) for index in range(2 + seed)}
    parts = [
        pl.DataFrame({"t": source_times, "sensor": name, "value": random.normal(size=len(source_times))})
        for name, source_times in times.items()
    ]
    recording = read_table(tmp_path, pl.concat(parts).sample(fraction=1, shuffle=True, seed=seed).sort("t"))
    assert recording.values == {part["sensor"][0]: part["value"].to_list() for part in parts}


def test_first_source_may_fill_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.tables.text._CHUNK_CHARACTERS", 900)
    table = make_long_table("topic", ["/a.x", "/b.y[0]"], offset=-0.5).rename(
        {"load": "value", "time": "elapsed time"}
    )
    recording = read_table(
        tmp_path, table.with_columns((pl.col("elapsed time") + UNIX).alias("receive time"))
    )
    assert recording.values == {"/a.x": make_signal(0).tolist(), "/b.y[0]": make_signal(1).tolist()}
    assert (recording.times["/a.x"][0], recording.times["/b.y[0]"][0]) == (0.5, 0)


def test_two_keys_identify_a_source_and_unit_column_is_ignored(tmp_path):
    table = make_long_table("name", ["left x", "left y", "right x", "right y"]).sort(
        "time", maintain_order=True
    )
    words = pl.col("name").str.split(" ")
    table = table.select(
        "time", field=words.list.last(), unit=words.list.last() + "m", sensor=words.list.first(), value="load"
    )
    recording = read_table(tmp_path, table)
    assert list(recording.values) == ["left/x", "left/y", "right/x", "right/y"]
    assert recording.values["right/x"] == make_signal(2).tolist()


def test_rate_applies_to_each_source(tmp_path):
    recording = read_table(tmp_path, make_long_table("joint", ["a", "b"]).sort("time").drop("time"), rate=20)
    assert recording.times == {"a/load": pytest.approx(TIMES), "b/load": pytest.approx(TIMES)}


@pytest.mark.parametrize(
    "column",
    [
        {"I": np.random.default_rng(0).integers(510, 513, ROWS)},
        {"sensor": np.random.default_rng(0).integers(0, 2, ROWS)},
        {"id": np.arange(ROWS) % 16},
        {"heartbeat": np.arange(ROWS) % 2},
        {"motor1": np.arange(ROWS) % 3},
        {"name": np.repeat(["pick", "place"] * 3, ROWS // 6)},
        {"gait": np.tile(["stance"] * 3 + ["swing"] * 2, ROWS // 5)},
        {"robot": ["r2"] * ROWS},
    ],
    ids=lambda column: next(iter(column)),
)
def test_measurements_modes_and_counters_are_not_source_keys(tmp_path, column):
    assert (
        read_table(tmp_path, pl.DataFrame({"time": TIMES, **column, "load": make_signal(0)})).values["load"]
        == make_signal(0).tolist()
    )


def test_sources_with_disjoint_columns_are_not_split(tmp_path):
    table = make_long_table("sensor", ["imu", "gps"]).sort("time")
    table = table.with_columns(**{key: pl.when(sensor=key).then("load") for key in ("imu", "gps")}).drop(
        "load"
    )
    assert read_table(tmp_path, table).values == {
        "imu": make_signal(0).tolist(),
        "gps": make_signal(1).tolist(),
    }


def test_ambiguous_blocks_are_refused_with_both_options(tmp_path):
    table = make_long_table("kind", ["a", "b"])
    with pytest.raises(NeophobeError, match=r"--source-column 'kind'.*--split-by 'kind'"):
        read_table(tmp_path, table)
    assert list(read_table(tmp_path, table, source_column="KIND").values) == ["a/load", "b/load"]
    assert len(read_table(tmp_path, table, source_column="none").values["load"]) == 2 * ROWS


def test_sources_without_key_column_are_refused(tmp_path):
    with pytest.raises(NeophobeError, match="--source-column"):
        read_table(
            tmp_path, make_long_table("name", ["a", "b"]).sort("time", maintain_order=True).drop("name")
        )


def test_concatenated_runs_suggest_split_by(tmp_path):
    assert "--split-by trial" in read_table(tmp_path, make_long_table("trial", [1, 2])).warnings
    with pytest.raises(NeophobeError, match="--split-by trial"):
        read_table(tmp_path, make_long_table("trial", range(9)))


@pytest.mark.parametrize(("column", "keys"), [("sensor_id", [4, 9, 2]), ("I", [0, 1]), ("wer", ["a", "b"])])
def test_staggered_sources_tolerate_dropped_rows(tmp_path, column, keys):
    table = make_long_table(column, keys, offset=0.003).sample(fraction=0.8, seed=1).sort("time")
    recording = read_table(tmp_path, table)
    assert sorted(recording.values.values()) == sorted(
        partition["load"].to_list() for partition in table.partition_by(column)
    )


def test_value_column_may_be_mostly_text(tmp_path):
    rows = [
        (time, *pair) for time in TIMES for pair in (("/mode", "auto"), ("/team", "red"), ("/volts", "12"))
    ]
    recording = read_table(tmp_path, pl.DataFrame(rows, ["Timestamp", "Name", "Value"], orient="row"))
    assert recording.values == {"/volts": [12] * ROWS}


@pytest.mark.parametrize("misspelling", ["HIP", "hip."])
def test_similar_source_names_emit_warning(tmp_path, misspelling):
    table = make_long_table("joint", ["hip", "knee"]).sort("time", maintain_order=True)
    assert not read_table(tmp_path, table).warnings
    table[10, "joint"] = misspelling
    assert f"'hip', '{misspelling}'" in read_table(tmp_path, table).warnings


@pytest.mark.parametrize("seed", range(30))
def test_short_table_of_small_integers_is_not_split(tmp_path, seed):
    names = ["fx", "fy", "c", "i", "sensor", "tz"]
    table = pl.DataFrame(np.random.default_rng(seed).integers(-1, 2 + seed % 3, (15, 6)), names)
    assert list(read_table(tmp_path, table.with_columns(time=TIMES[:15])).values) == names


def test_toggle_bit_on_jittered_clock_is_not_a_source_key(tmp_path):
    times = np.cumsum(np.random.default_rng(0).exponential(0.05, ROWS))
    table = pl.DataFrame({"time": times, "alive": np.arange(ROWS) % 2, "load": make_signal(0)})
    assert list(read_table(tmp_path, table).values) == ["alive", "load"]


@pytest.mark.parametrize(("column", "keys"), [("frame_id", ["front", "rear"]), ("id", [7, 3])])
def test_identifier_separates_sources_with_different_rates(tmp_path, column, keys):
    table = make_long_table(column, keys, offset=0.02).with_row_index("row")
    table = table.filter((pl.col("row") < ROWS) | (pl.col("row") % 10 == 0)).drop("row").sort("time")
    assert list(read_table(tmp_path, table).values.values()) == [
        make_signal(0).tolist(),
        make_signal(1)[::10].tolist(),
    ]


def test_inconclusive_text_column_suggests_source_column(tmp_path):
    status = np.where(np.isin(np.arange(ROWS), [5, 40, 47, 99]), "warn", "ok")
    recording = read_table(tmp_path, pl.DataFrame({"time": TIMES, "status": status, "load": make_signal(0)}))
    assert list(recording.values) == ["load"] and "--source-column 'status'" in recording.warnings
