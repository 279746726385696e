import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.data import Batch, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings import Stream
from neophobe.streams.resolver import NameResolver, infer_namespace_remap, strip_namespaces
from neophobe.streams.schema import StreamSchema

ARM = StreamSchema(
    {"/front": "camera"}, {"/joints": ("/joints/elbow/effort", "/joints/wrist/effort"), "/imu": ("/imu/x",)}
)


def make_schema(*streams, **fields):
    return StreamSchema({}, dict.fromkeys(streams, ()), **fields)


def make_streams(kind, *names):
    return [Stream(name, kind, "") for name in names]


def make_samples(stream, values):
    return Samples(stream, tuple(values), np.zeros(1), np.array([list(values.values())], float))


def align_row(resolver, stream, values):
    """Return the rows of the signal matrix for one sample of `values`, with -1 for NaN."""
    block = resolver.align_batch(Batch(0.0, samples=[make_samples(stream, values)]))
    return np.nan_to_num(block.values, nan=-1).tolist()


def test_table_column_matches_in_any_case_and_without_its_topic():
    values = {"Wrist/Effort": 2, "ELBOW/effort": 1, "other": 9}
    assert align_row(NameResolver(ARM), "table", values) == [[1, 2, -1]]


def test_ambiguous_suffix_matches_no_channel():
    assert align_row(NameResolver(ARM), "table", {"effort": 1}) == []


def test_topic_does_not_match_by_suffix():
    assert align_row(NameResolver(ARM), "/right/joints", {"/right/joints/elbow/effort": 1}) == []


def test_two_topics_that_match_one_table_column_are_rejected():
    resolver = NameResolver(StreamSchema({}, {"table": ("elbow/effort",)}))
    assert align_row(resolver, "/left", {"/left/elbow/effort": 1}) == [[1]]
    with pytest.raises(NeophobeError, match="--remap"):
        align_row(resolver, "/right", {"/right/elbow/effort": 2})


def test_remap_renames_streams_and_single_channels():
    remap = {"/arm": "/joints", "/arm/hand/effort": "/joints/wrist/effort"}
    resolver = NameResolver(ARM, remap).bind(make_streams("signals", "/arm", "/gps"))
    values = {"/arm/hand/effort": 2, "/arm/other": 7, "/arm/elbow/effort": 1}
    assert resolver.signal_streams == ["/arm"]
    assert align_row(resolver, "/arm", values) == [[1, 2, -1]]
    renamed = resolver.rename_samples(make_samples("/arm", values))
    assert (renamed.channels, renamed.values.tolist()) == (ARM.signals["/joints"], [[1, 2]])


def test_remapped_stream_has_priority_over_one_with_the_learned_name():
    resolver = NameResolver(ARM, {"/right": "/joints", "/spare": "/front"})
    streams = make_streams("signals", "/right", "/joints") + make_streams("camera", "/spare", "/front")
    assert resolver.bind(streams).signal_streams == ["/right"]
    assert resolver.bind(streams).frame_streams == {"/spare": "/front"}
    assert resolver.bind(make_streams("signals", "/joints")).signal_streams == ["/joints"]


def test_names_that_differ_only_in_case_stay_distinct():
    resolver = NameResolver(StreamSchema({}, {"table": ("v", "V")}))
    assert align_row(resolver, "table", {"V": 24, "v": 1}) == [[1, 24]]


@pytest.mark.parametrize(
    ("names", "expected", "notice_count", "warning_count"),
    [
        (["camera"], {"camera": "/front"}, 1, 0),
        (["/eye", "/eye/compressed"], {"/eye/compressed": "/front"}, 1, 0),
        (["/rear", "/front"], {"/front": "/front"}, 0, 0),
        (["/rear", "/front/zstd"], {"/front/zstd": "/front"}, 0, 0),
        (["/rear", "/side"], {}, 0, 1),
    ],
)
def test_only_camera_matches_under_any_name(names, expected, notice_count, warning_count):
    resolver = NameResolver(ARM).bind(make_streams("camera", *names))
    assert resolver.frame_streams == expected
    assert (len(resolver.notices), len(resolver.warnings)) == (notice_count, warning_count)


def test_frame_streams_match_only_within_their_modality():
    resolver = NameResolver(StreamSchema({"/front": "camera", "/scan": "range"}, {}))
    assert resolver.bind(make_streams("range", "/front")).frame_streams == {"/front": "/scan"}
    assert [resolver.resolve_frame_stream(name) for name in ("", "SCAN")] == ["/front", "/scan"]
    assert resolver.resolve_frame_stream("/scan", "camera") == "/front"
    assert NameResolver(StreamSchema({"/a": "camera", "/b": "camera"}, {})).resolve_frame_stream("") is None


def test_rebinding_never_replaces_a_camera_that_disappeared():
    eye, rear = make_streams("camera", "/eye", "/rear")
    resolver = NameResolver(ARM).bind([eye], substitutes=())
    assert resolver.frame_streams == {}
    resolver = resolver.bind([eye]).bind([rear])
    assert resolver.frame_streams == {}
    assert resolver.bind([rear, eye]).frame_streams == {"/eye": "/front"}


def test_rebinding_never_replaces_a_robot_that_disappeared():
    first, second = make_streams("signals", "/a/imu", "/b/imu")
    resolver = NameResolver(make_schema("/imu")).bind([first]).bind([second])
    assert resolver.signal_streams == []
    assert resolver.bind([first, second]).signal_streams == ["/a/imu"]


