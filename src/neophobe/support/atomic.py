"""Atomic file replacement: a killed process or a full disk leaves the old file or the new one."""

from __future__ import annotations

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from neophobe.errors import NeophobeError
from neophobe.support.outputs import OutputKind

LOCK_FILE = ".lock"
STALE_FILE_AGE_S = 3600  # a temporary file unmodified for this long was left by a killed process


@contextmanager
def open_atomic(path: Path, kind: OutputKind) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `path`, which must be absent or an earlier output of `kind`."""
    kind.require_replaceable(path)
    target = path.resolve()  # so that a symbolic link is preserved
    temporary_path = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _delete_stale_files(target.parent)
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise NeophobeError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomic(path: Path, kind: OutputKind, content: bytes) -> None:
    """Replace `path` with `content`, as `open_atomic` does."""
    with open_atomic(path, kind) as file:
        file.write(content)


def _delete_stale_files(directory: Path) -> None:
    for temporary_path in directory.glob(f".{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError):
            if temporary_path.stat().st_mtime < time.time() - STALE_FILE_AGE_S:
                temporary_path.unlink()


def remove_unlocked_directories(parent: Path, prefix: str) -> None:
    """Remove the temporary directories of killed processes. A running process holds its `LOCK_FILE`."""
    from filelock import FileLock

    for lock in parent.glob(f"{prefix}*/{LOCK_FILE}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)
