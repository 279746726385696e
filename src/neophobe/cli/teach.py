"""`neophobe teach`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import print_line, print_warning, print_warnings, show_progress
from neophobe.errors import NeophobeError
from neophobe.support.formatting import format_count

if TYPE_CHECKING:
    from neophobe.model import Model
    from neophobe.review.effects import AlarmChange


def teach(
    model: shared.ModelFile,
    recording: Annotated[
        Path | None, typer.Argument(metavar="RECORDING", help="The example, or a directory of examples.")
    ] = None,
    normal: Annotated[
        bool, typer.Option("--normal", help="The example is harmless: raise no alarm at similar data.")
    ] = False,
    hazard: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The example is a hazard: report similar data under this name."),
    ] = None,
    place: Annotated[
        str | None, typer.Option(metavar="NAME", help="The example shows this place, new or known.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Remove the last lesson.")] = False,
    list_lessons: Annotated[bool, typer.Option("--list", help="List the lessons, with numbers.")] = False,
    remove: Annotated[
        int | None, typer.Option(metavar="N", help="Remove the lesson with this number.")
    ] = None,
    lessons_in: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="With --remove: where to search for later lessons' recordings."),
    ] = None,
    detector: Annotated[
        str | None, typer.Option(metavar="NAME", help="Teach only this detector, such as hazard.")
    ] = None,
    stream: Annotated[str | None, typer.Option(metavar="CAMERA", help="Teach only this camera.")] = None,
    box: Annotated[
        str | None,
        typer.Option(
            metavar="LEFT,TOP,RIGHT,BOTTOM",
            help="Teach only the object in this box, in fractions of the frame.",
        ),
    ] = None,
    at: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time at which the object is in --box, or scores highest."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Keep the lesson even if it silences an event marked real.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the lesson's effect without saving.")
    ] = False,
    reviewed: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="More reviewed results to test the lesson against."),
    ] = None,
    *,
    common: shared.CheckArguments,
) -> None:
    """Teach a saved model that something is normal, a hazard or a place."""
    from neophobe.model import load, update_model_file
    from neophobe.recordings import resolve_recordings
    from neophobe.review import store
    from neophobe.review.effects import ImpactEvaluator
    from neophobe.training import teaching

    if action_count := undo + list_lessons + (remove is not None):
        lesson_options = recording, hazard, place, detector, stream, box, at
        if action_count > 1 or normal or dry_run or any(value is not None for value in lesson_options):
            raise NeophobeError("--list, --remove and --undo each take only the model.")
        return _list_lessons(model) if list_lessons else _remove_lesson(model, remove, lessons_in or ())
    if recording is None:
        raise NeophobeError("Give a recording to learn from, or --list, --remove N or --undo.")
    label = teaching.LessonLabel.from_options(normal, hazard, place)
    try:
        edges = None if box is None else [float(edge) for edge in box.split(",")]
    except ValueError:
        raise NeophobeError(teaching.BOX_FORMAT_MESSAGE) from None
    options = common.to_check_options(model=(saved_model := load(model)))
    recordings = resolve_recordings(recording, options.reading)
    decision_files = store.find_decision_files(model, result_directories=reviewed or ())

    def apply_lesson(old_model: "Model") -> "Model":
        with show_progress() as progress:
            progress("Teaching", 0.0)
            new_model, warnings = teaching.teach_lessons(
                old_model, recordings, label, options, detector, stream, box=edges, at=at
            )
            intervals = store.list_preview_intervals(decision_files)
            evaluator = ImpactEvaluator(store.create_finder(decision_files, [recording]), options, progress)
            changes = evaluator.find_changes(old_model, new_model, intervals)
        _print_changes(changes, len(intervals))
        print_warnings([*warnings, *evaluator.list_warnings()])
        if any(change.silences_real for change in changes) and not (
            yes or dry_run or _request_confirmation()
        ):
            raise NeophobeError(
                "This lesson would silence an event marked real, so it was not saved. "
                "Narrow it with --from, --to or --box, or give --yes."
            )
        return new_model

    new_model = apply_lesson(saved_model) if dry_run else update_model_file(model, apply_lesson)
    description = "; ".join(
        teaching.describe_lesson(new_model, lesson) for lesson in new_model.lessons[-len(recordings) :]
    )
    if dry_run:
        return print_line(f"Would teach {description}. {model} is unchanged.", "bold")
    print_line(f"Taught {description}.", "bold green")
    print_line(f"{model} has {format_count(len(new_model.lessons), 'lesson')}. --undo removes the last.")
    for calibrated in new_model.detectors if detector is None else ():
        if not calibrated.detector.takes:
            title = teaching.format_title(calibrated)
            print_warning(f"The method {calibrated.detector.kind} takes no lessons, so {title} is unchanged.")


def _print_changes(changes: "Sequence[AlarmChange]", event_count: int) -> None:
    if event_count:
        print_line(f"The lesson changes {len(changes)} of {format_count(event_count, 'event')}.", "bold")
    for change in changes:
        print_line(f"  {change}", "bold red" if change.silences_real else "")


def _request_confirmation() -> bool:
    return sys.stdin.isatty() and typer.confirm(
        "The lesson silences an event marked real. Save it?", err=True
    )


def _list_lessons(path: Path) -> None:
    from neophobe.cli.inspect import print_lessons

    lessons = shared.load_model(path).lessons
    print_line(f"{path} has {format_count(len(lessons), 'lesson')}.", "bold")
    if lessons:
        print_lessons([vars(lesson) for lesson in lessons])


def _remove_lesson(path: Path, number: int | None, search_paths: Sequence[Path]) -> None:
    """Remove the lesson `number`, or else the last one."""
    from neophobe.model import update_model_file
    from neophobe.review import store
    from neophobe.training import reteaching, teaching
    from neophobe.training.provenance import RecordingFinder

    description = ""

    def remove(model: "Model") -> "Model":
        nonlocal description
        if number is None:
            result, lesson = model.undo(), model.lessons[-1]
        else:
            lesson = reteaching.get_lesson(model, number)
            finder = store.create_finder(store.find_decision_files(path), search_paths)
            result = reteaching.remove_lesson(model, lesson.taught_at, finder, RecordingFinder(search_paths))
        description = teaching.describe_lesson(model, lesson)
        return result

    remaining = update_model_file(path, remove).lessons
    print_line(f"Removed {description}.", "bold green")
    print_line(f"{path} has {format_count(len(remaining), 'lesson')}.")
