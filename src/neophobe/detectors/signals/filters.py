"""Streaming filters for rows at irregular times, and Gaussian imputation of missing values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from neophobe.data import Array

REBASE_PERIODS = 10_000  # the running integrals restart after this many periods, to keep their precision


class MovingAverage:
    """Causal boxcar means over several spans. A row is weighted by the time since the previous row.

    The first row, and a row more than `max_step_s` after its predecessor, count as one period. Values before
    the first row are zero. Spans are finite, so a fault of any size is forgotten after a known time.
    """

    def __init__(
        self, spans: Sequence[float], inputs: Sequence[int], period_s: float, max_step_s: float
    ) -> None:
        """Output `i` averages input `inputs[i]` over `spans[i]` periods."""
        self._spans, self._inputs = np.array(spans), np.array(inputs)
        self._period_s, self._max_step_s, self._last_time = period_s, max_step_s, -np.inf
        self._clock = np.array([-max(spans), 0.0])  # in periods, without gaps
        # At each time of the clock: the integral, and the slope term of the step that ends there.
        self._integrals = self._slope_terms = np.empty(0)

    def __call__(self, times: Array, values: Array, rises: Array | None = None) -> Array:
        """Map finite (n, inputs, width) `values` to (n, outputs, width) means.

        With `rises` of the same shape, a value is the midpoint of a line that rises so much over its step.
        """
        if not self._integrals.size:
            self._integrals = self._slope_terms = np.zeros((2, *values.shape[1:]))
        steps = times - np.concatenate(([self._last_time], times[:-1]))
        steps = np.where(steps > self._max_step_s, 1.0, steps / self._period_s)
        clock = _extend_cumulative_sum(self._clock, steps)
        integrals = _extend_cumulative_sum(self._integrals, values * steps[:, None, None])

        starts = clock[-len(times) :, None] - self._spans
        after = clock.searchsorted(starts, "right")
        fractions = ((clock[after] - starts) / (clock[after] - clock[after - 1]))[..., None]
        # `take` on a flat index is several times as fast as an index for each axis.
        flat, indices = integrals.reshape(-1, values.shape[2]), after * values.shape[1] + self._inputs
        upper = flat.take(indices, axis=0)
        sums = (upper - flat.take(indices - values.shape[1], axis=0)) * fractions
        sums += integrals[-len(times) :].take(self._inputs, axis=1) - upper
        first = after[-1].min() - 1
        if rises is not None:
            slope_terms = np.concatenate((self._slope_terms, rises * (steps / 2)[:, None, None]))
            sums += slope_terms[after, self._inputs] * (fractions * (1 - fractions))
            self._slope_terms = slope_terms[first:]
        self._last_time, self._clock, self._integrals = times[-1], clock[first:], integrals[first:]
        if clock[first] > REBASE_PERIODS:
            self._clock, self._integrals = self._clock - clock[first], self._integrals - integrals[first]
        return sums / self._spans[:, None]


def _extend_cumulative_sum(totals: Array, terms: Array) -> Array:
    extended = np.concatenate((totals, terms))
    np.add.accumulate(extended[len(totals) - 1 :], out=extended[len(totals) - 1 :])
    return extended


class Delay:
    """Delays the rows of one segment by one row."""

    def __init__(self, initial: Array | float) -> None:
        self._last = np.array([initial])

    def __call__(self, rows: Array) -> Array:
        delayed, self._last = np.concatenate((self._last, rows[:-1])), rows[-1:]
        return delayed


class ValidityTimer:
    """Measures for how long each element has been valid without interruption."""

    def __init__(self) -> None:
        self._last_invalid: Array | float = -np.inf

    def __call__(self, times: Array, is_invalid: Array) -> Array:
        """Map (n, ...) booleans to the seconds since each was last true."""
        times = times.reshape(-1, *[1] * (is_invalid.ndim - 1))
        last_invalid = np.maximum.accumulate(np.where(is_invalid, times, self._last_invalid), axis=0)
        self._last_invalid = last_invalid[-1]
        return times - last_invalid


def group_by_pattern(is_missing: Array) -> Iterator[tuple[bytes, Array]]:
    """Yield each distinct row of the (n, ...) mask that has a true element, and the indices of its copies."""
    indices_by_pattern: dict[bytes, list[int]] = {}
    for index in is_missing.reshape(len(is_missing), -1).any(axis=1).nonzero()[0].tolist():
        indices_by_pattern.setdefault(is_missing[index].tobytes(), []).append(index)
    return ((pattern, np.array(indices)) for pattern, indices in indices_by_pattern.items())


def impute_gaussian(rows: Array, precision: Array) -> Array:
    """Replace NaN in (n, width) `rows` by the conditional mean under a zero-mean Gaussian.

    The Mahalanobis distance of the result equals that of the observed values under their marginal.
    """
    is_missing = np.isnan(rows)
    rows = np.where(is_missing, 0.0, rows)
    for pattern, indices in group_by_pattern(is_missing):
        missing = np.frombuffer(pattern, bool).nonzero()[0]
        block = precision[missing]
        rows[indices[:, None], missing] = -np.linalg.solve(block[:, missing], block @ rows[indices].T).T
    return rows
