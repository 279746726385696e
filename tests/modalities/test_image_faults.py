from itertools import pairwise

import numpy as np
import pytest
from synthetic import render_scene

from neophobe.modalities.image_faults import IMAGE_FAULTS, _draw_line


@pytest.mark.parametrize("name", IMAGE_FAULTS)
def test_fault_is_seeded_and_pure_and_grows_with_its_size(name):
    fault, rgb = IMAGE_FAULTS[name], render_scene(0, 0, 200)
    rgb.flags.writeable = False
    assert (fault.apply(rgb, fault.sizes[2], 1) == fault.apply(rgb, fault.sizes[2], 1)).all()
    assert (fault.apply(rgb, fault.sizes[2], 1) != fault.apply(rgb, fault.sizes[2], 2)).any()
    changes = [np.abs(fault.apply(rgb, size, 1) - rgb.astype(int)).sum() for size in fault.sizes]
    assert all(0 < less < more for less, more in pairwise(changes))


@pytest.mark.parametrize("name", IMAGE_FAULTS)
@pytest.mark.parametrize("shape", [(120, 160), (1, 1), (300, 8)])
def test_gray_image_stays_gray_at_any_shape(name, shape):
    fault = IMAGE_FAULTS[name]
    painted = fault.apply(np.full((*shape, 3), 110, np.uint8), fault.sizes[-1], 0)
    assert painted.shape == (*shape, 3) and np.ptp(painted, axis=2).max() == 0


@pytest.mark.parametrize("side", [224, 640])
def test_line_has_the_requested_width(side):
    position = np.linspace(-0.1, 1.1, 80)
    alpha = _draw_line(np.zeros((side, side, 3)), 0.4 + 0.05 * position, position, 0.01)
    assert alpha.mean() == pytest.approx(0.01, rel=0.1)


def test_object_has_the_requested_area():
    black = np.zeros((480, 640, 3), np.uint8)  # on which its shadow does not show
    for seed in range(4):
        level = IMAGE_FAULTS["object"].apply(black, 0.003, seed).max(axis=2)
        assert (level > np.median(level[level > 0]) / 2).mean() == pytest.approx(0.003, rel=0.15)
