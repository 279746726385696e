"""The known views of places, and the similarity of a frame to them. docs/places.md explains the method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from neophobe.data import Array
from neophobe.detectors.vision.encoder import EncodedFrame, EncoderSession
from neophobe.detectors.vision.gallery import DuplicateFilter, Gallery, Snapshot, select_spaced_indices
from neophobe.detectors.vision.tokens import (
    BANK_SCALE,
    MAX_WEIGHT,
    PRODUCT_TO_COSINE,
    TOKEN_SCALE,
    TOKEN_WIDTH,
    ZERO_POINT,
    dequantize_tokens,
    normalize_vectors,
    quantize_tokens,
)

CELL_GRID_SIZE = 8  # a known view is stored as a grid of pooled tokens, its *cells*, with this side
MAX_PROBE_VIEWS = 48  # known views that are used as held-out queries
MAX_LOGIT = 80  # exp() of it is within the range of float32
MIN_CENTRED_NORM = 0.03  # a smaller norm of a view's centred cells is quantization noise


@dataclass(frozen=True)
class MatchingParameters:
    shortlist_size: int = 32  # views, chosen by their descriptors, that are matched cell by cell
    grid_sizes: tuple[int, ...] = (CELL_GRID_SIZE,)  # that a frame is pooled to; similarities are averaged
    mean_view_weight: float = 0.8  # fraction of the mean view to subtract; 1 would erase a single view
    mean_cell_weight: float = 1.0  # fraction of a view's mean cell to subtract from its cells
    temperature: float = 0.03  # of the dual softmax; 0 gives hard mutual nearest neighbours
    vertical_sigma: float = 0.2  # in frame heights; downweights pairs at different heights
    top_view_count: int = 3  # averaged per place, so that one view through its door is no match
    min_similarity: float = 0.01
    background_view_count: int = 12
    background_weight: float = 0.75
    saturation_variance: float = 0.06  # of the descriptors; below it, the background weight shrinks
    impostor_range: tuple[float, float] = (0.045, 0.2)
    margin: float = 0.015  # by which a known place must exceed the impostor level


@dataclass(frozen=True)
class PlaceMatch:
    place: str
    similarity: float
    background: float  # the frame's weighted similarity to dissimilar views
    view: Snapshot  # the best-matching view

    def compute_score(self, impostor_level: float, matching: MatchingParameters) -> float:
        """Return the raw score: the similarity required of a known place, divided by the actual one."""
        required = self.background + impostor_level + matching.margin
        return required / max(self.similarity, matching.min_similarity)


@dataclass(frozen=True, eq=False)
class Atlas:
    """The known views."""

    places: Sequence[str]  # of each view
    gallery: Gallery
    cells: Array  # (views, CELL_GRID_SIZE**2, TOKEN_WIDTH) uint8

    @classmethod
    def concatenate(cls, atlases: Sequence[Atlas]) -> Atlas:
        if len(atlases) == 1:
            return atlases[0]
        return cls(
            [place for atlas in atlases for place in atlas.places],
            Gallery.concatenate([atlas.gallery for atlas in atlases]),
            np.concatenate([atlas.cells for atlas in atlases]),
        )

    @cached_property
    def _views_by_place(self) -> dict[str, Array]:
        names = np.array(self.places, dtype=object)
        return {place: np.flatnonzero(names == place) for place in dict.fromkeys(self.places)}

    @cached_property
    def _cell_sums(self) -> Array:
        return self.cells.sum(axis=0, dtype=np.uint32)

    @cached_property
    def _descriptor_variance(self) -> float:
        return float(dequantize_tokens(self.gallery.descriptors).var(axis=0).sum())

    def match(
        self,
        tokens: Array,
        session: EncoderSession,
        matching: MatchingParameters,
        excluded_views: Array | None = None,
    ) -> list[PlaceMatch]:
        """Return the shortlisted places, best first, as if `excluded_views` were not in the atlas."""
        ranked = np.argsort(-self.gallery.compute_similarities(tokens, session), kind="stable")
        cell_sums = self._cell_sums
        if excluded_views is not None:
            ranked = ranked[~np.isin(ranked, excluded_views)]
            cell_sums = cell_sums - self.cells[excluded_views].sum(axis=0, dtype=np.uint32)
        # Use the same background views for every frame, so that a change of rank cannot move the background.
        background_views = np.sort(ranked)[select_spaced_indices(len(ranked), matching.background_view_count)]
        shortlist = ranked[: matching.shortlist_size]
        cells, mean_view = (
            self.cells[np.append(shortlist, background_views)],
            dequantize_tokens(cell_sums / len(ranked)),
        )
        similarities, to_background = np.split(
            _compute_similarities(cells, tokens, mean_view, session, matching), [len(shortlist)]
        )
        lowest = np.sort(to_background)[: len(to_background) - len(to_background) // 3]
        weight = matching.background_weight * min(self._descriptor_variance / matching.saturation_variance, 1)
        background = weight * float(lowest.sum()) / max(len(lowest), 1)

        ranks_by_place: dict[str, list[int]] = {}
        for rank in np.argsort(-similarities, kind="stable").tolist():
            ranks_by_place.setdefault(self.places[shortlist[rank]], []).append(rank)
        matches = []
        for place, ranks in ranks_by_place.items():
            padded = [*similarities[ranks], *[similarities.min()] * matching.top_view_count]
            similarity = float(
                np.mean(padded[: min(matching.top_view_count, len(self._views_by_place[place]))])
            )
            matches.append(PlaceMatch(place, similarity, background, self.gallery[shortlist[ranks[0]]]))
        # Round, so that floating-point noise cannot reorder tied places.
        return sorted(matches, key=lambda match: -round(max(match.similarity, matching.min_similarity), 9))

    def estimate_impostor_level(self, session: EncoderSession, matching: MatchingParameters) -> float:
        """Return the median similarity of an unknown place, by leave-one-place-out matching."""
        low, high = matching.impostor_range
        if len(self._views_by_place) == 1 or low == high:
            return low

        def match_view(view: int) -> float:
            same_place_views = self._views_by_place[self.places[view]]
            return self.match(self.cells[view][None], session, matching, same_place_views)[0].similarity

        similarities = session.cores.map(match_view, select_spaced_indices(len(self.places), MAX_PROBE_VIEWS))
        return float(np.clip(np.median(similarities), low, high))


class AtlasBuilder:
    """Collects views, skipping near duplicates within each place."""

    def __init__(self) -> None:
        self._duplicates: dict[str, DuplicateFilter] = {}
        self._places: list[str] = []
        self._snapshots: list[Snapshot] = []
        self._cells = bytearray()  # concatenating a list of arrays would double the peak memory

    def add(self, encoded: EncodedFrame, place: str) -> None:
        if not self._duplicates.setdefault(place, DuplicateFilter()).is_duplicate(encoded.tokens):
            self._places.append(place)
            self._snapshots.append(Snapshot.from_frame(encoded))
            self._cells += compute_cells(encoded.tokens).tobytes()

    def finish(self) -> Atlas:
        cells = np.frombuffer(self._cells, np.uint8).reshape(-1, CELL_GRID_SIZE**2, TOKEN_WIDTH)
        return Atlas(self._places, Gallery.from_snapshots(self._snapshots), cells)


def compute_cells(tokens: Array) -> Array:
    """Return a frame's (CELL_GRID_SIZE**2, TOKEN_WIDTH) uint8 cells, pooled from the last block."""
    return quantize_tokens(_pool_patches(dequantize_tokens(tokens[-1]), CELL_GRID_SIZE))


