"""The Python API: `learn`, `load` and `Model`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from neophobe.alarms.calibration import parse_false_alarm_rate, parse_false_reject_rate
from neophobe.detectors.protocol import Method, Progress, ignore_progress
from neophobe.engine.batch import CheckOptions, Result, build_episode_table, check_recording
from neophobe.engine.monitor import Monitor
from neophobe.errors import NeophobeError
from neophobe.modalities import get_modality
from neophobe.persistence import model_file
from neophobe.persistence.schema import ModelRecord, StoredOptions
from neophobe.persistence.serialization import Deserializer, State, serialize_dataclass
from neophobe.recordings import RecordingInput, SkippedFiles, resolve_recording, resolve_recordings
from neophobe.recordings.reader import ReadOptions
from neophobe.streams.feed import Scope
from neophobe.support import outputs
from neophobe.support.arguments import check_argument_types
from neophobe.support.compute import Cores, require_polars_threads
from neophobe.training import fitting, reteaching, teaching
from neophobe.training.collection import collect_recordings
from neophobe.training.dataset import Dataset, to_glob_list
from neophobe.training.fitting import MaskSource, read_mask
from neophobe.training.provenance import RecordingFinder

if TYPE_CHECKING:
    import polars as pl

DEFAULT_FALSE_ALARMS_PER_HOUR = 1.0


class Model(ModelRecord):
    """An immutable learned model. Methods that modify it return a new one."""

    @property
    def channels(self) -> tuple[str, ...]:
        """The learned channels, in the order that an array of samples must have."""
        return self.schema.channels

    @check_argument_types
    def with_budget(self, false_alarms: str | float) -> Model:
        """Return this model with the thresholds for a budget such as "2/day", or "5%" of good episodes."""
        if (fraction := parse_false_reject_rate(false_alarms)) is None:
            return replace(self, false_alarms_per_hour=parse_false_alarm_rate(false_alarms))
        if not (old := self.episode_detector):
            raise NeophobeError(
                f"The budget {false_alarms} is a fraction of episodes, but the model has no episode "
                "detector. Learn with --episodes, or give a rate such as 1/h."
            )
        new = replace(old, detector=replace(cast(Any, old.detector), false_reject_rate=fraction))
        return replace(self, detectors=tuple(new if entry is old else entry for entry in self.detectors))

    @check_argument_types
    def check(
        self,
        recording: RecordingInput,
        *,
        start: float | None = None,
        end: float | None = None,
        when: str | None = None,
        remap: Mapping[str, str] | None = None,
        reading: ReadOptions | None = None,
        threads: int | None = None,
        device: str | None = None,
        max_fps: float | None = None,
    ) -> Result:
        """Check one recording. The result holds its events and, as a table, its scores."""
        from neophobe.engine.score_table import ScoreTable  # Polars is slow to import

        require_polars_threads()
        reading = self.resolve_read_options(reading)
        options = CheckOptions(Scope(start, end, when, remap or {}, max_fps), reading, threads, device)
        table = ScoreTable()
        source = resolve_recording(recording, reading, self.channels)
        return replace(check_recording(self, source, options, [table]), scores=table.to_data_frame())

    def check_episodes(
        self,
        recordings: RecordingInput,
        *,
        when: str | None = None,
        remap: Mapping[str, str] | None = None,
        reading: ReadOptions | None = None,
        threads: int | None = None,
        device: str | None = None,
    ) -> pl.DataFrame:
        """Check any number of episodes, and return a table with a row for each."""
        if not self.episode_detector:
            raise NeophobeError("The model has no episode detector. Learn it with episodes=True.")
        when, reading = when or self.origin.when, self.resolve_read_options(reading)
        return build_episode_table(
            self.check(source, when=when, remap=remap, reading=reading, threads=threads, device=device)
            for source in resolve_recordings(recordings, reading, channels=self.channels)
        )

    @check_argument_types
    def monitor(
        self,
        *,
        remap: Mapping[str, str] | None = None,
        threads: int | None = None,
        device: str | None = None,
        fps: float | None = None,
    ) -> Monitor:
        """Return a monitor for live data. Pass `fps` if it will get only that many frames per second."""
        return Monitor(self, remap=remap, threads=threads, device=device, fps=fps)

    @check_argument_types
    def teach(
        self,
        recording: RecordingInput,
        *,
        normal: bool = False,
        hazard: str | None = None,
        place: str | None = None,
        start: float | None = None,
        end: float | None = None,
        when: str | None = None,
        detector: str | None = None,
        stream: str | None = None,
        box: Sequence[float] | None = None,
        at: float | None = None,
        remap: Mapping[str, str] | None = None,
        reading: ReadOptions | None = None,
        threads: int | None = None,
        device: str | None = None,
    ) -> Model:
        """Return the model after a lesson from each recording. The arguments are as in `neophobe teach`."""
        reading = self.resolve_read_options(reading)
        options = CheckOptions(Scope(start, end, when, remap or {}), reading, threads, device)
        sources = resolve_recordings(recording, reading, channels=self.channels)
        label = teaching.LessonLabel.from_options(normal, hazard, place)
        model, warnings = teaching.teach_lessons(
            self, sources, label, options, detector, stream, box=box, at=at
        )
        for warning in warnings:
            logging.getLogger("neophobe").warning(warning)
        return model

    @check_argument_types
    def with_lessons_of(
        self, other: Model, *, lessons_in: Sequence[str | Path] = (), threads: int | None = None
    ) -> Model:
        """Return this model with the lessons of `other`. `lessons_in` lists where their recordings moved."""
        finder = RecordingFinder(map(Path, lessons_in))
        existing = {*(lesson.taught_at for lesson in self.lessons), *self.removed_lessons}
        replays = reteaching.prepare_replays([other], finder, finder, CheckOptions(threads=threads))
        model, failures = reteaching.replay_lessons(
            self, [replay for replay in replays if replay.lesson.taught_at not in existing]
        )
        if failures:
            raise NeophobeError(f"These lessons cannot be carried over: {' '.join(failures)}")
        return reteaching.inherit_removals(model, [other])

    @check_argument_types
    def without_lesson(self, number: int, *, lessons_in: Sequence[str | Path] = ()) -> Model:
        """Return the model without `lessons[number - 1]`. `lessons_in` lists where recordings moved."""
        finder = RecordingFinder(map(Path, lessons_in))
        return reteaching.remove_lesson(self, reteaching.get_lesson(self, number).taught_at, finder, finder)

    def undo(self) -> Model:
        """Return the model without its last lesson."""
        return teaching.undo_last_lesson(self)

    @check_argument_types
    def save(self, path: str | Path) -> None:
        model_file.write_state(Path(path), self.to_state())

    def to_state(self) -> State:
        return serialize_dataclass(self)

    @classmethod
    def from_state(cls, state: State, methods: Sequence[Method] = ()) -> Model:
        return Deserializer(methods)(cls, state)


@check_argument_types
def learn(
    recordings: RecordingInput = (),
    *,
    places: Mapping[str, RecordingInput] | None = None,
    place_labels: str | Path | None = None,
    streams: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] | None = None,
    masks: Mapping[str, MaskSource] | None = None,
    false_alarms: str | float | None = None,
    episodes: bool | None = None,
    method: str | Method | Sequence[str | Method] = (),
    settings: Mapping[str, object] | None = None,
    start: float | None = None,
    end: float | None = None,
    when: str | None = None,
    remap: Mapping[str, str] | None = None,
    reading: ReadOptions | None = None,
    threads: int | None = None,
    device: str | None = None,
    progress: Progress = ignore_progress,
    defaults_from: Model | None = None,
) -> Model:
    """Learn what is normal. The arguments are the options of `neophobe learn`.

    Options that are not given are taken from the model `defaults_from`. Its lessons are not.
    """
    stored, budget = StoredOptions(), DEFAULT_FALSE_ALARMS_PER_HOUR
    if defaults_from is not None:
        stored, budget = defaults_from.options, defaults_from.false_alarms_per_hour
        when = defaults_from.origin.when if when is None else when or None
    reject_rate = None if false_alarms is None else parse_false_reject_rate(false_alarms)
    if reject_rate is not None:
        episodes = episodes is not False
    elif false_alarms is not None:
        budget = parse_false_alarm_rate(false_alarms)
    reading = (reading or ReadOptions()).with_defaults(stored.reading)
    methods = [method] if isinstance(method, str | Method) else list(method)
    settings = {**({} if methods else stored.settings), **(settings or {})}  # they belong to their method
    methods = methods or list(stored.methods)
    options = StoredOptions(
        streams=stored.streams if streams is None else to_glob_list(streams),
        ignore=stored.ignore if ignore is None else to_glob_list(ignore),
        remap=dict(stored.remap if remap is None else remap),
        reading=reading.to_defaults(),
        masks=stored.masks if masks is None else {name: read_mask(mask) for name, mask in masks.items()},
        methods=[
            kind for m in methods for kind in ([m] if isinstance(m, str) else (d.kind for d in m.detectors))
        ],
        settings={key: str(value) for key, value in settings.items()},
        episodes=stored.episodes if episodes is None else episodes,
    )

    paths = collect_recordings(recordings, places or {}, place_labels, reading, skipped := SkippedFiles())
    dataset = Dataset(
        paths,
        options.streams,
        options.ignore,
        Scope(start, end, when, options.remap),
        reading,
        progress,
        skipped.format_messages(),
        is_ignore_inherited=options.ignore is stored.ignore,
    )
    cores = Cores.create_for_throughput(threads, device)
    record, _ = fitting.fit_model(
        dataset,
        fitting.LearnOptions(budget, methods, settings, options.masks, cores, progress, options.episodes),
    )
    model = Model(**{**vars(record), "options": options})
    if reject_rate is None and defaults_from and model.episode_detector:
        reject_rate = defaults_from.false_reject_rate
    return model if reject_rate is None else model.with_budget(f"{100 * reject_rate:.12g}%")


@check_argument_types
def load(path: str | Path, methods: Sequence[Method] = ()) -> Model:
    """Load a model. `methods` are the objects given to `learn` that no installed package provides."""
    try:
        model = Model.from_state(model_file.read_state(Path(path)), methods)
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise NeophobeError(f"{path} is damaged: it lacks part of a model.") from error
    for modality in model.schema.frame_streams.values():
        get_modality(modality)  # raises if its package is not installed
    return model


def update_model_file(path: Path, change: Callable[[Model], Model]) -> Model:
    """Apply `change` to the model file under a lock, so that concurrent updates are serialized."""
    from filelock import FileLock

    if not path.is_file():
        raise NeophobeError(f"Cannot open the model {path}: there is no such file.")
    outputs.MODEL.require_writable(path)
    with FileLock(get_lock_path(path)):
        model = change(load(path))
        model.save(path)
    return model


def get_lock_path(path: Path) -> Path:
    """Return the lock file that guards updates of the model at `path`."""
    target = path.resolve()
    return target.with_name(f".{target.name}.lock")
