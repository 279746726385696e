"""Hidden staging directories and locks, so that only complete files reach a result directory."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from neophobe.errors import NeophobeError
from neophobe.support.atomic import LOCK_FILE

STAGING_PREFIX = ".partial-"


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a locked temporary directory beside `target`."""
    staging_directory = target.parent / f"{STAGING_PREFIX}{secrets.token_hex(6)}"
    try:
        staging_directory.mkdir(parents=True)
        with FileLock(staging_directory / LOCK_FILE):
            yield staging_directory
    except OSError as error:
        raise NeophobeError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Exclude other checks that write to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    # The lock is held far shorter than the default poll interval.
    with FileLock(output_directory / LOCK_FILE).acquire(poll_interval=0.001):
        yield


def publish_files(files: Sequence[Path], directory: Path, outdated_files: Iterable[Path]) -> None:
    """Delete `outdated_files`, and move `files` into `directory` in order.

    `files[-1]` is the commit marker. Its old version is deleted first, so readers reject a partial result.
    """
    for file in files:
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())
    directory.mkdir(exist_ok=True)
    for file in (directory / files[-1].name, *outdated_files):
        file.unlink(missing_ok=True)
    for file in files:
        file.replace(directory / file.name)
