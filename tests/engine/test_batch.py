"""Checks recordings through the Python API."""

import numpy as np
import polars as pl
import pytest
from detectors.vision.synthetic_frames import render_view
from recordings.factories import (
    COMPRESSED,
    JOINT_STATE,
    START_NS,
    encode_image,
    write_db3,
    write_mcap,
    write_ros1,
)

import neophobe
from neophobe.cli.inspect import describe_model
from neophobe.demo import simulation

FIELDS = ("position", "velocity", "effort")


def simulate_joint_states(seconds, seed, friction=(0, 0), topic="/joint_states", start=0):
    times = np.arange(round(seconds * 100)) / 100
    motion = simulation.simulate_motion(
        times, np.random.default_rng(seed), (friction[0] <= times) & (times < friction[1])
    )
    return [
        (
            topic,
            JOINT_STATE,
            start + time,
            {"name": list(simulation.JOINTS), **dict(zip(FIELDS, map(list, row), strict=True))},
        )
        for time, *row in zip(times.tolist(), *motion, strict=True)
    ]


def merge_by_time(*streams):
    return sorted((row for rows in streams for row in rows), key=lambda row: row[2])


def to_table(rows):
    columns = {
        f"{joint}/{field}": [row[3][field][index] for row in rows]
        for index, joint in enumerate(simulation.JOINTS)
        for field in FIELDS
    }
    return pl.DataFrame({"time": [row[2] for row in rows], **columns})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm")
    for seed in range(3):
        write_mcap(directory / f"good{seed}.mcap", simulate_joint_states(10, seed))
    return neophobe.learn(directory)


def test_each_fault_reaches_its_detector_and_saving_preserves_scores(robot_model, robot_model_file, bad_run):
    result = robot_model.check(bad_run)
    assert [(event.detector, round(event.start)) for event in result.events] == [
        ("hazard", 1),
        ("signals", 3),
    ]
    assert neophobe.load(robot_model_file).check(bad_run).scores.equals(result.scores)


def test_five_formats_give_equal_scores(model, tmp_path):
    rows = simulate_joint_states(6, 9, friction=(3, 4))
    write_ros1(tmp_path / "run.bag", rows)
    write_db3(tmp_path / "run.db3", rows)
    write_mcap(tmp_path / "run.mcap", rows)
    to_table(rows).write_csv(tmp_path / "run.csv")
    to_table(rows).write_parquet(tmp_path / "run.parquet")
    first, *others = (
        model.check(tmp_path / f"run.{end}") for end in ("bag", "db3", "mcap", "csv", "parquet")
    )
    assert len(first.events) == 1
    for other in others:
        assert other.scores["score"].to_numpy() == pytest.approx(first.scores["score"].to_numpy(), abs=1e-3)


def test_start_and_end_keep_recording_times(model, tmp_path):
    write_mcap(tmp_path / "run.mcap", simulate_joint_states(10, 9, friction=(1, 2)))
    result = model.check(tmp_path / "run.mcap", start=5, end=8)
    assert (result.normal, result.stretches, result.sample_count) == (True, [(5, 8)], 300)
    with pytest.raises(neophobe.NeophobeError, match="--from"):
        model.check(tmp_path / "run.mcap", start=50)


def test_when_selects_and_scores_each_segment(tmp_path):
    def write_day(name, seed, friction):
        rows = []
        for move in range(3):
            rows += [
                ("/mode", "std_msgs/msg/Int32", 10.0 * move + lag, {"data": mode})
                for lag, mode in ((0, 2), (6, 0))
            ]
            rows += simulate_joint_states(6, seed + move, friction if move == 1 else (0, 0), start=10 * move)
            rows += simulate_joint_states(
                4, 99, (0, 4), start=10 * move + 6
            )  # other work, unlike the check move
        write_mcap(tmp_path / name, merge_by_time(rows))
        return tmp_path / name

    model = neophobe.learn(write_day("good.mcap", 0, (0, 0)), when="/mode=2")
    result = model.check(write_day("today.mcap", 5, (2, 4)), when="/mode=2")
    assert result.stretches == [(0, 6), (10, 16), (20, 26)]
    assert [len(result.events_in(move)) for move in result.stretches] == [0, 1, 0]
    assert "--when /mode=2" in model.check(tmp_path / "good.mcap").warnings[0]


