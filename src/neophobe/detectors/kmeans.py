"""k-means clustering (Lloyd's algorithm)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from neophobe.data import Array

CHUNK_SIZE = 512  # points assigned at once, so that their distances stay in the CPU cache


def _make_euclidean_search(centres: Array) -> Callable[[Array], Array]:
    half_squared_norms = (centres**2).sum(axis=1) / 2
    return lambda points: (half_squared_norms - points @ centres.T).argmin(axis=1)


def fit_kmeans(
    points: Array,
    centres: Array,
    iteration_count: int,
    make_search: Callable[[Array], Callable[[Array], Array]] = _make_euclidean_search,
) -> tuple[Array, Array]:
    """Refine the initial (k, width) `centres` on (n, width) `points`. Return the centres and (n,) labels.

    `make_search(centres)` returns a function that maps points to the indices of their nearest centres.
    """
    centres = centres.astype(np.float32)
    chunks = np.split(points, range(CHUNK_SIZE, len(points), CHUNK_SIZE))
    for _ in range(iteration_count):
        labels = np.concatenate(list(map(make_search(centres), chunks)))
        order = np.argsort(labels, kind="stable")
        used_labels, starts = np.unique(labels[order], return_index=True)
        for label, members in zip(used_labels, np.split(order, starts[1:]), strict=True):
            centres[label] = points[members].sum(axis=0, dtype=np.float32) / len(members)
    return centres, labels
