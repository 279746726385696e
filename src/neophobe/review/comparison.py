"""`eval OLD NEW`: decides whether a new model is safe to deploy, from real events and normal time."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from neophobe.alarms.calibration import compute_poisson_upper_bound
from neophobe.alarms.events import Event
from neophobe.detectors.protocol import EPISODE_ROLE, Progress
from neophobe.engine.batch import CheckOptions, Result, check_recording
from neophobe.errors import NeophobeError
from neophobe.evaluation.findings import EvaluationReport, Table
from neophobe.evaluation.ground_truth import find_unmatched_labels, read_ground_truth
from neophobe.model import Model
from neophobe.recordings.labels import NORMAL, UNSURE
from neophobe.recordings.opening import compute_content_id
from neophobe.results.directory import DECISIONS_FILE, iter_results, read_summary
from neophobe.review import store
from neophobe.review.decisions import HARMLESS, MIN_DURATION_S, REAL, UNDECIDED, Decision
from neophobe.review.effects import RAISED, RENAMED, SILENCED, AlarmChange, AlarmSummary
from neophobe.review.events import ReviewEvent
from neophobe.streams.intervals import Interval, clip_intervals, merge_intervals, subtract_intervals
from neophobe.support.formatting import format_count, format_duration, format_list
from neophobe.training.provenance import RecordingFinder, serialize_options
from neophobe.training.teaching import format_title

FAULT_MARGIN_S = 2.0  # around a fault, which is not normal time: another model's alarm may last longer
MAX_ADDED_ALARM_FRACTION = 0.01  # of the normal time


@dataclass
class _TestRecording:
    """One recording, read with one set of options, and what is known of it."""

    template: Decision  # holds its identity and options
    decisions: list[Decision] = field(default_factory=list)
    normal: list[Interval] = field(default_factory=list)
    undecided: list[Interval] = field(default_factory=list)


@dataclass
class _FalseAlarms:
    """One model's alarms in normal time. The fields are keys of figures.json."""

    count: int = 0
    seconds: float = 0.0

    def add(self, result: Result, normal: Sequence[Interval], good_episodes: Sequence[Interval]) -> None:
        """Add the alarms within `normal`. A rejected episode among `good_episodes` is one false alarm."""
        self.count += sum(any(map(_is_episode_event, result.events_in(episode))) for episode in good_episodes)
        events = [event for event in result.events if not _is_episode_event(event)]
        for alarm in merge_intervals((event.start, event.end or event.start) for event in events):
            if parts := clip_intervals(normal, *alarm):
                self.count += 1
                self.seconds += sum(end - start for start, end in parts)


@dataclass
class _Comparison:
    changes: list[AlarmChange] = field(default_factory=list)
    normal_s: float = 0.0
    budgeted_count: float = 0.0  # false alarms that the old model's budget allows
    old: _FalseAlarms = field(default_factory=_FalseAlarms)
    new: _FalseAlarms = field(default_factory=_FalseAlarms)
    failures: list[str] = field(default_factory=list)  # a message for each recording that was not tried
    untried_decision_count: int = 0
    training_names: list[str] = field(default_factory=list)  # recordings that the new model learned from


def compare_models(
    paths: Sequence[Path],
    models: Sequence[Model],
    inputs: Sequence[Path],
    labels: Path | None,
    options: CheckOptions,
    progress: Progress,
) -> EvaluationReport:
    """Compare an old and a new model. The new one is safe if the figure "reasons" is empty.

    `inputs` are results of `check`, and recordings. Without results, all reviews of the models are used.
    """
    warnings: list[str] = []
    results = [path for path in (*inputs, labels) if path and _is_result(path)]
    files = [*map(store.locate_decisions_file, results)] or store.find_decision_files(*paths)
    search_paths = [path for path in inputs if path not in results]
    comparison = _Comparison()
    if labels and labels not in results:
        recordings = _load_labels(models, search_paths, labels, options, warnings.append, comparison.failures)
    else:
        recordings = _load_reviews(files)
    if not recordings:
        raise NeophobeError("There are no decisions. Give reviewed results, or recordings and --labels.")
    finder = store.create_finder(files, search_paths)
    for index, recording in enumerate(recordings):
        progress("Checking with both models", index / len(recordings))
        try:
            _compare_recording(recording, models, finder, options, comparison)
        except NeophobeError as error:
            comparison.failures.append(f"Not tried: {recording.template.recording}. {error}")
            comparison.untried_decision_count += len(recording.decisions)
    return _create_report(comparison, models, [*warnings, *comparison.failures])


