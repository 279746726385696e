import numpy as np

from neophobe.results.heat_map import draw_heat_overlay

GRAY = np.full((40, 60, 3), 100, np.uint8)


def test_scores_below_first_stop_are_transparent():
    heat = np.random.default_rng(0).uniform(0, 0.8, (8, 8))
    assert (draw_heat_overlay(GRAY, heat) == GRAY).all()


def test_color_scale_is_independent_of_other_scores():
    heat = np.zeros((8, 8))
    heat[:3, :3] = 1.2
    one_region = draw_heat_overlay(GRAY, heat)
    heat[-2:, -2:] = 50
    two_regions = draw_heat_overlay(GRAY, heat)
    assert (one_region[2, 2] == two_regions[2, 2]).all()
    assert len({tuple(two_regions[2, 2]), tuple(two_regions[-1, -1]), tuple(two_regions[2, -1])}) == 3
    assert (GRAY == 100).all()
