import pytest
from recordings.factories import JOINT_STATE, build_message, serialize_message
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from neophobe.recordings.ros import MessageDecoder, get_standard_definition, load_standard_types


def decode_channels(name, values, **options):
    (samples,) = MessageDecoder("/t", name, **options).samples([(0.0, serialize_message(name, values))])
    return dict(zip(samples.channels, samples.values[0].tolist(), strict=True))


def test_channels_are_field_paths_without_headers():
    imu = decode_channels(
        "sensor_msgs/msg/Imu", {"angular_velocity": {"x": 2}, "header": {"stamp": {"sec": 5}}}
    )
    assert imu["/t/angular_velocity/x"] == 2
    assert not any("header" in name for name in imu)
    array = {"data": [1, 2], "layout": {"dim": [{"size": 2}]}}
    assert decode_channels("std_msgs/msg/Float32MultiArray", array) == {"/t/data/0": 1, "/t/data/1": 2}


def test_transforms_and_trajectories_are_keyed_by_name():
    transforms = [
        {"child_frame_id": name, "transform": {"translation": {"x": x}}} for x, name in enumerate("ba")
    ]
    assert (
        decode_channels("tf2_msgs/msg/TFMessage", {"transforms": transforms})[
            "/t/transforms/a/transform/translation/x"
        ]
        == 1
    )
    trajectory = {"joint_names": ["b", "a"], "points": [{"velocities": [3, 4]}]}
    result = decode_channels("trajectory_msgs/msg/JointTrajectory", trajectory)
    assert result == {"/t/b/points/0/velocities": 3, "/t/a/points/0/velocities": 4}


@pytest.mark.parametrize("names", [[], ["a", "a"], ["a", "b", "c"]])
def test_invalid_name_list_falls_back_to_indices(names):
    assert decode_channels(JOINT_STATE, {"name": names, "effort": [1, 2]}) == {
        "/t/effort/0": 1,
        "/t/effort/1": 2,
    }


def test_idl_definition_is_decoded():
    idl = f"{'=' * 80}\nIDL: acme/msg/Level\n"
    idl += "module acme { module msg { struct Level { double data; }; }; };"
    decoder = MessageDecoder("/t", "acme/msg/Level", idl, "ros2idl")
    assert decoder.samples([(0.0, serialize_message("std_msgs/msg/Float64", {"data": 2.5}))])[0].values == [
        [2.5]
    ]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("std_msgs/String", {}, "no numeric fields"),
        ("sensor_msgs/PointCloud2", {}, "bulk data"),
        ("acme/Unknown", {}, "--msg"),
        ("acme/Loop", {"definition": "acme/Loop[] inner"}, "limit of 32"),
        ("acme/Bad", {"definition": "float64 [ x"}, "not valid"),
        ("foxglove.Pose", {"wire": "protobuf"}, "protobuf"),
        ("foxglove.Pose", {"wire": "flatbuffer"}, "'flatbuffer' is not supported"),
    ],
)
def test_unsupported_type_is_skipped_with_a_reason(name, options, reason):
    decoder = MessageDecoder("/t", name, **options)
    assert decoder.stream.kind == "skipped"
    assert reason in decoder.stream.reason
    assert decoder.samples([(0.0, b"")]) == decoder.frames([(0.0, b"")]) == []


def test_corrupt_messages_are_skipped_with_a_warning():
    warnings, name = [], "std_msgs/msg/Float64MultiArray"
    valid, oversized = (serialize_message(name, {"data": [1.0] * count}) for count in (2, 5000))
    payloads = [
        valid[:-3],
        b"",
        valid,
        oversized,
        valid + b"\0\0\0",
        valid + bytes(16),
    ]  # DDS may pad by up to 3 bytes
    (samples,) = MessageDecoder("/t", name, warn=warnings.append).samples(list(enumerate(payloads)))
    assert samples.times.tolist() == [2, 4]
    assert len(warnings) == 4
    assert "limit of 4,096 channels" in warnings[-1]


def test_padding_after_empty_lists_is_accepted():
    name = "sensor_msgs/msg/JointState"
    # rclpy's serialize_message adds this padding.
    payload = serialize_message(name, {"name": ["elbow"], "position": [0.5]}) + bytes(8)
    (samples,) = MessageDecoder("/t", name).samples([(0.0, payload)])
    assert (samples.channels, samples.values.tolist()) == (("/t/elbow/position",), [[0.5]])


def test_pose_streams_are_identified_by_type():
    names = ["nav_msgs/Odometry", "geometry_msgs/PoseStamped", "sensor_msgs/NavSatFix", "sensor_msgs/Imu"]
    assert [MessageDecoder("/t", name).stream.pose for name in names] == [True, True, True, False]


def test_standard_definition_includes_its_dependencies():
    parsed = get_types_from_msg(get_standard_definition("sensor_msgs/JointState"), JOINT_STATE)
    assert set(parsed) == {JOINT_STATE, "std_msgs/msg/Header", "builtin_interfaces/msg/Time"}
    assert parsed[JOINT_STATE] == load_standard_types().fielddefs[JOINT_STATE]


def test_ros2_control_interfaces_are_keyed_by_joint_and_name():
    text = f"string[] joint_names\nValue[] interface_values\n{'=' * 80}\nMSG: control_msgs/Value\n"
    text += "string[] interface_names\nfloat64[] values"
    types, name = get_typestore(Stores.EMPTY), "control_msgs/msg/DynamicJointState"
    types.register(get_types_from_msg(text, name))
    interfaces = [{"interface_names": ["current", "heat"], "values": [1, 2]}]
    message = build_message(types, name, {"joint_names": ["elbow"], "interface_values": interfaces})
    (samples,) = MessageDecoder("/t", name, text).samples([(0.0, types.serialize_cdr(message, name))])
    assert (samples.channels, samples.values.tolist()) == (("/t/elbow/current", "/t/elbow/heat"), [[1, 2]])
