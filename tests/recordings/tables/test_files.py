import bz2
import gzip
import lzma

import polars as pl
import pytest
import zstandard
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, files_of, find_recordings

TEXT = "time,load\n" + "".join(f"{index / 10},{index}\n" for index in range(500))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)])
def test_compressed_table_is_read_and_truncation_is_refused(tmp_path, suffix, codec):
    (path := tmp_path / f"run.csv.{suffix}").write_bytes(codec.compress(TEXT.encode()))
    assert find_recordings([tmp_path]) == [path]
    assert (LoadedRecording(path).values, LoadedRecording(path).recording.name) == (
        {"load": list(range(500))},
        "run",
    )
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(NeophobeError, match=r"run\.csv"):
        LoadedRecording(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_split_by_creates_one_recording_per_value(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("neophobe.recordings.tables.text._CHUNK_CHARACTERS", 20)
    table = pl.DataFrame(
        {"Trial": ["1.5", "a/b", "1.5", "a/b"], "time": [7.0, 0.0, 7.5, 0.25], "load": [1, 2, 3, 4]}
    )
    getattr(table, f"write_{suffix}")(path := tmp_path / f"runs.{suffix}")
    parts = find_recordings([tmp_path], ReadOptions(split_by="trial"))
    assert parts == [path / "Trial=1.5", path / "Trial=a%2Fb"]
    first, second = map(LoadedRecording, parts)
    assert (first.recording.name, first.times, first.values) == (
        "runs_1.5",
        {"load": [0, 0.5]},
        {"load": [1, 3]},
    )
    assert (second.values, files_of(parts[1])) == ({"load": [2, 4]}, [path])
    getattr(table.with_columns(load=9), f"write_{suffix}")(path)
    assert LoadedRecording(parts[0]).values == {"load": [9, 9]}


def test_invalid_split_column_or_value_is_named(tmp_path):
    (path := tmp_path / "runs.csv").write_text("run,time,load\n1,0.0,5\n2,0.0,6\n")
    assert find_recordings([path], ReadOptions(split_by="trial")) == [path]
    with pytest.raises(NeophobeError, match=r"runs\.csv: it has no column 'trial'"):
        LoadedRecording(path, split_by="trial")
    with pytest.raises(NeophobeError, match="never '3', only 1, 2"):
        LoadedRecording(path / "run=3")
    with pytest.raises(NeophobeError, match=r"such as .*run=1"):
        LoadedRecording(path, split_by="run")


@pytest.mark.parametrize("line", [b"\n", b",\n", b"#\n"])
def test_decompression_bomb_is_refused(tmp_path, monkeypatch, line):
    monkeypatch.setattr("neophobe.support.limits._RATIO_EXEMPT_SIZE", 1000)
    (path := tmp_path / "run.csv.zst").write_bytes(zstandard.compress(TEXT.encode() + line * 10**6))
    with pytest.raises(NeophobeError, match="limit of 200 per byte"):
        LoadedRecording(path)
