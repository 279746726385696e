"""Downloads and verifies published network weights: the only files that neophobe ever fetches."""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path

from neophobe.errors import NeophobeError

MAX_TIMEOUT_S = 86_400
FILE_NAME = "model.safetensors"
# By repository: the commit and the file's SHA-256, so that an upstream change cannot alter a result.
PINNED_REVISIONS = {
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "timm/resnet50.tv_in1k": (
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
}


def download_weights(repository: str, local_copy_hint: str) -> str:
    """Return the weights' path in the Hugging Face cache. A cached pinned revision needs no request.

    `local_copy_hint` completes the error message: it tells the user how to supply a local copy.
    """
    import huggingface_hub as hub

    hub.logging.set_verbosity(logging.ERROR)
    # Some machines set a huge value to mean "no timeout", which overflows in the HTTP client's connect.
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    revision = PINNED_REVISIONS[repository][0] if repository in PINNED_REVISIONS else "main"
    try:
        return hub.hf_hub_download(repository, FILE_NAME, revision=revision, token=False)
    except Exception as error:  # the library's and its HTTP client's exceptions have no common base class
        cause = error.__cause__ or error  # the library wraps many failures in a generic connection error
        raise NeophobeError(
            f"Cannot download the weights {repository} ({type(cause).__name__}: {cause}). Try again, or "
            f"fetch huggingface.co/{repository}/resolve/{revision}/{FILE_NAME} elsewhere "
            f"and {local_copy_hint}."
        ) from error


def read_weights(path: str, repository: str) -> bytes:
    """Return the content of `path`, and verify its checksum if `repository` is pinned."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise NeophobeError(f"Cannot read the weights {path}: {error.strerror}.") from error
    if (pin := PINNED_REVISIONS.get(repository)) and hashlib.sha256(content).hexdigest() != pin[1]:
        raise NeophobeError(
            f"{path} is not {FILE_NAME} of {repository}: its SHA-256 differs. Delete it and fetch it again."
        )
    return content
