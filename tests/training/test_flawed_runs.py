"""Flaws in the training runs must neither mask faults nor cause false alarms."""

import numpy as np
import polars as pl
import pytest
from detectors.signals.arm import CHANNELS
from detectors.signals.arm import simulate_arm as simulate_values
from recordings.factories import write_mcap

import neophobe
from neophobe.live.queues import SignalQueue
from neophobe.live.replay import ReplayOptions
from neophobe.live.sources import open_source
from neophobe.live.watcher import Watcher, WatchOptions


def simulate_arm(seed, seconds=16.0, rate=50.0, **more):
    times, values = simulate_values(seed, seconds, rate, pace=1)
    return pl.DataFrame({"time": times, **dict(zip(CHANNELS, values.T, strict=True))}).with_columns(**more)


def add_offset(run, channel, by, start=8, end=11):
    return run.with_columns(pl.col(channel) + by * pl.col("time").is_between(start, end))


def get_event_starts(model, run):
    return [round(event.start) for event in model.check(run).events]


def make_noise(seed, deviation, rows=800):
    return pl.Series(np.random.default_rng(seed).normal(0, deviation, rows))


@pytest.mark.parametrize(
    ("count", "bad", "factor", "offset"),
    [(5, [1], 1000, 0), (5, [3], 1, 3), (4, [0], 0.001, 0), (10, [2], 57.3, 0)],
)
def test_wrong_unit_or_persistent_fault_is_named_and_excluded(count, bad, factor, offset):
    runs = [simulate_arm(seed) for seed in range(count)]
    for index in bad:
        runs[index] = runs[index].with_columns(pl.col("elbow/effort") * factor + offset)
    model = neophobe.learn(runs)
    (warning,) = [item for item in model.origin.warnings if "Outliers" in item]
    assert [
        name for name, _ in model.origin.recordings if f"of {name}," in f"{warning}".replace(".", ",")
    ] == [model.origin.recordings[index][0] for index in bad]
    assert get_event_starts(model, add_offset(simulate_arm(50), "elbow/effort", 2)) == [8]
    assert get_event_starts(model, simulate_arm(51)) == []


def test_excluded_outliers_count_in_false_alarm_bound():
    runs = [simulate_arm(seed) for seed in range(6)]
    model = neophobe.learn([add_offset(runs[0], "base/effort", 5), *runs[1:]])
    (entry,) = model.detectors
    highest_level = entry.calibration.levels[-1]
    assert (entry.calibration.event_counts[-1], entry.calibration.count_events(highest_level)) == (
        0,
        1,
    )


def test_gap_does_not_count_as_duration():
    runs = [simulate_arm(seed) for seed in range(4)]
    model = neophobe.learn([add_offset(runs[0], "time", 5 * 3600, 8, 99), *runs[1:]])
    assert sum(seconds for _, seconds in model.origin.recordings) == pytest.approx(64, abs=0.5)
    assert 3600 * model.detectors[0].calibration.hours == pytest.approx(64, abs=1)


@pytest.mark.parametrize("code", [65535, -9999, 1e308])
def test_recurring_error_code_does_not_mask_a_fault_or_its_own_persistence(code):
    def simulate_error_codes(seed):
        sent = pl.Series(np.random.default_rng(seed).random(800) < 0.03)
        return simulate_arm(seed).with_columns(pl.when(~sent).then("elbow/effort").otherwise(float(code)))

    model = neophobe.learn([simulate_error_codes(seed) for seed in range(5)])
    baseline = get_event_starts(model, simulate_error_codes(50))
    assert len(baseline) <= 2  # codes are scored as values, so a rare pattern of its 24 is an event
    starts = get_event_starts(model, add_offset(simulate_error_codes(50), "elbow/effort", 3))
    assert set(starts) - set(baseline) == {8}
    lasting = simulate_arm(50).with_columns(
        pl.when(pl.col("time") < 8).then("elbow/effort").otherwise(float(code))
    )
    assert get_event_starts(model, lasting)[0] == 8


def test_extreme_value_does_not_mask_constant_channel():
    runs = [simulate_arm(seed, range=2.0) for seed in range(4)]
    runs[1][100, "range"] = 1e308
    assert get_event_starts(neophobe.learn(runs), add_offset(simulate_arm(50, range=2.0), "range", 50)) == [8]


