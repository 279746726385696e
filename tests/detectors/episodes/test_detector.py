"""Episode verdicts through the Python API and the commands, on a simulated task."""

import json
import re

import numpy as np
import polars as pl
import pytest
from episode_task import FAILURES, simulate_episode, write_episodes
from joints import run_command
from synthetic import simulate_motion, write_table

import neophobe
from neophobe.demo.runs import TYPES, Segment, write_run


@pytest.fixture(scope="module")
def model():
    return neophobe.learn([simulate_episode(seed) for seed in range(50)])


def get_episode_events(model, recording, **options):
    return [event for event in model.check(recording, **options).events if event.detector == "episode"]


def count_rejected(model, episodes):
    return (model.check_episodes(episodes)["score"] >= 1).sum()


def test_false_reject_rate_follows_the_budget(model):
    episodes = [simulate_episode(seed) for seed in range(100, 140)]
    assert count_rejected(model, episodes) <= 3
    assert 6 <= count_rejected(model.with_budget("40%"), episodes) <= 26
    assert model.with_budget("40%").false_alarms_per_hour == model.false_alarms_per_hour


@pytest.mark.parametrize("failure", FAILURES)
def test_failed_episode_is_rejected_with_a_plot(model, failure):
    result = model.check(simulate_episode(200, failure))
    (event,) = [event for event in result.events if event.detector == "episode"]
    times, bands = event.explanation.history
    assert event.explanation.facts["channels"][0]["name"] in bands.channels and len(times) == len(bands.low)
    assert result.scores.filter(detector="episode").row(-1, named=True)["detail"] == "rejected"


@pytest.mark.parametrize(
    ("failure", "cause", "deadline_s"), [("stalled", "progress", 6), (None, "duration", 11)]
)
def test_stalled_or_overlong_episode_raises_an_event_while_it_runs(model, failure, cause, deadline_s):
    monitor = model.monitor()
    monitor.start_episode()
    rows = simulate_episode(200, failure, hold_s=20).rows()
    events = (event for time, *values in rows for event in monitor.signals(values, time).events)
    event = next(event for event in events if event.detector == "episode")
    assert event.start < deadline_s and event.explanation.facts["cause"] == cause


def test_explanation_gives_the_channel_and_its_values(model):
    episode = simulate_episode(200)
    episode[70, "lift/effort"] = 3.0
    (event,) = get_episode_events(model, episode)
    assert re.search(
        r"lift/effort: its (maximum is 3|largest jump is 1\.\d+), against", event.explanation.text
    )


def test_explanation_of_an_extreme_sample_gives_the_good_episodes_value(model):
    episode = simulate_episode(200)
    episode[50, "lift/effort"] = 1e30
    (event,) = get_episode_events(model, episode)
    assert 1.5 < float(re.search(r"against (\S+) in the most", event.explanation.text)[1]) < 2.2


def test_monitor_gives_the_scores_of_check_between_episode_boundaries(model, tmp_path):
    model.save(tmp_path / "model")
    monitor, start = neophobe.load(tmp_path / "model").monitor(), 0.0
    for failure in (None, "aborted", None):
        episode = simulate_episode(101, failure)
        assert not monitor.start_episode().alarms["episode"]
        for time, *values in episode.rows():
            monitor.signals(values, start + time)
        verdict, start = monitor.end_episode(), start + time + 0.04
        expected = model.check(episode).scores.filter(detector="episode")["score"][-1]
        assert verdict.scores["episode"] == pytest.approx(expected, rel=1e-4)
        assert verdict.alarms["episode"] == bool(failure)


def test_monitor_scores_no_episode_until_one_starts(model):
    monitor = model.monitor()
    for time, *values in simulate_episode(101, hold_s=10).rows():
        verdict = monitor.signals(values, time)
    assert "episode" not in verdict.scores and not verdict.to_fail_safe().alarms["episode"]


def test_partial_check_says_that_it_gives_no_verdict(model):
    result = model.check(simulate_episode(101), start=1, end=3)
    assert not result.events and any("No episode verdict" in warning for warning in result.warnings)


def test_slices_of_continuous_operation_are_not_episodes(tmp_path):
    times, values = simulate_motion(0, seconds=140)
    for index, rows in enumerate(np.array_split(np.arange(len(times)), 27)):
        write_table(tmp_path / f"slice{index}.csv", times[rows], values[rows])
    assert not neophobe.learn(tmp_path).episode_detector
    with pytest.raises(neophobe.NeophobeError, match="no episode detector"):
        neophobe.learn(tmp_path / "slice0.csv").with_budget("2%")


def test_options_decide_and_learn_reports_too_few_episodes(tmp_path):
    write_episodes(tmp_path / "good", range(20))
    arguments = "learn", tmp_path / "good", "-o", tmp_path / "model"
    assert "Holding 2% takes 49 episodes" in " ".join(run_command(*arguments).output.split())
    output = run_command(*arguments, "--no-episodes").output
    assert "Stored options: --no-episodes" in output and "Each episode" not in output
    assert neophobe.load(tmp_path / "model").episode_detector is None
    with pytest.raises(neophobe.NeophobeError, match="at least 5"):
        neophobe.learn([simulate_episode(seed) for seed in range(3)], episodes=True)


