"""The response to each detector's alarm: report it, slow the robot down, or stop it."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from neophobe.errors import NeophobeError
from neophobe.live.context import EventBus
from neophobe.support import outputs
from neophobe.support.atomic import write_atomic
from neophobe.support.formatting import format_list

REPORT, SLOW, STOP = RESPONSES = "report", "slow", "stop"
DEFAULT_SLOW_TO = "30%"


@dataclass(frozen=True)
class SpeedLimit:
    """The fields of Nav2's `SpeedLimit` message. A `speed` of 0 means no limit."""

    speed: float = 0.0  # percent of the controller's maximum speed if `percentage`, otherwise m/s
    percentage: bool = False

    @classmethod
    def parse(cls, text: str) -> SpeedLimit:
        """Parse the value of `--slow-to`, such as "30%" or "0.2m/s"."""
        if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%|m/s)\s*", text):
            limit = cls(float(match[1]), match[2] == "%")
            if limit.speed > 0 and not (limit.percentage and limit.speed >= 100):
                return limit
        raise NeophobeError(
            f"--slow-to takes a percentage below 100, such as 30%, or a speed, such as 0.2m/s, not '{text}'. "
            "The value must be above 0, because Nav2 reads 0 as no limit."
        )

    def __str__(self) -> str:
        return f"{self.speed:.3g}{'%' if self.percentage else ' m/s'}"


@dataclass(frozen=True)
class Slowdown:
    """The `slow` response, as a percentage of the controller's maximum speed.

    Nav2's MPPI, Regulated Pure Pursuit and Graceful controllers replace their maximum with an absolute
    limit, even a higher one. A percentage cannot exceed the maximum, even if `max_speed` is wrong.
    """

    percent: float
    max_speed: float | None = None  # m/s

    @classmethod
    def parse(cls, slow_to: str, max_speed: float | None = None) -> Slowdown:
        """Build it from the values of `--slow-to` and `--max-speed`."""
        limit = SpeedLimit.parse(slow_to)
        if max_speed is not None and not 0 < max_speed < math.inf:
            raise NeophobeError(f"--max-speed must be a speed in m/s above 0, not {max_speed:g}.")
        if limit.percentage:
            return cls(limit.speed, max_speed)
        if max_speed is None:
            raise NeophobeError(
                f"--slow-to {slow_to} needs --max-speed, the maximum speed of Nav2's controller in m/s, "
                "because a higher limit would speed the robot up. Or give a percentage, such as 30%."
            )
        if limit.speed >= max_speed:
            raise NeophobeError(f"--slow-to {slow_to} must be below --max-speed {max_speed:g}.")
        return cls(100 * limit.speed / max_speed, max_speed)

    def compute_limit(self, external: SpeedLimit) -> SpeedLimit:
        """Return the limit to publish, which never exceeds `external`, the latest limit of another node."""
        if external.speed <= 0:
            return SpeedLimit(self.percent, percentage=True)
        # With no `max_speed`, an absolute limit is the only known bound on the robot's speed.
        full_speed = 100 if external.percentage else self.max_speed or external.speed
        return SpeedLimit(min(external.speed, full_speed * self.percent / 100), external.percentage)


class ExternalLimitStore:
    """The latest speed limit of another node, persisted under `ROS_HOME` so that it survives a restart.

    Nav2's speed filter publishes a zone's limit only when it changes, on a volatile topic, and the
    controller cannot be queried for it. A restarted watch would otherwise replace that limit, then lift it.
    """

    def __init__(self, topic: str, bus: EventBus) -> None:
        self.limit, self._bus = SpeedLimit(), bus
        ros_home = Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser()
        key = quote(f"{os.environ.get('ROS_DOMAIN_ID') or 0}{topic}", safe="")
        self._path = ros_home / "neophobe" / f"{key}.json"
        try:
            saved = json.loads(self._path.read_bytes())
            self.limit = SpeedLimit(float(saved["speed"]), bool(saved["percentage"]))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError) as error:
            bus.warn_once(f"Cannot read the saved speed limit in {self._path}: {error}.")
        if self.limit.speed:
            bus.log(
                f"Keeping the speed limit of {self.limit} that another node last sent, from {self._path}."
            )

    def update(self, limit: SpeedLimit) -> None:
        if limit != self.limit:
            self.limit = limit
            try:
                write_atomic(self._path, outputs.STATE, json.dumps(asdict(limit)).encode())
            except NeophobeError as error:
                self._bus.warn_once(f"{error} A restart of the watch would lose another node's speed limit.")


@dataclass(frozen=True)
class ResponsePolicy:
    by_detector: Mapping[str, str]
    default: str  # for all other detectors
    slowdown: Slowdown

    @classmethod
    def parse(
        cls,
        arguments: Sequence[str],
        slow_to: str | None,
        detectors: Collection[str],
        max_speed: float | None = None,
    ) -> ResponsePolicy:
        """Parse the values of `--respond`, each a comma-separated list such as "stop,place=slow"."""
        if not arguments:
            raise NeophobeError("--slow-to or --max-speed needs --respond, as in --respond place=slow.")
        responses: dict[str, str] = {}
        for entry in ",".join(arguments).split(","):
            detector, _, response = (text.strip() for text in entry.rpartition("="))
            if response not in RESPONSES:
                raise NeophobeError(
                    f"--respond takes report, slow or stop, alone or as in place=slow, not '{entry}'."
                )
            if "=" in entry and detector not in detectors:
                raise NeophobeError(f"--respond names '{detector}'. The model has: {format_list(detectors)}.")
            if responses.setdefault(detector, response) != response:
                raise NeophobeError(f"--respond gives {detector or 'every detector'} two responses.")
        default = responses.pop("", REPORT)
        return cls(
            responses, default, Slowdown.parse(DEFAULT_SLOW_TO if slow_to is None else slow_to, max_speed)
        )

    def has_response(self, response: str) -> bool:
        return response in (self.default, *self.by_detector.values())

    def list_triggers(self, response: str, alarms: Mapping[str, bool], is_paused: bool) -> list[str]:
        """Return the detectors whose alarms require `response`.

        A detector that `--respond` names but a reloaded model lacks counts as being in alarm.
        """
        alarms = {**dict.fromkeys(self.by_detector, not is_paused), **alarms}
        return [
            detector
            for detector, is_on in alarms.items()
            if is_on and self.by_detector.get(detector, self.default) == response
        ]
