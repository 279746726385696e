import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import zstandard
from mcap.reader import make_reader
from recordings.factories import (
    COMPRESSED,
    CUSTOM_DEFINITIONS,
    JOINT_STATE,
    START_NS,
    LoadedRecording,
    encode_image,
    make_arm_messages,
    make_image,
    serialize_message,
    write_db3,
    write_mcap,
    write_ros1,
    write_rosbag2,
)

from neophobe.errors import NeophobeError
from neophobe.recordings import open_recording

KNEE = "/joint_states/knee/effort"
VARIANTS = {
    "plain.bag": write_ros1,
    "bz2.bag": lambda path, rows: write_ros1(path, rows, "BZ2"),
    "lz4.bag": lambda path, rows: write_ros1(path, rows, "LZ4"),
    "zstd.mcap": write_mcap,
    "lz4.mcap": lambda path, rows: write_mcap(path, rows, "LZ4"),
    "plain.mcap": lambda path, rows: write_mcap(path, rows, "NONE"),
    "loose.mcap": lambda path, rows: write_mcap(path, rows, use_chunking=False),
    "terse.mcap": lambda path, rows: write_mcap(path, rows, repeat_channels=False, repeat_schemas=False),
    "bare.db3": write_db3,
    "db3": write_rosbag2,
    "mcap": lambda path, rows: write_rosbag2(path, rows, "MCAP"),
    "zstd_file": lambda path, rows: write_rosbag2(path, rows, compression="FILE"),
    "zstd_message": lambda path, rows: write_rosbag2(path, rows, compression="MESSAGE"),
}
CONTAINERS = ["plain.bag", "zstd.mcap", "bare.db3"]


@pytest.fixture
def small_merges(monkeypatch):
    monkeypatch.setattr("neophobe.recordings.bags.reader._MERGE_BYTES", 10_000)
    monkeypatch.setattr("neophobe.recordings.bags.sqlite.CHUNK_BYTES", 10_000)


def make_image_messages(topic, times):
    return [
        (topic, COMPRESSED, time, {"format": "png", "data": encode_image(make_image(0, 8, 8))})
        for time in times
    ]


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_containers_yield_the_same_data(tmp_path, variant):
    rows = sorted(make_arm_messages(200) + make_image_messages("/camera", [0.5, 1.5]), key=lambda row: row[2])
    loaded = LoadedRecording(VARIANTS[variant](tmp_path / variant, rows))
    assert (loaded.times[KNEE], loaded.values[KNEE]) == (
        [i / 100 for i in range(200)],
        [-i for i in range(200)],
    )
    assert [(f.time, (f.rgb == make_image(0, 8, 8)).all()) for f in loaded.frames] == [
        (0.5, True),
        (1.5, True),
    ]
    assert (loaded.recording.origin, loaded.warnings, loaded.recording.progress) == (START_NS / 1e9, "", 1)


@pytest.mark.parametrize("suffix", ["mcap", "db3"])
def test_split_bag_is_one_recording_and_missing_parts_are_reported(tmp_path, suffix):
    directory, rows = tmp_path / "run", make_arm_messages(120)
    directory.mkdir()
    names = [f"run_{part}.{suffix}" for part in range(12)]
    for part, name in enumerate(names):
        write = write_mcap if suffix == "mcap" else write_db3
        write(tmp_path / name, rows[10 * part : 10 * part + 10]).rename(directory / name)
    loaded = LoadedRecording(directory)
    assert loaded.values[KNEE] == [-i for i in range(120)]
    assert "was not closed" in loaded.warnings
    (directory / "metadata.yaml").write_text("relative_file_paths:\n" + "".join(f"  - {n}\n" for n in names))
    assert LoadedRecording(directory).warnings == ""
    (directory / names[3]).unlink()
    (directory / names[11]).write_bytes(b"")
    loaded = LoadedRecording(directory)
    assert len(loaded.values[KNEE]) == 100
    assert "lists 12 files, but the directory has 11" in loaded.warnings
    assert f"{names[11]} cannot be read" in loaded.warnings