def test_rare_task_in_every_run_and_standstill_are_learned():
    def simulate_shift(seed):
        run, works = simulate_arm(seed, 400, 10), pl.col("time") % 200 < 10
        standing = {name: 1 + make_noise(seed + 99 * n, 0.01, 4000) for n, name in enumerate(CHANNELS)}
        return run.with_columns(
            pl.when(works).then(name).otherwise(still) for name, still in standing.items()
        )

    model = neophobe.learn([simulate_shift(seed) for seed in range(8)])
    assert not [warning for warning in model.origin.warnings if "Outliers" in warning]
    assert get_event_starts(model, simulate_shift(20)) == []
    assert {204, 100} <= set(
        get_event_starts(
            model,
            add_offset(
                add_offset(simulate_shift(21), "base/effort", 5, 204, 208), "base/effort", 5, 100, 104
            ),
        )
    )


@pytest.mark.parametrize("name", ["battery/voltage", "adc3"])
def test_battery_offset_is_normal_but_collapse_and_depletion_are_not(name):
    def simulate_battery(seed, volts):
        return simulate_arm(
            seed, **{name: (volts - 0.001 * pl.col("time") + make_noise(seed, 0.02)).round(2)}
        )

    model = neophobe.learn([simulate_battery(seed, 26 + seed / 5) for seed in range(5)])
    assert [get_event_starts(model, simulate_battery(50, volts)) for volts in (23.6, 28, 14)] == [[], [], [0]]
    assert get_event_starts(model, add_offset(simulate_battery(50, 26), name, -1.5))[0] == 8
    blamed = (
        model.check(add_offset(simulate_battery(50, 26), name, -25, end=99))
        .events[0]
        .explanation.facts["channels"][0]
    )
    assert (blamed["name"], round(blamed["observed"]), round(blamed["expected"])) == (name, 1, 26)


def test_one_quantization_step_is_normal_and_large_jump_is_not():
    model = neophobe.learn([simulate_arm(seed, t4=31.5) for seed in range(4)])
    assert [
        get_event_starts(model, add_offset(simulate_arm(50, t4=31.5), "t4", by)) for by in (0.25, -0.5, 20)
    ] == [
        [],
        [],
        [8],
    ]


def test_low_start_temperature_is_normal_and_very_high_is_not():
    model = neophobe.learn([simulate_arm(seed, motor_temp=30.0 + seed) for seed in range(4)])
    assert [
        get_event_starts(model, simulate_arm(50, motor_temp=degrees)) for degrees in (15.0, 48.0, 90.0)
    ] == [
        [],
        [],
        [0],
    ]


def test_missing_samples_and_rate_change_neither_raise_nor_mask_events():
    model, random = neophobe.learn([simulate_arm(seed) for seed in range(5)]), np.random.default_rng(0)
    holes = [pl.when(pl.Series(random.random(800) > 0.02)).then(name) for name in CHANNELS]
    for run in (
        simulate_arm(50, rate=44),
        simulate_arm(51).filter(random.random(800) > 0.15),
        simulate_arm(52).with_columns(holes),
    ):
        assert (
            get_event_starts(model, run),
            get_event_starts(model, add_offset(run, "elbow/effort", 2)),
        ) == ([], [8])


@pytest.mark.parametrize(("flawed", "verdict"), [(1, "incomplete"), (5, "normal")])
def test_short_gap_is_covered_only_if_recurring(flawed, verdict):
    def insert_gap(run):
        return run.filter(~pl.col("time").is_between(8, 8.45))

    model = neophobe.learn(
        [insert_gap(simulate_arm(seed)) if seed < flawed else simulate_arm(seed) for seed in range(5)]
    )
    assert model.check(insert_gap(simulate_arm(50))).verdict == verdict


@pytest.mark.parametrize("by", [2, 20])
def test_event_peak_lies_within_fault(by):
    model = neophobe.learn([simulate_arm(seed) for seed in range(4)])
    for seed in range(50, 54):
        result = model.check(add_offset(simulate_arm(seed), "elbow/effort", by, end=9))
        (event,) = result.events
        first = event.explanation.facts["channels"][0]
        assert 8 <= event.peak <= 9 and first["name"] == "elbow/effort"
        assert first["observed"] - first["expected"] == pytest.approx(by, rel=0.5)
        assert event.score == pytest.approx(result.scores["score"].max(), rel=1e-3)


