from contextlib import ExitStack
from dataclasses import replace

import pytest
from joints import (
    EFFORT,
    VOLTS,
    get_joint_model,
    run_command,
    save_joint_model,
    start_command,
    wait_until,
    write_joint,
)

import neophobe
from neophobe import NeophobeError
from neophobe.demo.runs import Segment, write_run
from neophobe.persistence.schema import CalibratedDetector

FAULTS = [(3, 4, EFFORT, 1.0), (8, 9, VOLTS, 0.5)]


def get_taught_detectors(model):
    return [model.detectors[index].detector.name for index in model.lessons[-1].parts]


def test_normal_lesson_silences_its_fault_only(tmp_path):
    table, model = write_joint(tmp_path / "run.csv", faults=FAULTS), save_joint_model(tmp_path)
    before = neophobe.load(model).check(table)
    assert [round(event.start) for event in before.events] == [3, 8]
    assert run_command("teach", model, table, "--from", 2.5, "--to", 5.5, "--normal").exit_code == 0
    taught = neophobe.load(model)
    assert [round(event.start) for event in taught.check(table).events] == [8]
    assert [(item.recording, item.start, item.end, item.verdict) for item in taught.lessons] == [
        ("run", 2.5, 5.5, "normal")
    ]
    assert "Removed run, 2.50 to 5.50 s" in run_command("teach", model, "--undo").stdout
    assert neophobe.load(model).check(table).scores.equals(before.scores)


def test_hazard_lesson_detects_and_names_missed_fault(tmp_path):
    first, second = (write_joint(tmp_path / f"{seed}.csv", seed, [(4, 8, VOLTS, 0.03)]) for seed in (8, 9))
    insensitive = get_joint_model().with_budget("1e-60")
    assert insensitive.check(second).normal
    taught = insensitive.teach(first, hazard="sagging", start=4.5, end=8)
    events = taught.check(second).events
    assert events and all(
        4 < item.start < 9 and item.explanation.facts["hazard"] == "sagging" for item in events
    )


def test_hazard_lesson_goes_only_to_responsive_detector(robot_model, bad_run):
    camera_taught = robot_model.teach(bad_run, hazard="crate", start=1.1, end=1.9)
    assert get_taught_detectors(camera_taught) == ["hazard"]
    signals_taught = camera_taught.teach(bad_run, hazard="grinding", start=3.1, end=3.9)
    assert get_taught_detectors(signals_taught) == ["signals"]
    names = {
        (event.detector, event.explanation.facts.get("hazard"))
        for event in signals_taught.check(bad_run).events
    }
    assert {("hazard", "crate"), ("signals", "grinding")} <= names
    assert not robot_model.lessons


def test_unremarkable_hazard_requires_explicit_detector(robot_model, good_runs):
    with pytest.raises(NeophobeError, match="--detector"):
        robot_model.teach(good_runs[0], hazard="glass", start=1, end=2)
    assert get_taught_detectors(
        robot_model.teach(good_runs[0], hazard="glass", start=1, end=2, detector="hazard")
    ) == ["hazard"]


@pytest.mark.extended
def test_place_lesson_is_added_and_undone(good_runs, tmp_path):
    model = neophobe.learn(places={"rock": good_runs[:2]}, ignore=["/joint_states"], end=2)
    write_run(new := tmp_path / "new.mcap", [Segment(0, 1.5, "brick")], 5)
    taught = model.teach(new, place="hall")
    assert sorted(get_taught_detectors(taught)) == ["hazard", "place"]
    result = taught.check(new)
    assert set(result.scores.filter(detector="place")["detail"]) == {"hall"}
    assert all(event.detector != "place" for event in result.events)
    assert any(event.detector == "place" for event in taught.undo().check(new).events)


@pytest.mark.parametrize(
    ("lesson", "message"),
    [
        ({}, "one of --normal"),
        ({"normal": True, "hazard": "x"}, "one of --normal"),
        ({"hazard": " Normal "}, "needs a name"),
        ({"hazard": ""}, "needs a name"),
        ({"place": "hall"}, "none of the model's detectors"),
        ({"normal": True, "detector": "health"}, "Health events cannot be taught"),
        ({"normal": True, "start": 99}, "nothing to teach"),
        ({"normal": True, "start": 5, "end": 4}, "before --to"),
    ],
)
def test_invalid_lesson_is_rejected(tmp_path, lesson, message):
    with pytest.raises(NeophobeError, match=message):
        get_joint_model().teach(write_joint(tmp_path / "run.csv"), **lesson)


def test_undo_without_lessons_raises():
    with pytest.raises(NeophobeError, match="no lesson"):
        get_joint_model().undo()


def test_method_without_lessons_is_named(tmp_path):
    class Fixed:
        kind, name, stream, takes = "fixed", "signals", "signals", ()

    model = replace(
        get_joint_model(),
        detectors=(CalibratedDetector(Fixed(), get_joint_model().detectors[0].calibration),),
    )
    with pytest.raises(NeophobeError, match="fixed takes no lessons"):
        model.teach(write_joint(tmp_path / "run.csv"), normal=True)


def test_concurrent_lessons_are_all_kept(tmp_path):
    table, model = write_joint(tmp_path / "run.csv", faults=FAULTS, seconds=200), save_joint_model(tmp_path)
    with ExitStack() as stack:
        started = [
            stack.enter_context(start_command("teach", model, table, "--from", n, "--normal"))
            for n in range(3)
        ]
        assert [process.wait(200) for process in started] == [0, 0, 0]
    assert sorted(lesson.start for lesson in neophobe.load(model).lessons) == [0, 1, 2]


def test_kill_during_save_leaves_intact_model_and_no_lock(robot_model, bad_run, tmp_path):
    robot_model.save(model := tmp_path / "robot.neophobe")
    arguments = ("teach", model, bad_run, "--from", 3, "--to", 4, "--normal", "--detector", "signals")
    with start_command(*arguments) as process:
        wait_until(lambda: list(tmp_path.glob(".*.partial")) or process.poll() is not None)
        process.kill()
    kept = len(neophobe.load(model).lessons)
    assert kept in (0, 1)
    assert run_command(*arguments).exit_code == 0
    assert len(neophobe.load(model).lessons) == kept + 1
