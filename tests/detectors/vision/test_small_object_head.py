import numpy as np
import pytest
from detectors.vision.synthetic_frames import render_view

from neophobe.detectors.vision.small_object_head import SmallObjectHead, augment_image, paste_shapes
from neophobe.detectors.vision.tokens import PATCH_SIDE, TOKEN_WIDTH, quantize_tokens

IMAGE = render_view(0)[:224, :224]


def fit_and_score(tokens, labels):
    head = SmallObjectHead.fit(SmallObjectHead.compute_moments(tokens, labels), len(labels))
    return head.score_patches(tokens, np.ones(len(labels), bool))


@pytest.mark.parametrize("seed", range(5))
def test_labels_mark_the_changed_patches(seed):
    image, labels = paste_shapes(IMAGE, np.random.default_rng(seed))
    changed = (image != IMAGE).any(axis=2).reshape(16, PATCH_SIDE, 16, PATCH_SIDE).any(axis=(1, 3)).ravel()
    assert changed[labels == 1].all() and not changed[labels == 0].any()
    assert 0 < (labels == 1).mean() < 0.25


def test_examples_from_a_greyscale_image_stay_greyscale():
    rng = np.random.default_rng(0)
    image, _ = paste_shapes(augment_image(IMAGE[..., :1].repeat(3, axis=2), rng), rng)
    assert not np.ptp(image, axis=2).any()


def test_mean_score_is_0_for_normal_patches_and_1_for_pasted_patches():
    rng = np.random.default_rng(0)
    labels = rng.random(4000) < 0.1
    vectors = 1 + rng.normal(size=(1, 4000, TOKEN_WIDTH)) + labels[:, None] * rng.normal(size=TOKEN_WIDTH)
    scores = fit_and_score(quantize_tokens(vectors), labels)
    assert (scores[~labels].mean(), scores[labels].mean()) == pytest.approx((0, 1), abs=0.01)
    assert scores[~labels].max() < scores[labels].min()


def test_head_without_positive_examples_scores_0():
    assert not fit_and_score(quantize_tokens(np.ones((1, 50, TOKEN_WIDTH))), np.zeros(50)).any()
