import json
import shutil
from dataclasses import replace

import pytest
from joints import get_joint_model, run_command, write_joint
from review_setup import check_and_review, create_review, get_event_at, save_all_lessons

import neophobe
from neophobe import NeophobeError
from neophobe.detectors.protocol import HAZARD_ROLE
from neophobe.review.decisions import LessonRegion
from neophobe.review.events import ReviewEvent


def list_raised_events(model, table):
    events = neophobe.load(model).check(table).events
    return [(round(item.start), item.explanation.facts.get("hazard")) for item in events]


def list_lesson_ids(model):
    return [item.taught_at for item in neophobe.load(model).lessons]


@pytest.fixture
def training_runs(tmp_path):
    return [write_joint(tmp_path / f"good/{seed}.csv", seed, seconds=20) for seed in (1, 2, 3, 4)]


def test_page_lesson_equals_teach_command(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless")
    event = get_event_at(reviewer, 2).stored
    assert save_all_lessons(reviewer) == 1
    expected = get_joint_model().teach(table, normal=True, start=event.start - 1e-6, end=event.end)
    assert neophobe.load(model).check(table).scores.equals(expected.check(table).scores)


def test_trimmed_lesson_uses_its_region(tmp_path):
    _, _, reviewer = create_review(tmp_path, at12="jam")
    reviewer.set_region(get_event_at(reviewer, 12), LessonRegion(12.3, 12.8))
    (lesson,) = reviewer.propose_lessons().lessons.values()
    assert (lesson.start, lesson.end) == pytest.approx((12.3, 12.8))


def test_lesson_that_silences_real_event_is_identified_and_needs_confirmation(tmp_path):
    model, _, reviewer = create_review(tmp_path, at2="harmless", at7="real", at12="harmless")
    proposal = reviewer.propose_lessons()
    assert proposal.harmful == {get_event_at(reviewer, 2)}
    assert [round(item.decision.start) for item in proposal.changes if item.silences_real] == [7]
    with pytest.raises(NeophobeError, match="needs confirmation"):
        reviewer.save_proposal(proposal.token)
    assert not list_lesson_ids(model)
    assert reviewer.save_proposal(proposal.token, is_confirmed=True) == 2


def test_teach_needs_confirmation_after_recording_has_moved(tmp_path):
    model, table, _ = create_review(tmp_path, at7="real")
    (table.parent / "archive").mkdir()
    other = write_joint(tmp_path / "other.csv", 5, [(2, 5, 3, 1.0)])
    shutil.move(table, table.parent / "archive")
    arguments = "teach", model, other, "--from", 2, "--to", 7, "--normal"
    assert "(real): " in run_command(*arguments, "--dry-run").stdout
    with pytest.raises(NeophobeError, match="--yes"):
        run_command(*arguments)
    assert not list_lesson_ids(model)
    assert run_command(*arguments, "--yes").exit_code == 0
    assert len(list_lesson_ids(model)) == 1
    shutil.rmtree(table.parent)
    assert "Not tried: run, 7." in run_command(*arguments).output


def test_lesson_is_not_duplicated_or_repeated_after_removal(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at12="jam")
    run_command("teach", model, table, "--from", 1.5, "--to", 5, "--normal")
    assert save_all_lessons(reviewer) == 1
    run_command("teach", model, "--undo")
    reviewer.remove_lesson(list_lesson_ids(model)[0])
    assert not reviewer.propose_lessons().lessons


def test_removing_earlier_lesson_keeps_later_one(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at12="jam")
    save_all_lessons(reviewer)
    first, second = list_lesson_ids(model)
    reviewer.remove_lesson(first)
    assert list_lesson_ids(model) == [second]
    assert list_raised_events(model, table) == [(2, None), (7, None), (12, "jam")]
    with pytest.raises(NeophobeError, match="no longer has"):
        reviewer.remove_lesson(first)


def test_learn_replays_lessons_of_input_or_output_model(tmp_path, training_runs):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at12="jam")
    save_all_lessons(reviewer)
    before, new = list_lesson_ids(model), tmp_path / "elsewhere/new.neophobe"
    assert "Carried over 2 lessons" in run_command("learn", *training_runs, "-o", model).stdout
    assert run_command("learn", model, *training_runs, "-o", new).exit_code == 0
    assert list_lesson_ids(model) == list_lesson_ids(new) == before
    assert (12, "jam") in list_raised_events(new, table) and (2, None) not in list_raised_events(new, table)
    later = check_and_review(new, table, tmp_path / "later").get_state()["decisions"].values()
    assert later and all(item["taught"] for item in later)
    assert [
        item.taught_at for item in get_joint_model().with_lessons_of(neophobe.load(new)).lessons
    ] == before