def test_failures_in_the_training_data_are_left_out():
    failures = [simulate_episode(90 + seed, name) for seed, name in enumerate(["stalled", *FAILURES])]
    model = neophobe.learn([*(simulate_episode(seed) for seed in range(30)), *failures])
    assert get_episode_events(model, simulate_episode(200, "stalled"))
    assert any("not learned as good" in warning for warning in model.origin.warnings)


def test_cumulative_channel_may_start_outside_its_learned_range():
    def simulate_with_odometer(seed, distance):
        return simulate_episode(seed).with_columns(odometer=distance + pl.col("time") / pl.col("time").max())

    model = neophobe.learn([simulate_with_odometer(seed, 2 * seed) for seed in range(30)])
    assert count_rejected(model, [simulate_with_odometer(seed, 5000) for seed in range(100, 110)]) <= 2


def test_channel_whose_first_sample_is_late_does_not_reject_good_episodes():
    def simulate_with_slow_channel(seed):
        has_sample = pl.int_range(pl.len()) % 12 == 11  # 2 Hz, from 0.44 s
        return simulate_episode(seed).with_columns(pl.when(has_sample).then("lift/position"))

    model = neophobe.learn([simulate_with_slow_channel(seed) for seed in range(50)], episodes=True)
    assert count_rejected(model, [simulate_with_slow_channel(seed) for seed in range(100, 120)]) <= 2


def test_when_splits_a_recording_into_episodes():
    def join_episodes(episodes):
        parts = [part for e in episodes for part in (e.with_columns(busy=1), e.tail(9).with_columns(busy=0))]
        return pl.concat(parts).with_columns(time=pl.int_range(pl.len()) / 25)

    model = neophobe.learn(join_episodes(map(simulate_episode, range(30))), when="busy=1")
    table = model.check_episodes(join_episodes([simulate_episode(101), simulate_episode(102, "aborted")]))
    assert (table["score"] >= 1).to_list() == [False, True] and table["verdict"][1] == "events"


def test_taught_faults_are_named_only_where_they_match(model, tmp_path):
    write_episodes(tmp_path / "heavy", (60, 61), load=0.15)
    taught = model.teach(tmp_path / "heavy", hazard="heavy").teach(
        simulate_episode(62, "aborted"), hazard="cut"
    )
    episodes = [
        simulate_episode(70, load=0.15),
        simulate_episode(71, "aborted"),
        simulate_episode(72, "idle"),
    ]
    table = taught.check_episodes(episodes)
    assert table["hazard"].to_list() == ["heavy", "cut", None] and table["score"].min() >= 1
    assert "as in the taught run6" in table["why"][0]
    assert taught.undo().undo().undo().check_episodes(episodes).equals(model.check_episodes(episodes))


def test_taught_fault_that_equals_a_good_episode_is_reported(model, caplog):
    model.teach(simulate_episode(3), normal=True).teach(simulate_episode(3), hazard="invisible")
    assert "still raises no alarm" in caplog.text


def test_normal_lesson_accepts_a_rejected_episode(model):
    episode = simulate_episode(200, "reversed", hold_s=8)
    (event,) = get_episode_events(model, episode)
    taught = model.teach(episode, normal=True, detector="episode", start=event.start, end=event.end)
    assert not get_episode_events(taught, episode)
    assert get_episode_events(taught, simulate_episode(201, "stalled"))


def test_eval_agrees_with_check_and_the_report_plots_the_episode(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    paths = write_episodes(tmp_path / "runs", (101, 102)) + write_episodes(
        tmp_path / "runs", (103,), failure="aborted"
    )
    (tmp_path / "labels.csv").write_text(
        "recording,start,end,label\nrun101,0,9,normal\nrun102,0,9,normal\nrun103,0,9,aborted\n"
    )
    assert run_command("eval", "model", "runs", "--labels", "labels.csv", "-o", "figures").exit_code == 0
    entries = {
        entry["detector"]: entry
        for entry in json.loads((tmp_path / "figures/figures.json").read_text())["episodes"]
    }
    assert (entries["episode"]["faulty_rejected"], entries["episode"]["good"]) == (1, 2)
    assert entries["any"]["good_rejected"] == sum(not model.check(path).normal for path in paths[:2])
    assert run_command("check", "model", paths[2], "-o", "results").exit_code == 1
    assert 'class="band"' in (tmp_path / "results/run103/report.html").read_text()


@pytest.mark.extended
def test_camera_rejects_an_episode_with_an_object_in_view(tmp_path):
    camera = next(topic for topic, kind in TYPES.items() if "Image" in kind)
    for seed in range(8):
        write_run(tmp_path / f"good/{seed}.mcap", [Segment(0, 0.6, "rock")], seed, [camera])
    write_run(tmp_path / "bad.mcap", [Segment(0, 0.6, "rock"), Segment(0.2, 0.6, "obstacle")], 9, [camera])
    (event,) = get_episode_events(neophobe.learn(tmp_path / "good", episodes=True), tmp_path / "bad.mcap")
    assert list(event.explanation.pictures) == ["frame", "end of a good episode"]
