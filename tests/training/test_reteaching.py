"""Listing and removing lessons, and that a removed lesson never returns."""

import shutil

import pytest
from joints import EFFORT, VOLTS, get_joint_model, run_command, save_joint_model, write_joint

import neophobe
from neophobe import NeophobeError


@pytest.fixture
def table(tmp_path):
    return write_joint(tmp_path / "logs/run.csv", faults=[(3, 4, EFFORT, 1.0), (8, 9, VOLTS, 0.5)])


def teach_normal(model, table, start):
    run_command("teach", model, table, "--from", start, "--to", start + 3, "--normal")


def list_lesson_starts(model):
    return [lesson.start for lesson in neophobe.load(model).lessons]


def test_removing_first_lesson_equals_never_teaching_it(tmp_path, table):
    model = save_joint_model(tmp_path)
    assert "0 lessons" in run_command("teach", model, "--list").stdout
    teach_normal(model, table, 2.5)
    teach_normal(model, table, 7.5)
    rows = [line.split() for line in run_command("teach", model, "--list").stdout.splitlines()[-2:]]
    assert [(row[0], row[-3]) for row in rows] == [("1", "2.5"), ("2", "7.5")]
    expected = get_joint_model().teach(table, normal=True, start=7.5, end=10.5).check(table).scores
    assert neophobe.load(model).without_lesson(1).check(table).scores.equals(expected)
    assert "Removed run, 2.50 to 5.50 s" in run_command("teach", model, "--remove", 1).stdout
    assert neophobe.load(model).check(table).scores.equals(expected)


@pytest.mark.parametrize("number", [0, -1, 2])
def test_unknown_lesson_number_is_rejected(table, number):
    with pytest.raises(NeophobeError, match=f"no lesson {number}: the model has 1 lesson"):
        get_joint_model().teach(table, normal=True).without_lesson(number)


def test_removal_fails_without_recording_of_dependent_lesson(tmp_path, table):
    model = save_joint_model(tmp_path)
    teach_normal(model, table, 2.5)
    teach_normal(model, table, 7.5)
    table.rename(moved := tmp_path / "renamed.csv")
    with pytest.raises(NeophobeError, match="--lessons-in"):
        run_command("teach", model, "--remove", 1)
    assert list_lesson_starts(model) == [2.5, 7.5]
    run_command("teach", model, "--remove", 1, "--lessons-in", moved)
    assert list_lesson_starts(model) == [7.5]


def test_removal_needs_no_recording_of_lesson_to_another_detector(robot_model, bad_run, tmp_path):
    copy = shutil.copy(bad_run, tmp_path)
    model = robot_model.teach(bad_run, normal=True, start=3, end=4, detector="signals")
    model = model.teach(copy, normal=True, start=1.1, end=1.3, detector="hazard")
    (tmp_path / bad_run.name).unlink()
    result = model.without_lesson(1)
    assert result.lessons == model.lessons[1:] and result.detectors[0] is model.detectors[0]
    assert len(result.detectors[1].detector.lessons) == 0


@pytest.mark.parametrize("removed_from", ["old", "new"])
def test_relearning_does_not_restore_removed_lesson(tmp_path, table, removed_from):
    runs = [write_joint(tmp_path / f"good/{seed}.csv", seed) for seed in range(3)]
    models = {"old": save_joint_model(tmp_path), "new": tmp_path / "new.neophobe"}
    teach_normal(models["old"], table, 2.5)
    relearn = "learn", models["old"], *runs, "-o", models["new"]
    run_command(*relearn)
    teach_normal(models["new"], table, 7.5)
    run_command("teach", models[removed_from], "--remove", 1)
    for _ in range(2):
        run_command(*relearn)
        assert list_lesson_starts(models["new"]) == [7.5]


def test_with_lessons_of_does_not_restore_removed_lesson(table):
    taught = get_joint_model().teach(table, normal=True, start=2.5, end=5.5)
    assert not taught.undo().with_lessons_of(taught).lessons
    assert not get_joint_model().with_lessons_of(taught.undo()).with_lessons_of(taught).lessons
