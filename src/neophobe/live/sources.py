"""Creates the source for an address."""

import re
import sys
from pathlib import Path

from neophobe.errors import NeophobeError
from neophobe.live.context import Source
from neophobe.live.replay import ReplayOptions, ReplaySource
from neophobe.live.responses import ResponsePolicy
from neophobe.live.watcher import Watcher
from neophobe.support.formatting import redact_url

ADDRESS_FORMS = "ros2:, ws://HOST:PORT, rtsp://..., a camera such as /dev/video0, or a recording"


def open_source(
    address: str,
    watcher: Watcher,
    replay_options: ReplayOptions,
    policy: ResponsePolicy | None = None,
    camera_format: str | None = None,
    ca_file: Path | None = None,
) -> Source:
    """Return the source at `address`, and reject options that it would ignore."""
    scheme = address.partition(":")[0].lower() if ":" in address else ""
    is_device = address.startswith(("/dev/video", "/dev/v4l/")) or Path(address).is_char_device()
    is_device |= address.isdecimal() and not Path(address).exists()
    if camera_format is not None and (not is_device or sys.platform == "darwin"):
        raise NeophobeError("--camera-format needs a Video4Linux device, such as /dev/video0.")
    if ca_file is not None and scheme != "rtsps":
        raise NeophobeError("--ca-file needs an rtsps:// source.")
    if scheme == "ros2":
        from neophobe.live.ros2 import Ros2Source

        return Ros2Source(address.partition(":")[2], watcher, policy)
    if policy:
        raise NeophobeError("--respond needs the source ros2:, through which the robot is slowed or stopped.")
    if watcher.get_status().paused:
        raise NeophobeError("--paused needs the source ros2:, whose services can resume the watch.")
    if scheme in ("ws", "wss"):
        from neophobe.live.foxglove import FoxgloveSource

        return FoxgloveSource(address, watcher.context)
    if scheme in ("rtsp", "rtsps") or is_device:
        from neophobe.live.camera import CameraSource

        return CameraSource(address, watcher.context, camera_format, ca_file)
    if re.search(r":/|:.*@", address) and not Path(address).exists():
        raise NeophobeError(f"Cannot watch {redact_url(address)}. A source is {ADDRESS_FORMS}.")
    return ReplaySource(Path(address), watcher.context, replay_options)
