import json
import random
import shutil
from dataclasses import replace
from hashlib import sha256

import pytest
from joints import EFFORT, run_command, write_joint
from review_setup import check_and_review, create_review, get_event_at, list_decision_labels, save_all_lessons

from neophobe import NeophobeError
from neophobe.recordings.labels import read_labels
from neophobe.review.decisions import Decision, DecisionIndex
from neophobe.review.reviewer import Reviewer

ALL_LABELS = [(2, "harmless"), (7, "harmless"), (12, "real: jam")]


def make_decision(start, end, verdict="", at=0, **fields):
    return Decision(
        "run", start, end, "signals", "signals", verdict, content="c", decided_at=f"{at:04}", **fields
    )


def list_event_verdicts(reviewer):
    index = reviewer.get_state()["decisions"]
    events = reviewer.results.events.items()
    return sorted((round(event.stored.start), index.get(key, {}).get("verdict")) for key, event in events)


@pytest.mark.parametrize(
    ("start", "end", "peak", "verdict"),
    [
        (10.1, 12.3, 11, "harmless"),  # slightly later
        (10, 12, 8, "harmless"),  # its impact came well before the alarm
        (11.8, 12.0, 11.9, "harmless"),  # the remainder after a lesson
        (12.1, 12.3, 12.2, None),  # adjacent
        (10, 18, 11, None),  # mostly new
        (10, 13.5, 13, None),  # the peak is outside the decision
        (10, 21, 11, "real"),  # merged with a real event
        (19, 25, 24, "real"),
        (20.9, 25, 24, None),
    ],
)
def test_event_inherits_decision_by_overlap(start, end, peak, verdict):
    index = DecisionIndex([make_decision(10, 12, "harmless", 2), make_decision(20, 21, "real", 1)])
    assert getattr(index.find_for_event(make_decision(start, end), peak), "verdict", None) == verdict


def test_decision_is_not_inherited_across_recordings_detectors_or_rates():
    index, event = DecisionIndex([make_decision(1, 2, "real")]), make_decision(1, 2)
    for other in ({"content": "d"}, {"detector": "hazard"}, {"options": {"reading": {"fps": 5}}}):
        assert index.find_for_event(replace(event, **other), 1.5) is None
    assert index.find_for_event(replace(event, recording="renamed", options={"reading": {"fps": 10}}), 1.5)


