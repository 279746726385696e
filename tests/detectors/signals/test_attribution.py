from datetime import date

import numpy as np
import pytest
from detectors.signals.arm import CHANNELS, add_offset, get_arm_detector, iter_blocks, simulate_arm

from neophobe.detectors.protocol import SIGNALS_ROLE
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.fleet.trend import compute_trends
from neophobe.results.levels import LevelMeter
from neophobe.support.compute import Cores


def measure_levels(recording, cuts=()):
    meter, score = LevelMeter(), get_arm_detector().detector.start(get_arm_detector().threshold, Cores())
    for block in iter_blocks(*recording, cuts):
        if scores := score(block):
            meter(
                StepResult(
                    block, [ScoreRows("signals", "signals", scores, scores.values >= 1, SIGNALS_ROLE)], []
                )
            )
    return meter.compute_levels()


@pytest.mark.parametrize("name", CHANNELS)
def test_offset_is_attributed_to_its_channel_despite_crosstalk(name):
    rows = get_arm_detector().score_rows(
        add_offset(simulate_arm(20), name, 0.7 * simulate_arm(20)[1][:, CHANNELS.index(name)].std())
    )
    peak = int(rows.values.argmax())
    first = rows.explain(peak).facts["channels"][0]
    assert first["name"] == rows.details[peak] == name and first["share"] > 0.7


def test_two_simultaneous_faults_are_both_named():
    rows = get_arm_detector().score_rows(
        add_offset(add_offset(simulate_arm(20), "base/effort", 1.5), "wrist/effort", -1.5)
    )
    channels = rows.explain(int(rows.times.searchsorted(6))).facts["channels"]
    assert {item["name"] for item in channels[:2]} == {"base/effort", "wrist/effort"}


@pytest.mark.parametrize("kind", ["friction", "gain"])
@pytest.mark.parametrize("joint", ["base", "elbow", "wrist"])
def test_wear_raises_the_trend_of_its_own_channel_only(joint, kind):
    effort, velocity = CHANNELS.index(f"{joint}/effort"), CHANNELS.index(f"{joint}/velocity")
    days = []
    for day in range(6):
        times, values = simulate_arm(30 + day, seconds=8)
        wear = 0.04 * np.sign(values[:, velocity]) if kind == "friction" else 0.015 * values[:, effort]
        values[:, effort] += day * wear
        days.append(("arm", date(2026, 3, day + 1), measure_levels((times, values))))
    assert [(item.name, item.joint) for item in compute_trends(days) if item.is_rising] == [
        (f"{joint}/effort", joint)
    ]


def test_levels_are_robust_to_one_collision_and_independent_of_blocks():
    hit = add_offset(simulate_arm(20), "elbow/effort", 5.0, 4.7, 5.4)
    assert measure_levels(hit).channels == pytest.approx(measure_levels(simulate_arm(20)).channels, rel=0.2)
    assert measure_levels(hit, [1, 50, 99, 100, 101, 480, 520]).channels == pytest.approx(
        measure_levels(hit).channels, abs=2e-4
    )
