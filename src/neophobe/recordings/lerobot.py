"""Reads LeRobot datasets. Each episode is one recording.

Version 2 has one table per episode, and one video per episode and camera. Version 3 concatenates several
episodes in each of those files, and stores their locations in `meta/episodes`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from neophobe.data import Array, Frame
from neophobe.errors import NeophobeError
from neophobe.imaging.stills import create_image_frame
from neophobe.recordings.formats import get_file_version
from neophobe.recordings.reader import ReadOptions, Stream
from neophobe.recordings.tables.columns import Chunks, Columns
from neophobe.recordings.tables.files import iter_chunks, scan_parquet
from neophobe.recordings.tables.reader import PARSE_ERRORS, EpisodeReader

_TEMPLATE_FIELD = re.compile(r"\{(\w+)(?::0?(\d\d?)?d)?\}")  # {episode_index:06d}
_LOCATION_COLUMN = r"^episode_index$|^(data|videos/.*)/(chunk_index|file_index|from_timestamp)$"
# Indices and outcomes. `task_index` is kept for `--when`; the survey excludes it from training as a counter.
_METADATA_COLUMN = re.compile(
    r"(frame_|episode_)?index|next\..*|annotation\..*|.*_is_pad|reward|discount|done|success|"
    r"is_(first|last|terminal|episode_successful)"
)
_IMAGE_CHUNK_ROWS = 64  # rows per read of a column of encoded images

Feature = Mapping[str, Any]  # an entry of "features" in meta/info.json


@dataclass(frozen=True)
class EpisodeLocation:
    index: int
    fps: float
    features: Mapping[str, Feature]
    info_path: Path
    table_path: Path
    is_concatenated: bool  # whether the files hold other episodes too
    videos: Mapping[str, tuple[Path, float]]  # by camera: the file, and the episode's start in it in seconds

    @property
    def files(self) -> list[Path]:
        return [self.info_path, self.table_path, *(path for path, _ in self.videos.values())]


def locate_episode(path: Path) -> EpisodeLocation:
    """Return the files of the episode with a virtual path such as `dataset/episode_000003`."""
    with _translate_metadata_errors(path.parent):
        return _load_metadata(path.parent).locate_episode(int(path.name.removeprefix("episode_")))


def find_episodes(root: Path, on_skip: Callable[[Path, str, bool], None]) -> list[Path]:
    """Return the virtual paths of the readable episodes. Report absent tables and unreferenced files."""
    with _translate_metadata_errors(root):
        metadata = _load_metadata(root)
        episodes = {
            root / f"episode_{index:06d}": metadata.locate_episode(index) for index in metadata.list_indices()
        }
    readable = {path: episode for path, episode in episodes.items() if episode.table_path.is_file()}
    for path in (path for path in episodes if path not in readable):
        on_skip(path, "the dataset lists it, but its table is absent", True)
    referenced_files = {file.resolve() for episode in episodes.values() for file in episode.files}
    for file in (file for directory in ("data", "videos") for file in sorted((root / directory).rglob("*"))):
        if not file.is_dir() and not file.name.startswith(".") and file.resolve() not in referenced_files:
            on_skip(file, "no episode of the dataset refers to it", True)
    if any(path.is_file() for path in (root / "images").rglob("*")):
        on_skip(root / "images", "temporary frames from encoding the videos", False)
    return list(readable)


@contextmanager
def _translate_metadata_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        *PARSE_ERRORS,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise NeophobeError(f"{root / 'meta'} does not describe a LeRobot dataset: {cause}.") from error


class _DatasetMetadata:
    """The contents of a dataset's `meta` directory. `index_files` are the tables in `meta/episodes`."""

    def __init__(self, root: Path, index_files: list[Path]) -> None:
        self._root = root
        self._info = json.loads((root / "meta" / "info.json").read_bytes())
        self._features = {name: dict(feature) for name, feature in self._info["features"].items()}
        self._is_concatenated = "file_index" in self._info["data_path"]
        if not 1e-3 <= float(self._info["fps"]) <= 1e6:
            raise ValueError(f"its fps is {self._info['fps']}")
        if self._is_concatenated and not index_files:
            raise ValueError("it has no episodes/. Give the tables in data/, with --split-by episode_index")
        self._locations = {
            int(row["episode_index"]): row
            for file in (index_files if self._is_concatenated else ())
            for row in scan_parquet(file).select(pl.selectors.matches(_LOCATION_COLUMN)).collect().to_dicts()
        }

    def list_indices(self) -> list[int]:
        if self._is_concatenated:
            return sorted(self._locations)
        tables = (self._root / "data").rglob("*.parquet")
        stored = [match[1] for file in tables if (match := re.fullmatch(r"episode_(\d+)", file.stem))]
        index_path = self._root / "meta" / "episodes.jsonl"
        index_text = index_path.read_text("utf-8", "replace") if index_path.is_file() else ""
        return sorted(set(map(int, stored + re.findall(r'"episode_index": *(\d+)', index_text))))

    def locate_episode(self, index: int) -> EpisodeLocation:
        if self._is_concatenated and index not in self._locations:
            raise NeophobeError(f"the dataset has no episode {index}.")
        videos = {
            name: (
                self._format_path(self._info["video_path"], index, name),
                float(self._locations.get(index, {}).get(f"videos/{name}/from_timestamp", 0)),
            )
            for name, feature in self._features.items()
            if feature.get("dtype") == "video"
        }
        return EpisodeLocation(
            index,
            float(self._info["fps"]),
            self._features,
            self._root / "meta" / "info.json",
            self._format_path(self._info["data_path"], index),
            self._is_concatenated,
            videos,
        )

    def _format_path(self, template: str, index: int, camera: str = "") -> Path:
        """Fill in the path `template` of the table of episode `index`, or of its video from `camera`."""
        chunk = index // int(self._info.get("chunks_size") or 1000)
        values = {"episode_index": index, "episode_chunk": chunk, "chunk_index": chunk, "video_key": camera}
        if self._is_concatenated:
            prefix, location = f"videos/{camera}" if camera else "data", self._locations[index]
            values |= {name: int(location[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        path = Path(
            _TEMPLATE_FIELD.sub(lambda match: str(values[match[1]]).zfill(int(match[2] or 0)), template)
        )
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{path} is outside the dataset")
        return self._root / path


def _load_metadata(root: Path) -> _DatasetMetadata:
    index_files = tuple(sorted((root / "meta" / "episodes").rglob("[!.]*.parquet")))
    versions = tuple(map(get_file_version, (root / "meta" / "info.json", *index_files)))
    return _load_cached_metadata(root, index_files, versions)


@lru_cache(maxsize=4)
def _load_cached_metadata(root: Path, index_files: tuple[Path, ...], versions: object) -> _DatasetMetadata:
    return _DatasetMetadata(root, list(index_files))


class LeRobotReader(EpisodeReader):
    format = "LeRobot"

    def _open(self) -> None:
        self._episode = episode = locate_episode(self.path)
        if not episode.table_path.is_file():
            raise NeophobeError(f"its table {episode.table_path} is absent.")
        self._table = scan_parquet(episode.table_path, self.warn)
        if episode.is_concatenated:
            row_ranges = _index_episode_rows(episode.table_path, get_file_version(episode.table_path))
            first_row, last_row = row_ranges.get(episode.index, (0, -1))
            self._table = self._table.slice(first_row, last_row + 1 - first_row).filter(
                episode_index=episode.index
            )
        self._dtypes = self._table.collect_schema()
        self.options = ReadOptions(time_unit="s", rate=episode.fps, source_column="none")
        super()._open()
        cameras = {
            name: self._describe_camera(name, feature)
            for name, feature in episode.features.items()
            if _is_camera(feature)
        }
        self.streams = {**self.streams, **cameras}

    def _describe_camera(self, name: str, feature: Feature) -> Stream:
        stream_type, reason = f"LeRobot {feature['dtype']}", ""
        info = {**(feature.get("info") or {}), **(feature.get("video_info") or {})}
        if info.get("video.is_depth_map") or info.get("is_depth_map") or "depth" in name.lower():
            return Stream(name, "skipped", stream_type, "depth images")
        if name in self._episode.videos and not self._episode.videos[name][0].is_file():
            reason = "its video is absent"
        elif name not in self._episode.videos and self._dtypes.get(name) != pl.Struct:
            reason = "its images are absent"
        if reason:
            self.warn(f"The camera {name} is skipped: {reason}.")
        return Stream(name, "skipped" if reason else "camera", stream_type, reason, is_missing=bool(reason))

    def _select_columns(self, names: list[str]) -> pl.LazyFrame:
        """Select by index, since Polars interprets names such as "*" as patterns."""
        return self._table.select(pl.nth(*map([*self._dtypes].index, names)))

    def _read_chunks(self) -> Chunks:
        features = {
            name: feature
            for name in self._dtypes
            if not _is_camera(feature := self._episode.features.get(name, {}))
            and not _METADATA_COLUMN.fullmatch(name)
        }
        for progress, columns in iter_chunks(self._select_columns([*features]), self.warn):
            renames: dict[str, str] = {}
            for name, feature in features.items():
                renames |= _map_element_names(name, feature, columns)
            yield progress, {renames.get(name, name): column for name, column in columns.items()}

    def _count_rows(self) -> int:
        return int(self._table.select(pl.len()).collect().item())

    def _read_frames(self, camera: str, times: Array, pixels: bool) -> Iterator[Frame]:
        if camera in self._episode.videos:
            return self._read_video_frames(camera, times, pixels)
        return self._read_embedded_frames(camera, times, pixels)

    def _read_video_frames(self, camera: str, times: Array, pixels: bool) -> Iterator[Frame]:
        from neophobe.recordings.video import VideoClip  # imports FFmpeg

        try:
            row = -1.0
            for video_time, frame in VideoClip(*self._episode.videos[camera]).iter_timed_frames(pixels):
                # The video has one frame per row at a constant rate, even if the rows' timestamps jitter.
                row = video_time * self._episode.fps
                row = round(row) if abs(row - round(row)) < 0.1 else row
                if row > len(times) - 1:
                    return
                if row >= 0:
                    neighbors = times[int(row) : int(row) + 2]
                    time = float(neighbors[0] + row % 1 * (neighbors[-1] - neighbors[0]))
                    yield replace(frame, stream=camera, time=time)
            if row < len(times) - 3:
                self.warn(f"The video of {camera} ends at row {max(row, 0):.0f} of {len(times)}.")
        except NeophobeError as error:  # only this stream ends
            self.warn(str(error))

    def _read_embedded_frames(self, camera: str, times: Array, pixels: bool) -> Iterator[Frame]:
        column = self._select_columns([camera]).select(pl.first().struct.field("bytes"))
        for start in range(0, len(times), _IMAGE_CHUNK_ROWS):
            chunk_times = times[start : start + _IMAGE_CHUNK_ROWS].tolist()
            row_count = len(chunk_times)
            images = column.slice(start, row_count).collect().to_series() if pixels else [None] * row_count
            for time, data in zip(chunk_times, images, strict=True):
                yield (
                    create_image_frame(camera, time, data)
                    if data
                    else Frame.from_error(camera, time, "it is empty")
                )


def _is_camera(feature: Feature) -> bool:
    return feature.get("dtype") in ("video", "image")


def _map_element_names(column: str, feature: Feature, columns: Columns) -> dict[str, str]:
    """Map `action/0` to `action/elbow` and so on, if `feature` has one distinct name per element."""
    names = _flatten_names(feature.get("names"))
    has_same_length = f"{column}/{len(names) - 1}" in columns and f"{column}/{len(names)}" not in columns
    if not has_same_length or len(set(names)) < len(names):
        return {}
    return {f"{column}/{index}": f"{column}/{name}" for index, name in enumerate(names)}


def _flatten_names(names: object) -> list[str]:
    """Accept a list, a nested list, {"motors": [...]}, or a mapping from name to index."""
    if isinstance(names, dict):
        if all(isinstance(index, int) for index in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [names.strip()] if isinstance(names, str) else []


@lru_cache(maxsize=4)
def _index_episode_rows(table_path: Path, version: object) -> dict[int, tuple[int, int]]:
    """Return the first and last row index of each episode. `version` is only a cache key."""
    groups = scan_parquet(table_path).select("episode_index").with_row_index("row").group_by("episode_index")
    ranges = groups.agg(first=pl.min("row"), last=pl.max("row")).collect()
    return {index: (first_row, last_row) for index, first_row, last_row in ranges.iter_rows()}
