"""The model file: a ZIP of `model.json` and the arrays and networks that it refers to.

Each of those is named by its SHA-256, so one that detectors share is stored once. ZIP's CRC-32
detects damage to any member.
"""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.errors import NeophobeError
from neophobe.persistence.migrations import MIGRATIONS
from neophobe.persistence.serialization import State
from neophobe.support import outputs
from neophobe.support.atomic import open_atomic

FORMAT_VERSION = len(MIGRATIONS) + 1
MANIFEST = "model.json"
BLOB = "$blob"


def write_state(path: Path, state: State) -> None:
    """Atomically replace the model file at `path`."""
    blobs: dict[str, bytes] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {**encode_value(value.tobytes()), "dtype": value.dtype.str, "shape": value.shape}
        digest = hashlib.sha256(value).hexdigest()
        blobs[digest] = value
        return {BLOB: digest}

    manifest = json.dumps({"format": FORMAT_VERSION, "model": state}, default=encode_value)
    with open_atomic(path, outputs.MODEL) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, manifest)
        for digest, blob in blobs.items():
            archive.writestr(digest, blob)


def read_state(path: Path) -> State:
    """Return the state in the model file at `path`, migrated to the current format."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise zipfile.BadZipFile("a member is compressed")  # so memory is bounded by the file's size
            manifest = archive.read(MANIFEST)
            version = json.loads(manifest)["format"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise NeophobeError(f"{path} has model format {version}, which needs a newer neophobe.")
            blobs = {name: archive.read(name) for name in archive.namelist()}

        def resolve_blob(entry: dict[str, Any]) -> Any:
            if BLOB not in entry:
                return entry
            blob = blobs[entry[BLOB]]
            return np.frombuffer(blob, entry["dtype"]).reshape(entry["shape"]) if "dtype" in entry else blob

        state = json.loads(manifest, object_hook=resolve_blob)["model"]
        for migrate in MIGRATIONS[version - 1 :]:
            state = migrate(state)
        return state
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise NeophobeError(f"Cannot open the model {path}: {error.strerror}.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise NeophobeError(
            f"{path} is damaged, or is not a neophobe model. Copy it again, or learn a new one."
        ) from error


def is_model(path: Path) -> bool:
    """Return whether a command-line argument names a model rather than a recording."""
    if path.suffix == ".neophobe" or not path.is_file():
        return path.suffix == ".neophobe"
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def get_file_version(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the file does, or None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