def _compute_similarities(
    views: Array, tokens: Array, mean_view: Array, session: EncoderSession, matching: MatchingParameters
) -> Array:
    """Return the similarities of a frame's `tokens` to (views, cells, width) `views`; 1 for a duplicate.

    Centring is linear, so for `views` it is applied to the products, which are far fewer than their values.
    Centred cells are normalized together, so that constant ones, such as a fisheye's ring, stay near zero.
    """
    offset, mean_cell_weight = matching.mean_view_weight * mean_view, matching.mean_cell_weight
    patches, view_weights = dequantize_tokens(tokens[-1]), _compute_cell_weights(session, CELL_GRID_SIZE)
    sums = np.zeros(len(views))
    for grid_size in matching.grid_sizes:
        step, frame_weights = grid_size // CELL_GRID_SIZE, _compute_cell_weights(session, grid_size)
        cells = normalize_vectors(_pool_patches(patches, grid_size))
        cells -= (
            offset.reshape(CELL_GRID_SIZE, -1, TOKEN_WIDTH)
            .repeat(step, 0)
            .repeat(step, 1)
            .reshape(cells.shape)
        )
        cells -= mean_cell_weight * (frame_weights @ cells)
        cells *= BANK_SCALE / max(math.sqrt(frame_weights @ (cells**2).sum(axis=1)), MIN_CENTRED_NORM)
        bank = np.clip(np.rint(cells.T), -MAX_WEIGHT, MAX_WEIGHT)
        products = session.compute_products(views.reshape(-1, TOKEN_WIDTH), bank.astype(np.int8, order="C"))
        products = products.reshape(len(views), CELL_GRID_SIZE**2, -1).astype(np.float32)
        products -= TOKEN_SCALE * offset @ bank
        products -= mean_cell_weight * (view_weights @ products)[:, None]
        sums += _aggregate_mutual_matches(products, frame_weights > 0, matching)
    norms = _compute_centred_norms(views, offset, view_weights, mean_cell_weight)
    return sums / (norms * len(matching.grid_sizes) * (view_weights > 0).sum())


