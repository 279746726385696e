import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.alarms.debounce import Debouncer, RunningMedian
from neophobe.alarms.events import EventTracker
from neophobe.detectors.protocol import Explanation, Policy, Scores
from neophobe.streams.poses import StampedPose

POLICY = Policy(rise=0.25, fall=0.35, release_level=0.9, spike_level=2.5)
traces = st.lists(
    st.tuples(st.sampled_from([0.1, 0.1, 0.2, 1.0]), st.sampled_from([0.2, 0.95, 1.0, 1.5, 3.0])),
    min_size=1,
    max_size=60,
)
cuts = st.lists(st.integers(0, 60), max_size=6)


def split_trace(trace, cuts):
    steps, scores = np.array(trace).T
    parts = zip(np.split(steps.cumsum(), sorted(cuts)), np.split(scores, sorted(cuts)), strict=True)
    return [(times, scores) for times, scores in parts if len(times)]


def compute_reference_alarms(times, scores):
    alarm, last_below, last_unreleased, alarms = False, -np.inf, -np.inf, []
    for time, score in zip(times, scores, strict=True):
        last_below = time if score < 1 else last_below
        last_unreleased = time if score >= POLICY.release_level else last_unreleased
        alarm = (
            time - last_unreleased < POLICY.fall
            if alarm
            else time - last_below >= POLICY.rise or score >= POLICY.spike_level
        )
        alarms.append(alarm)
    return alarms


@settings(derandomize=True, deadline=None)
@given(traces, cuts)
def test_alarm_matches_reference_for_any_block_split(trace, cuts):
    debouncer = Debouncer(POLICY)
    alarms = np.concatenate([debouncer.feed(*block) for block in split_trace(trace, cuts)])
    assert alarms.tolist() == compute_reference_alarms(*split_trace(trace, [])[0])


@settings(derandomize=True, deadline=None)
@given(traces, cuts)
def test_events_cover_alarm_intervals_and_report_peaks(trace, cuts):
    debouncer, tracker = Debouncer(POLICY), EventTracker("hazard", "camera", lambda time: StampedPose())
    changes = []
    for times, values in split_trace(trace, cuts):
        scores = Scores(
            times, values, [""] * len(times), lambda row, times=times: Explanation(str(times[row]))
        )
        changes += tracker.feed(scores, debouncer.feed(times, values))
    changes += tracker.close(np.inf)
    ((times, values),) = split_trace(trace, [])
    assert [event.state for event in changes] == ["start", "end"] * (len(changes) // 2)
    covered = np.zeros(len(times), bool)
    for event in changes[1::2]:
        inside = (event.start <= times) & (times < event.end)
        covered |= inside
        onset = times > times[(times < event.start) & (values < 1)].max(initial=-np.inf)
        searched = onset & (times < event.end)
        assert (event.score, event.peak) == (
            values[searched].max(),
            times[searched][values[searched].argmax()],
        )
        assert event.explanation.text == str(event.peak)
    assert covered.tolist() == compute_reference_alarms(times, values)


def test_single_row_alarms_only_as_spike_or_first_row():
    assert not Debouncer(Policy(0.25, 0.35)).feed(np.arange(5) / 10, np.array([0, 0, 9, 0, 0.0])).any()
    assert Debouncer(POLICY).feed(np.arange(3) / 10, np.array([0, 2, 9.0])).tolist() == [False, False, True]
    assert Debouncer(POLICY).feed(np.zeros(1), np.array([1.1])).all()


def test_running_median_is_causal_and_windowed():
    medians = RunningMedian(0.3).feed(np.arange(6) / 10, np.array([1, 9, 2, 8, 8, 0.0]))
    assert medians.tolist() == [1, 5, 2, 8, 8, 8]
