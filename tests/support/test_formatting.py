import numpy as np

from neophobe.support.formatting import compute_ticks


def test_ticks_are_round_numbers():
    assert compute_ticks(0.13, 0.58) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    assert compute_ticks(1, 3, min_step=1) == [1, 2, 3]
    assert compute_ticks(0, 0) == [0, 0.2]


def test_ticks_cover_any_range_with_equal_steps():
    random = np.random.default_rng(0)
    for low, extent in random.normal(size=(500, 2)) * 10.0 ** random.integers(-4, 5, (500, 2)):
        ticks = compute_ticks(low, low + abs(extent))
        assert ticks[0] <= low and low + abs(extent) <= ticks[-1] and 2 <= len(ticks) <= 8
        np.testing.assert_allclose(np.diff(ticks), ticks[1] - ticks[0], rtol=1e-4)
