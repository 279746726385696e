"""Attributes a row's score to channels, and gives each channel's expected range."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Bands, Explanation

BAND_DEVIATIONS = 3.0  # half the width of a band, in standard deviations
MAX_NAMED_CHANNELS, MIN_CONTRIBUTION = 5, 0.05  # the latter is a fraction of the total


@dataclass(frozen=True, eq=False)
class ResidualBatch:
    """A model's output for n rows. Arrays are (n, channels) unless noted."""

    times: Array  # (n,)
    observed: Array  # NaN for a missing value
    vectors: Array  # (n, views, columns) normalized residuals, from which scores and lessons are computed
    evidence: Array  # the squared residuals of each channel's own value and variability
    vibration: Array  # the signed part of `evidence` that is due to the channel's variability
    residuals: Array  # the smoothed regression residuals, in units of their held-out tails
    residual_units: Array  # the size of that unit in the regression's input space
    crosstalk: Array  # (channels, channels): row c has the residuals that a unit error in channel c causes
    salience: Array  # (n,) the size of the unsmoothed residuals
    # The expected values of some rows and their deviations, given a mask of the values not to rely on.
    estimate: Callable[[slice, Array], tuple[Array, Array]]


class Attribution:
    """Explains the rows of one `ResidualBatch`. `hazards` has the names of taught hazards, by row."""

    def __init__(
        self, channels: Sequence[str], batch: ResidualBatch, scores: Array, hazards: Mapping[int, str]
    ) -> None:
        self._channels, self._batch, self._hazards = channels, batch, hazards
        # The reconstruction-based contribution: the sum of squares that an error in one channel explains.
        weights = np.where(np.isnan(batch.observed), 0.0, 1 / batch.residual_units)
        explained = np.square((batch.residuals * weights) @ batch.crosstalk.T)
        explained /= np.square(weights) @ np.square(batch.crosstalk.T) + 1e-12
        self._contributions = (explained + batch.evidence) * (weights > 0)
        self._top_channels = self._contributions.argmax(axis=1)
        self._is_suspect = (np.arange(len(channels)) == self._top_channels[:, None]) & (scores >= 1)[:, None]

    def list_details(self) -> list[str]:
        """Return, for each row, the name of its hazard or else of the channel that contributes most."""
        top_channels = enumerate(self._top_channels.tolist())
        return [self._hazards.get(row) or self._channels[channel] for row, channel in top_channels]

    def compute_bands(self) -> Bands:
        observed, (expected, deviation) = (
            self._batch.observed,
            self._batch.estimate(slice(None), self._is_suspect),
        )
        errors = np.abs(self._remove_crosstalk(slice(None))) / BAND_DEVIATIONS + 0 * observed
        margin = BAND_DEVIATIONS * deviation
        return Bands(self._channels, observed, expected - margin, expected + margin, errors)

    def explain(self, row: int) -> Explanation:
        batch, rows, top = self._batch, slice(row, row + 1), self._top_channels[row]
        facts: dict[str, Any] = {"channels": []}
        text, signature = "no channel differs from what was expected", None
        if self._contributions[row, top] > 0:
            observed, expected = batch.observed[row], batch.estimate(rows, self._is_suspect[rows])[0][0]
            # The other channels are blamed only for what the top channel's error leaves unexplained.
            shares = np.minimum(np.square(self._remove_crosstalk(rows)[0]), self._contributions[row])
            shares[top] = self._contributions[row, top]
            shares /= shares.sum()
            facts["channels"] = [
                {
                    "name": self._channels[channel],
                    "share": float(shares[channel]),
                    "observed": float(observed[channel]),
                    "expected": float(expected[channel]),
                }
                for channel in np.argsort(-shares, kind="stable")[:MAX_NAMED_CHANNELS]
                if channel == top or shares[channel] >= MIN_CONTRIBUTION
            ]
            error, vibration = observed[top] - expected[top], batch.vibration[row, top]
            symptom = f"is {abs(error):.3g} {'above' if error >= 0 else 'below'} what was expected"
            if abs(vibration) > 2 / 3 * self._contributions[row, top]:
                symptom = f"varies {'more' if vibration > 0 else 'less'} than was expected"
            text, signature = f"{self._channels[top]} {symptom}", np.sqrt(shares)
        if hazard := self._hazards.get(row):
            facts["hazard"], text = hazard, f"{hazard}: {text}"
        return Explanation(text, facts, signature=signature)

    def _remove_crosstalk(self, rows: slice) -> Array:
        """Return the residuals without what each row's top channel causes in the other channels."""
        batch, top = self._batch, self._top_channels[rows, None]
        residuals, units = batch.residuals[rows], batch.residual_units[rows]
        caused = np.take_along_axis(residuals * units, top, axis=1) * batch.crosstalk[top[:, 0]] / units
        np.put_along_axis(caused, top, 0.0, axis=1)
        return residuals - caused
