"""The state and actions behind the review page. It reloads files that other processes change."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from neophobe.errors import NeophobeError
from neophobe.model import Model, load, update_model_file
from neophobe.persistence.model_file import get_file_version
from neophobe.results.summary import compute_model_digest
from neophobe.review import store
from neophobe.review.decisions import HARMLESS, REAL, UNDECIDED, Decision, DecisionIndex, LessonRegion
from neophobe.review.events import ResultIndex, ReviewEvent
from neophobe.review.labels import serialize_labels, write_labels
from neophobe.review.lessons import Proposal, create_proposal, find_lesson, is_teachable
from neophobe.training.reteaching import remove_lesson
from neophobe.training.teaching import LessonLabel, describe_lesson

STALE_PROPOSAL = (
    "The model, results or decisions changed after the preview, so nothing was taught. Try again."
)
ALREADY_TAUGHT = "The model has a lesson from this decision. Remove that lesson first."


@dataclass(frozen=True)
class _Edit:
    """An entry of the undo history."""

    event_key: str  # of the first edited event
    previous: Mapping[str, Decision | None]  # the replaced entries of decisions.json; None if absent
    decided_at: str  # of all entries that it wrote
    token: str = field(default_factory=lambda: secrets.token_hex(8))


class Reviewer:
    def __init__(self, model_path: Path, results_directory: Path) -> None:
        self._model_path, self._lock = model_path, threading.RLock()
        self._model_version, self._model = get_file_version(model_path), load(model_path)
        roles = {calibrated.detector.name: calibrated.detector.role for calibrated in self._model.detectors}
        self.results = ResultIndex(results_directory, roles)
        self.decisions_path = store.locate_decisions_file(results_directory)
        self._proposal: Proposal | None = None
        self._history: list[_Edit] = []
        self.progress = ""  # of `propose_lessons`, read by another thread
        self._version: object = None
        self._refresh()  # rejects a damaged decisions file immediately

    def register(self) -> None:
        """Migrate decisions of 0.1.0, and register the decisions file beside the model."""
        if any(not decision.decided_at for decision in store.read_decisions(self.decisions_path).values()):
            with self._edit_decisions():
                pass
        store.register_decision_files(self._model_path, [self.decisions_path])

    def get_groups(self) -> list[list[ReviewEvent]]:
        with self._lock:
            self._refresh()
            return self.results.groups

    def get_event(self, key: str) -> ReviewEvent | None:
        with self._lock:
            self._refresh()
            return self.results.events.get(key)

    def get_state(self) -> dict[str, Any]:
        """Return the decisions and the model's lessons, as JSON values for the page."""
        with self._lock:
            self._refresh()
            decided = ((event, decision) for event, decision in self._event_decisions.items() if decision)
            return {
                "version": self.results.version,
                "incomplete": self.results.incomplete_names,
                "stale": self.list_stale_results(),
                "undoToken": self._history[-1].token if self._history else None,
                "decisions": {event.key: self._serialize_decision(event, d) for event, d in decided},
                "lessons": [
                    {"id": lesson.taught_at, "text": describe_lesson(self._model, lesson)}
                    for lesson in self._model.lessons
                ],
            }

    def list_stale_results(self) -> list[str]:
        """Return the names of the results that the current model did not produce."""
        digest = compute_model_digest(self._model)
        return [r.directory.name for r in self.results.recordings if r.summary.stamp.model != digest]

    def list_decisions(self) -> list[Decision]:
        """Return this directory's decisions, and those of other reviews about the same recordings."""
        with self._lock:
            self._refresh()
            sources = {decision.source for decision in store.read_decisions(self.decisions_path).values()}
            sources |= {result.interval.source for result in self.results.recordings}
            return [decision for decision in self._index.list_decisions() if decision.source in sources]

    def serialize_labels(self) -> bytes:
        with self._lock:
            return serialize_labels(self.list_decisions(), self.results.recordings, self._event_decisions)

    def export_labels(self, path: Path) -> None:
        """Write the labels to `path`, which must be absent or an unedited earlier export."""
        labels = self.serialize_labels()
        write_labels(path, labels, [d for file in self._files for d in store.read_decisions(file).values()])

    def set_verdict(
        self,
        events: Sequence[ReviewEvent],
        verdict: str | None,
        name: str | None = None,
        regions: Mapping[ReviewEvent, LessonRegion] | None = None,
    ) -> int:
        """Decide `events`, and return how many of them keep a different decision.

        `verdict=None` clears decisions, and `name=None` keeps each event's name. A group decision applies
        to the undecided events or, if there is none, to those that were decided as a group. Clearing a group
        applies only to those.
        """
        if name and name.strip():
            name = LessonLabel.from_options(False, name, None).name
        regions = regions or {}
        with self._edit_decisions() as stored:
            current = {event: self._find_decision(event) for event in events}
            targets = list(events)
            if len(events) > 1:
                targets = [event for event, old in current.items() if old is None and verdict]
                targets = targets or [event for event, old in current.items() if old and not old.alone]
            changes = {}
            for event in targets:
                old = current[event] or event.interval
                is_still_raised = self._is_still_raised(event, old)
                # The old region of an event that is still raised covers the object that was taught.
                region = regions.get(event, None if is_still_raised else old.aim) if verdict else None
                new_name = (old.name if name is None else name.strip()) if verdict == REAL else ""
                new = replace(
                    old, verdict=verdict or UNDECIDED, name=new_name, aim=region, alone=len(events) == 1
                )
                if is_still_raised or old not in self._lesson_ids:
                    changes[event] = replace(new, lesson=None)
                elif new.label != old.label:
                    raise NeophobeError(ALREADY_TAUGHT)
            self._history += self._store_changes(stored, changes)
        unchanged = (old for event, old in current.items() if old and event not in targets)
        return sum(old.verdict != verdict or name not in (None, old.name) for old in unchanged)

    def set_region(self, event: ReviewEvent, region: LessonRegion | None) -> None:
        """Change the lesson region of a decided event. None restores the default."""
        with self._edit_decisions() as stored:
            if old := self._find_decision(event):
                if old in self._lesson_ids and not self._is_still_raised(event, old):
                    raise NeophobeError(ALREADY_TAUGHT)
                self._history += self._store_changes(stored, {event: replace(old, aim=region, lesson=None)})

    def undo_edit(self, token: str) -> str:
        """Revert the last `set_verdict` or `set_region`, which `token` names. Return its event's key."""
        with self._edit_decisions() as stored:
            if not self._history or self._history[-1].token != token:
                raise NeophobeError("Another tab has changed the decisions, so nothing was undone.")
            edit = self._history.pop()
            if any(key not in stored or stored[key].decided_at != edit.decided_at for key in edit.previous):
                raise NeophobeError("That decision was taught or changed since, so it cannot be undone.")
            for key, previous in edit.previous.items():
                if previous:
                    stored[key] = previous
                else:
                    del stored[key]
        return edit.event_key

    def propose_lessons(self, skipped_keys: Collection[str] = ()) -> Proposal:
        """Preview the pending lessons, except those of the events in `skipped_keys`."""
        with self._lock:
            self._refresh()
            pending = {
                event: decision
                for event, decision in self._event_decisions.items()
                if decision and self._is_pending(decision) and event.key not in skipped_keys
            }
            snapshot = self._model, self._version, pending, store.list_preview_intervals(self._files)
            finder = store.create_finder(self._files)
        self._proposal = proposal = create_proposal(*snapshot, finder, self._report_progress)
        return proposal

    def save_proposal(self, token: str, is_confirmed: bool = False) -> int:
        """Save the proposed lessons, and return their count. Silencing a real event needs `is_confirmed`."""
        proposal = self._proposal
        if proposal is None or proposal.token != token:
            raise NeophobeError(STALE_PROPOSAL)
        if proposal.needs_confirmation and not is_confirmed:
            raise NeophobeError("These lessons would silence an event marked real, which needs confirmation.")

        def replace_model(_: Model) -> Model:
            self._refresh()
            if self._version != proposal.version:
                raise NeophobeError(STALE_PROPOSAL)
            return proposal.model

        # If the process dies between the two writes, `find_lesson` still matches lessons to decisions.
        with self._edit_decisions() as stored:
            update_model_file(self._model_path, replace_model)
            changes = {
                event: replace(decision, lesson=lesson.taught_at)
                for event, lesson in proposal.lessons.items()
                if (decision := self._find_decision(event))
            }
            self._store_changes(stored, changes)
        self._proposal, self._history = None, []
        return len(proposal.lessons)

    def remove_lesson(self, taught_at: str) -> None:
        """Remove a lesson from the model. Its decision remains, and does not become pending again."""
        with self._edit_decisions() as stored:
            finder = store.create_finder(self._files)
            update_model_file(self._model_path, lambda model: remove_lesson(model, taught_at, finder))
            changes = {
                event: replace(decision, lesson=taught_at)
                for event, decision in self._event_decisions.items()
                if decision and self._lesson_ids.get(decision) == taught_at != decision.lesson
            }
            self._store_changes(stored, changes)

    def _serialize_decision(self, event: ReviewEvent, decision: Decision) -> dict[str, Any]:
        is_still_raised = self._is_still_raised(event, decision)
        return {
            "verdict": decision.verdict,
            "name": decision.name,
            "region": asdict(decision.aim) if decision.aim and not is_still_raised else None,
            "lesson": self._lesson_ids.get(decision),
            "stillRaised": is_still_raised,
            "taught": decision in self._lesson_ids,
            "pending": self._is_pending(decision),
            "removed": decision.lesson is not None and decision not in self._lesson_ids,
        }

    def _report_progress(self, task: str, fraction: float) -> None:
        self.progress = f"{task}: {fraction:.0%}"

    def _find_decision(self, event: ReviewEvent) -> Decision | None:
        return self._index.find_for_event(event.interval, event.stored.peak)

    def _is_still_raised(self, event: ReviewEvent, decision: Decision) -> bool:
        """Return whether `event` was raised after its harmless lesson, so it may be another object."""
        taught_at = self._lesson_ids.get(decision)
        return decision.verdict == HARMLESS and taught_at is not None and event.is_newer_than(taught_at)

    def _is_pending(self, decision: Decision) -> bool:
        is_new = decision.lesson is None and decision not in self._lesson_ids
        return is_new and is_teachable(decision, self._model)

    @contextmanager
    def _edit_decisions(self) -> Iterator[dict[str, Decision]]:
        with self._lock, store.edit_decisions(self.decisions_path) as stored:
            self._refresh()
            yield stored
        store.register_decision_files(self._model_path, [self.decisions_path])

    def _store_changes(
        self, stored: dict[str, Decision], changes: Mapping[ReviewEvent, Decision]
    ) -> list[_Edit]:
        """Store each change on its event's interval, and return the undo entry if there is a change.

        Other events keep their inherited decisions.
        """
        replaced = {old for event in changes for old in self._index.find_overlapping(event.interval)}
        inherited = {event: d for event, d in self._event_decisions.items() if d and d in replaced}
        now = datetime.now(timezone.utc)
        if last := self._index.last_decided_at:  # the system clock can be set back
            now = max(now, datetime.fromisoformat(last) + timedelta(microseconds=1))
        decided_at, previous = now.isoformat(timespec="microseconds"), {}
        for event, decision in {**inherited, **changes}.items():
            fields = {name: getattr(decision, name) for name in ("verdict", "name", "lesson", "alone", "aim")}
            previous[event.key] = stored.get(event.key)
            stored[event.key] = replace(event.interval, **fields, decided_at=decided_at)
        return [_Edit(next(iter(changes)).key, previous, decided_at)] if changes else []

    def _refresh(self) -> None:
        """Reload what `check`, `teach` or another review has changed."""
        model_version = get_file_version(self._model_path)
        if model_version is None or model_version != self._model_version:
            self._model_version, self._model = model_version, load(self._model_path)
        self.results.refresh()
        self._files = sorted({self.decisions_path.resolve(), *store.find_decision_files(self._model_path)})
        version = model_version, self.results.version, [get_file_version(file) for file in self._files]
        if version == self._version:
            return
        self._index: DecisionIndex = store.load_decision_index(self._files)
        self._event_decisions = {event: self._find_decision(event) for event in self.results.events.values()}
        claimed_ids = {decision.lesson for decision in self._index.list_decisions()}
        self._lesson_ids: dict[Decision, str] = {
            decision: lesson.taught_at
            for event, decision in self._event_decisions.items()
            if decision and (lesson := find_lesson(event, decision, self._model, claimed_ids))
        }
        self._version = version
