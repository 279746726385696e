"""Replays the lessons of earlier models on a newly learned one, which is saved only if none is lost."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import is_zipfile

from filelock import FileLock

from neophobe.detectors.protocol import Progress
from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.model import Model, get_lock_path, load
from neophobe.persistence import model_file
from neophobe.review import store
from neophobe.review.decisions import Decision
from neophobe.training.provenance import RecordingFinder, deserialize_options
from neophobe.training.reteaching import (
    RECORDING_NOT_FOUND,
    LessonReplay,
    inherit_removals,
    prepare_replays,
    replay_lessons,
)


@dataclass(frozen=True)
class Relearning:
    output: Path
    source_models: Sequence[Path]  # whose lessons are replayed, in addition to those at `output`
    search_paths: Sequence[Path]  # from --lessons-in
    runs: Sequence[Path]  # the training recordings, which are searched too
    options: CheckOptions
    dropped: str | None  # "lost" or "all"

    def require_recordings(self) -> None:
        """Raise if a lesson's recording is missing. Call this before training."""
        self._reject_lost_lessons(
            [f"{r}. {RECORDING_NOT_FOUND}" for r in self._prepare_replays() if r.path is None]
        )

    def save(self, model: Model, progress: Progress) -> tuple[Model, list[str]]:
        """Replay the current lessons and save. Return the model, and a line for each dropped lesson."""
        lock = get_lock_path(self.output)
        # No lock file is created for a model without lessons.
        with FileLock(lock) if lock.exists() or self._prepare_replays() else nullcontext():
            model, lost = replay_lessons(model, self._prepare_replays(), progress)
            self._reject_lost_lessons(lost)
            model = inherit_removals(model, self._load_models())
            model.save(self.output)
        store.register_decision_files(self.output, store.find_decision_files(*self.source_models))
        return model, lost

    def _load_models(self) -> list[Model]:
        """Return the models that contribute lessons, or records of removed ones."""
        if self.dropped == "all":
            return []
        models = [load(path) for path in self.source_models]
        try:
            state = model_file.read_state(self.output) if is_zipfile(self.output) else {}
            if state.get("lessons") or state.get("removed_lessons"):
                models.append(load(self.output))
        except NeophobeError as error:
            raise NeophobeError(f"{error} To replace it and its lessons, give --drop-lessons all.") from error
        return models

    def _prepare_replays(self) -> list[LessonReplay]:
        models = self._load_models()
        if not any(model.lessons for model in models):
            return []
        files = store.find_decision_files(self.output, *self.source_models)
        finder = store.create_finder(files, [*self.search_paths, *self.runs])
        decisions = {d.lesson: d for file in files for d in store.read_decisions(file).values()}
        replays = prepare_replays(models, finder, RecordingFinder(self.search_paths), self.options)
        return [_locate_by_decision(r, decisions.get(r.lesson.taught_at), finder) for r in replays]

    def _reject_lost_lessons(self, lost: Sequence[str]) -> None:
        if lost and not self.dropped:
            lines = "".join(f"\n  {line}" for line in lost)
            raise NeophobeError(
                f"These lessons would be lost, so nothing is saved:{lines}\n"
                "Give the directory of their recordings with --lessons-in, or give --drop-lessons lost."
            )


def _locate_by_decision(
    replay: LessonReplay, decision: Decision | None, finder: RecordingFinder
) -> LessonReplay:
    """Find the recording of a format 1 lesson, which stores only a name, through its `decision`."""
    if replay.lesson.source or not (decision and decision.content and decision.path):
        return replay
    checked = deserialize_options(decision.options)
    scope = replace(replay.options.scope, remap=checked.scope.remap)
    path = finder.find_by_content(decision.content, decision.path, checked.reading) or replay.path
    return replace(replay, path=path, options=replace(replay.options, scope=scope, reading=checked.reading))
