import numpy as np
import polars as pl
import pytest
from recordings.factories import LoadedRecording

from neophobe.errors import NeophobeError
from neophobe.recordings.tables.parquet import read_table_size


def test_lists_and_structs_become_channels_and_text_does_not(tmp_path):
    columns = {"time": [0.0, 0.1], "q": [[1, 2], [3]], "f": [{"x": 5.0}, {"x": np.inf}], " on ": [True, None]}
    pl.DataFrame({**columns, "note": ["1", "2"], "*": [8, 9]}).write_parquet(tmp_path / "run [1].parquet")
    assert LoadedRecording(tmp_path / "run [1].parquet").values == {
        "q/0": [1, 3],
        "q/1": [2],
        "f/x": [5],
        "on": [1],
        "*": [8, 9],
    }


def test_numbers_stored_as_strings_are_parsed(tmp_path):
    rows = range(30)
    columns = {"time": [f"{row / 10}" for row in rows], "force": ["2.5"] * 29 + ["ERR"]}
    columns |= {"counts": [f"{row**2}" for row in rows], "serial": [f"{row:03}" for row in rows]}
    pl.DataFrame(columns).write_parquet(tmp_path / "run.parquet")
    assert LoadedRecording(tmp_path / "run.parquet").values == {
        "force": [2.5] * 29,
        "counts": [row**2 for row in rows],
    }


def test_wide_table_has_bounded_batches(tmp_path):
    values = np.arange(3000 * 1000, dtype=np.float32).reshape(3000, 1000)
    table = pl.DataFrame(values).with_columns(time=pl.int_range(3000) / 100)
    table.write_parquet(tmp_path / "wide.parquet", compression="uncompressed")
    arrays = [
        samples.values
        for batch in LoadedRecording(tmp_path / "wide.parquet").batches
        for samples in batch.samples
    ]
    assert max(array.size for array in arrays) <= 1 << 19
    assert (np.vstack(arrays) == values).all()


def test_string_lists_and_named_structs_are_flattened(tmp_path):
    hip, knee = {"name": "hip", "load": 1}, {"name": "knee", "load": 2}
    columns = {"time": [0.0, 0.1], "q": ["[1, 2]", "[3, 4]"], "legs": [[hip, knee], [knee, hip]]}
    pl.DataFrame(columns).write_parquet(tmp_path / "run.parquet")
    expected = {"q/0": [1, 3], "q/1": [2, 4], "legs/hip/load": [1, 1], "legs/knee/load": [2, 2]}
    assert LoadedRecording(tmp_path / "run.parquet").values == expected


@pytest.mark.skipif(not hasattr(pl, "Extension"), reason="this Polars cannot write extension types")
def test_extension_type_is_read_as_its_storage_type(tmp_path):
    matrices = pl.Series("pose", [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 8.0]]])
    dtype = pl.Extension(
        "datasets.features.features.Array2DExtensionType", matrices.dtype, '[[2, 2], "float64"]'
    )
    pl.DataFrame({"time": [0.0, 0.1], "pose": matrices.ext.to(dtype)}).write_parquet(tmp_path / "run.parquet")
    expected = {"pose/0/0": [1, 5], "pose/0/1": [2, 6], "pose/1/0": [3, 7], "pose/1/1": [4, 8]}
    assert LoadedRecording(tmp_path / "run.parquet").values == expected


def test_footer_gives_value_count_of_each_column(tmp_path):
    columns = {f"c{index}": range(30) for index in range(20)}
    table = pl.DataFrame({**columns, "list": [[1, 2, 3]] * 30, "struct": [{"x": 1.5, "y": "a"}] * 30})
    table.write_parquet(tmp_path / "run.parquet", row_group_size=7)
    expected = dict.fromkeys(columns, 30) | {"list": 90, "struct": 60}
    assert read_table_size(tmp_path / "run.parquet", None) == (30, expected)


@pytest.mark.parametrize("long_row_count", [1, 3])
def test_column_of_long_lists_is_skipped_with_warning(tmp_path, long_row_count):
    clouds = [[0] * 5000] * long_row_count + [[0]] * (3 - long_row_count)
    pl.DataFrame({"time": [0.0, 0.1, 0.2], "a": 1, "cloud": clouds}).write_parquet(tmp_path / "run.parquet")
    table = LoadedRecording(tmp_path / "run.parquet")
    assert list(table.values) == ["a"] and "cloud" in table.warnings


def test_run_length_bomb_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.support.limits._RATIO_EXEMPT_SIZE", 1000)
    pl.select(time=pl.repeat(0, 10**6), a=1).write_parquet(tmp_path / "run.parquet", row_group_size=10**6)
    with pytest.raises(NeophobeError, match="2,000,000 characters or values"):
        LoadedRecording(tmp_path / "run.parquet")