def _compute_centred_norms(views: Array, offset: Array, weights: Array, mean_cell_weight: float) -> Array:
    """Return each view's RMS cell norm, after subtracting `offset` and then the weighted mean cell."""
    cells, weighted_offset = views.astype(np.float32), (weights[:, None] * offset).ravel()
    products = (
        cells.reshape(len(cells), -1) @ weighted_offset - ZERO_POINT * weighted_offset.sum()
    ) / TOKEN_SCALE
    means = dequantize_tokens(weights @ cells) - weights @ offset
    mean_terms = mean_cell_weight * (2 - mean_cell_weight) * (means**2).sum(axis=1)
    squared_norms = 1 - 2 * products + weighted_offset @ offset.ravel() - mean_terms
    return np.sqrt(np.maximum(squared_norms, MIN_CENTRED_NORM**2))


def _aggregate_mutual_matches(products: Array, valid_cells: Array, matching: MatchingParameters) -> Array:
    """Sum the (views, view cells, frame cells) `products` of mutual nearest neighbours, for each view.

    Occluded cells have no mutual match and add nothing. The dual softmax makes the matching soft, since a
    near tie would otherwise turn quantization noise into a jump of the score.
    """
    if matching.temperature:
        logits = products * np.float32(PRODUCT_TO_COSINE / matching.temperature)
        odds = np.exp(logits.clip(-MAX_LOGIT, MAX_LOGIT))
        pairs = odds / odds.sum(axis=1, keepdims=True) * (odds / odds.sum(axis=2, keepdims=True))
    else:
        pairs = np.arange(len(valid_cells)) == products.argmax(axis=2)[..., None]
        pairs &= products == products.max(axis=1, keepdims=True)
    weights = (
        PRODUCT_TO_COSINE * valid_cells * _compute_vertical_weights(len(valid_cells), matching.vertical_sigma)
    )
    return (products * pairs).reshape(len(products), -1) @ weights.ravel()


@cache
def _compute_vertical_weights(cell_count: int, sigma: float) -> Array:
    """Return (view cells, frame cells) Gaussian weights of the difference between two cells' heights."""
    view_heights, frame_heights = (
        (np.arange(side**2) // side + 0.5) / side for side in (CELL_GRID_SIZE, math.isqrt(cell_count))
    )
    return np.exp(-0.5 * ((view_heights[:, None] - frame_heights) / sigma) ** 2)


def _pool_patches(patches: Array, side: int) -> Array:
    """Area-average a square grid of (patches, width) vectors to (side**2, width)."""
    grid_size = math.isqrt(len(patches))
    cell_rows, patch_rows = np.eye(side, dtype=np.float32), np.eye(grid_size, dtype=np.float32)
    overlaps = cell_rows.repeat(grid_size, axis=1) @ patch_rows.repeat(side, axis=0) / grid_size
    rows = (overlaps @ patches.reshape(grid_size, -1)).reshape(side, grid_size, -1)
    return (overlaps @ rows).reshape(side**2, -1)


def _compute_cell_weights(session: EncoderSession, side: int) -> Array:
    """Return (side**2,) weights that sum to 1: equal for cells that overlap a valid patch, otherwise 0."""
    is_valid = _pool_patches(session.encoder.valid_patches, side)[:, 0] > 0
    return (is_valid / is_valid.sum()).astype(np.float32)
