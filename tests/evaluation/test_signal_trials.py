import numpy as np
import pytest
from synthetic import CHANNELS, simulate_motion, write_table

from neophobe.evaluation.signal_trials import SIGNAL_FAULTS, plan_trials
from neophobe.recordings import open_recording
from neophobe.streams.feed import Feed, Scope
from neophobe.streams.schema import StreamSchema


def plan_table_trials(path, times, values, count=6):
    return plan_trials(
        [
            Feed(
                open_recording(write_table(path, times, values)),
                StreamSchema({}, {"table": CHANNELS}),
                Scope(),
            )
        ],
        count,
    )


@pytest.fixture
def trials(tmp_path):
    times, values = simulate_motion(0, seconds=30)
    values[:, 3] = 1e9 + 0.1
    return plan_table_trials(tmp_path / "run.csv", times, values)


def test_trials_cycle_through_non_constant_channels(trials):
    assert sorted(trial.column for trial in trials) == [0, 0, 1, 1, 2, 2]
    assert sorted({trial.deviation for trial in trials}) == pytest.approx(
        np.array([1, 2.5, 4]) / 2**0.5, rel=0.02
    )


def test_each_fault_follows_its_formula_and_changes_only_its_channel(trials):
    trial = trials[2]
    original, deviation = trial.values, trial.deviation

    def inject(name, size):
        values = trial.inject_fault(SIGNAL_FAULTS[name], size).values
        rows, columns = np.nonzero(values != trial.excerpt.values)
        assert set(columns) == {trial.column} and trial.excerpt.times[rows].min() >= trial.onset
        return values[trial.rows, trial.column]

    assert inject("variation", 0.2) == pytest.approx(1.2 * original)
    assert abs(inject("bias", 3) - original) == pytest.approx(3 * deviation)
    assert abs(inject("drift", 1) - original) == pytest.approx(deviation * trial.elapsed / 2)
    assert (inject("noise", 1) - original).std() == pytest.approx(deviation, rel=0.25)
    assert inject("stuck", 1).tolist() == [original[0]] * 50 + original[50:].tolist()
    others = [
        other.excerpt.values[other.excerpt.times >= other.onset, trial.column]
        for other in trials
        if other is not trial
    ]
    assert min(np.abs(inject("swap", 2)[:99] - other[:99]).max() for other in others) < 0.1 * deviation


def test_fault_without_effect_or_longer_than_the_excerpt_is_skipped(tmp_path):
    times, values = simulate_motion(0, seconds=2)
    values[20:] = values[20]
    for trial in (trials := plan_table_trials(tmp_path / "run.csv", times, values, 2)):
        assert trial.inject_fault(SIGNAL_FAULTS["stuck"], 1.0) is None
        assert trial.inject_fault(SIGNAL_FAULTS["swap"], 2.0) is None
        assert trial.inject_fault(SIGNAL_FAULTS["bias"], 1.0) is not None
    assert len(trials) == 2
