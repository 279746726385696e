"""Options that several commands share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neophobe.errors import NeophobeError

if TYPE_CHECKING:
    from neophobe.engine.batch import CheckOptions
    from neophobe.model import Model
    from neophobe.persistence.schema import ModelRecord
    from neophobe.recordings.reader import ReadOptions


def _validate_device(device: str | None) -> str | None:
    if device not in (None, "cpu", "cuda"):
        raise typer.BadParameter("expected cpu or cuda.")
    return device


ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A file written by `learn`.", readable=False)
]
Streams = Annotated[
    list[str] | None, typer.Option("--stream", metavar="GLOB", help="Use only these streams or channels.")
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Exclude these streams or channels.")]
Masks = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[CAMERA=]IMAGE", help="An image that is white where the camera's view is to be ignored."
    ),
]
Remap = Annotated[
    list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a stream or channel to the learned name.")
]
Budget = Annotated[
    str | None, typer.Option(metavar="RATE", help="Override the model's false-alarm budget, such as 2/day.")
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="CPU cores for camera detectors. [default: all, up to 8]"),
]
MaxFps = Annotated[
    float | None, typer.Option(min=0.01, metavar="N", help="Score at most N frames a second per stream.")
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="cpu|cuda", callback=_validate_device, help="Where neural networks run. [default: cpu]"
    ),
]


@dataclass(frozen=True)
class ReadArguments:
    """The options of every command that opens a recording."""

    fps: Annotated[
        float | None, typer.Option(metavar="N", help="Frame rate of images without timestamps. [default: 10]")
    ] = None
    time_column: Annotated[str | None, typer.Option(metavar="NAME", help="The time column of a table.")] = (
        None
    )
    time_unit: Annotated[
        str | None, typer.Option(metavar="s|ms|us|ns", help="The unit of the time column.")
    ] = None
    rate: Annotated[
        float | None, typer.Option(metavar="HZ", help="Sample rate of a table without a time column.")
    ] = None
    msg: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="`.msg` files, for a bag without message definitions."),
    ] = None
    split_by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Split a table into one recording per value of this column."),
    ] = None
    source_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column that names each row's joint or sensor, or `none`."),
    ] = None
    date_order: Annotated[
        str | None,
        typer.Option(metavar="dmy|mdy|ymd", help="Field order of ambiguous dates such as 03/04/2024."),
    ] = None

    def to_read_options(self, model: "ModelRecord | None" = None) -> "ReadOptions":
        from neophobe.recordings.reader import ReadOptions

        values = {field.name: getattr(self, field.name) for field in fields(ReadArguments)}
        options = ReadOptions(message_paths=tuple(values.pop("msg") or ()), **values)
        return model.resolve_read_options(options) if model else options


@dataclass(frozen=True)
class CheckArguments(ReadArguments):
    """The options of every command that passes a recording to detectors."""

    start: Annotated[
        float | None, typer.Option("--from", metavar="SECONDS", help="Start at this time in each recording.")
    ] = None
    end: Annotated[
        float | None, typer.Option("--to", metavar="SECONDS", help="Stop at this time in each recording.")
    ] = None
    when: Annotated[
        str | None,
        typer.Option(
            metavar="CHANNEL=VALUE", help="Use only the intervals where the channel has this value."
        ),
    ] = None
    threads: Threads = None
    device: Device = None
    remap: Remap = None

    def to_check_options(
        self, max_fps: float | None = None, model: "ModelRecord | None" = None
    ) -> "CheckOptions":
        """Return the options, completed with the reading options that `model` stores."""
        from neophobe.engine.batch import CheckOptions
        from neophobe.streams.feed import Scope

        scope = Scope(self.start, self.end, self.when, parse_remap(self.remap), max_fps)
        return CheckOptions(scope, self.to_read_options(model), self.threads, self.device)

    def to_keywords(self) -> dict[str, Any]:
        """Return the options as keyword arguments of `neophobe.learn` and `neophobe.audit`."""
        options = vars(self.to_check_options())
        scope = {name: value for name, value in vars(options.pop("scope")).items() if name != "max_fps"}
        return {**scope, **options}


def expand_option_group(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to make each field of its `common` dataclass an option. Typer has no option groups."""
    command_parameters = dict(signature(command).parameters)
    if "common" not in command_parameters:
        return command
    group_class = command_parameters.pop("common").annotation
    group_parameters = signature(group_class).parameters

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        common = group_class(**{name: arguments.pop(name) for name in group_parameters})
        command(common=common, **arguments)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in (*command_parameters.values(), *group_parameters.values())
    ]
    run_command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_pairs(usage: str, arguments: Sequence[str] | None) -> list[tuple[str, str]]:
    """Split each argument at its first "=". `usage`, such as "--remap OLD=NEW", is for the error message."""
    parts = [argument.partition("=") for argument in arguments or ()]
    for key, separator, value in parts:
        if not (key and value):
            raise NeophobeError(f"Expected {usage}, not '{key}{separator}{value}'.")
    return [(key, value) for key, _, value in parts]


def parse_remap(arguments: Sequence[str] | None) -> dict[str, str]:
    return dict(parse_pairs("--remap OLD=NEW", [argument for argument in arguments or () if argument]))


def parse_masks(arguments: Sequence[str] | None) -> dict[str, str]:
    """Return the mask's path by stream. The key is "" where no stream is named."""
    return {stream: path for stream, _, path in (argument.rpartition("=") for argument in arguments or ())}


def load_model(path: Path, false_alarms: str | None = None) -> "Model":
    from neophobe.model import load

    model = load(path)
    return model if false_alarms is None else model.with_budget(false_alarms)
