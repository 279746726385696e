"""Grouped cross-validation: assigns training rows to folds, and scores each fold with the other folds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from neophobe.data import Array

ModelT = TypeVar("ModelT")

NO_FOLD = -1  # the fold of a row that is never held out


class Folds:
    """Assigns rows to `count` folds of similar size, keeping each run in one fold.

    Neighbouring rows are near duplicates, so splitting a run would leak training data. Only a run with more
    than the fraction `lopsided` of all rows is split, into `count` contiguous blocks.
    """

    def __init__(self, runs: Array, times: Array, count: int, lopsided: float) -> None:
        """`runs` and `times` are (n,): each row's run index, and its time within that run."""
        fold_sizes = np.zeros(count)
        self.rows = np.zeros(len(runs), int)  # (n,) the fold of each row
        self._blocks: dict[int, tuple[Array, Array]] = {}  # by run: block boundary times, and block folds
        for run in np.unique(runs).tolist():
            run_times = times[runs == run]
            block_count = count if len(run_times) > lopsided * len(runs) else 1
            folds = np.argsort(fold_sizes, kind="stable")[:block_count]
            fold_sizes[folds] += len(run_times) / block_count
            self._blocks[run] = np.quantile(run_times, np.arange(1, block_count) / block_count), folds
            self.rows[runs == run] = self.get_folds(run, run_times)

    def get_folds(self, run: int, times: Array) -> Array:
        """Return the fold at each of `times` in `run`, also for rows that the constructor did not get."""
        boundaries, folds = self._blocks.get(run, (np.empty(0), np.zeros(1, int)))
        return folds[boundaries.searchsorted(times)]


class CrossValidation(Generic[ModelT]):
    """One model for each held-out fold, and one of all training rows. Each is fitted on first use."""

    def __init__(
        self, folds: Array, fit: Callable[[Array], ModelT], training_mask: Array | bool = True
    ) -> None:
        """`folds` is (n,) fold indices. `fit` gets an (n,) boolean mask of the rows to train on.

        Rows outside the (n,) `training_mask`, such as outliers, are predicted but never trained on.
        """
        self.folds, self._fit = folds, fit
        self.training_mask: Array = np.broadcast_to(training_mask, folds.shape)
        self._training_folds = set(folds[self.training_mask].tolist())
        self._models: dict[int, ModelT] = {}

    @property
    def full_model(self) -> ModelT:
        """The model of all training rows."""
        return self.get_model(NO_FOLD)

    def get_model(self, fold: int) -> ModelT:
        """Return the model trained without `fold`: the full model, if `fold` has no training row."""
        fold = fold if fold in self._training_folds else NO_FOLD
        if fold not in self._models:
            self._models[fold] = self._fit(self.training_mask & ((self.folds != fold) | (fold == NO_FOLD)))
        return self._models[fold]

    def predict(self, predict_rows: Callable[[ModelT, Array], Array]) -> Array:
        """Return (n, ...) out-of-fold predictions, from one `predict_rows(model, row_indices)` per fold."""
        rows_by_fold = {fold: np.flatnonzero(self.folds == fold) for fold in np.unique(self.folds).tolist()}
        predictions = [predict_rows(self.get_model(fold), rows) for fold, rows in rows_by_fold.items()]
        return np.concatenate(predictions)[np.concatenate(list(rows_by_fold.values())).argsort()]


def select_validation_rows(runs: Array, times: Array) -> Array:
    """Return an (n,) mask of one fold of five, for a method that is too slow to train once per fold."""
    if len(runs) < 10:
        return np.arange(len(runs)) == len(runs) // 2
    folds = Folds(runs, times, count=5, lopsided=0.4).rows
    fractions = np.bincount(folds, minlength=5) / len(folds)
    # Choose the fold whose size is closest to a fifth. Break ties in favour of the middle fold.
    return folds == min(
        np.flatnonzero(fractions), key=lambda fold: (abs(fractions[fold] - 0.2).round(2), abs(fold - 2))
    )
