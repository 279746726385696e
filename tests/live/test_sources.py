import pytest

from neophobe import NeophobeError
from neophobe.live.replay import ReplayOptions
from neophobe.live.sources import open_source
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.support.formatting import redact_url


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("ws://robot:8765", "ws://robot:8765"),
        ("rtsp://admin:secret@[::1]:554/main", "rtsp://[::1]:554"),
        ("rtsp://admin:se@cret@camera/main", "rtsp://camera"),
        ("rtsp://camera/user=admin_password=secret", "rtsp://camera"),
        ("wss://robot?token=secret", "wss://robot"),
        ("rtsp://admin:123/secret@camera", "the address"),
        ("rtsp://camera?password=a@secret", "the address"),
        ("rtsp://admin:secret", "the address"),
    ],
)
def test_redacted_url_has_no_password(address, expected):
    assert redact_url(address) == expected


@pytest.mark.parametrize("address", ["rtps://a:secret@localhost", "a:secret@localhost", "ws://a:secret@:x"])
def test_invalid_address_error_has_no_password(arm_model, address):
    with pytest.raises(NeophobeError, match="ws://HOST:PORT") as error_info:
        open_source(address, Watcher(arm_model, WatchOptions()), ReplayOptions())
    assert "secret" not in str(error_info.value)


def test_paused_option_requires_ros2(arm_model, good_bag):
    with pytest.raises(NeophobeError, match="--paused needs"):
        open_source(str(good_bag), Watcher(arm_model, WatchOptions(paused=True)), ReplayOptions())
