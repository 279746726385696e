"""Infers a recording's robot and day from its path, and tracks recordings that were moved or archived."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timezone
from functools import partial
from itertools import takewhile
from pathlib import Path

from neophobe.errors import NeophobeError
from neophobe.recordings import files_of
from neophobe.streams.poses import StampedPose

_YEAR, _MONTH, _DAY = r"20\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_TIME = r"(?:[01]\d|2[0-3])[0-5]\d(?:[0-5]\d)?"
# Digits after a date must be a time of day. Otherwise the number is a serial number.
DATE = re.compile(rf"(?<!\d)({_YEAR})[-_./]?({_MONTH})[-_./]?({_DAY})(?:{_TIME})?(?!\d)")
_AFTER_YEAR = rf"[-_./]?{_MONTH}[-_./]?{_DAY}(?:{_TIME})?(?:[-_.T ][-\d_.:T Z+]*)?"
DATE_DIRECTORY = re.compile(rf"/{_YEAR}(?:{_AFTER_YEAR}|[-_./]{_MONTH}|-?W\d\d)(?=/|$)")
ARCHIVE = re.compile(r"(?<![a-z])(archiv[a-z]*|backups?)(?![a-z])", re.IGNORECASE)
UNKNOWN_ROBOT = "other"


@dataclass(frozen=True)
class StoredResult:
    path: Path  # of the recording, when it was checked
    fingerprint: str | None
    is_present: bool  # the recording is unchanged at `path`
    mtime_ns: int  # of the result


def compile_robot_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise NeophobeError(f"--robot '{text}' is not a valid regular expression: {error}.") from None


def create_robot_resolver(paths: Sequence[Path], pattern: re.Pattern[str] | None) -> Callable[[Path], str]:
    """Return a function from a path to its robot's name.

    The name is the first group or whole match of `pattern`. Without a pattern, it is the first directory
    in which `paths` differ, ignoring dates and archives.
    """
    directories = {path: _strip_dates(path).parts for path in paths}
    common_depth = _count_common_prefix(directories.values())
    unarchived = {directories[path] for path in exclude_archived(paths)}
    robot_depth = _count_common_prefix(unarchived)
    names = {parts: parts[min(robot_depth, len(parts) - 1)] for parts in unarchived}
    robots = set(names.values())

    def resolve_robot(path: Path) -> str:
        if pattern:
            match = pattern.search(path.as_posix())
            return (match and match[min(pattern.groups, 1)]) or UNKNOWN_ROBOT
        parts = directories[path]
        if parts in names:
            return names[parts]
        below_archive = list(takewhile(lambda part: not ARCHIVE.search(part), reversed(parts)))[::-1]
        candidates = [part for part in parts[common_depth:] if part in robots] or below_archive
        return candidates[0] if candidates else min(robots) if len(robots) == 1 else UNKNOWN_ROBOT

    return resolve_robot


def exclude_archived(paths: Sequence[Path]) -> list[Path]:
    """Return the `paths` with no archive directory below their common prefix, or all if there is none."""
    depth = _count_common_prefix(path.parent.parts for path in paths)
    return [path for path in paths if not any(map(ARCHIVE.search, path.parent.parts[depth:]))] or list(paths)


def find_original_paths(results: Iterable[StoredResult]) -> dict[Path, Path]:
    """Map each result's path to the first path at which the same content was checked.

    Identical files outside archives remain distinct, because their robots may differ.
    """
    groups: dict[str | Path, list[StoredResult]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.mtime_ns):
        groups[result.fingerprint or result.path].append(result)
    originals: dict[Path, Path] = {}
    for group in groups.values():
        present = [result.path for result in group if result.is_present]
        missing = [result.path for result in group if not result.is_present]
        primaries = exclude_archived(present)
        # A missing file or an archived copy is assigned to the primary with the most similar path.
        representatives = {
            path: max(primaries or missing[:1], key=partial(_count_common_parts, path))
            for path in [*missing, *(set(present) - set(primaries))]
        }
        earliest = {representatives[path]: path for path in reversed(missing)}
        representatives |= {path: path for path in primaries}
        originals |= {path: earliest.get(primary, primary) for path, primary in representatives.items()}
    return originals


def create_path_mapper(moves: Iterable[tuple[Path, Path]]) -> Callable[[Path], Path]:
    """Infer renamed directory trees from (old, new) paths, and return a function to a path's current name."""
    new_roots = {}
    for old, new in moves:
        suffix_length = _count_common_prefix([old.parts[::-1], new.parts[::-1]])
        if not 1 < suffix_length < len(old.parts):
            continue
        root = old.parents[suffix_length - 1]
        contains_robots = _strip_dates(old) != _strip_dates(root / old.name)
        if contains_robots and not root.exists():
            new_roots[root] = new.parents[suffix_length - 1]

    def map_path(path: Path) -> Path:
        root = next((parent for parent in path.parents if parent in new_roots), None)
        return path if root is None else new_roots[root] / path.relative_to(root)

    return map_path


def infer_day(path: Path, clock: float | None) -> date | None:
    """Return the UTC date of `clock`, else a date in `path`, else the file's modification date."""
    if utc := StampedPose(clock).utc:
        return date.fromisoformat(utc[:10])
    for fields in reversed(DATE.findall(path.as_posix())):
        with suppress(ValueError):
            return date(*map(int, fields))
    with suppress(OSError, NeophobeError, IndexError):
        file = path if isinstance(path, Path) and path.exists() else files_of(path)[-1]
        return datetime.fromtimestamp(file.stat().st_mtime, timezone.utc).date()
    return None


def _strip_dates(path: Path) -> Path:
    """Return the parent of `path` without date directories.

    A directory such as "2019" is a robot's number if `path` contains a date in another year.
    """
    parent = DATE_DIRECTORY.sub("", path.parent.as_posix())
    year = match[1] if (match := DATE.search(path.as_posix())) else _YEAR
    return Path(re.sub(rf"/{year}(?=/|$)", "", parent) or "/")


def _count_common_prefix(paths: Iterable[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _count_common_parts(path: Path, other: Path) -> int:
    return len(set(path.parts) & set(other.parts))