@pytest.mark.parametrize("fraction", [0.3, 0.55, 0.8])
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if "." in variant])
def test_truncated_file_yields_its_intact_part_and_is_not_modified(tmp_path, variant, fraction):
    path = VARIANTS[variant](tmp_path / variant, make_arm_messages(1000))
    data = path.read_bytes()[: int(path.stat().st_size * fraction)]
    path.write_bytes(data)
    siblings = set(tmp_path.iterdir())
    loaded = LoadedRecording(path)
    count = len(loaded.values[KNEE])
    assert loaded.values[KNEE] == [-i for i in range(count)]
    assert count > 1000 * (fraction - 0.2)
    assert loaded.recording.warnings == [
        f"The bag is truncated or was not closed. Its intact part ends at {loaded.until:.1f} s."
    ]
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (data, siblings)


def test_truncated_db3_without_interior_pages_is_recovered(tmp_path):
    large_image = encode_image(
        np.random.default_rng(0).integers(0, 256, (70, 70, 3), np.uint8)
    )  # spans several pages
    rows = make_arm_messages(24_000) + [
        ("/camera", COMPRESSED, i * 20, {"data": large_image}) for i in range(12)
    ]
    path = write_db3(tmp_path / "run.db3", sorted(rows, key=lambda row: row[2]))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    loaded = LoadedRecording(path)
    assert loaded.values[KNEE] == [-i for i in range(max(len(loaded.values[KNEE]), 5500))]
    assert [frame.rgb.shape for frame in loaded.frames] == [(70, 70, 3)] * 3


def test_prefix_of_truncated_compressed_chunk_is_recovered(tmp_path):
    path = write_mcap(tmp_path / "run.mcap", make_arm_messages(4000), chunk_size=1 << 20)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(LoadedRecording(path).values[KNEE]) > 2000


def test_connection_header_with_the_size_of_a_message_header_is_parsed(tmp_path):
    path = write_ros1(tmp_path / "run.bag", make_image_messages("/camera", np.arange(300) / 10))
    path.write_bytes(path.read_bytes()[:30_000])
    assert len(LoadedRecording(path).frames) > 50


def test_write_ahead_log_is_read_and_not_modified(tmp_path):
    original, crashed = write_db3(tmp_path / "live.db3", make_arm_messages(10)), tmp_path / "crashed.db3"
    with closing(sqlite3.connect(original)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "INSERT INTO messages (topic_id, timestamp, data) "
            "SELECT topic_id, timestamp + 1e9, data FROM messages"
        )
        database.commit()
        shutil.copy(original, crashed)
        shutil.copy(f"{original}-wal", f"{crashed}-wal")
    before = {path: path.read_bytes() for path in tmp_path.glob("crashed*")}
    assert len(LoadedRecording(crashed).values[KNEE]) == 20
    assert {path: path.read_bytes() for path in tmp_path.glob("crashed*")} == before


def test_corrupt_chunk_does_not_affect_other_chunks(tmp_path):
    path = write_mcap(tmp_path / "run.mcap", make_arm_messages(1000), "NONE")
    data = path.read_bytes()
    path.write_bytes(data.replace(np.float64(-500).tobytes(), np.float64(777).tobytes()))
    loaded = LoadedRecording(path)
    assert 900 < len(loaded.values[KNEE]) < 1000
    assert (max(loaded.values[KNEE]), min(loaded.values[KNEE])) == (0, -999)
    assert "corrupt after 4." in loaded.warnings
    assert len(list(loaded.recording.batches(["/joint_states"]))) == len(loaded.recording.warnings) == 1


DRIVE = {"left": {"current": 1.5, "temperatures": [40, -3], "on": True}, "blob": bytes(100)}
DRIVE_VALUES = {
    "/drive/left/current": [1.5], "/drive/left/temperatures/0": [40], "/drive/left/temperatures/1": [-3],
    "/drive/left/on": [1],
}  # fmt: skip


