import h5py
import numpy as np
import pytest
from recordings.factories import SHARED_DATA, LoadedRecording, encode_image, needs_shared

from neophobe.errors import NeophobeError
from neophobe.recordings import files_of, find_recordings
from neophobe.recordings.opening import compute_content_id

ROW_COUNT = 20
POSITIONS = np.sin(np.arange(2 * ROW_COUNT)).reshape(ROW_COUNT, 2)
IMAGES = np.random.default_rng(0).integers(0, 256, (ROW_COUNT, 16, 24, 3), np.uint8)


def write_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def encode_padded_images():
    encoded = [encode_image(image) for image in IMAGES]
    length = max(map(len, encoded)) + 7
    return np.array([np.frombuffer(data.ljust(length, b"\0"), np.uint8) for data in encoded])


@pytest.mark.parametrize(
    "images", [IMAGES, IMAGES.transpose(0, 3, 1, 2), encode_padded_images()], ids=["hwc", "chw", "encoded"]
)
def test_aloha_file_is_one_episode_with_cameras(tmp_path, images):
    datasets = {"observations/qpos": POSITIONS, "observations/images/top": images, "action": POSITIONS[:, :1]}
    path = write_hdf5(tmp_path / "episode_0.hdf5", {**datasets, "compress_len": np.ones((1, ROW_COUNT))})
    assert find_recordings([tmp_path]) == [path]
    episode = LoadedRecording(path, rate=50)
    assert list(episode.values) == ["action", "observations/qpos/0", "observations/qpos/1"]
    assert episode.values["observations/qpos/1"] == POSITIONS[:, 1].tolist()
    assert [frame.time for frame in episode.frames] == episode.times["action"] == [i / 50 for i in range(20)]
    assert np.array_equal([frame.rgb for frame in episode.frames], IMAGES)
    assert (episode.frames[0].stream, episode.warnings) == ("observations/images/top", "")


def test_robomimic_file_has_one_episode_per_group(tmp_path):
    datasets = {"mask/train": np.array([b"demo_2"])}
    for index in (10, 2):
        for name in ("obs/joints", "next_obs/joints", "rewards", "dones"):
            datasets[f"data/demo_{index}/{name}"] = POSITIONS[: index + 5, 0] + index
    path = write_hdf5(tmp_path / "demos.hdf5", datasets)
    paths = find_recordings([tmp_path])
    assert paths == [path / "demo_2", path / "demo_10"]
    episode = LoadedRecording(paths[0], rate=20)
    assert episode.values == {"obs/joints": (POSITIONS[:7, 0] + 2).tolist()}
    assert (episode.recording.name, files_of(paths[0])) == ("demos_demo_2", [path])
    assert compute_content_id(paths[0]) != compute_content_id(paths[1])
    with pytest.raises(NeophobeError, match=r"such as .*demo_2"):
        LoadedRecording(path, rate=20)
    with pytest.raises(NeophobeError, match="no such episode"):
        LoadedRecording(path / "demo_3", rate=20)


def test_timestamps_are_used_and_otherwise_rate_is_required(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"timestamp": np.arange(ROW_COUNT) / 4, "q": POSITIONS})
    assert LoadedRecording(path).until == 4.75
    with pytest.raises(NeophobeError, match="--rate"):
        LoadedRecording(write_hdf5(path, {"q": POSITIONS}))


def test_compound_big_endian_and_text_datasets_are_read(tmp_path):
    records = np.array([(1.5, True)] * 3, [("load", ">f4"), ("on", "?")])
    datasets = {"motor": records, "phase": ["a", "a", "b"], "state": np.arange(4), "version": 2}
    episode = LoadedRecording(write_hdf5(tmp_path / "a.h5", datasets), rate=1)
    assert episode.values == {"motor/load": [1.5] * 3, "motor/on": [1] * 3, "state": [0, 1, 2]}
    assert list(episode.recording.read_texts("phase")) == [(0, "a"), (1, "a"), (2, "b")]


def test_unusable_datasets_are_skipped_with_warning(tmp_path):
    (tmp_path / "private").write_bytes(bytes(ROW_COUNT))
    datasets = {"q": POSITIONS, "intrinsics": np.eye(3), "cloud": np.zeros((ROW_COUNT, 2000, 3))}
    with h5py.File(write_hdf5(tmp_path / "a.h5", datasets), "a") as file:
        file.create_dataset("outside", (ROW_COUNT,), "u1", external=[(tmp_path / "private", 0, ROW_COUNT)])
    episode = LoadedRecording(tmp_path / "a.h5", rate=10)
    assert list(episode.values) == ["q/0", "q/1"]
    assert all(f"{name} is skipped" in episode.warnings for name in ("intrinsics", "cloud", "outside"))


def test_huge_unallocated_dataset_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("q", (10**12,), "f4", chunks=(1000,))
    with pytest.raises(NeophobeError, match="past the limit"):
        LoadedRecording(tmp_path / "a.h5", rate=10)


@needs_shared
def test_real_episode_with_float32_unix_times_requires_rate():
    path = SHARED_DATA / "episodes/teleop_episode.hdf5"
    with pytest.raises(NeophobeError, match="--rate"):
        LoadedRecording(path)
    episode = LoadedRecording(path, rate=30)
    assert len(episode.values["transformed_hand_coords/23/2"]) == 158
