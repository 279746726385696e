"""`neophobe learn`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import print_line, print_warnings, show_progress
from neophobe.support import outputs
from neophobe.support.formatting import format_count


class DropLessons(str, Enum):
    LOST = "lost"
    ALL = "all"


def learn(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="MODEL", help="The model file to write.")],
    recordings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RECORDING",
            help="Normal recordings, or directories of them. A model contributes its options and lessons.",
        ),
    ] = None,
    place: Annotated[
        list[str] | None, typer.Option(metavar="NAME=RECORDING", help="A recording of a named place.")
    ] = None,
    place_labels: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Labels that name the places in the recordings.")
    ] = None,
    streams: shared.Streams = None,
    ignore: shared.Ignore = None,
    mask: shared.Masks = None,
    false_alarms: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help="False alarms to allow, such as 2/day, or 2% of episodes. [default: 1/h]",
        ),
    ] = None,
    episodes: Annotated[
        bool | None,
        typer.Option(
            help="Also score each recording as a whole. [default: if 20 or more repeat one task]",
            show_default=False,
        ),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A detection method from a paper or a plug-in.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of that method.")
    ] = None,
    lessons_in: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Where to search for the lessons' recordings.")
    ] = None,
    drop_lessons: Annotated[
        DropLessons | None,
        typer.Option(help="Drop the lessons that cannot be carried over (lost), or all lessons."),
    ] = None,
    *,
    common: shared.CheckArguments,
) -> None:
    """Learn what is normal from fault-free recordings."""
    import neophobe
    from neophobe.cli.inspect import print_model
    from neophobe.persistence.model_file import is_model
    from neophobe.recordings.remote import parse_path
    from neophobe.review.relearning import Relearning

    outputs.MODEL.require_writable(output)
    inputs = list(map(parse_path, recordings or ()))
    earlier_models = [path for path in inputs if isinstance(path, Path) and is_model(path)]
    runs = [path for path in inputs if path not in earlier_models]
    base_model = shared.load_model(earlier_models[0]) if earlier_models else None
    options = common.to_check_options(model=base_model)
    remap = options.scope.remap if common.remap else None
    relearning = Relearning(output, earlier_models, lessons_in or [], runs, options, drop_lessons)
    relearning.require_recordings()
    places: dict[str, list[str]] = {}
    for name, path in shared.parse_pairs("--place NAME=RECORDING", place):
        places.setdefault(name, []).append(path)
    with show_progress() as progress:
        model = neophobe.learn(
            runs,
            places=places,
            place_labels=place_labels,
            streams=streams or None,
            ignore=ignore or None,
            masks=shared.parse_masks([item for item in mask if item]) if mask else None,
            false_alarms=false_alarms,
            episodes=episodes,
            method=method or (),
            settings=dict(shared.parse_pairs("--set KEY=VALUE", settings)),
            progress=progress,
            defaults_from=base_model,
            **{**common.to_keywords(), "remap": remap},
        )
        model, dropped_lessons = relearning.save(model, progress)
    print_model(model)
    if earlier_models:
        print_line(f"Options that were not given are those of {earlier_models[0]}.")
    if model.lessons:
        print_line(
            f"Carried over {format_count(len(model.lessons), 'lesson')}. `eval OLD NEW` compares two models."
        )
    print_warnings(f"Dropped the lesson {description}" for description in dropped_lessons)
    print_line(f"Saved {output} ({output.stat().st_size / 1e6:.1f} MB).", "bold green")