@pytest.mark.parametrize("variant", CONTAINERS)
def test_custom_type_uses_the_embedded_definition(tmp_path, variant):
    assert (
        LoadedRecording(
            VARIANTS[variant](tmp_path / variant, [("/drive", "acme/msg/Drive", 0, DRIVE)])
        ).values
        == DRIVE_VALUES
    )


def test_db3_without_definitions_uses_standard_types_and_msg_files(tmp_path):
    rows = [("/drive", "acme/msg/Drive", 0, DRIVE), ("/sonar", "sensor_msgs/msg/Range", 0, {"range": 2.0})]
    path = write_db3(tmp_path / "run.db3", rows)
    with closing(sqlite3.connect(path)) as database:
        database.execute("DROP TABLE message_definitions")
    loaded = LoadedRecording(path)
    assert loaded.values["/sonar/range"] == [2]  # later distributions added a field to Range
    assert "acme/msg/Drive is not defined" in loaded.recording.streams["/drive"].reason
    (tmp_path / "acme" / "msg").mkdir(parents=True)
    for name in ("acme/msg/Drive", "acme/msg/Motor"):
        (tmp_path / f"{name}.msg").write_text(CUSTOM_DEFINITIONS[name])
    assert LoadedRecording(path, ["/drive"], message_paths=(tmp_path,)).values == DRIVE_VALUES


def test_publishers_with_different_joints_merge_by_name(tmp_path):
    left = {"name": ["a"], "position": [1], "velocity": [np.nan], "effort": []}
    right = {"name": ["b"], "position": [2], "velocity": [3], "effort": [np.inf]}
    rows = [("/j", JOINT_STATE, i, right if i % 2 else left) for i in range(4)]
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))
    assert loaded.values == {"/j/a/position": [1, 1], "/j/b/position": [2, 2], "/j/b/velocity": [3, 3]}
    assert loaded.times["/j/b/position"] == [1, 3]


def test_header_stamps_are_ignored(tmp_path):
    header_seconds = [0, 0, 50, 50, 7, 1_700_000_000]
    rows = [
        (*row[:3], {**row[3], "header": {"stamp": {"sec": s}}})
        for row, s in zip(make_arm_messages(6), header_seconds, strict=True)
    ]
    irregular, clean = (
        LoadedRecording(write_ros1(tmp_path / "odd.bag", rows)),
        LoadedRecording(write_ros1(tmp_path / "clean.bag", make_arm_messages(6))),
    )
    assert (irregular.times, irregular.values) == (clean.times, clean.values)


def test_forward_clock_jump_is_removed(tmp_path):
    rows = [(*row[:2], row[2] - (1.7e9 - 30) * (row[2] < 2), row[3]) for row in make_arm_messages(4, rate=1)]
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))
    assert loaded.times[KNEE] == pytest.approx([0, 1, 1.001, 2.001])
    assert "jumps" in loaded.warnings
    assert loaded.recording.origin + loaded.until == pytest.approx(START_NS / 1e9 + 3, abs=1e-3)


@pytest.mark.parametrize("order", ["by topic", "shuffled"])
@pytest.mark.parametrize("variant", CONTAINERS)
def test_unordered_messages_are_sorted(tmp_path, small_merges, variant, order):
    rows = (
        make_arm_messages(600)
        + make_image_messages("/front", np.arange(60) / 10)
        + make_image_messages("/rear", np.arange(60) / 10)
    )
    if order == "shuffled":
        random.Random(0).shuffle(rows)
    loaded = LoadedRecording(VARIANTS[variant](tmp_path / variant, rows))
    assert loaded.values[KNEE] == [-i for i in range(600)]
    assert [frame.time for frame in loaded.frames] == [i // 2 / 10 for i in range(120)]
    assert max(len(batch.frames) for batch in loaded.batches) < 32


@pytest.mark.parametrize("variant", CONTAINERS)
def test_time_base_is_independent_of_the_selected_streams(tmp_path, variant):
    path = VARIANTS[variant](
        tmp_path / variant, make_arm_messages(300) + make_image_messages("/camera", [1.0])
    )
    camera, no_streams = LoadedRecording(path, ["/camera"]), LoadedRecording(path, [])
    assert ([frame.time for frame in camera.frames], camera.values) == ([1.0], {})
    assert camera.until == no_streams.until == 2.99


@pytest.mark.parametrize("variant", CONTAINERS)
def test_empty_bag_is_rejected(tmp_path, variant):
    with pytest.raises(NeophobeError, match="contains no"):
        LoadedRecording(VARIANTS[variant](tmp_path / variant, []))


def test_memory_is_independent_of_length(tmp_path, small_merges):
    message, peaks = serialize_message(JOINT_STATE, make_arm_messages(1)[0][3]), []
    for count in (2_000, 2_000, 20_000):
        rows = [("/j", JOINT_STATE, i / 1000, message) for i in range(count)]
        recording = open_recording(write_mcap(tmp_path / f"{count}.mcap", rows))
        tracemalloc.start()
        assert sum(len(s.times) for batch in recording.batches(["/j"]) for s in batch.samples) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]  # for ten times the messages


