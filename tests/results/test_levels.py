import numpy as np
import pytest

from neophobe.detectors.protocol import HAZARD_ROLE, Scores
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.health.coverage import CoverageGap
from neophobe.results.levels import LevelMeter


def compute_mean(gaps, block_count):
    """Return the level of an hour of scores of 0.2, which are 2.0 from 1000 to 2000 s."""
    meter = LevelMeter()
    for times in np.array_split(np.arange(0, 3600, 0.5), block_count):
        scores = Scores(times, np.where((times >= 1000) & (times < 2000), 2.0, 0.2), [], None)
        meter(StepResult(None, [ScoreRows("hazard", "front", scores, times < 0, HAZARD_ROLE)], []))
    (level,) = meter.compute_levels(gaps, frame_streams=["front", "rear"]).detectors
    assert level.highest == 2.0
    return level.mean


@pytest.mark.parametrize("block_count", [1, 97])
@pytest.mark.parametrize(
    ("gap", "expected"),
    [
        (CoverageGap("front", 1000, 2000, "frozen"), 0.2),
        (CoverageGap("", 1000, None, "lost"), 0.2),
        (CoverageGap("rear", 1000, 2000, "frozen"), 0.7),
        (CoverageGap("front", 1000, 2000, "skipped", excused=True), 0.7),
        (CoverageGap("front", 0, 3600, "frozen"), None),
    ],
)
def test_level_excludes_unexcused_gaps_of_its_stream(gap, expected, block_count):
    assert compute_mean([gap], block_count) == expected