@pytest.mark.parametrize("known_by", ["content", "name"])
def test_learn_fails_instead_of_losing_a_lesson(tmp_path, training_runs, known_by):
    table, model = write_joint(tmp_path / "logs/run.csv", faults=[(2, 3, 3, 1.0)]), tmp_path / "m.neophobe"
    taught = get_joint_model().teach(table, hazard="surge", start=2, end=3)
    if known_by == "name":  # as in format 1
        taught = replace(taught, lessons=(replace(taught.lessons[0], source=None),))
    taught.save(model)
    (archive := tmp_path / "far/away").mkdir(parents=True)
    shutil.move(table, archive)
    write_joint(table)  # a different recording at the same path
    saved = model.read_bytes()
    with pytest.raises(NeophobeError, match=r"(?s)would be lost.*surge.*--lessons-in"):
        run_command("learn", *training_runs, "-o", model)
    assert model.read_bytes() == saved
    run_command("learn", *training_runs, "-o", model, "--lessons-in", tmp_path / "far")
    assert list_raised_events(model, archive / "run.csv") == [(2, "surge")]
    shutil.rmtree(archive)
    assert (
        "Dropped the lesson run"
        in run_command("learn", *training_runs, "-o", model, "--drop-lessons", "lost").output
    )
    assert not list_lesson_ids(model)


def test_eval_reports_gains_and_losses_of_second_model(tmp_path):
    model, table, reviewer = create_review(tmp_path, at2="harmless", at7="real", at12="jam")
    old = shutil.copy(model, tmp_path / "old.neophobe")
    reviewer.save_proposal(reviewer.propose_lessons().token, is_confirmed=True)
    (labels := tmp_path / "labels.csv").write_bytes(reviewer.serialize_labels())
    for inputs in ((), (tmp_path / "out",), (table, "--labels", labels)):
        assert (
            "gains 2 and loses 1"
            in run_command("eval", old, model, *inputs, "-o", tmp_path / "figures").stdout
        )
        events = json.loads((tmp_path / "figures/figures.json").read_text())["events"]
        assert [round(item["start"]) for item in events if item["outcome"] == "lost"] == [7]
    assert "gains 1 and loses 2" in run_command("eval", model, old).stdout


def test_format_1_lesson_is_located_through_its_decision(tmp_path, training_runs):
    model, table, reviewer = create_review(tmp_path, at12="jam")
    save_all_lessons(reviewer)
    taught = neophobe.load(model)
    replace(taught, lessons=(replace(taught.lessons[0], source=None),)).save(model)
    (tmp_path / ".neophobe-reviews").unlink()
    run_command("learn", *training_runs, "-o", model)
    assert (12, "jam") in list_raised_events(model, table)


@pytest.mark.parametrize("verdict", ["harmless", "real"])
def test_still_raised_event_keeps_decision_and_can_be_decided_again(tmp_path, verdict):
    model, table, reviewer = create_review(tmp_path, at2="harmless")
    reviewer.set_region(get_event_at(reviewer, 2), LessonRegion(1.0, 1.5))  # it misses the event
    save_all_lessons(reviewer)
    check_and_review(model, table, tmp_path / "out")
    review_event = get_event_at(reviewer, 2)
    assert reviewer.get_state()["decisions"][review_event.key]["stillRaised"]
    assert not reviewer.propose_lessons().lessons
    reviewer.set_verdict([review_event], verdict)
    assert [item.verdict for item in reviewer.list_decisions()] == [verdict]
    assert [round(item.start) for item in reviewer.propose_lessons().lessons.values()] == [2] * (
        verdict == "harmless"
    )


@pytest.mark.parametrize(("box", "has_box"), [([0.4, 0.5, 0.6, 0.9], True), ([0, 0.1, 1, 1], False)])
def test_default_region_has_box_unless_it_spans_the_view(tmp_path, box, has_box):
    event = get_event_at(create_review(tmp_path)[2], 2)
    stored = replace(event.stored, detector="hazard", facts={"box": box})
    result = replace(event.result, summary=replace(event.result.summary, events=[stored]))
    region = ReviewEvent(result, 0, HAZARD_ROLE).default_region
    assert (region.box, region.at) == ((box, stored.peak) if has_box else (None, None))


def test_teach_preview_includes_undecided_events(tmp_path):
    model, table, _ = create_review(tmp_path, at12="real")
    output_text = run_command("teach", model, table, "--from", 1.5, "--to", 4, "--normal", "--dry-run").stdout
    assert "changes 2 of 3 events" in output_text and output_text.count("(undecided)") == 2


def test_results_are_stale_exactly_while_the_model_differs(tmp_path):
    model, table, reviewer = create_review(tmp_path)
    for arguments, expected in (
        (("teach", model, table, "--from", 1.5, "--to", 4, "--normal"), ["run"]),
        (("teach", model, "--undo"), []),
        (("tune", model, "--false-alarms", "5/h"), ["run"]),
    ):
        run_command(*arguments)
        assert reviewer.get_state()["stale"] == expected
