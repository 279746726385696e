import json

import av
import numpy as np
import polars as pl
import pytest
from recordings.factories import SHARED_DATA, LoadedRecording, encode_image, needs_shared

from neophobe.errors import NeophobeError
from neophobe.recordings import SkippedFiles, files_of, find_recordings
from neophobe.survey import select, survey

LENGTHS, FPS, CAMERA = (21, 37, 12), 30, "observation.images.top"
STARTS = (0, 21, 58)


def make_gray_image(index):
    return np.full((32, 32, 3), 20 + 3 * index, np.uint8)


def decode_frame_indices(episode):
    return [round((frame.rgb.mean() - 20) / 3) for frame in episode.frames]


def prepare_path(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path, indices):
    with av.open(str(prepare_path(path)), "w") as file:
        stream = file.add_stream("libx264", FPS, {"g": "16", "bf": "2", "crf": "5"}, width=32, height=32)
        for index in indices:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(make_gray_image(index))))
        file.mux(stream.encode())


def make_episode_table(episode, time_scale=1.0):
    frames = np.arange(LENGTHS[episode])
    indices = STARTS[episode] + frames
    columns = {"timestamp": (time_scale * frames / FPS).astype("f4"), "frame_index": frames, "index": indices}
    state = {"observation.state": np.stack([np.sin(indices), np.cos(indices)], 1), "next.reward": frames / 9}
    return pl.DataFrame({**state, **columns}).with_columns(episode_index=episode, task_index=0)


def write_dataset(root, version, names=("hip", "knee"), time_scale=1.0):
    index_ranges = [range(start, start + length) for start, length in zip(STARTS, LENGTHS, strict=True)]
    features = {"observation.state": {"dtype": "float32", "names": names}, CAMERA: {"dtype": "video"}}
    if version == 3:
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        paths = {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
        pl.concat(map(make_episode_table, range(3))).write_parquet(
            prepare_path(root / "data/chunk-000/file-000.parquet")
        )
        write_video(root / f"videos/{CAMERA}/chunk-000/file-002.mp4", range(sum(LENGTHS)))
        locations = {"episode_index": range(3), "data/chunk_index": 0, "data/file_index": 0}
        video = {"chunk_index": 0, "file_index": 2, "from_timestamp": [start / FPS for start in STARTS]}
        locations |= {f"videos/{CAMERA}/{name}": value for name, value in video.items()}
        pl.DataFrame(locations).write_parquet(prepare_path(root / "meta/episodes/chunk-000/file-000.parquet"))
    else:
        chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        paths = {
            "data_path": f"data/{chunk}/{file}.parquet",
            "video_path": f"videos/{chunk}/{{video_key}}/{file}.mp4",
        }
        for episode, index_range in enumerate(index_ranges):
            values = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": CAMERA}
            table = make_episode_table(episode, time_scale)
            if version == "images":
                features[CAMERA] = {"dtype": "image"}
                images = [
                    {"bytes": encode_image(make_gray_image(index)), "path": "frame.png"}
                    for index in index_range
                ]
                table = table.with_columns(pl.Series(CAMERA, images))
            else:
                write_video(root / paths["video_path"].format(**values), index_range)
            table.write_parquet(prepare_path(root / paths["data_path"].format(**values)))
        prepare_path(root / "meta/episodes.jsonl").write_text(
            "".join(f'{{"episode_index": {i}}}\n' for i in range(3))
        )
    prepare_path(root / "meta/info.json").write_text(
        json.dumps({"fps": FPS, "chunks_size": 2, "features": features, **paths})
    )
    (root / "README.md").write_text("A data set.")
    return root


@pytest.mark.parametrize("version", [2, 3, "images"])
def test_episode_has_only_its_rows_and_frames(tmp_path, version):
    root, skipped = write_dataset(tmp_path / "set", version), SkippedFiles()
    paths = find_recordings([tmp_path], passed_over=skipped)
    assert (paths, skipped.paths) == ([root / f"episode_00000{index}" for index in range(3)], {})
    for path, start, length in zip(paths, STARTS, LENGTHS, strict=True):
        episode = LoadedRecording(path)
        assert decode_frame_indices(episode) == list(range(start, start + length))
        assert episode.values["observation.state/knee"] == np.cos(np.arange(start, start + length)).tolist()
        assert [frame.time for frame in episode.frames] == episode.times["observation.state/knee"]
        assert (episode.recording.name, episode.warnings) == (path.name, "")
        summary = survey(episode.recording)
        assert summary.streams[CAMERA].count == length
        assert select([summary]).signals == {"table": ("observation.state/hip", "observation.state/knee")}
        assert len(files_of(path)) == (2 if version == "images" else 3)


def test_frame_times_follow_row_times_at_any_rate(tmp_path):
    episode = LoadedRecording(write_dataset(tmp_path, 2, time_scale=1.3) / "episode_000001")
    assert [frame.time for frame in episode.frames] == episode.times["observation.state/hip"]


@pytest.mark.parametrize(
    ("names", "second"),
    [
        ({"motors": ["a", "b"]}, "b"),
        ([["a", "b"]], "b"),
        ({"b": 1, "a": 0}, "b"),
        (["state"], "1"),
        (None, "1"),
    ],
)
def test_feature_name_formats_give_channel_names(tmp_path, names, second):
    assert (
        list(LoadedRecording(write_dataset(tmp_path, 3, names) / "episode_000000").values)[1]
        == f"observation.state/{second}"
    )


def test_absent_tables_and_videos_are_reported(tmp_path):
    write_dataset(tmp_path, 2)
    (tmp_path / "data/chunk-001/episode_000002.parquet").unlink()
    (tmp_path / f"videos/chunk-000/{CAMERA}/episode_000001.mp4").unlink()
    (tmp_path / f"videos/chunk-000/{CAMERA}/episode_000000.mp4").write_text("version https://git-lfs")
    skipped = []
    first, second = map(
        LoadedRecording, find_recordings([tmp_path], passed_over=lambda *arguments: skipped.append(arguments))
    )
    assert skipped == [(tmp_path / "episode_000002", "the dataset lists it, but its table is absent", True)]
    assert second.recording.streams[CAMERA].reason == "its video is absent"
    assert (len(second.values["observation.state/hip"]), second.frames) == (37, [])
    assert first.values and "episode_000000.mp4" in first.warnings


@pytest.mark.parametrize(
    "change", [{"features": None}, {"fps": 0}, {"data_path": "../{episode_index}"}, {"data_path": "{x}"}]
)
def test_invalid_metadata_is_refused(tmp_path, change):
    info = write_dataset(tmp_path, 2) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | change))
    with pytest.raises(NeophobeError, match="does not describe a LeRobot dataset"):
        find_recordings([tmp_path])


@pytest.mark.extended
@needs_shared
def test_real_datasets_are_read():
    episodes = [
        LoadedRecording(path)
        for path in find_recordings(
            [SHARED_DATA / "episodes" / name for name in ("so101_cloth", "v3_without_videos")]
        )[3:5]
    ]
    assert [len(episode.frames) for episode in episodes] == [2 * 243, 0]
    assert len(episodes[1].values["observation.state/gripper.pos"]) == 373
