"""Recordings at fsspec addresses such as `s3://bucket/run.mcap`.

An address becomes a `UPath`, which lists and stats like a `Path` but is not one. Readers get a temporary
local copy, which is deleted with the last reference to its `Download`.
"""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from neophobe.data import Batch
from neophobe.errors import NeophobeError
from neophobe.recordings import formats
from neophobe.recordings.reader import Recording
from neophobe.support.atomic import LOCK_FILE, remove_unlocked_directories

DOWNLOAD_PREFIX = "neophobe-download-"
_ADDRESS = re.compile(r"[\w+]{2,}(://|::.*://)")
# A user name, a password (which may contain a slash) or a signed query.
_CREDENTIALS = re.compile(r"[^/]*//[^/]*(@|:(?!\d+(/|$)))|https?://.*\?")

_downloads: weakref.WeakValueDictionary[object, Download] = weakref.WeakValueDictionary()
_latest_download: list[Download] = []  # retained, since consecutive episodes share their files


def is_remote(value: object) -> bool:
    return hasattr(type(value), "storage_options")


def parse_path(value: Any) -> Path:
    """Return a `UPath` for an address, and a `Path` for any other string or path."""
    if not (isinstance(value, str) and (match := _ADDRESS.match(value))):
        return value if is_remote(value) else Path(value)
    prefix = f"The {value[: match.start(1)]} address"  # the remainder may contain a secret
    try:
        from upath import UPath

        # Results and lessons store str(path), which omits storage options.
        if _CREDENTIALS.match(value) or (path := UPath(value)).storage_options:
            raise NeophobeError(
                f"{prefix} must contain only a path. Give credentials, hosts and other options in the "
                "environment or in fsspec's configuration."
            )
        path.fs.invalidate_cache()  # a long-running process must see new files
    except ImportError as error:
        raise NeophobeError(f"{prefix} needs neophobe's extra `remote` and its driver: {error}") from error
    except (OSError, TypeError, ValueError) as error:
        raise NeophobeError(f"{prefix} is invalid: {error}") from error
    atexit.unregister(remove_idle_downloads)
    atexit.register(remove_idle_downloads)
    return cast(Path, path)


@contextmanager
def translate_remote_errors(path: Path) -> Iterator[None]:
    """Re-raise any error as a NeophobeError if `path` is remote. Each driver has its own exception types."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NeophobeError) or not is_remote(path):
            raise
        raise NeophobeError(f"{path} cannot be read: {error}") from error


def list_versioned_files(path: Path) -> list[Path]:
    """Return the remote files that change whenever the recording at `path` does."""
    root = _get_download_root(path)
    root = root / "meta" if formats.is_lerobot_dataset(root) else root
    return [file for file in (sorted(root.iterdir()) if root.is_dir() else [root]) if file.is_file()]


def get_remote_version(path: Path) -> tuple[tuple[str, int, object], ...]:
    """Return the name, size and ETag or modification time of each of the `list_versioned_files`."""
    with translate_remote_errors(path):
        stats = {file.name: cast(Any, file.stat()) for file in list_versioned_files(path)}
    return tuple((name, s.st_size, s.as_info().get("ETag") or s.st_mtime) for name, s in stats.items())


def remove_idle_downloads() -> None:
    """Delete this process's retained download, and those of killed processes."""
    _latest_download.clear()
    remove_unlocked_directories(Path(tempfile.gettempdir()), DOWNLOAD_PREFIX)


def _get_download_root(path: Path) -> Path:
    return path.parent if formats.find_virtual_path_reader(path) else path


class Download:
    """A local copy of a remote file, of a directory's own files, or of a whole LeRobot dataset."""

    def __init__(self, root: Path) -> None:
        from filelock import FileLock

        directory = Path(tempfile.mkdtemp(prefix=DOWNLOAD_PREFIX))
        self._root, self._local_root = root, Path(directory, "files", *root.resolve().parts[1:])
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            stack.enter_context(FileLock(directory / LOCK_FILE, thread_local=False))
            files = root.rglob("*") if formats.is_lerobot_dataset(root) else list_versioned_files(root)
            # An object's key can contain "..", which must not escape from the directory.
            files = [file for file in files if ".." not in file.parts[len(root.parts) :] and file.is_file()]
            targets = [self.to_local_path(file) for file in files]
            for parent in {self._local_root.parent, *(target.parent for target in targets)}:
                parent.mkdir(parents=True, exist_ok=True)
            cast(Any, root).fs.get([cast(Any, file).path for file in files], list(map(str, targets)))
            weakref.finalize(self, stack.pop_all().close)

    @classmethod
    def fetch(cls, path: Path) -> Download:
        """Return a download that contains the current version of the recording at `path`."""
        with translate_remote_errors(path):
            key = (root := _get_download_root(path)), get_remote_version(path)
            existing = _downloads.get(key)
            _latest_download.clear()
            _downloads[key] = download = existing or cls(root)
        _latest_download.append(download)
        return download

    def to_local_path(self, path: Path) -> Path:
        return self._local_root.joinpath(*path.parts[len(self._root.parts) :])

    def to_remote_path(self, local_path: Path) -> Path:
        return self._root.joinpath(*local_path.relative_to(self._local_root).parts)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Replace the local path in a NeophobeError's message with the address."""
        try:
            yield
        except NeophobeError as error:
            raise NeophobeError(str(error).replace(str(self._local_root), str(self._root))) from error


@contextmanager
def use_local_copy(path: Path) -> Iterator[tuple[Path, Callable[[Path], Path]]]:
    """Yield `path` or its local copy, and a function that maps paths below that back to those of `path`."""
    if not is_remote(path):
        yield path, Path
        return
    download = Download.fetch(path)
    with download.translate_errors():
        yield download.to_local_path(path), download.to_remote_path


class RemoteRecording:
    """A `Recording` that reads from a download, and whose `path` is the address."""

    def __init__(self, path: Path, open_local: Callable[[Path], Recording]) -> None:
        self.path, self._download = path, Download.fetch(path)
        with self._download.translate_errors():
            self._recording = open_local(self._download.to_local_path(path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recording, name)

    def batches(self, *arguments: Any, **keywords: Any) -> Iterator[Batch]:
        with self._download.translate_errors():
            yield from self._recording.batches(*arguments, **keywords)


def require_reachable(path: Path) -> None:
    """Raise NeophobeError if `path` is remote, and its server is down or denies access."""
    if is_remote(path):
        with translate_remote_errors(path), suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