def write_bag(path, run, topic="/joint_states", delays=(0, 0, 0)):
    """Write `run` as an MCAP file with one publisher per joint."""
    rows = []
    for joint, delay in zip(("base", "elbow", "wrist"), delays, strict=True):
        for row in run.iter_rows(named=True):
            parts = {entry: [row[f"{joint}/{entry}"]] for entry in ("position", "velocity", "effort")}
            rows.append(
                (topic, "sensor_msgs/msg/JointState", row["time"] + delay, {"name": [joint], **parts})
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_mcap(path, sorted(rows, key=lambda row: row[2]))
    return path


def test_scores_are_independent_of_publisher_phase(tmp_path):
    model = neophobe.learn(
        [write_bag(tmp_path / f"{n}.mcap", simulate_arm(n, 12), delays=(0, 1e-4, 2e-4)) for n in range(4)]
    )
    for delays in (2e-4, 1e-4, 0), (0, 0, 0), (0.003, 0, 0.001):
        assert (
            get_event_starts(model, write_bag(tmp_path / "today.mcap", simulate_arm(9, 12), delays=delays))
            == []
        )
    assert get_event_starts(
        model,
        write_bag(tmp_path / "bad.mcap", add_offset(simulate_arm(9, 12), "base/effort", 2), delays=delays),
    ) == [8]


def test_one_model_serves_several_namespaces(tmp_path):
    def write_robot_bag(number, run):
        return write_bag(tmp_path / f"amr{number}" / "run.mcap", run, f"/amr{number}/joint_states")

    good = [write_robot_bag(number, simulate_arm(number, 12)) for number in range(4)]
    (model := neophobe.learn(good)).save(tmp_path / "model")
    assert list(model.schema.signals) == ["/joint_states"]
    assert [name for name, _ in model.origin.recordings][:2] == ["amr0/run.mcap", "amr1/run.mcap"]
    faulty = write_robot_bag(7, add_offset(simulate_arm(7, 12), "base/effort", 3))
    assert get_event_starts(model, faulty) == [8] and not model.check(faulty).warnings
    watcher = Watcher(tmp_path / "model", WatchOptions())
    updates = watcher.run(open_source(str(faulty), watcher, ReplayOptions(speed=1000, no_drops=True)))
    assert [round(item.start) for item in updates if getattr(item, "end", None)] == [8]

    alone = neophobe.learn(good[0]).check(faulty)
    assert 8 in [round(event.start) for event in alone.events] and "/amr7 with /amr0" in alone.warnings[0]


def test_replay_scores_simultaneous_publishers_together(tmp_path, monkeypatch):
    def put_and_wait(queue, *chunks, put=SignalQueue.put):
        put(queue, *chunks)
        queue.wait_until_idle(10)  # as if the scoring thread always ran first

    good = [write_bag(tmp_path / f"{seed}.mcap", simulate_arm(seed, 12)) for seed in range(4)]
    neophobe.learn(good).save(tmp_path / "model")
    monkeypatch.setattr(SignalQueue, "put", put_and_wait)
    watcher, path = (
        Watcher(tmp_path / "model", WatchOptions()),
        write_bag(tmp_path / "run.mcap", simulate_arm(7, 4)),
    )
    verdicts = []
    watcher.observers.append(verdicts.append)
    list(watcher.run(open_source(str(path), watcher, ReplayOptions(speed=1000, no_drops=True))))
    assert sum(len(verdict.block.times) for verdict in verdicts if verdict.block) == 200


def test_learn_applies_remap():
    other = simulate_arm(3).rename({"base/effort": "torque"})
    model = neophobe.learn(
        [simulate_arm(0), simulate_arm(1), other, other * 1.001], remap={"torque": "base/effort"}
    )
    assert sorted(model.channels) == sorted(CHANNELS)


def test_disconnected_recordings_are_rejected_with_groups():
    pump = pl.DataFrame({"time": np.arange(800) / 50, "flow": make_noise(0, 1)})
    with pytest.raises(neophobe.NeophobeError, match=r"2 groups .*base/effort.*\(flow\)"):
        neophobe.learn([simulate_arm(0), simulate_arm(1), pump])


def test_duplicates_count_once_and_training_run_is_recognized(tmp_path):
    model = neophobe.learn([simulate_arm(0)] * 6 + [simulate_arm(1), simulate_arm(2)])
    assert len(model.origin.recordings) == 3 and "Copies" in model.origin.warnings[-1]
    simulate_arm(1).write_csv(tmp_path / "renamed.csv")
    assert "learned from this run" in model.check(tmp_path / "renamed.csv").warnings[0]
    assert not model.check(add_offset(simulate_arm(1), "base/effort", 0.01)).warnings
