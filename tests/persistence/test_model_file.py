import json
import zipfile

import numpy as np
import pytest

from neophobe.errors import NeophobeError
from neophobe.persistence import model_file

STATE = {
    "numbers": np.arange(600, dtype="i2").reshape(2, -1),
    "network": b"\0graph",
    "nested": [{"name": "é", "x": 0.1}],
}


def assert_intact(state):
    assert state["numbers"].dtype == "i2"
    assert {**state, "numbers": state["numbers"].tolist()} == {**STATE, "numbers": STATE["numbers"].tolist()}


def test_any_corruption_is_rejected_or_harmless(tmp_path):
    path = tmp_path / "model"
    model_file.write_state(path, STATE)
    assert_intact(model_file.read_state(path))
    content, rejected_count = path.read_bytes(), 0
    for position in range(0, len(content), 3):
        for damaged in (
            content[:position],
            content[:position] + bytes([content[position] ^ 0x55]) + content[position + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                assert_intact(model_file.read_state(path))
            except NeophobeError as error:
                rejected_count += "damaged" in str(error)
    assert rejected_count > len(content) / 2


def test_shared_blob_is_stored_once(tmp_path):
    model_file.write_state(tmp_path / "model", {"one": bytes(50_000), "other": bytes(50_000)})
    assert (tmp_path / "model").stat().st_size < 51_000


def test_newer_format_requires_newer_release(tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": model_file.FORMAT_VERSION + 1}))
    with pytest.raises(NeophobeError, match="newer neophobe"):
        model_file.read_state(tmp_path / "model")