def _is_result(path: Path) -> bool:
    if path.is_file():
        return path.name == DECISIONS_FILE
    return store.locate_decisions_file(path).is_file() or bool(read_summary(path) or any(iter_results(path)))


def _load_reviews(files: Sequence[Path]) -> list[_TestRecording]:
    """Return the recordings with a decision in `files`, or a result beside them."""
    recordings: dict[object, _TestRecording] = {}

    def get_recording(template: Decision) -> _TestRecording:
        scope = template.restore_options(CheckOptions()).scope
        key = template.source, json.dumps(asdict(scope))
        return recordings.setdefault(key, _TestRecording(template))

    index = store.load_decision_index(files)
    for result in store.iter_adjacent_results(files):
        summary, recording = result.summary, get_recording(result.interval)
        recording.normal += [(segment.start, segment.end) for segment in summary.stretches]
        for position, event in enumerate(summary.events):
            decision = index.find_for_event(ReviewEvent(result, position).interval, event.peak)
            if not decision or decision.verdict != HARMLESS:
                episodes = [(s.start, s.end) for s in summary.stretches if s.start <= event.peak <= s.end]
                is_episode = event.detector == EPISODE_ROLE.name
                recording.undecided += [(event.start, event.end), *(episodes if is_episode else ())]
    for decision in index.list_decisions():
        recording = get_recording(decision)
        recording.decisions.append(decision)
        recording.normal += [(decision.start, decision.end)] if decision.verdict == HARMLESS else []
    return list(recordings.values())


def _load_labels(
    models: Sequence[Model],
    paths: Sequence[Path],
    labels: Path,
    options: CheckOptions,
    warn: Callable[[str], None],
    failures: list[str],
) -> list[_TestRecording]:
    """Return the labels as decisions with an empty `detector`, which apply to the whole model."""
    places = {place for model in models for entry in model.detectors for place in entry.detector.known_places}
    truth = read_ground_truth(labels, paths, places, warn, options.reading)
    missing = dict.fromkeys(row.recording for row in find_unmatched_labels(labels, truth))
    failures += [f"Not tried: {name}. It has labels, but is not among the recordings." for name in missing]
    recordings = []
    for path, rows in truth.items():
        template = Decision(
            path.stem, 0, 0, "", "", UNDECIDED, content=compute_content_id(path), path=str(path)
        )
        recordings.append(recording := _TestRecording(replace(template, options=serialize_options(options))))
        for row in rows:
            decision = replace(recording.template, recording=row.recording, start=row.start, end=row.end)
            if row.label == UNSURE:
                recording.undecided.append((row.start, row.end))
            elif row.label == NORMAL:
                recording.normal.append((row.start, row.end))
                recording.decisions.append(replace(decision, verdict=HARMLESS))
            else:
                recording.decisions.append(replace(decision, verdict=REAL, name=row.label))
    return [recording for recording in recordings if recording.decisions]


