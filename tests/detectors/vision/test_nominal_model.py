import numpy as np
import pytest

from neophobe.detectors.vision.nominal_model import PatchScoreNormalizer

ALL_PATCHES = np.ones(256, bool)


def stack_distances(patch_distances):
    """Return (frames, 4, 256) distances, equal for the three banks and the Gaussian."""
    return np.repeat(np.reshape(patch_distances, (-1, 1, 256)), 4, axis=1).astype(np.float32)


@pytest.fixture(scope="module")
def normalizer():
    """Fitted to a view with clutter in its upper half, and bare floor in its lower half."""
    distances = np.random.default_rng(0).lognormal(0, 1, (200, 16, 16)) ** np.repeat([0.4, 0.1], 8)[:, None]
    return PatchScoreNormalizer.fit(stack_distances(distances), ALL_PATCHES)


def score_region(normalizer, rows, columns, distance, valid_patches=ALL_PATCHES):
    distances = np.ones((16, 16))
    distances[rows, columns] = distance
    return normalizer.score_heatmap(normalizer.compute_heatmap(stack_distances(distances)[0], valid_patches))


def test_small_object_scores_higher_on_a_bare_floor_than_in_clutter(normalizer):
    assert score_region(normalizer, 13, slice(7, 9), 3) > 1.15 * score_region(normalizer, 2, slice(7, 9), 3)


def test_small_object_scores_higher_than_a_whole_view_at_the_same_distance(normalizer):
    whole_view, normal = (score_region(normalizer, slice(16), slice(16), distance) for distance in (3, 1))
    assert score_region(normalizer, slice(12, 14), slice(7, 9), 3) > whole_view > 2.9 * normal


def test_masked_patch_does_not_affect_the_score(normalizer):
    valid_patches = np.arange(256) != 13 * 16 + 7
    assert score_region(normalizer, 13, 7, 50, valid_patches) == score_region(
        normalizer, 13, 7, 1, valid_patches
    )


def test_score_is_finite_if_all_training_distances_were_0():
    normalizer = PatchScoreNormalizer.fit(stack_distances(np.zeros((10, 256))), ALL_PATCHES)
    assert np.isfinite(score_region(normalizer, 3, 3, 1))
