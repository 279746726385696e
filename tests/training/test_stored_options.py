"""A model stores its options, and checking and relearning use them unless others are given."""

import json

import numpy as np
import polars as pl
import pytest
from fixtures import scenarios
from joints import run_command
from synthetic import CHANNELS, render_scene, simulate_motion, write_images

import neophobe
from neophobe import NeophobeError, ReadOptions


def simulate_table(seed, time_column="time", time_scale=1.0):
    times, values = simulate_motion(seed)
    return pl.DataFrame({time_column: times * time_scale, **dict(zip(CHANNELS, values.T, strict=True))})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, table_options in (("good", ()), ("ticks", ("ticks", 1000))):
        (tmp_path / directory).mkdir()
        for seed in range(3):
            simulate_table(seed, *table_options).write_csv(tmp_path / directory / f"run{seed}.csv")


def learn_model(*arguments, output="old.neophobe"):
    run_command("learn", *arguments, "-o", output)
    return neophobe.load(output)


def relearn_model(*arguments):
    return learn_model("old.neophobe", *arguments, output="new.neophobe")


def test_relearning_keeps_selection_and_budget_unless_overridden():
    old = learn_model("good", "--ignore", "v*", "--false-alarms", "2/day")
    new = relearn_model("good")
    assert (new.channels, new.false_alarms_per_hour) == (("position", "effort"), old.false_alarms_per_hour)
    new = relearn_model("good", "--ignore", "volts", "--false-alarms", "3/h")
    assert (new.channels, new.false_alarms_per_hour) == (CHANNELS[:3], 3)
    assert relearn_model("good", "--ignore", "").channels == CHANNELS
    assert learn_model("good").channels == CHANNELS  # the model that is replaced contributes no options


def test_inherited_ignore_may_match_nothing_and_stays_stored():
    old = neophobe.learn("good", ignore="volts")
    runs = [simulate_table(seed).drop("volts") for seed in range(3)]
    assert list(neophobe.learn(runs, defaults_from=old).options.ignore) == ["volts"]
    with pytest.raises(NeophobeError, match="matches nothing"):
        neophobe.learn(runs, ignore="volts", defaults_from=old)


def test_relearning_keeps_remap_and_condition():
    runs = [simulate_table(seed).with_columns(mode=(pl.col("time") < 6).cast(int)) for seed in range(3)]
    old = neophobe.learn(runs, when="mode=1", remap={"effort": "torque"})
    new = neophobe.learn(runs, defaults_from=old)
    assert "torque" in new.channels and new.origin.recordings == old.origin.recordings
    assert neophobe.learn(runs, when="", defaults_from=old).origin.when is None


def test_relearning_keeps_method_and_mask(tmp_path):
    images = write_images(tmp_path / "images", [render_scene(0, step, 16) for step in range(12)])
    mask = np.zeros((16, 16), bool)
    mask[:4] = True
    neophobe.learn(images, method="red", masks={"": mask}).save("old.neophobe")
    new = relearn_model(images)
    assert [entry.detector.kind for entry in new.detectors] == ["red"]
    assert new.options.masks[""].mean() == 0.25
    assert not relearn_model(images, "--mask", "").options.masks


def test_every_command_reads_with_stored_time_options(tmp_path):
    model = learn_model("ticks", "--time-column", "ticks", "--time-unit", "ms")
    assert "--time-column ticks, --time-unit ms" in run_command("inspect", "old.neophobe").stdout
    simulate_table(9, "ticks", 1000).write_csv("today.csv")
    assert model.check("today.csv").duration == pytest.approx(11.98)
    assert run_command("check", "old.neophobe", "today.csv", "-o", "out").exit_code == 0
    assert json.loads((tmp_path / "out/today/events.json").read_text())["duration"] == pytest.approx(11.98)
    assert run_command("watch", "old.neophobe", "today.csv", "--speed", 1000, "--no-drops").exit_code == 0
    run_command("teach", "old.neophobe", "today.csv", "--from", 2, "--to", 4, "--normal")
    new = relearn_model("ticks")
    assert new.origin.recordings == model.origin.recordings and len(new.lessons) == 1


def test_stored_time_options_yield_to_given_ones_and_to_other_tables():
    model = learn_model("ticks", "--time-column", "ticks", "--time-unit", "ms")
    microseconds = simulate_table(9, "ticks", 1e6)
    results = [
        model.check(microseconds, reading=ReadOptions(time_unit="us")),
        model.check(simulate_table(9, "other"), reading=ReadOptions(time_column="other")),
        model.check(simulate_table(9)),
        model.check(simulate_motion(9)[1], reading=ReadOptions(rate=50)),
    ]
    assert [result.duration for result in results] == pytest.approx([11.98] * 4)
    with pytest.raises(NeophobeError, match="no column 'ticks'"):
        model.check(simulate_table(9), reading=ReadOptions(time_column="ticks"))


def test_stored_split_applies_only_to_tables_with_that_column(tmp_path):
    trials = [simulate_table(seed).with_columns(trial=seed) for seed in range(3)]
    pl.concat(trials).write_csv("trials.csv")
    model = learn_model("trials.csv", "--split-by", "trial")
    run_command("check", "old.neophobe", "trials.csv", "good/run0.csv", "-o", "out", "--no-report")
    assert len(list(tmp_path.glob("out/*/events.json"))) == 4
    trials[0].write_csv("single.csv")
    assert all(model.check(data).normal for data in ("single.csv", trials[0], simulate_table(0)))


def test_missing_message_directory_is_skipped(tmp_path):
    stored = ReadOptions(message_paths=(tmp_path / "good", tmp_path / "absent")).to_defaults()
    assert ReadOptions().with_defaults(stored).message_paths == (tmp_path / "good",)


def test_format_2_model_gets_its_selection_and_method():
    names = "arm", "motor", "vae-loss"
    arm, motor, vae = (neophobe.load(scenarios.get_model_path(name, scenarios.FORMAT2)) for name in names)
    assert (arm.options.streams, arm.options.ignore, arm.options.methods) == ([*arm.channels], [], [])
    assert (motor.options.streams, motor.options.ignore) == ([], ["/unlearned"])
    assert vae.options.methods == ["vae"]


@pytest.mark.parametrize("shape", [(8,), (8, 8, 1), (2, 8, 8, 3)])
def test_mask_of_another_shape_is_rejected(shape):
    with pytest.raises(NeophobeError, match=r"must have the shape \(height, width\)"):
        neophobe.learn(simulate_table(0), masks={"": np.zeros(shape, bool)})