@pytest.mark.parametrize(
    ("learned", "topic", "expected"),
    [
        ("/imu", "/amr09/imu", "Removed the namespace /amr09"),
        ("/amr01/imu", "/imu", "Added the namespace /amr01"),
        ("/amr01/imu", "/amr09/imu", "Replaced the namespace /amr09 with /amr01"),
    ],
)
def test_notice_describes_the_inferred_namespace(learned, topic, expected):
    resolver = NameResolver(make_schema(learned)).bind(make_streams("signals", topic))
    assert resolver.notices == (f"{expected} to match the model's topics.",)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 20), min_size=1), min_size=3, max_size=3))
def test_streams_merge_by_time_without_interpolation(ticks_by_channel):
    samples, expected = [], {}
    for column, (channel, ticks) in enumerate(zip(ARM.channels, ticks_by_channel, strict=True)):
        times = np.sort(ticks) / 10
        samples.append(Samples(channel, (channel,), times, np.arange(len(times), dtype=float)[:, None]))
        expected |= {(time, column): index for index, time in enumerate(times.tolist())}
    block = NameResolver(ARM).align_batch(Batch(2.0, samples=samples))
    cells = np.argwhere(~np.isnan(block.values))
    assert (np.diff(block.times) > 0).all()
    assert {(block.times[row], column): block.values[row, column] for row, column in cells} == expected


@pytest.mark.parametrize(
    ("recordings", "expected"),
    [
        ([["/a/imu", "/tf"], ["/b/imu", "/tf"], ["/imu"]], [{"/a/imu": "/imu"}, {"/b/imu": "/imu"}, {}]),
        ([["/a/arm/joints"], ["/b/arm/joints"]], [{f"/{robot}/arm/joints": "/arm/joints"} for robot in "ab"]),
        ([["/site/a/imu"], ["/site/b/imu"]], [{f"/site/{robot}/imu": "/imu"} for robot in "ab"]),
        ([["/a/imu"], ["/a/imu"]], [{}, {}]),
    ],
)
def test_only_a_namespace_that_differs_between_recordings_is_stripped(recordings, expected):
    assert strip_namespaces(recordings) == expected


def test_namespaces_of_robot_parts_are_kept_even_if_one_is_missing():
    recordings = [["/left/joints", "/right/joints"], ["/left/joints"], ["/right/joints"]]
    assert strip_namespaces(recordings) == [{}] * 3


@pytest.mark.parametrize(
    ("schema", "topics", "expected"),
    [
        (make_schema("/a/imu", "/a/joints", "/cmd"), ["/b/imu", "/b/joints", "/cmd"], {"/b": "/a"}),
        (make_schema("/imu", "/cmd", namespaced_streams=("/imu",)), ["/b/imu", "/cmd"], {"/b": "/"}),
        (make_schema("/a/imu"), ["/imu"], {"/imu": "/a/imu"}),
    ],
)
def test_namespace_of_another_robot_is_remapped(schema, topics, expected):
    assert infer_namespace_remap(schema, topics, {}) == expected


@pytest.mark.parametrize(
    ("schema", "topics"),
    [
        (make_schema("/imu", "/joints"), ["/joints", "/camera/imu"]),
        (make_schema("/left/joints", "/right/joints"), ["/right/joints"]),
        (make_schema("/front/compressed", "/rear"), ["/front", "/rear/compressed"]),
        (make_schema("/left/joints", unlearned_streams=("/right/joints",)), ["/right/joints"]),
    ],
)
def test_missing_sensor_is_not_substituted_by_another(schema, topics):
    assert infer_namespace_remap(schema, topics, {}) == {}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (
            make_schema(
                "/left/joints", "/right/joints", namespaced_streams=("/left/joints", "/right/joints")
            ),
            "/",
        ),
        (
            make_schema(*(arms := ("/left/joints", "/right/joints", "/top/joints")), namespaced_streams=arms),
            "/",
        ),
        (make_schema("/amr01/left/joints", "/amr01/right/joints"), "/amr01"),
    ],
)
def test_remaining_arm_keeps_its_side(schema, expected):
    assert infer_namespace_remap(schema, ["/amr09/left/joints"], {}) == {"/amr09": expected}


def test_unlearned_arm_does_not_substitute_for_the_learned_one():
    schema = make_schema("/right/joints", unlearned_streams=("/left/joints",))
    assert infer_namespace_remap(schema, ["/amr09/left/joints"], {}) == {}


def test_namespace_with_a_minority_of_the_topics_is_provisional():
    schema = make_schema("/imu", "/joints", namespaced_streams=("/imu", "/joints"))
    streams = make_streams("signals", "/a/camera/imu", "/a/imu", "/a/joints")
    assert NameResolver(schema).bind(streams[:1]).bind(streams).signal_streams == ["/a/imu", "/a/joints"]


def test_several_matching_namespaces_require_remap():
    schema, streams = make_schema("/imu"), make_streams("signals", "/a/imu", "/b/imu")
    with pytest.raises(NeophobeError, match="--remap /a=/"):
        NameResolver(schema).bind(streams)
    assert "--remap /a=/" in NameResolver(schema).bind(streams, strict=False).warnings[0]
    assert NameResolver(schema, {"/b": "/"}).bind(streams).signal_streams == ["/b/imu"]