def _compare_recording(
    recording: _TestRecording,
    models: Sequence[Model],
    finder: RecordingFinder,
    options: CheckOptions,
    comparison: _Comparison,
) -> None:
    """Check `recording` with both models, and add the outcome to `comparison`."""
    options = recording.template.restore_options(options)
    if (path := recording.template.find_recording(finder)) is None:
        raise NeophobeError("It was moved, changed or deleted. Add its directory to the command.")
    old, new = (check_recording(model, path, options) for model in models)
    comparison.changes += [
        AlarmChange(decision, *(_summarize_alarms(result, decision) for result in (old, new)))
        for decision in recording.decisions
    ]
    faults = [*recording.undecided, *((d.start, d.end) for d in recording.decisions if d.verdict == REAL)]
    excluded = [(start - FAULT_MARGIN_S, end + FAULT_MARGIN_S) for start, end in faults]
    normal = subtract_intervals(recording.normal, excluded)
    normal = [part for segment in old.stretches for part in clip_intervals(normal, *segment)]
    normal_s = sum(end - start for start, end in normal)
    good_episodes = [
        segment
        for segment in old.stretches
        if clip_intervals(normal, *segment) and not clip_intervals(excluded, *segment)
    ]
    comparison.normal_s += normal_s
    comparison.budgeted_count += models[0].false_alarms_per_hour * normal_s / 3600
    comparison.budgeted_count += (models[0].false_reject_rate or 0.0) * len(good_episodes)
    comparison.old.add(old, normal, good_episodes)
    comparison.new.add(new, normal, good_episodes)
    if new.fingerprint in models[1].origin.fingerprints:
        comparison.training_names.append(new.name)


def _is_episode_event(event: Event) -> bool:
    return bool(event.role and event.role.scores_episodes)


def _summarize_alarms(result: Result, decision: Decision) -> AlarmSummary:
    """Return the alarms in the interval of `decision`. An episode event applies to its whole episode."""
    events = [
        replace(event, start=episode[0], end=episode[1] + MIN_DURATION_S)
        if _is_episode_event(event)
        else event
        for episode in result.stretches
        for event in result.events_in(episode)
        if decision.detector or decision.verdict == REAL or not _is_episode_event(event)
    ]
    return AlarmSummary.from_events(events, decision)


def _find_reasons(comparison: _Comparison) -> list[str]:
    """Return a sentence for each reason not to deploy the new model."""
    old, new, normal_s = comparison.old, comparison.new, comparison.normal_s
    real = [change for change in comparison.changes if change.decision.verdict == REAL]
    reasons = []
    if missed_count := sum(change.silences_real for change in real):
        detected = format_count(sum(change.before.events > 0 for change in real), "real event")
        reasons.append(f"It misses {missed_count} of the {detected} that the old model detects.")
    if new.seconds - old.seconds > MAX_ADDED_ALARM_FRACTION * normal_s:
        old_fraction, new_fraction = old.seconds / normal_s, new.seconds / normal_s
        reasons.append(f"It is in alarm for {new_fraction:.1%} of normal time, against {old_fraction:.1%}.")
    if new.count > compute_poisson_upper_bound(max(old.count, comparison.budgeted_count)):
        reasons.append(
            f"It raises {new.count} false alarms in {format_duration(normal_s)}, against {old.count}."
        )
    if comparison.failures:
        reasons.append(f"{format_count(len(comparison.failures), 'recording')} could not be tried.")
    elif not real and not normal_s:
        reasons.append("There is neither a real event nor normal time to test it on.")
    return reasons


def _list_caveats(comparison: _Comparison, old: Model, new: Model) -> list[str]:
    """Return warnings about what the comparison cannot show."""
    caveats = []
    if not any(change.decision.verdict == REAL for change in comparison.changes):
        caveats.append("No real event was tested, so a loss of sensitivity would go unnoticed.")
    if not comparison.normal_s:
        caveats.append("No normal time was tested, so new false alarms would go unnoticed.")
    if names := comparison.training_names:
        caveats.append(
            f"The new model learned from {format_list(names, 3)}, which understates its false alarms."
        )
    old_names, new_names = ([*map(format_title, model.detectors), *model.channels] for model in (old, new))
    if lost_names := [name for name in old_names if name not in new_names]:
        caveats.append(f"The new model lacks these detectors or channels: {format_list(lost_names)}.")
    return caveats


