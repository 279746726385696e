"""Topics on which several sensors publish."""

import numpy as np
import pytest
from recordings.factories import (
    JOINT_STATE,
    LoadedRecording,
    load_typestore,
    serialize_message,
    write_foxglove,
    write_mcap,
    write_ros1,
)

import neophobe
from neophobe.live.routing import TopicRouter
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import MessageDecoder

RANGE = "sensor_msgs/msg/Range"
DISTANCES = {"front": 1.0, "left": 2.0, "rear": 3.0}


def make_sonar_messages(seed=0, sensors=tuple(DISTANCES), fault_start_s=np.inf):
    """Return 30 s at 10 Hz. For 4 s from `fault_start_s`, the left sonar reads the front one's distance."""
    generator, rows = np.random.default_rng(seed), []
    for time in np.arange(300) / 10:
        for index, sensor in enumerate(sensors):
            is_faulty = sensor == "left" and 0 <= time - fault_start_s < 4
            distance = DISTANCES["front" if is_faulty else sensor] + generator.normal(0, 0.02)
            rows.append(
                ("/sonars", RANGE, time + index / 100, {"header": {"frame_id": sensor}, "range": distance})
            )
    return rows


@pytest.fixture(scope="module")
def sonar_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sonars")
    paths = [write_mcap(directory / f"{seed}.mcap", make_sonar_messages(seed)) for seed in range(3)]
    neophobe.learn(paths).save(directory / "model")
    return neophobe.load(directory / "model")


@pytest.mark.parametrize(("name", "write"), [("run.mcap", write_mcap), ("run.bag", write_ros1)])
def test_frame_id_gives_each_sensor_its_channels(tmp_path, name, write):
    loaded = LoadedRecording(write(tmp_path / name, make_sonar_messages()))
    means = {
        channel: np.mean(values) for channel, values in loaded.values.items() if channel.endswith("/range")
    }
    assert means == pytest.approx(
        {f"/sonars/{sensor}/range": DISTANCES[sensor] for sensor in DISTANCES}, abs=0.01
    )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"name": "ab"[i % 2], "value": i % 2} for i in range(40)], {"/t/a/value": 0, "/t/b/value": 1}),
        ([{"m": {"id": i % 2, "v": i % 2}} for i in range(40)], {"/t/id0/m/v": 0, "/t/id1/m/v": 1}),
        ([{"id": i, "v": 1} for i in range(40)], {"/t/id": 19.5, "/t/v": 1}),
        ([{"id": i % 20, "v": 1} for i in range(80)], {"/t/id": 9.5, "/t/v": 1}),
        ([{"name": "ab"[i // 10 % 2], "v": 1} for i in range(40)], {"/t/v": 1}),
        ([{"level": i % 2, "v": 1} for i in range(40)], {"/t/level": 0.5, "/t/v": 1}),
    ],
    ids=["name", "nested id", "sequence number", "wrapping counter", "mode", "measurement"],
)
def test_only_interleaved_identifiers_split_a_json_topic(tmp_path, messages, expected):
    loaded = LoadedRecording(write_foxglove(tmp_path / "run.mcap", {"/t": messages}))
    assert {channel: np.mean(values) for channel, values in loaded.values.items()} == expected


def test_publishers_with_disjoint_joints_are_not_split(tmp_path):
    rows = [
        (
            "/j",
            JOINT_STATE,
            i / 10,
            {"header": {"frame_id": "ab"[i % 2]}, "name": ["xy"[i % 2]], "effort": [i]},
        )
        for i in range(40)
    ]
    assert set(LoadedRecording(write_mcap(tmp_path / "run.mcap", rows)).values) == {
        "/j/x/effort",
        "/j/y/effort",
    }


def test_fault_within_another_sensors_range_is_detected(tmp_path, sonar_model):
    path = write_mcap(tmp_path / "run.mcap", make_sonar_messages(9, fault_start_s=10))
    event = sonar_model.check(path).events[0]
    assert (event.detector, event.start) == ("signals", pytest.approx(10, abs=0.5))
    assert "left/range" in event.explanation.text


def test_last_remaining_sensor_keeps_its_name(tmp_path, sonar_model):
    (event,) = sonar_model.check(write_mcap(tmp_path / "run.mcap", make_sonar_messages(9, ["left"]))).events
    assert {channel.split("/")[2] for channel in event.explanation.facts["affected"]} == {"front", "rear"}


def test_live_source_is_decoded_with_the_models_keys(tmp_path, sonar_model):
    sonar_model.save(tmp_path / "model")
    router = TopicRouter(Watcher(tmp_path / "model", WatchOptions()).context)
    definition = load_typestore().generate_msgdef(RANGE, ros_version=2)[0]
    (route,) = router.resolve_routes([MessageDecoder("/sonars", RANGE, definition)])
    (samples,) = route.decoder.samples([(0.0, serialize_message(RANGE, {"header": {"frame_id": "left"}}))])
    assert "/sonars/left/range" in samples.channels


def test_model_without_source_keys_reads_the_topic_unsplit(tmp_path):
    model = neophobe.learn(
        [write_mcap(tmp_path / f"{i}.mcap", make_sonar_messages(i, ["left"])) for i in range(2)]
    )
    assert "/sonars/range" in model.channels
    assert "signals" in [
        event.detector
        for event in model.check(write_mcap(tmp_path / "all.mcap", make_sonar_messages())).events
    ]


def test_number_of_sensors_is_limited():
    warnings = []
    decoder = MessageDecoder("/t", "", wire="json", warn=warnings.append)
    decoder.source_keys = ("id",)
    samples = decoder.samples([(float(i), b'{"id": %d, "v": 1}' % i) for i in range(4100)])
    assert (len(samples), len(warnings)) == (4096, 4)
