"""Stores how a recording was read and finds it after a move, to replay lessons and decisions."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, find_recordings
from neophobe.recordings.opening import compute_content_id
from neophobe.recordings.reader import get_recording_name
from neophobe.recordings.remote import parse_path
from neophobe.streams.feed import Scope


def serialize_options(options: CheckOptions) -> dict[str, Any]:
    """Return the options that can change a score, as JSON values."""
    reading = options.reading or ReadOptions()
    paths = [str(path.resolve()) for path in reading.message_paths]
    return {**asdict(options.scope), "reading": {**asdict(reading), "message_paths": paths}}


def deserialize_options(stored: Mapping[str, Any]) -> CheckOptions:
    scope = Scope(**{name: value for name, value in stored.items() if name != "reading"})
    return CheckOptions(scope, ReadOptions(**stored["reading"]))


class RecordingFinder:
    """Finds recordings that may have moved. `search_paths` are recordings, or directories of them."""

    def __init__(self, search_paths: Iterable[Path] = ()) -> None:
        self._lazy_search_paths = search_paths
        self._listings: dict[tuple[Path, ReadOptions | None], list[Path]] = {}
        self._content_ids: dict[Path, str | None] = {}

    def find_by_content(self, content_id: str, last_path: str, reading: ReadOptions | None) -> Path | None:
        candidates = self._iter_candidates(last_path, reading)
        return next((path for path in candidates if self._get_content_id(path) == content_id), None)

    def find_by_name(self, name: str, reading: ReadOptions | None) -> Path | None:
        """Return the recording called `name`, or None if there is none or the name is ambiguous."""
        matches = [path for path in self._iter_recordings(reading) if get_recording_name(path) == name]
        return matches[0] if len(set(map(self._get_content_id, matches))) == 1 else None

    @cached_property
    def _search_paths(self) -> list[Path]:
        """Evaluated only when a recording has moved."""
        return list(self._lazy_search_paths)

    def _iter_candidates(self, stored_path: str, reading: ReadOptions | None) -> Iterator[Path]:
        with suppress(NeophobeError):  # an address needs the extra `remote`
            yield parse_path(stored_path)
        last_path = Path(stored_path)
        # The project's root may have moved, and is then the working directory.
        yield from (Path(*last_path.parts[index:]) for index in range(1, len(last_path.parts)))
        for directory in last_path.parents[:2]:  # a subdirectory or a sibling directory
            yield from sorted(directory.glob(f"*/{glob.escape(last_path.name)}"))
        yield from sorted(self._iter_recordings(reading), key=lambda path: path.name != last_path.name)

    def _iter_recordings(self, reading: ReadOptions | None) -> Iterator[Path]:
        for path in self._search_paths:
            if (path, reading) not in self._listings:
                self._listings[path, reading] = []
                with suppress(NeophobeError, OSError):
                    self._listings[path, reading] = find_recordings([path], reading)
            yield from self._listings[path, reading]

    def _get_content_id(self, path: Path) -> str | None:
        if path not in self._content_ids:
            self._content_ids[path] = compute_content_id(path)
        return self._content_ids[path]
