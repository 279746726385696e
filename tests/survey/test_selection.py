import itertools

import numpy as np
import polars as pl
import pytest
from recordings.factories import (
    COMPRESSED,
    JOINT_STATE,
    SHARED_DATA,
    encode_image,
    make_arm_messages,
    make_image,
    needs_shared,
    write_mcap,
    write_ulog,
)

from neophobe.errors import NeophobeError
from neophobe.recordings import find_recordings, open_recording
from neophobe.survey import select, survey

STEPS = np.arange(50)
TIMES, WAVE = STEPS / 10, np.sin(STEPS)
FILE_NUMBERS = itertools.count()


@pytest.fixture
def survey_table(tmp_path):
    def measure_columns(columns):
        path = tmp_path / f"{next(FILE_NUMBERS)}.parquet"
        pl.DataFrame({"time": TIMES, **columns}).write_parquet(path)
        return survey(open_recording(path))

    return measure_columns


@pytest.fixture
def survey_bag(tmp_path):
    return lambda rows: survey(open_recording(write_mcap(tmp_path / f"{next(FILE_NUMBERS)}.mcap", rows)))


def make_messages(topic, name, values=None, count=30, rate=10):
    return [(topic, name, i / rate, values or {}) for i in range(count)]


def make_camera_messages(topic):
    return make_messages(topic, COMPRESSED, {"data": encode_image(make_image(0, 4, 4))})


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("Anomaly", STEPS > 40, "label"),
        ("label", STEPS * 0, "label"),
        ("is_fault", STEPS * 0, "label"),
        ("field.header.seq", STEPS * 2, "counter"),
        ("run_id", STEPS * 0 + 7, "counter"),
        ("n", STEPS % 32, "counter"),
        ("recvTime", STEPS**1.5, "clock"),
        ("zaehler", 500 + TIMES * 1000, "clock"),
        ("twist.covariance7", WAVE, "covariance"),
    ],
)
def test_default_exclusions_apply_unless_the_channel_is_requested(survey_table, name, values, reason):
    surveys = [survey_table({"a": WAVE, name: values})]
    selection = select(surveys)
    assert selection.signals == {"table": ("a",)}
    assert reason in selection.exclusions[name]
    assert select(surveys, ["table", name]).signals == {"table": ("a", name)}


def test_channels_with_similar_names_are_kept(survey_table):
    names = (
        "yaw_rate delta_yaw left_hip_yaw motor_id index_1 force_mag lat_acc x y z tcp_position_x target_q_0"
    )
    names += " left_track_current ee_orientation_w wheel_steering_angle wheel_encoder_speed"
    monotonic = {"q_0": TIMES, "elbow": TIMES, "encoder": STEPS, "lift": STEPS**2, "feed": TIMES * 0.3}
    columns = {**monotonic, "constant": STEPS * 0, **dict.fromkeys(names.split(), WAVE)}
    assert select([survey_table(columns)]).signals == {"table": tuple(columns)}


def test_no_measurement_is_excluded_by_its_name(survey_table):
    names = "field.pose.pose.position.x odom_y Latitude left_wheel_ticks yaw_deg battery_percent x y theta"
    names += " battery/charge_current yaw_current left_wheel/i_q time_of_flight_range cycle_time"
    columns = {**dict.fromkeys(names.split(), WAVE), "packets": STEPS * 3}
    assert select([survey_table(columns)]).signals == {"table": tuple(columns)}


def test_table_channels_match_in_any_case_and_order(survey_table):
    surveys = [
        survey_table({"Speed": WAVE, "load": WAVE, "extra": WAVE}),
        survey_table({"LOAD": WAVE, " speed": WAVE}),
    ]
    selection = select(surveys)
    assert selection.signals == {"table": ("Speed", "load")}
    assert selection.exclusions == {"extra": "in only 1 of 2 recordings"}


@pytest.fixture
def rover(survey_bag):
    wheels = {"name": ["left_wheel", "index"], "position": [1, 2], "velocity": [3, 4]}
    return survey_bag(
        make_messages("/joints", JOINT_STATE, wheels)
        + make_messages("/odom", "nav_msgs/msg/Odometry")
        + make_messages("/imu", "sensor_msgs/msg/Imu")
        + make_messages("/fix", "sensor_msgs/msg/NavSatFix")
        + make_messages("/tf", "tf2_msgs/msg/TFMessage", {"transforms": [{"child_frame_id": "base"}]})
        + make_messages("/rosout", "rcl_interfaces/msg/Log")
        + make_messages("/clock", "rosgraph_msgs/msg/Clock")
        + make_messages("/neophobe/score/signals", "std_msgs/msg/Float32")
        + make_messages("/front/camera_info", "sensor_msgs/msg/CameraInfo")
        + make_messages("/statistics", "statistics_msgs/msg/MetricsMessage")
        + make_messages("/mode", "std_msgs/msg/Int32", count=2)
        + make_camera_messages("/front")
        + make_camera_messages("/front/compressed")
        + make_camera_messages("/rear")
    )


