import subprocess
import sys

import polars as pl
import pytest
from recordings.factories import (
    SHARED_DATA,
    START_NS,
    LoadedRecording,
    encode_image,
    make_arm_messages,
    make_image,
    needs_shared,
    write_db3,
    write_mcap,
    write_ros1,
    write_rosbag2,
)

from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, find_recordings, formats, open_recording


def test_five_formats_give_the_same_samples(tmp_path):
    rows = make_arm_messages(300)
    expected = {
        f"/joint_states/{joint}/{field}": [float(values[field][index]) for *_, values in rows]
        for index, joint in enumerate(("hip", "knee"))
        for field in ("position", "effort")
    }
    table = pl.DataFrame({"time": [START_NS / 1e9 + row[2] for row in rows], **expected})
    table.write_csv(tmp_path / "run.csv")
    table.write_parquet(tmp_path / "run.parquet")
    write_ros1(tmp_path / "run.bag", rows)
    write_db3(tmp_path / "run.db3", rows)
    write_mcap(tmp_path / "run.mcap", rows)
    for suffix in ("bag", "db3", "mcap", "csv", "parquet"):
        loaded = LoadedRecording(tmp_path / f"run.{suffix}")
        assert loaded.values == expected
        assert loaded.times == {name: [row[2] for row in rows] for name in expected}
        assert (loaded.recording.name, loaded.recording.origin, loaded.warnings) == (
            "run",
            START_NS / 1e9,
            "",
        )


def test_directory_expands_to_recordings_in_natural_order(tmp_path):
    for name in ("run10.csv", "run2.csv", "._run2.csv", "labels.csv", "notes.txt", "Thumbs.db"):
        (tmp_path / name).write_text("time,a\n0.1,1\n")
    (tmp_path / "plot.png").write_bytes(encode_image(make_image()))
    (tmp_path / "more" / "frames").mkdir(parents=True)
    (tmp_path / "more" / "frames" / "1.png").write_bytes(encode_image(make_image()))
    (tmp_path / "more" / "loop").symlink_to(tmp_path)
    write_rosbag2(tmp_path / "more" / "bag", make_arm_messages(3))
    write_mcap(tmp_path / "run_0.mcap", make_arm_messages(3))
    write_mcap(tmp_path / "run_1.mcap", make_arm_messages(3))
    recordings = [path.relative_to(tmp_path).as_posix() for path in find_recordings([str(tmp_path)])]
    assert recordings == ["more/bag", "more/frames", "run2.csv", "run10.csv", "run_0.mcap", "run_1.mcap"]


def test_plots_beside_bag_are_skipped(tmp_path):
    for index in range(9):
        (tmp_path / f"plot{index}.png").write_bytes(encode_image(make_image()))
    assert find_recordings([tmp_path]) == [tmp_path]
    bag = write_ros1(tmp_path / "run.bag", make_arm_messages(3))
    assert find_recordings([tmp_path]) == [bag]


def test_invalid_path_error_names_the_cause(tmp_path):
    with pytest.raises(NeophobeError, match="holds no recording"):
        find_recordings([tmp_path])
    with pytest.raises(NeophobeError, match=r"gone\.bag does not exist"):
        find_recordings([tmp_path / "gone.bag"])
    (tmp_path / "empty.mcap").touch()
    (tmp_path / "run.xlsx").write_text("x")
    with pytest.raises(NeophobeError, match="is empty"):
        open_recording(tmp_path / "empty.mcap")
    with pytest.raises(NeophobeError, match=r"not a kind of recording.*\.parquet"):
        open_recording(tmp_path / "run.xlsx")


@pytest.mark.parametrize("suffix", ["bag", "mcap", "db3", "mp4", "parquet", "ulg", "csv"])
def test_content_that_contradicts_suffix_is_refused(tmp_path, suffix):
    path = tmp_path / f"run.{suffix}"
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(NeophobeError, match=f"run.{suffix}"):
        LoadedRecording(path)


@pytest.mark.parametrize("option", [{"fps": 0}, {"rate": float("nan")}, {"time_unit": "hours"}])
def test_invalid_options_are_refused(option):
    with pytest.raises(NeophobeError, match="must be"):
        ReadOptions(**option)


def test_signal_bag_imports_no_other_format_library(tmp_path):
    path = write_mcap(tmp_path / "run.mcap", make_arm_messages(3))
    code = (
        "import sys, pathlib, neophobe.recordings as r; r.open_recording(pathlib.Path(sys.argv[1]));"
        "print(sorted({'av', 'polars', 'PIL', 'pyulog'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "[]"


@pytest.mark.extended
@needs_shared
def test_every_real_log_is_read():
    paths = find_recordings([SHARED_DATA / "logs"])
    assert len(paths) >= 13
    for path in paths:
        loaded = LoadedRecording(path)
        assert loaded.values or loaded.frames
        assert all(frame.rgb.shape[2] == 3 for frame in loaded.frames[:3])
        assert not loaded.warnings or path.suffix == ".ulg"


def test_ts_suffix_matches_mpeg_and_not_typescript(tmp_path):
    (tmp_path / "panel.ts").write_text("Guard.start();\n" * 99)
    (tmp_path / "clip.ts").write_bytes((b"G" + bytes(187)) * 9)
    assert find_recordings([tmp_path]) == [tmp_path / "clip.ts"]


PLUG_IN = """
import numpy as np
from neophobe.recordings import Batch, Reader, Samples, Stream

class Loads(Reader):
    def _open(self):
        self.streams = {"scale": Stream("scale", "signals", "loads")}

    def _read(self, streams, pixels):
        rows = np.loadtxt(self.path)
        yield Batch(rows[-1, 0], samples=[Samples("scale", ("load",), rows[:, 0], rows[:, 1:])])
"""


def test_plugin_format_is_loaded_from_entry_point(tmp_path, monkeypatch, request):
    (tmp_path / "loads.py").write_text(PLUG_IN)
    (tmp_path / "loads-1.dist-info").mkdir()
    (tmp_path / "loads-1.dist-info/METADATA").write_text("Name: loads\n")
    entry_points = (
        "[neophobe.formats]\nloads = loads:Loads\ngone = no_such_module:Reader\nnot_class = loads:np\n"
    )
    (tmp_path / "loads-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    formats._load_plugin_formats.cache_clear()
    request.addfinalizer(formats._load_plugin_formats.cache_clear)
    (tmp_path / "runs").mkdir()
    for suffix in ("LOADS", "gone", "not_class"):
        (tmp_path / f"runs/run.{suffix}").write_text("0 5\n1 7\n")
    missing, loads, invalid = find_recordings([tmp_path / "runs"])
    assert LoadedRecording(loads).values == {"load": [5, 7]}
    with pytest.raises(NeophobeError, match="no_such_module:Reader, which does not load"):
        open_recording(missing)
    with pytest.raises(NeophobeError, match="not a subclass of Reader"):
        open_recording(invalid)
