"""`eval OLD NEW` as a deployment gate."""

import json
import shutil
from dataclasses import replace

import pytest
from episode_task import write_episodes
from joints import VOLTS, get_joint_model, run_command, save_joint_model, write_joint
from review_setup import create_review

import neophobe
from neophobe.review.comparison import _Comparison, _FalseAlarms, _find_reasons


def save_scaled_model(directory, factor):
    """Save the joint model with its threshold multiplied by `factor`."""
    model = get_joint_model()
    (entry,) = model.detectors
    calibration = replace(entry.calibration, fixed_threshold=factor * model.compute_threshold(entry))
    replace(model, detectors=(replace(entry, calibration=calibration),)).save(directory / "new.neophobe")
    return directory / "new.neophobe"


def run_gate(directory, *arguments):
    result = run_command("eval", *arguments, "-o", directory / "figures")
    figures = json.loads((directory / "figures/figures.json").read_text())
    assert result.exit_code == (0 if figures["safe"] else 1)
    assert ("NOT safe to deploy" in " ".join(result.stdout.split())) != figures["safe"]
    return figures


@pytest.fixture(params=["registry", "results", "labels"])
def review(request, tmp_path):
    """The old model, and the arguments that select its reviewed data."""
    model, table, reviewer = create_review(tmp_path, at2="real", at7="real", at12="real")
    (labels := tmp_path / "labels.csv").write_bytes(reviewer.serialize_labels())
    return model, {"registry": [], "results": [tmp_path / "out"], "labels": [table, "--labels", labels]}[
        request.param
    ]


def test_equal_model_is_safe(tmp_path, review):
    model, inputs = review
    figures = run_gate(tmp_path, model, shutil.copy(model, tmp_path / "new.neophobe"), *inputs)
    assert figures["safe"] and "3 real events" in figures["summary"]


def test_model_that_misses_real_events_is_unsafe(tmp_path, review):
    model, inputs = review
    (reason,) = run_gate(tmp_path, model, save_scaled_model(tmp_path, 1e9), *inputs)["reasons"]
    assert "misses 3 of the 3 real events" in reason


def test_model_in_alarm_during_unreviewed_normal_time_is_unsafe(tmp_path):
    model, _, _ = create_review(tmp_path, at2="real")
    run_command("check", model, write_joint(tmp_path / "logs/quiet.csv", 8), "-o", tmp_path / "out")
    figures = run_gate(tmp_path, model, save_scaled_model(tmp_path, 0.1))
    assert (figures["gained"], figures["lost"]) == (0, 0)
    assert "of normal time, against 0.0%" in figures["reasons"][0]
    assert figures["normal_time"]["seconds"] > 11


def test_missing_recording_is_unsafe_until_its_directory_is_given(tmp_path):
    model, table, _ = create_review(tmp_path, at2="real")
    run_command("check", model, write_joint(tmp_path / "logs/quiet.csv", 8), "-o", tmp_path / "out")
    table.rename(moved := tmp_path / "renamed.csv")
    figures = run_gate(tmp_path, model, model)
    assert figures["reasons"] == ["1 recording could not be tried."] and figures["not_tried"] == 1
    assert run_gate(tmp_path, model, model, moved)["safe"]


def test_labels_of_missing_recording_are_unsafe(tmp_path):
    model, table = save_joint_model(tmp_path), write_joint(tmp_path / "logs/run.csv")
    (labels := tmp_path / "labels.csv").write_text(
        "recording,start,end,label\nrun,0,9,normal\ngone,1,2,jam\n"
    )
    assert not run_gate(tmp_path, model, model, table, "--labels", labels)["safe"]


def test_undecided_events_are_not_normal_time_and_limits_are_named(tmp_path):
    model = save_joint_model(tmp_path)
    table = write_joint(tmp_path / "logs/run.csv", faults=[(5, 6, VOLTS, 1.0)])
    run_command("check", model, table, "-o", tmp_path / "out", "--no-report")
    neophobe.learn([table, write_joint(tmp_path / "other.csv", 1)], ignore="volts").save(
        tmp_path / "new.neophobe"
    )
    figures = run_gate(tmp_path, model, tmp_path / "new.neophobe", tmp_path / "out")
    assert figures["normal_time"]["old"]["count"] == 0 and 3 < figures["normal_time"]["seconds"] < 8
    warnings = " ".join(figures["warnings"])
    assert "No real event was tested" in warnings and "channels: volts" in warnings


@pytest.mark.parametrize(("new_count", "budget", "is_safe"), [(7, 1, True), (12, 1, False), (12, 10, True)])
def test_short_false_alarms_are_compared_with_old_count_and_budget(new_count, budget, is_safe):
    comparison = _Comparison(
        normal_s=36_000,
        budgeted_count=budget,
        old=_FalseAlarms(3, 3.0),
        new=_FalseAlarms(new_count, new_count),
    )
    assert (not _find_reasons(comparison)) == is_safe


def test_episode_verdicts_count_as_detections_and_false_alarms(tmp_path):
    old, new = tmp_path / "old.neophobe", tmp_path / "new.neophobe"
    runs = write_episodes(tmp_path / "good", range(12))
    neophobe.learn(runs, false_alarms="5%").with_budget("1e-30").save(old)
    write_episodes(tmp_path / "test/normal", range(20, 28))
    write_episodes(tmp_path / "test/aborted", [30], failure="aborted")
    run_command("learn", old, *runs, "-o", new)
    assert neophobe.load(new).false_reject_rate == 0.05
    figures = run_gate(tmp_path, old, new, "--labels", tmp_path / "test")
    assert figures["safe"] and "1 real event that" in figures["summary"]
    neophobe.load(old).with_budget("99%").save(new)
    assert "false alarms in" in run_gate(tmp_path, old, new, "--labels", tmp_path / "test")["reasons"][0]
    run_command("learn", old, *runs, "--no-episodes", "-o", new)
    assert "misses 1 of" in run_gate(tmp_path, old, new, "--labels", tmp_path / "test")["reasons"][0]