def test_default_selection_of_a_bag_with_many_topics(rover):
    selection = select([rover])
    assert selection.cameras == ("/front/compressed", "/rear")
    assert set(selection.signals) == {"/fix", "/imu", "/joints", "/odom"}
    for name, channels in selection.signals.items():
        assert set(channels) == {c for c in rover.streams[name].channels if "covariance" not in c}
    for name, stream in rover.streams.items():
        used = selection.signals.get(name, ())
        unused = [name] if not used else [channel for channel in stream.channels if channel not in used]
        assert name in selection.cameras or all(selection.exclusions[item] for item in unused)


def test_globs_match_streams_or_channels(rover):
    selection = select([rover], ["imu", "/odom/pose/*/position/z", "/REAR", "/mode"], ["*/linear_acc*"])
    assert selection.cameras == ("/rear",)
    assert selection.signals == {
        "/imu": (
            *(f"/imu/orientation/{axis}" for axis in "xyzw"),
            *(f"/imu/angular_velocity/{axis}" for axis in "xyz"),
        ),
        "/mode": ("/mode/data",),
        "/odom": ("/odom/pose/pose/position/z",),
    }
    assert "/imu" not in select([rover], ignore=["/imu"]).signals


def test_glob_without_a_usable_match_is_rejected(rover):
    with pytest.raises(NeophobeError, match=r"--ignore '/ium' matches nothing.*/imu, /joints"):
        select([rover], ignore=["/ium"])
    with pytest.raises(NeophobeError, match="/clock cannot be used: no numeric fields"):
        select([rover], ["/clock"])


def test_name_with_brackets_matches_itself(survey_table):
    assert select([survey_table({"v[0]": WAVE, "b": WAVE})], ["v[0]"]).signals == {"table": ("v[0]",)}


def test_stream_in_a_minority_of_recordings_is_excluded(survey_bag):
    surveys = [
        survey_bag(make_arm_messages(30) + make_messages("/debug", "std_msgs/msg/Float64")),
        survey_bag(make_arm_messages(30)),
        survey_bag(make_arm_messages(30)),
    ]
    assert select(surveys).exclusions == {"/debug": "in only 1 of 3 recordings"}


def test_only_camera_of_each_recording_is_selected_under_any_name(survey_bag):
    assert select([survey_bag(make_camera_messages(name)) for name in ("/a", "/a", "/b")]).cameras == (
        "/a",
        "/b",
    )


def test_channel_limit_prefers_motion_and_fast_streams(survey_bag):
    def make_array_messages(topic, rate):
        return [
            (topic, "std_msgs/msg/Float64MultiArray", i / rate, {"data": [i % 3] * 100 + [7]})
            for i in range(3 * rate)
        ]

    selection = select(
        [
            survey_bag(
                make_arm_messages(15, rate=5)
                + make_array_messages("/fast", 20)
                + make_array_messages("/slow", 10)
            )
        ]
    )
    assert {name: len(channels) for name, channels in selection.signals.items()} == {
        "/fast": 100,
        "/joint_states": 4,
    }
    assert set(selection.exclusions) == {"/slow", "/slow/data/100", "/fast/data/100"}


def test_flight_log_selects_motion_and_effort(tmp_path):
    assert select([survey(open_recording(write_ulog(tmp_path / "a.ulg")))]).signals == {
        "sensor_combined": tuple(f"sensor_combined/gyro_rad/{axis}" for axis in range(3)),
        "vehicle_local_position": ("vehicle_local_position/vz",),
    }


@pytest.mark.extended
@needs_shared
def test_real_arm_recordings_keep_every_channel():
    for name in ("ur10e_collision", "kinova_gen3", "hiro_injected"):
        for path in find_recordings([SHARED_DATA / "signals" / name / "train"]):
            assert select([survey(open_recording(path))]).exclusions == {}


@pytest.mark.extended
@needs_shared
def test_real_logs_have_a_nonempty_bounded_selection():
    for path in find_recordings([SHARED_DATA / "logs"]):
        selection = select([survey(open_recording(path))])
        channels = sum(map(len, selection.signals.values()))
        assert (selection.cameras or channels) and channels <= 128, path


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([["/a", "/a/zstd", "/a/ffmpeg", "/a/foxglove"]], ("/a",)),
        ([["/a/ffmpeg", "/a/compressed", "/b/zstd"]], ("/a/compressed", "/b/zstd")),
        ([["/a", "/a/compressed"], ["/a"], ["/a"]], ("/a",)),
        ([["/a", "/b"], ["/a/compressed", "/b"]], ("/b", "/a/compressed")),
        ([["/a", "/a/left"]], ("/a", "/a/left")),
    ],
)
def test_transports_of_a_camera_are_deduplicated(tmp_path, runs, expected):
    paths = [
        write_mcap(
            tmp_path / f"{index}.mcap", [row for topic in topics for row in make_camera_messages(topic)]
        )
        for index, topics in enumerate(runs)
    ]
    assert select([survey(open_recording(path)) for path in paths]).cameras == expected
