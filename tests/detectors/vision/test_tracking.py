import numpy as np
import pytest

from neophobe.data import Focus
from neophobe.detectors.vision.heatmap import track_object
from neophobe.detectors.vision.tokens import TOKEN_WIDTH, quantize_tokens

FRAME_COUNT, GRID_SIZE = 6, 8
FLOOR, BOTTLE, KETTLE = range(3)


@pytest.fixture(scope="module")
def scene():
    """Return patch labels, and the arguments of `track_object` after `focus`.

    A bottle crosses the bottom and leaves the view. A similar kettle stays at the top, with a rising score.
    """
    labels = np.full((FRAME_COUNT, GRID_SIZE, GRID_SIZE), FLOOR)
    labels[:, :2, 5:7] = KETTLE
    for index in range(4):
        labels[index, 5:7, 2 * index : 2 * index + 2] = BOTTLE
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, TOKEN_WIDTH))
    features[KETTLE] += 2 * features[BOTTLE]
    noise = 0.1 * rng.normal(size=(FRAME_COUNT, 1, GRID_SIZE**2, TOKEN_WIDTH))
    tokens = quantize_tokens(features[labels.reshape(FRAME_COUNT, 1, -1)] + noise)
    heatmaps = np.choose(labels, [0.5, 1.3, 1.1 + 0.1 * np.arange(FRAME_COUNT)[:, None, None]])
    nominal_distances = np.where(labels, 0.5, 0.1).reshape(FRAME_COUNT, -1)
    return labels, (np.arange(FRAME_COUNT) / 10, tokens, heatmaps, nominal_distances)


@pytest.mark.parametrize(
    ("focus", "expected_label"),
    [
        (Focus(), KETTLE),
        (Focus(time=0.1), BOTTLE),
        (Focus((0.4, 0.5, 0.9, 1.0), 0.2), BOTTLE),
        (Focus((0.0, 0.5, 0.25, 1.0)), BOTTLE),
        (Focus((0.5, 0.0, 1.0, 0.3), 0.0), KETTLE),
    ],
)
def test_only_the_selected_object_is_tracked_forwards_and_backwards(scene, focus, expected_label):
    labels, arguments = scene
    assert np.array_equal(track_object(focus, *arguments), labels == expected_label)


def test_box_smaller_than_a_patch_selects_that_patch(scene):
    labels, arguments = scene
    masks = track_object(Focus((0.63, 0.01, 0.64, 0.02), 0.0), *arguments)
    assert masks[0, 0, 5] and (labels[masks] == KETTLE).all()