def test_renamed_stream_requires_remap(model, tmp_path):
    write_mcap(tmp_path / "run.mcap", simulate_joint_states(5, 9, topic="/left/joints"))
    with pytest.raises(neophobe.NeophobeError, match=r"/left/joints.*--remap"):
        model.check(tmp_path / "run.mcap")
    assert model.check(tmp_path / "run.mcap", remap={"/left/joints": "/joint_states"}).normal


def test_event_has_clock_and_pose_at_its_start(model, tmp_path):
    poses = [
        ("/pose", "geometry_msgs/msg/PoseStamped", float(t), {"pose": {"position": {"x": 10.0 * t}}})
        for t in range(6)
    ]
    write_mcap(tmp_path / "run.mcap", merge_by_time(simulate_joint_states(6, 9, friction=(3, 5)), poses))
    (event,) = model.check(tmp_path / "run.mcap").events
    facts = event.to_json()
    assert facts["pose"]["/pose/pose/position/x"] == 30.0
    assert facts["clock"] == pytest.approx(START_NS / 1e9 + event.start, abs=1e-3)
    assert facts["utc"].startswith("2023-11-14T22:13:23")


@pytest.mark.extended
def test_each_stream_of_mixed_model_has_own_health(tmp_path):
    def simulate_camera(topic, wall, count, content=encode_image):
        return [
            (topic, COMPRESSED, n / 4, {"format": "png", "data": content(render_view(n, wall))})
            for n in range(count)
        ]

    def simulate_battery(count):
        return [("/battery", "std_msgs/msg/Float64", n / 5, {"data": 24 + np.sin(n)}) for n in range(count)]

    joints, front = simulate_joint_states(6, 0), simulate_camera("/front", "rock", 24)
    write_mcap(
        tmp_path / "good.mcap",
        merge_by_time(joints, simulate_battery(30), front, simulate_camera("/rear", "brick", 24)),
    )
    model = neophobe.learn(tmp_path / "good.mcap")
    assert [(d["detector"], d["stream"]) for d in describe_model(model)["detectors"]] == [
        ("hazard", "/front"), ("hazard", "/rear"), ("signals", "signals"),
    ]  # fmt: skip

    def check_health(*streams):
        write_mcap(tmp_path / "today.mcap", merge_by_time(*streams))
        result = model.check(tmp_path / "today.mcap")
        return {
            (e.stream, e.explanation.facts["symptom"]) for e in result.events if e.detector == "health"
        }, result

    assert check_health(joints, simulate_battery(10), front)[0] == {
        ("/battery", "silent"),
        ("/rear", "absent"),
    }
    faults, result = check_health(
        joints,
        simulate_battery(30),
        front,
        simulate_camera("/rear", "brick", 24, lambda rgb: encode_image(rgb)[:200]),
    )
    assert faults == {("/rear", "absent")}
    assert result.warnings == ["Frames skipped as undecodable: 24."]


def test_teaching_event_interval_silences_event(model, tmp_path):
    write_mcap(tmp_path / "run.mcap", simulate_joint_states(6, 9, friction=(3, 3.5)))
    (event,) = model.check(tmp_path / "run.mcap").events
    taught = model.teach(tmp_path / "run.mcap", normal=True, start=event.start, end=event.end)
    assert taught.check(tmp_path / "run.mcap").normal


def test_gap_in_signals_raises_health_event(model, tmp_path):
    write_mcap(tmp_path / "run.mcap", [row for row in simulate_joint_states(10, 9) if not 4 < row[2] < 7])
    (event,) = model.check(tmp_path / "run.mcap").events
    assert (event.detector, event.start, event.end) == ("health", 5.25, 7.25)