def test_chunk_that_decompresses_beyond_the_limit_is_rejected(tmp_path, monkeypatch):
    path = write_mcap(tmp_path / "run.mcap", [("/j", JOINT_STATE, 0, bytes(1 << 20))])
    monkeypatch.setattr("neophobe.recordings.bags.storage.MAX_CHUNK_BYTES", 1 << 19)
    with pytest.raises(NeophobeError, match="exceeds the limit"):
        LoadedRecording(path)


def to_simulated_time(rows, offset):
    return [(topic, name, offset + time - START_NS // 10**9, values) for topic, name, time, values in rows]


@pytest.mark.parametrize("variant", CONTAINERS)
def test_unset_timestamps_move_to_the_start_of_the_clock(tmp_path, variant):
    unset = [(*row[:2], 0, row[3]) for row in make_arm_messages(3)]
    rows = to_simulated_time(unset, 0) + to_simulated_time(make_arm_messages(5, rate=4), 600)
    path = VARIANTS[variant](tmp_path / variant, rows)
    assert open_recording(path).origin == pytest.approx(599.999)
    loaded = LoadedRecording(path)
    assert loaded.times[KNEE] == pytest.approx([0, 0, 0, 0.001, 0.251, 0.501, 0.751, 1.001])
    assert "before the clock began at 600.0 s" in loaded.warnings


def test_low_rate_run_that_starts_at_zero_is_unchanged(tmp_path):
    loaded = LoadedRecording(
        write_mcap(tmp_path / "run.mcap", to_simulated_time(make_arm_messages(4, rate=0.2), 0))
    )
    assert (loaded.times[KNEE], loaded.warnings) == ([0, 5, 10, 15], "")


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
@pytest.mark.parametrize("fraction", [0, 0.2, 0.99])
@pytest.mark.parametrize("incomplete_copy", ["compressed", "uncompressed"])
def test_complete_copy_of_a_file_and_its_zstd_is_read(tmp_path, storage, fraction, incomplete_copy):
    directory = write_rosbag2(tmp_path / "run", make_arm_messages(1000), storage)
    (uncompressed,) = (path for path in directory.iterdir() if path.suffix != ".yaml")
    compressed = uncompressed.with_name(f"{uncompressed.name}.zstd")
    compressed.write_bytes(zstandard.compress(uncompressed.read_bytes()))
    truncated = compressed if incomplete_copy == "compressed" else uncompressed
    truncated.write_bytes(truncated.read_bytes()[: int(fraction * truncated.stat().st_size)])
    loaded = LoadedRecording(directory)
    assert (len(loaded.values[KNEE]), loaded.warnings) == (1000, "")


def test_second_type_on_a_topic_causes_a_warning(tmp_path):
    directory = tmp_path / "run"
    directory.mkdir()
    write_mcap(directory / "run_0.mcap", make_arm_messages(5))
    write_mcap(directory / "run_1.mcap", [("/joint_states", "std_msgs/msg/String", 1, {})])
    assert "also has messages of the type std_msgs/msg/String" in LoadedRecording(directory).warnings


@pytest.mark.parametrize("corruption", ["a wrong offset", "an offset past the end", "a lost entry"])
def test_corrupt_message_index_loses_no_messages(tmp_path, corruption):
    clean = write_mcap(tmp_path / "clean.mcap", make_arm_messages(300), "NONE")
    with clean.open("rb") as file:
        (index,) = make_reader(file).get_summary().chunk_indexes[1].message_index_offsets.values()
    data, second = bytearray(clean.read_bytes()), index + 15 + 16 + 8
    offset = {"a wrong offset": 7, "an offset past the end": 2**40, "a lost entry": 0}[corruption]
    data[second : second + 8] = offset.to_bytes(8, "little")
    (tmp_path / "run.mcap").write_bytes(data)
    loaded = LoadedRecording(tmp_path / "run.mcap")
    assert loaded.values == LoadedRecording(clean).values and not loaded.warnings


@pytest.mark.parametrize(("first", "counts"), [(0, (400, 300, 500)), (0, (30, 40)), (100, (300, 200))])
@pytest.mark.parametrize("variant", [*CONTAINERS, "loose.mcap"])
def test_runs_between_clock_resets_are_concatenated(
    tmp_path, small_merges, monkeypatch, variant, first, counts
):
    monkeypatch.setattr("recordings.factories.START_NS", 0)
    runs = [make_arm_messages(count, rate=20) for count in counts]
    runs[0] = [(*row[:2], row[2] + first, row[3]) for row in runs[0]]
    loaded = LoadedRecording(VARIANTS[variant](tmp_path / variant, [row for run in runs for row in run]))
    assert loaded.values[KNEE] == [-i for count in counts for i in range(count)]
    assert np.diff(loaded.times[KNEE]).max() < 0.06
    assert (
        f"was reset at {counts[0] / 20 - 0.05:.0f}." in loaded.warnings and not loaded.recording.has_lost_data
    )


@pytest.mark.parametrize("order", ["later part first", "a topic lags", "one outlier"])
def test_backward_step_without_repeated_times_is_not_a_reset(tmp_path, order):
    rows = make_arm_messages(600)
    if order == "later part first":
        rows = rows[300:] + rows[:300]
    elif order == "one outlier":
        rows.append(rows.pop(5))
    else:
        delayed = make_image_messages("/front", np.arange(12) / 2)
        rows = sorted(rows + delayed, key=lambda row: row[2] + 3 * (row[0] == "/front"))
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))
    assert loaded.values[KNEE] == [-i for i in range(600)]
    assert "reset" not in loaded.warnings
    assert ("were sorted" in loaded.warnings) == (order != "a topic lags")


