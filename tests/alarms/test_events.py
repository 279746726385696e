import numpy as np
import pytest

from neophobe.alarms.debounce import Debouncer
from neophobe.alarms.events import EventTracker
from neophobe.detectors.protocol import Explanation, Policy, Scores
from neophobe.streams.poses import StampedPose


def track_events(values, cuts=()):
    """Return each event at its start and its end. Each explanation is its row index."""
    times, events = np.arange(len(values)) / 100, []
    debouncer = Debouncer(Policy(rise=0.05, fall=0.05))
    tracker = EventTracker("signals", "signals", lambda time: StampedPose())
    for rows in np.split(np.arange(len(values)), cuts):
        scores = Scores(times[rows], values[rows], [], lambda row, rows=rows: Explanation(str(rows[row])))
        events += tracker.feed(scores, debouncer.feed(scores.times, scores.values))
    return [(e.start, e.end, e.peak, e.score, e.explanation.text) for e in events + tracker.close(times[-1])]


def test_peak_search_includes_onset_but_not_earlier_crossing():
    values = np.array([0, 20, 0, 2, 9, 3, 2, 2, 2, 0, 0, 0, 0, 0, 0.0])
    assert track_events(values) == [(0.07, None, 0.04, 9, "4"), (0.07, 0.13, 0.04, 9, "4")]


@pytest.mark.parametrize("seed", range(10))
def test_peaks_are_independent_of_block_split(seed):
    random = np.random.default_rng(seed)
    values = np.repeat(random.choice([0.3, 0.6, 3.0], 200), 3) * random.uniform(0.5, 1.6, 600)
    expected = track_events(values)
    assert any(peak < start for start, _, peak, *_ in expected)
    for cuts in (range(1, 600), np.unique(random.integers(1, 600, 80))):
        assert track_events(values, cuts) == expected
