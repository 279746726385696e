import polars as pl
import pytest
from detectors.signals.arm import CHANNELS, simulate_arm

import neophobe


def simulate_cell(seed, fault=0.0):
    """Five arms that work each at its own pace, with their channels interleaved."""
    arms = [simulate_arm(100 * arm + seed, 12, 50, pace=0.8 + arm / 9) for arm in range(5)]
    columns = {f"arm{n}/{name}": arms[n][1][:, c] for c, name in enumerate(CHANNELS) for n in range(5)}
    columns["arm3/elbow/effort"] += fault * ((arms[0][0] >= 6) & (arms[0][0] < 9))
    return pl.DataFrame({"time": arms[0][0], **columns})


@pytest.fixture(scope="module")
def model():
    return neophobe.learn([simulate_cell(seed) for seed in range(5)], settings={"group": 12})


def test_each_arm_forms_a_group_and_its_fault_is_attributed(model):
    groups = model.detectors[0].detector.groups
    assert sorted(group.columns.tolist() for group in groups) == [list(range(n, 45, 5)) for n in range(5)]
    assert model.check(simulate_cell(8)).normal
    (event,) = model.check(simulate_cell(8, fault=4)).events
    assert (round(event.start), event.explanation.facts["channels"][0]["name"]) == (6, "arm3/elbow/effort")
    assert model.channels[event.explanation.signature.argmax()] == "arm3/elbow/effort"


def test_lessons_apply_to_groups_and_are_undone(model, tmp_path):
    rubbing = simulate_cell(9, fault=4)
    named = model.teach(simulate_cell(8, fault=4), hazard="rubbing", start=6.2, end=9)
    assert named.check(rubbing).events[0].explanation.facts["hazard"] == "rubbing"
    model.teach(simulate_cell(8, fault=4), normal=True, start=6, end=10).save(tmp_path / "model")
    harmless = neophobe.load(tmp_path / "model")
    assert harmless.check(simulate_cell(8, fault=4)).normal
    assert harmless.undo().check(rubbing).scores.equals(model.check(rubbing).scores)