def test_latest_decision_wins_despite_time_jitter():
    generator = random.Random(0)
    for _ in range(100):
        decisions, last = [], {}
        for at in range(20):
            offset, verdict = 10 * generator.randrange(4), generator.choice(["harmless", "real", ""])
            decisions.append(
                make_decision(
                    offset + generator.uniform(0, 0.4), offset + generator.uniform(2, 2.6), verdict, at
                )
            )
            last[offset] = verdict
        generator.shuffle(decisions)
        remaining = [
            (10 * int(item.start // 10), item.verdict) for item in DecisionIndex(decisions).list_decisions()
        ]
        assert remaining == sorted(pair for pair in last.items() if pair[1])


def test_partial_replacement_keeps_remainder_of_long_interval():
    remaining = DecisionIndex(
        [make_decision(0, 20, "real", 1), make_decision(17, 19, "harmless", 2)]
    ).list_decisions()
    assert [(item.start, item.end, item.verdict) for item in remaining] == [
        (0, 17, "real"),
        (17, 19, "harmless"),
    ]


def test_decisions_survive_new_threshold_move_and_other_directory(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at7="harmless", at12="jam")
    keys, moved = set(reviewer.results.events), table.rename(tmp_path / "monday.csv")
    moved.chmod(0o444)
    check_and_review(model, moved, tmp_path / "out", "--false-alarms", "1e-10")
    assert list_event_verdicts(reviewer) == [(2, "harmless"), (7, "harmless"), (12, "real")]
    assert set(reviewer.results.events) != keys

    later = check_and_review(model, moved, tmp_path / "later")
    assert list_decision_labels(later) == ALL_LABELS
    later.set_verdict([get_event_at(later, 7)], "real")
    later.set_verdict([get_event_at(later, 2)], None)
    assert list_decision_labels(reviewer) == list_decision_labels(later) == [(7, "real"), (12, "real: jam")]


def test_different_recording_with_same_name_inherits_nothing(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless")
    write_joint(table, faults=[(2, 3, EFFORT, 1.0)], seconds=16)
    check_and_review(model, table, tmp_path / "out")
    assert list_event_verdicts(reviewer) == [(2, None)]
    (tmp_path / "labels.csv").write_bytes(reviewer.serialize_labels())
    matching = [item for item in read_labels(tmp_path / "labels.csv") if item.recording == "run"]
    assert [item.label for item in matching] == ["normal", "unsure", "normal"]


def test_group_decision_preserves_single_event_decisions(tmp_path):
    _, _, reviewer = create_review(tmp_path, at2="crash")
    group = [get_event_at(reviewer, second) for second in (2, 7, 12)]
    assert reviewer.set_verdict(group, "real") == 0
    assert reviewer.set_verdict(group, "harmless") == 1
    assert list_decision_labels(reviewer) == [(2, "real: crash"), (7, "harmless"), (12, "harmless")]


def test_exported_labels_cover_time_between_events(tmp_path):
    model, table, _ = create_review(tmp_path, at2="harmless", at12="jam")
    labels = tmp_path / "labels.csv"
    assert run_command("review", model, tmp_path / "out", "--export", labels).exit_code == 0
    rows = read_labels(labels)
    assert [item.label for item in rows] == ["normal"] * 3 + ["unsure", "normal", "jam", "normal"]
    assert [item.end for item in rows[:-1]] == [item.start for item in rows[1:]]
    run_command("eval", model, table, "--labels", labels, "-o", tmp_path / "figures")
    metrics = json.loads((tmp_path / "figures/figures.json").read_text())["detectors"][-1]
    assert metrics["false_alarms"] == 1 and metrics["normal_share_in_alarm"] < 0.3


@pytest.mark.parametrize("change", ["new model", "chmod", "move"])
def test_decisions_of_first_release_are_migrated(tmp_path, change):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at7="harmless", at12="jam")
    summary, old = reviewer.results.recordings[0].summary, {}
    for item in reviewer.list_decisions():
        identity = [summary.path, summary.stamp.recording, item.detector, item.stream, item.start, item.end]
        fields = ("recording", "start", "end", "detector", "stream", "verdict", "name", "lesson")
        old[sha256(json.dumps(identity).encode()).hexdigest()[:20]] = {f: getattr(item, f) for f in fields}
    if change == "new model":
        save_all_lessons(reviewer)
    elif change == "chmod":
        table.chmod(0o444)
    else:
        table = shutil.move(table, tmp_path)
    reviewer.decisions_path.write_text(json.dumps(old))
    check_and_review(model, table, tmp_path / "out", "--again").register()
    assert list_decision_labels(Reviewer(model, tmp_path / "out")) == ALL_LABELS
    assert {item["content"] for item in json.loads(reviewer.decisions_path.read_text()).values()} == {
        summary.stamp.content
    }


def test_undo_restores_previous_decision_unless_another_review_changed_it(tmp_path):
    model, _, reviewer = create_review(tmp_path, at2="jam")
    reviewer.set_verdict([get_event_at(reviewer, 2)], "harmless")
    reviewer.undo_edit(token := reviewer.get_state()["undoToken"])
    assert list_decision_labels(reviewer) == [(2, "real: jam")]
    with pytest.raises(NeophobeError, match="nothing was undone"):
        reviewer.undo_edit(token)
    other = Reviewer(model, tmp_path / "out")
    other.set_verdict([get_event_at(other, 2)], "real", "crash")
    with pytest.raises(NeophobeError, match="cannot be undone"):
        reviewer.undo_edit(reviewer.get_state()["undoToken"])
    assert list_decision_labels(reviewer) == [(2, "real: crash")]
