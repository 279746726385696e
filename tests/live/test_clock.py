import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.live.clock import MAX_BACKDATING_S, SIMULATION_TIMEOUT_S, TimestampMapper, WatchClock
from neophobe.live.context import FAULT_HOLD_S
from neophobe.live.watcher import Watcher, WatchOptions

ARRIVALS = np.arange(1, 2000) / 100


def map_stamps(stamps, arrivals):
    clock = TimestampMapper()
    return np.array(
        [clock.map_stamp(stamp, arrival) for stamp, arrival in zip(stamps, arrivals, strict=True)]
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 2e9), st.floats(0, 5)), min_size=1))
def test_mapped_times_are_ordered_and_close_to_arrival(data):
    stamps, intervals = np.array(data).T
    arrivals = intervals.cumsum()
    times = map_stamps(stamps, arrivals)
    assert (np.diff(times) >= 0).all()
    assert (times <= arrivals).all() and (times >= arrivals - MAX_BACKDATING_S).all()


def test_burst_is_mapped_to_its_original_spacing():
    sent = np.arange(300) / 100
    times = map_stamps(1.8e9 + sent, np.ceil(sent * 5) / 5)
    assert np.diff(times) == pytest.approx(0.01, abs=3e-4)


@pytest.mark.parametrize("jump", [-1e9, -3, -0.08, -0.02, 3, 1e9])
def test_clock_jump_does_not_affect_mapped_times(jump):
    arrivals = np.arange(200) / 100
    assert map_stamps(1.5e9 + arrivals + jump * (arrivals > 1), arrivals) == pytest.approx(arrivals, abs=1e-4)


def test_arrival_times_are_used_without_stamps():
    assert map_stamps([0, 0, 0], [1, 1.1, 1.2]) == pytest.approx([1, 1.1, 1.2])


def test_clock_drift_does_not_accumulate():
    arrivals = np.arange(0, 3 * 86_400, 10.0)
    assert map_stamps(1e9 + arrivals * (1 - 1e-4), arrivals) == pytest.approx(arrivals, abs=1e-3)


def test_coarse_stamps_do_not_bunch_messages():
    arrivals = np.arange(100) / 100
    assert map_stamps(5 + np.arange(100) // 10 / 10, arrivals) == pytest.approx(arrivals, abs=1e-6)


@pytest.mark.parametrize("speed", [0.1, 0.5, 1, 4])
@pytest.mark.parametrize("jump", [0, -50, 3600])
def test_clock_follows_a_simulation_and_reverts_to_real_time_when_it_stops(fake_time, speed, jump):
    clock, times = WatchClock(), []
    for step in range(1000):
        fake_time.now += 0.01
        clock.track_simulation(60 + speed * step / 100 + jump * (step > 500))
        times.append(clock.get_time())
    assert np.diff(times[50:]) == pytest.approx(speed / 100)
    fake_time.now += SIMULATION_TIMEOUT_S
    stopped = clock.get_time()
    fake_time.now += 3
    assert clock.get_time() - stopped == pytest.approx(3)


def test_very_slow_simulation_is_not_followed(fake_time):
    clock = WatchClock()
    for step in range(500):
        fake_time.now += 0.01
        clock.track_simulation(step / 1e5)
    assert clock.get_time() == pytest.approx(5)


@pytest.fixture
def watcher(fake_time, camera_model):
    return Watcher(camera_model, WatchOptions())


def find_backlog_time(watcher, fake_time, stamps, arrivals=ARRIVALS, topics=("/a",), **options):
    """Return the arrival time at which a new connection detects a backlog, or None."""
    clock, start_time = watcher.context.create_connection_clock("the robot"), fake_time.now
    for index, (stamp, arrival) in enumerate(zip(stamps, arrivals, strict=True)):
        fake_time.now = start_time + arrival
        clock.map_stamp(topics[index % len(topics)], stamp, **options)
        if clock.has_backlog:
            return arrival
    return None


@pytest.mark.parametrize("origin", [1, 1.8e9])
@pytest.mark.parametrize("throughput", [0.1, 0.5, 0.9])
def test_growing_delay_is_detected_soon_after_one_second(watcher, fake_time, origin, throughput):
    arrival = find_backlog_time(watcher, fake_time, origin + throughput * ARRIVALS)
    assert 1 < (1 - throughput) * arrival < 1.5
    (event,) = watcher.get_status().active
    assert (event.stream, event.explanation.facts["symptom"]) == ("source", "late")


def test_clock_resets_do_not_hide_a_backlog(watcher, fake_time):
    assert find_backlog_time(watcher, fake_time, 1e6 + ARRIVALS / 2 - 1000 * (ARRIVALS // 0.7)) < 3


def test_per_topic_clock_offsets_neither_cause_nor_hide_a_backlog(watcher, fake_time):
    offsets = np.resize([1e9, 5], len(ARRIVALS))
    assert find_backlog_time(watcher, fake_time, offsets + ARRIVALS, topics=("/a", "/b")) is None
    assert find_backlog_time(watcher, fake_time, offsets + ARRIVALS / 2, topics=("/a", "/b")) < 3


def test_round_trip_time_reveals_a_constant_delay(watcher, fake_time):
    assert find_backlog_time(watcher, fake_time, 1 + ARRIVALS, round_trip_s=2.0) < 1


@pytest.mark.parametrize(
    ("stamps", "arrivals"),
    [
        (1e9 + ARRIVALS - 3600 * (ARRIVALS > 5), ARRIVALS),
        (1e9 + ARRIVALS + 3600 * (ARRIVALS > 5), ARRIVALS),
        (1e9 + ARRIVALS * 1e4 * (1 - 2e-4), ARRIVALS * 1e4),
        (1e9 + ARRIVALS, np.where((ARRIVALS > 5) & (ARRIVALS < 8), 8, ARRIVALS)),
        (0 * ARRIVALS, ARRIVALS),
        (0 * ARRIVALS + 7, ARRIVALS),
    ],
    ids=["backward jump", "forward jump", "days of drift", "one stall", "no stamps", "constant stamp"],
)
def test_timely_data_has_no_backlog(watcher, fake_time, stamps, arrivals):
    assert find_backlog_time(watcher, fake_time, stamps, arrivals) is None and not watcher.get_status().active


def test_repeated_backlogs_are_one_event(watcher, fake_time):
    events = []
    watcher.bus.listeners.append(events.append)
    for _ in range(5):
        find_backlog_time(watcher, fake_time, 1 + ARRIVALS / 2)
        watcher.context.report_connected("frames")
    assert [event.state for event in events] == ["start"]
    watcher.monitor.tick(watcher.clock.get_time() + FAULT_HOLD_S)
    assert [event.state for event in events] == ["start", "end"] and not watcher.get_status().active
