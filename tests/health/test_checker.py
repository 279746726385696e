import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.data import Block, Frame
from neophobe.health.checker import StreamHealthChecker
from neophobe.health.coverage import CoverageLog
from neophobe.health.fitting import fit_health_limits
from neophobe.health.slots import SlotAggregator, SlotTiming
from neophobe.streams.schema import StreamSchema

ARM = StreamSchema({}, {"/joints": ("position", "effort"), "/command": ("command",)})
CAMERA = StreamSchema({"/front": "camera"}, {})


def simulate_arm(seconds=20, stationary=(0, 0)):
    """Return 50 Hz data. In the `stationary` interval the position repeats and commands are absent."""
    times = np.arange(seconds * 50) / 50
    is_stationary = (stationary[0] <= times) & (times < stationary[1])
    position = np.sin(np.cumsum(~is_stationary) / 50)
    effort = 5 * position + np.random.default_rng(0).normal(0, 0.05, len(times))
    return times, np.column_stack([position, effort, np.where(is_stationary, np.nan, position)])


def make_block(times, values, until=None):
    has_value = ~np.isnan(values).all(axis=1)
    return Block(until or times[-1], (), times[has_value], values[has_value], starts_segment=True)


def make_frame_block(fingerprints, until=None):
    frames = [
        Frame("/front", index / 10, None, fingerprint) for index, fingerprint in enumerate(fingerprints)
    ]
    return Block(until or frames[-1].time, frames, np.empty(0), np.empty((0, 0)), starts_segment=True)


def find_faults(schema, normal, *blocks):
    """Return the time and symptom of each stream's first health row."""
    checker = StreamHealthChecker(
        schema, fit_health_limits(schema, [("good", lambda: [normal])], {}), 0.0, CoverageLog()
    )
    faults = {}
    for rows in [*map(checker.feed, blocks), checker.finish(blocks[-1].until)]:
        for stream, scores in rows.items():
            faults.setdefault(stream, (float(scores.times[0]), scores.details[0]))
    return faults


@pytest.mark.parametrize("stationary", [(0, 0), (8, 12)])
@pytest.mark.parametrize(
    ("columns", "value", "expected"),
    [
        ([0, 1], np.nan, {"/joints": "silent"}),
        ([1], np.nan, {"/joints": "silent"}),
        ([1], 3.0, {"/joints": "frozen"}),
        ([0, 1, 2], np.nan, {"/joints": "silent", "/command": "silent"}),
    ],
)
def test_silent_or_frozen_sensor_in_motion_is_reported(stationary, columns, value, expected):
    times, values = simulate_arm()
    values[np.ix_(times >= 6.2, columns)] = value
    faults = find_faults(ARM, make_block(*simulate_arm(stationary=stationary)), make_block(times, values))
    assert {stream: symptom for stream, (_, symptom) in faults.items()} == expected
    assert 6.2 < faults["/joints"][0] <= 8.2


def test_long_standstill_is_normal_if_learned():
    long_pause = make_block(*simulate_arm(600, stationary=(5, 590)))
    assert find_faults(ARM, make_block(*simulate_arm(stationary=(8, 12))), long_pause) == {}
    assert set(find_faults(ARM, make_block(*simulate_arm()), long_pause)) == {"/joints", "/command"}


def test_motion_gated_encoder_frozen_in_motion_is_reported():
    times, values = simulate_arm()
    values[times >= 5, 0] = 0.5
    assert (
        find_faults(ARM, make_block(*simulate_arm(stationary=(8, 12))), make_block(times, values))["/joints"][
            1
        ]
        == "frozen"
    )


def test_single_training_dropout_does_not_mask_dead_stream():
    times, values = simulate_arm()
    values[(times > 6) & (times < 8)] = np.nan
    dead = make_block(times[:300], simulate_arm()[1][:300], until=60)
    assert find_faults(ARM, make_block(times, values), dead)["/joints"][1] == "silent"


def test_absent_stream_is_reported_in_short_recording():
    times, values = simulate_arm()
    values[:, 2] = np.nan
    assert find_faults(ARM, make_block(*simulate_arm()), make_block(times[:10], values[:10])) == {
        "/command": (0.18, "absent")
    }


def test_frozen_or_silent_camera_is_reported_within_two_seconds():
    normal = make_frame_block(range(100))
    assert find_faults(CAMERA, normal, normal) == {}
    assert find_faults(CAMERA, normal, make_frame_block([*range(30), *[29] * 50])) == {
        "/front": (4.0, "frozen")
    }
    assert find_faults(CAMERA, normal, make_frame_block(range(30), until=1e9)) == {"/front": (4.0, "silent")}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.floats(1, 15), st.sampled_from([np.nan, 2.0]), st.lists(st.integers(1, 999), max_size=8, unique=True)
)
def test_faults_are_independent_of_block_split(onset, value, cuts):
    times, values = simulate_arm()
    values[times >= onset, 1] = value
    blocks = map(make_block, np.split(times, sorted(cuts)), np.split(values, sorted(cuts)))
    expected = find_faults(ARM, make_block(*simulate_arm()), make_block(times, values))
    assert expected
    assert find_faults(ARM, make_block(*simulate_arm()), *blocks) == expected


@pytest.mark.parametrize(
    ("is_kept", "expected"),
    [
        (lambda index: index % 20 < 10, (0, 20)),
        (lambda index: np.random.default_rng(0).random(len(index)) < 0.55, (0, 20)),
        (lambda index: (index % 20 < 10) | (abs(index - 500) > 150), (7, 13)),
        (lambda index: index % 100 < 90, None),
        (lambda index: index % 2 == 0, None),
    ],
    ids=["periodic gaps", "random loss", "loss for 6 s", "10% loss", "half the rate without gaps"],
)
def test_short_gaps_that_add_up_are_not_covered(is_kept, expected):
    times, values = simulate_arm()
    limits, coverage = (
        fit_health_limits(ARM, [("good", lambda: [make_block(times, values)])], {}),
        CoverageLog(),
    )
    values[~is_kept(np.arange(len(times))), :2] = np.nan
    StreamHealthChecker(ARM, limits, 0.0, coverage).feed(make_block(times, values))
    gaps = [(gap.stream, gap.start, gap.end) for gap in coverage.get_entries() if gap.cause == "slow"]
    assert gaps == ([("/joints", *(pytest.approx(time, abs=0.6) for time in expected))] if expected else [])


def test_isolated_samples_cost_few_slots():
    times, values = simulate_arm(2)
    slots = list(SlotAggregator(ARM, (), SlotTiming(), 0.0).feed(make_block(times * 1e5, values)))
    assert len(slots) < 30 * len(times)
    assert sum(slot.duration for slot in slots) == pytest.approx(times[-1] * 1e5, abs=0.25)
