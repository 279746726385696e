"""Tests place matching on synthetic tokens: sums of random patterns for the building, place and view."""

from types import SimpleNamespace

import numpy as np
import pytest

from neophobe.detectors.vision.atlas import CELL_GRID_SIZE, Atlas, MatchingParameters
from neophobe.detectors.vision.gallery import Gallery, Snapshot, compute_descriptor
from neophobe.detectors.vision.tokens import TOKEN_WIDTH, ZERO_POINT, quantize_tokens
from neophobe.support.compute import Cores

SESSION = SimpleNamespace(
    encoder=SimpleNamespace(valid_patches=np.ones(CELL_GRID_SIZE**2, bool)),
    cores=Cores(1),
    compute_products=lambda tokens, bank: (tokens.astype(np.float32) - ZERO_POINT) @ bank.astype(np.float32),
)
MATCHING = MatchingParameters()


def generate_pattern(*seed):
    return np.random.default_rng(seed).normal(size=(CELL_GRID_SIZE**2, TOKEN_WIDTH))


def generate_view(place, index, building_weight=0.0, constant_cell_count=0):
    cells = (
        building_weight * generate_pattern(0) + generate_pattern(1, place) + generate_pattern(2, place, index)
    )
    cells[:constant_cell_count] = generate_pattern(3)[:constant_cell_count]
    return quantize_tokens(cells)[None]


def generate_views(places, **options):
    return [(str(place), generate_view(place, index, **options)) for place in places for index in range(5)]


def build_atlas(views):
    places, view_tokens = zip(*views, strict=True)
    gallery = Gallery.from_snapshots(
        [Snapshot("", 0.0, b"", compute_descriptor(tokens)) for tokens in view_tokens]
    )
    return Atlas(places, gallery, np.concatenate(view_tokens))


@pytest.mark.parametrize(
    "options",
    [{}, {"building_weight": 2.0}, {"constant_cell_count": 32}],
    ids=["distinct", "similar", "fisheye ring"],
)
def test_features_common_to_all_views_do_not_make_a_place_known(options):
    atlas = build_atlas(generate_views(range(4), **options))
    level = atlas.estimate_impostor_level(SESSION, MATCHING)
    known, unknown = (
        atlas.match(generate_view(place, 99, **options), SESSION, MATCHING)[0] for place in (2, 7)
    )
    assert known.place == "2"
    assert known.compute_score(level, MATCHING) < 1 <= unknown.compute_score(level, MATCHING)


def test_excluding_views_equals_an_atlas_without_them():
    tokens = generate_view(1, 99)
    actual = build_atlas(generate_views([0, 1, 2])).match(tokens, SESSION, MATCHING, np.arange(5, 10))
    expected = build_atlas(generate_views([0, 2])).match(tokens, SESSION, MATCHING)
    assert [(match.place, match.similarity, match.background) for match in actual] == [
        (match.place, match.similarity, match.background) for match in expected
    ]


def test_impostor_level_is_clipped_to_its_range_for_duplicate_places():
    views = generate_views(range(4))
    copies = [
        (f"copy of {place}", generate_view(place, index)) for place in range(4) for index in range(5, 10)
    ]
    levels = [build_atlas(views + extra).estimate_impostor_level(SESSION, MATCHING) for extra in ([], copies)]
    assert tuple(levels) == MATCHING.impostor_range


def test_single_view_matches_only_itself():
    atlas = build_atlas([("dock", generate_view(0, 0))])
    level = atlas.estimate_impostor_level(SESSION, MATCHING)
    same, other = (atlas.match(generate_view(place, 0), SESSION, MATCHING)[0] for place in (0, 1))
    assert same.compute_score(level, MATCHING) < 1 <= other.compute_score(level, MATCHING)


def test_similarity_is_stable_when_cells_nearly_tie():
    """The two halves of the view are nearly equal, so noise decides which cell is the best match."""
    cells = np.tile(generate_pattern(4)[:32], (2, 1)) + 0.01 * generate_pattern(5)
    atlas = build_atlas([*generate_views(range(3)), ("equal halves", quantize_tokens(cells)[None])])
    queries = [cells + 0.5 * generate_pattern(6) + 0.02 * generate_pattern(7, seed) for seed in range(20)]
    similarities = [
        atlas.match(quantize_tokens(query)[None], SESSION, MATCHING)[0].similarity for query in queries
    ]
    assert np.ptp(similarities) < 0.02 * np.mean(similarities)
