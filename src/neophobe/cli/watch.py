"""`neophobe watch`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.errors import NeophobeError


def watch(
    model: shared.ModelFile,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="ros2:, ws://HOST:PORT, rtsp://..., a camera device, or a recording."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Save the data around each event here."),
    ] = None,
    before: Annotated[
        float, typer.Option(min=0, max=300, metavar="SECONDS", help="Time to save before an event.")
    ] = 5.0,
    after: Annotated[
        float, typer.Option(min=0, max=300, metavar="SECONDS", help="Time to save after an event.")
    ] = 5.0,
    max_disk: Annotated[
        int, typer.Option(min=1, metavar="MB", help="Above this size, the oldest saved clips are deleted.")
    ] = 1000,
    max_fps: shared.MaxFps = None,
    max_cpu: Annotated[
        float | None,
        typer.Option(
            min=0.01, max=64, metavar="CORES", help="Limit the average CPU use, such as 0.5 for half a core."
        ),
    ] = None,
    threads: shared.Threads = None,
    false_alarms: shared.Budget = None,
    remap: shared.Remap = None,
    respond: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[DETECTOR=]RESPONSE",
            help="The response to an alarm in ROS 2: report, slow or stop. [default: report]",
        ),
    ] = None,
    slow_to: Annotated[
        str | None,
        typer.Option(metavar="LIMIT", help="The speed limit of `slow`, such as 0.2m/s. [default: 30%]"),
    ] = None,
    max_speed: Annotated[
        float | None,
        typer.Option(metavar="M/S", help="Maximum speed of Nav2's controller. Needed for --slow-to in m/s."),
    ] = None,
    camera_format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The format to request from a camera device, such as mjpeg."),
    ] = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(metavar="PEM", exists=True, dir_okay=False, help="Certificates to trust for rtsps://."),
    ] = None,
    paused: Annotated[
        bool, typer.Option("--paused", help="Start paused, until the ROS 2 service `resume` is called.")
    ] = False,
    speed: Annotated[
        float, typer.Option(min=0.01, max=1e6, metavar="N", help="Replay a recording at N times its speed.")
    ] = 1.0,
    no_drops: Annotated[
        bool, typer.Option("--no-drops", help="Slow a replay down instead of dropping data.")
    ] = False,
    robot: Annotated[
        str | None, typer.Option(metavar="NAME", help="The robot's name in events. [default: the host name]")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, by default on 127.0.0.1."),
    ] = None,
    device: shared.Device = None,
    *,
    common: shared.ReadArguments,
) -> None:
    """Watch a live robot, and print a JSON line as each event starts and ends."""
    from neophobe.cli.watch_output import run_watch
    from neophobe.live.replay import ReplayOptions
    from neophobe.live.responses import ResponsePolicy
    from neophobe.live.sources import open_source
    from neophobe.live.watcher import Watcher, WatchOptions

    if any(map(math.isnan, (before, after, speed, max_fps or 0, max_cpu or 0))):  # NaN passes range checks
        raise NeophobeError("--before, --after, --speed, --max-fps and --max-cpu take numbers, not nan.")
    options = WatchOptions(
        shared.parse_remap(remap), threads, max_fps, false_alarms, paused, device, max_cpu, robot
    )
    watcher = Watcher(model, options)
    policy = None
    if respond or slow_to or max_speed:
        policy = ResponsePolicy.parse(respond or (), slow_to, watcher.get_status().alarms, max_speed or None)
    replay_options = ReplayOptions(speed, no_drops, common.to_read_options(watcher.monitor.model))
    opened_source = open_source(source, watcher, replay_options, policy, camera_format, ca_file)
    if output is not None:
        from neophobe.live.blackbox import BlackBox, BlackBoxOptions

        watcher.components.append(BlackBox(watcher, BlackBoxOptions(output, before, after, max_disk * 1e6)))
    if metrics is not None:
        from neophobe.live.metrics import MetricsServer

        watcher.components.append(MetricsServer(watcher, metrics))
    raise typer.Exit(run_watch(watcher, opened_source))