def _create_report(
    comparison: _Comparison, models: Sequence[Model], warnings: Sequence[str]
) -> EvaluationReport:
    changes, normal_s = comparison.changes, comparison.normal_s
    gains, losses = ([change for change in changes if _score_change(change) == sign] for sign in (1, -1))
    reasons = _find_reasons(comparison)
    real_count = sum(change.decision.verdict == REAL and change.before.events > 0 for change in changes)
    decision_keys = "recording", "detector", "stream", "verdict", "name", "start"
    figures = {
        "safe": not reasons,
        "reasons": reasons,
        "summary": (
            f"Tested on {format_count(real_count, 'real event')} that the old model detects, and "
            f"{format_duration(normal_s)} of normal time with "
            f"{format_count(comparison.new.count, 'false alarm')}, against {comparison.old.count}."
        ),
        "gained": len(gains),
        "lost": len(losses),
        "not_tried": comparison.untried_decision_count,
        "normal_time": {"seconds": normal_s, "old": asdict(comparison.old), "new": asdict(comparison.new)},
        "events": [
            {
                **{key: getattr(change.decision, key) for key in decision_keys},
                "old": asdict(change.before),
                "new": asdict(change.after),
                "outcome": ("same", "gained", "lost")[_score_change(change)],
            }
            for change in changes
        ],
    }
    normal_rows = [
        [name, str(alarms.count), format_duration(alarms.seconds), f"{alarms.seconds / normal_s:.1%}"]
        for name, alarms in (("old", comparison.old), ("new", comparison.new))
        if normal_s
    ]
    tables = [
        _create_change_table("Lost", losses),
        _create_change_table("Gained", gains),
        _create_totals_table(changes, len(gains), len(losses)),
        Table(
            f"Normal time ({format_duration(normal_s)})",
            ["model", "false alarms", "in alarm", "fraction"],
            normal_rows,
        ),
    ]
    warnings = [*warnings, *_list_caveats(comparison, *models)]
    return EvaluationReport(figures, [table for table in tables if table.rows], warnings=warnings)


def _score_change(change: AlarmChange) -> int:
    """Return 1 for a gain, -1 for a loss, and 0 for neither."""
    decision, before, after = change.decision, change.before, change.after
    if decision.verdict == HARMLESS and not decision.detector:  # a normal interval can have many alarms
        added_count = after.events - before.events
        if added_count and change.kind not in (SILENCED, RAISED):
            return -1 if added_count > 0 else 1
    if change.kind in (SILENCED, RAISED):
        return 1 if (change.kind == RAISED) == (decision.verdict == REAL) else -1
    if change.kind == RENAMED and decision.name:
        return (after.name == decision.name) - (before.name == decision.name)
    return 0


def _create_change_table(title: str, changes: Sequence[AlarmChange]) -> Table:
    rows = []
    for change in sorted(changes, key=lambda change: change.decision.verdict != REAL):
        cells = [
            f"{format_count(alarm.events, 'alarm')}, {alarm.seconds:.1f} s"
            + (f", '{alarm.name}'" if alarm.name else "")
            if alarm.events
            else "no alarm"
            for alarm in (change.before, change.after)
        ]
        rows.append([str(change.decision), change.decision.label, *cells])
    return Table(title, ["event", "decided", "old", "new"], rows)


def _create_totals_table(changes: Sequence[AlarmChange], gains: int, losses: int) -> Table:
    rows = []
    for verdict in (REAL, HARMLESS):
        matching = [change for change in changes if change.decision.verdict == verdict]
        raised = (
            sum(change.before.events > 0 for change in matching),
            sum(change.after.events > 0 for change in matching),
        )
        rows.append([verdict, str(len(matching)), *map(str, raised)])
    note = f"The new model gains {gains} and loses {losses}."
    return Table("Reviewed events", ["decided", "events", "raised by old", "raised by new"], rows, note)