@pytest.mark.parametrize("variant", CONTAINERS)
def test_backward_step_within_a_second_is_reported(tmp_path, variant):
    rows = [(*row[:2], row[2] - 0.085 * (row[2] >= 3), row[3]) for row in make_arm_messages(600)]
    loaded = LoadedRecording(VARIANTS[variant](tmp_path / variant, rows))
    assert loaded.recording.warnings == [
        "The timestamps of /joint_states step back by 0.075 s to 2.9 s. Its messages were sorted."
    ]


def test_coarse_clock_is_reported(tmp_path):
    rows = [(*row[:2], round(row[2], 1), row[3]) for row in make_arm_messages(300)]
    assert "share a timestamp" in LoadedRecording(write_mcap(tmp_path / "run.mcap", rows)).warnings


@pytest.mark.parametrize("units_per_second", [10**3, 10**6])
def test_timestamps_in_another_unit_are_rejected(tmp_path, monkeypatch, units_per_second):
    monkeypatch.setattr("recordings.factories.START_NS", 1_700_000_000 * units_per_second)
    rows = [(*row[:2], row[2] * units_per_second / 1e9, row[3]) for row in make_arm_messages(100, rate=10)]
    with pytest.raises(NeophobeError, match="must be in nanoseconds"):
        LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))
