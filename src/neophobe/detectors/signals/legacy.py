"""Inference for signals models saved in formats 1 and 2. Nothing trains such a model.

Its constants are those of the releases that saved the models, and never change.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from neophobe.data import Array
from neophobe.detectors.signals.attribution import ResidualBatch
from neophobe.detectors.signals.filters import (
    Delay,
    MovingAverage,
    ValidityTimer,
    group_by_pattern,
    impute_gaussian,
)
from neophobe.detectors.signals.rows import Hold, Sampling
from neophobe.detectors.signals.transform import TEMPERATURE_NAME
from neophobe.survey.exclusions import split_name_words

# A state is (3, columns): the value, its soft sign, and its mean over 4 periods.
VALUE, SIGN, MEAN = range(3)
# Each column has four residuals: of a regression on the other sensors, of one that also has its own mean,
# of its value, and of its distance from its mean. The first four views are their moving averages.
OTHERS, PAST, LEVEL, VARIATION = range(4)
MIN_ERROR_CODE = 99  # a learned error code nearer to zero, such as 0 V, is a plausible measurement


@dataclass(frozen=True, eq=False)
class LegacyModel:
    """Has a column for each channel, and then a second for each angle, which becomes its sine and cosine."""

    min_hazard_cosine = 0.4

    sampling: Sampling
    error_codes: Array  # (codes, 4): channel, low, high, and the seconds for which it counts as missing
    drift_bounds: Array  # (slow channels, 3): channel, low, high
    drift_span_s: float  # the time constant of the mean that is subtracted from a slow channel
    period_s: float
    gap_s: float
    max_span: float  # periods
    timeouts_s: Array  # (channels,)
    is_sloped: bool  # whether the mean in a state interpolates linearly between rows
    angles: Array  # channel indices
    turns: Array  # (angles,) a full turn in each angle's unit
    quaternions: list[Array]  # the channel indices of each
    quaternion_axes: list[Array]  # q becomes q (q . axis), which is invariant to its sign
    centre: Array  # (columns,)
    scale: Array  # (columns,)
    resolution: Array  # (columns,) the dead zone of values and residuals
    mean: Array  # (3 * columns,) of the states
    precision: Array  # the inverse of their covariance
    sensors: Array  # (columns,) columns with the same number do not predict each other
    cell_whitening: Array  # (columns, columns)
    cell_centres: Array  # (cells, columns), whitened
    cell_statistics: Array  # (cells, 8 * columns): the residuals' means, then their log deviations
    views: Array  # (views, 5): residual, span, clip limit, span of the cap or 0, floor of the logarithm or 0
    log_means: Array  # (views, columns) of the logarithmic views
    whitening: Array  # (views, columns, columns)
    tails: Array  # (views, columns)
    windows: LegacyWindows | None  # the last view, in format 2
    weights: Array  # (views,) in the pooled score
    solo_weights: Array  # (views,) the score is at least this fraction of each view's length
    states: Array  # (n, 3, columns) normal states, on which the effect of missing channels is measured
    examples: Array  # (n, views, columns) held-out residuals

    @property
    def warm_up_s(self) -> float:
        return 20 * self.period_s

    def compute_scores(self, vectors: Array) -> Array:
        squares = np.einsum("...c,...c->...", vectors, vectors)
        pooled = np.expm1(np.log1p(squares) @ self.weights)
        return np.sqrt(np.maximum(pooled, (squares * self.solo_weights**2).max(axis=-1)))

    def start(self) -> Callable[[Array, Array], ResidualBatch | None]:
        return _LegacyScorer(self)

    def compute_residuals(self, states: Array) -> tuple[Array, Array]:
        """Return the (n, 4, columns) residuals about their means in similar states, and their deviations."""
        values, shape = states[:, VALUE], (len(states), 4, states.shape[2])
        centred = impute_gaussian(states.reshape(len(states), -1) - self.mean, self.precision)
        regressed = (centred @ self.regression_weights).reshape(len(states), 2, -1) + 0 * values[:, None]
        entries = np.hstack((regressed, values[:, None], np.abs(values - states[:, MEAN])[:, None]))
        statistics = self._interpolate_cells(values, self.cell_whitening, self.cell_centres)
        for pattern, rows in group_by_pattern(np.isnan(values)):  # project out the missing columns
            is_missing = np.frombuffer(pattern, bool)
            basis = np.linalg.qr(self.cell_whitening[is_missing].T, "complete")[0][:, is_missing.sum() :]
            statistics[rows] = self._interpolate_cells(
                np.nan_to_num(values[rows]), self.cell_whitening @ basis, self.cell_centres @ basis
            )
        means, log_deviations = np.split(statistics, 2, axis=1)
        residuals = entries - means.reshape(shape)
        dead_zone = residuals.clip(-self.resolution, self.resolution)
        return residuals - dead_zone, np.exp(log_deviations).reshape(shape)

    def _interpolate_cells(self, values: Array, whitening: Array, centres: Array) -> Array:
        """Return the cells' statistics, weighted by the inverse fourth power of their squared distances."""
        keys = values @ whitening
        distances = keys @ (-2.0 * centres.T) + (np.square(centres, dtype=float).sum(axis=1) + 0.01)
        distances += np.square(keys).sum(axis=1, keepdims=True)
        nearest = distances.min(axis=1, keepdims=True)
        weights = np.square(1 / np.square((distances - nearest**2 / (nearest + 12)).astype(np.float32)))
        return (weights @ self.cell_statistics) / weights.sum(axis=1, keepdims=True, dtype=float)

    def compute_inflation(self, pattern: bytes) -> Array:
        """Return the (4, columns) factors by which deviations grow without the features in `pattern`."""
        states, is_missing = self.states.astype(np.float64), np.frombuffer(pattern, bool).reshape(3, -1)
        full = np.divide(*self.compute_residuals(states))
        change = np.divide(*self.compute_residuals(np.where(is_missing, np.nan, states))) - full
        inflation = np.hypot(1, np.quantile(np.abs(np.nan_to_num(change)), 0.99, axis=0) / self.tails[:4])
        lengths = np.linalg.norm(self.whiten(self.impute_residuals(change / inflation)), axis=2)
        return inflation * np.hypot(1, np.quantile(lengths, 0.99, axis=0))[:, None]

    def impute_residuals(self, residuals: Array) -> Array:
        pairs = zip(residuals.swapaxes(0, 1), self.whitening, strict=False)
        return np.stack([impute_gaussian(view, matrix @ matrix.T) for view, matrix in pairs], axis=1)

    def whiten(self, views: Array) -> Array:
        return (views.swapaxes(0, 1) @ self.whitening[: views.shape[1]]).swapaxes(0, 1)

    @cached_property
    def regression_weights(self) -> Array:
        """(3 * columns, 2 * columns): maps a centred state to the residuals OTHERS and PAST."""
        weights = np.empty((len(self.mean), 2, len(self.sensors)))
        for sensor in np.unique(self.sensors):
            columns = np.flatnonzero(self.sensors == sensor)
            for residual, hidden_count in (OTHERS, 3), (PAST, 2):
                hidden = (np.arange(hidden_count)[:, None] * len(self.sensors) + columns).ravel()
                solution = np.linalg.solve(self.precision[np.ix_(hidden, hidden)], self.precision[hidden])
                weights[:, residual, columns] = solution[: len(columns)].T
        return weights.reshape(len(self.mean), -1)


@dataclass(frozen=True, eq=False)
class LegacyWindows:
    """Prototypes of normal windows along their principal axes."""

    ignored: Array  # (columns,) true for those that had no sample in training
    mean: Array  # (length * columns,)
    axes: Array  # (length * columns, axes)
    gains: Array  # (axes + 1,) which whiten each axis, and then the remainder
    prototypes: Array  # (prototypes, axes), whitened
    scale: float

    def compute_residuals(self, windows: Array) -> Array:
        """Return (n, columns) vectors that point away from the nearest prototype, scaled to its distance."""
        centred, gains = windows - self.mean, self.gains[:-1]
        keys = centred @ self.axes * gains
        distances = np.square(self.prototypes).sum(axis=1) - 2 * keys @ self.prototypes.T
        nearest = self.prototypes[distances.argmin(axis=1)]
        remainder = (centred - keys / gains @ self.axes.T) * self.gains[-1]
        squares = np.square(keys - nearest).sum(axis=1) + np.square(remainder).sum(axis=1)
        offsets = (centred - nearest / gains @ self.axes.T).reshape(len(keys), -1, len(self.ignored)).sum(1)
        return offsets * (np.sqrt(squares / (np.square(offsets).sum(axis=1) + 1e-20)) / self.scale)[:, None]


class _LegacyScorer:
    """The streaming state for one contiguous segment."""

    def __init__(self, model: LegacyModel) -> None:
        self._model, self._hold = model, Hold(len(model.timeouts_s), model.sampling)
        self._code_times = np.full(len(model.error_codes), np.nan)  # of each channel's last other value
        self._drift_time, self._drift_sums = -np.inf, np.zeros((2, len(model.drift_bounds)))
        self._time_delay, self._step_delay = Delay(-1e200), Delay(1e300)
        self._value_delay, self._partial_delay = Delay(np.nan * model.scale), Delay(True)
        self._mean_timer, self._window_timer = ValidityTimer(), ValidityTimer()
        self._mean_span = min(4.0, model.max_span)
        self._mean = MovingAverage([self._mean_span], [0], model.period_s, model.gap_s)
        self._capped = np.flatnonzero(model.views[:, 3])
        spans = np.append(model.views[:, 1], model.views[self._capped, 3]).clip(max=model.max_span)
        inputs = [*range(len(model.views)), *self._capped]
        self._smooth = MovingAverage(spans.tolist(), inputs, model.period_s, model.gap_s)
        self._get_inflation = lru_cache(256)(model.compute_inflation)
        self._history = np.array([-1e200]), np.zeros((1, len(model.scale)), np.float32)

    def __call__(self, times: Array, values: Array) -> ResidualBatch | None:
        model = self._model
        if not len(times) or not len(rows := self._hold(times, self._mask_error_codes(times, values))):
            return None
        times, observed = rows.times, np.where(rows.ages > model.timeouts_s, np.nan, rows.values)
        levels = self._compute_levels(times, rows.values)
        columns, slopes = self._compute_columns(observed - levels)
        states = self._compute_states(times, columns)
        residuals, deviations = model.compute_residuals(states)
        for pattern, indices in group_by_pattern(np.isnan(states)):
            deviations[indices] *= self._get_inflation(pattern)
        limits = model.views[:4, 2:3]
        relative = model.impute_residuals((residuals / deviations).clip(-limits, limits))
        smoothed = self._compute_views(times, relative, np.isnan(columns).any(axis=1))
        vectors = model.whiten(smoothed)
        if model.windows:
            vectors = self._append_window_view(model.windows, times, states, vectors)

        # Explanations use the first column of each channel.
        count = observed.shape[1]
        normalized = np.where(np.isnan(residuals), 0.0, smoothed[:, :4] / model.tails[:4])[..., :count]
        crosstalk = model.regression_weights.reshape(3, len(model.scale), -1)[[VALUE, MEAN]].sum(axis=0)

        def estimate(rows: slice, _is_suspect: Array) -> tuple[Array, Array]:
            errors, deviation = residuals[rows, OTHERS], deviations[rows, OTHERS]
            terms = np.stack((errors * slopes[rows], np.square(deviation * slopes[rows]), slopes[rows] ** 2))
            terms[..., model.angles] += terms[..., count:]
            errors, variances, gains = terms[..., :count]
            return observed[rows] - errors / gains, np.sqrt(variances) / gains

        return ResidualBatch(
            times,
            observed,
            vectors,
            evidence=np.square(normalized[:, LEVEL:]).sum(axis=1),
            vibration=normalized[:, VARIATION] * np.abs(normalized[:, VARIATION]),
            residuals=normalized[:, OTHERS],
            residual_units=(deviations[:, OTHERS] * model.tails[OTHERS])[:, :count],
            crosstalk=crosstalk[:count, :count],
            salience=np.linalg.norm(vectors[:, LEVEL], axis=1),
            estimate=estimate,
        )

    def _mask_error_codes(self, times: Array, values: Array) -> Array:
        masked = values.copy()
        for index, (channel, low, high, timeout_s) in enumerate(self._model.error_codes):
            column, last_time = values[:, int(channel)], np.fmin(self._code_times[index], times[0])
            is_code = (column >= low) & (column <= high)
            last_times = np.maximum.accumulate(np.where(is_code | np.isnan(column), last_time, times))
            masked[is_code & (times - last_times <= timeout_s), int(channel)] = np.nan
            self._code_times[index] = last_times[-1]
        return masked

    def _compute_levels(self, times: Array, values: Array) -> Array:
        """Return the exponential mean of each slow channel within its bounds, and 0 for other channels."""
        (channels, low, high), span_s = self._model.drift_bounds.T, self._model.drift_span_s
        levels, channels, start = np.zeros_like(values), channels.astype(int), 0
        while len(channels) and start < len(times):
            stop = int(times.searchsorted(times[start] + 100 * span_s))  # so that no weight underflows
            clipped = values[start:stop, channels].clip(low, high)
            weights = np.where(clipped == values[start:stop, channels], 1.0, 1e-9 * ~np.isnan(clipped))
            weights *= np.exp((times[start:stop, None] - times[stop - 1]) / span_s)
            sums = np.stack((np.nan_to_num(clipped) * weights, weights), axis=1).cumsum(axis=0)
            sums += self._drift_sums * np.exp((self._drift_time - times[stop - 1]) / span_s)
            levels[start:stop, channels] = sums[:, 0] / np.maximum(sums[:, 1], 1e-300)
            self._drift_time, self._drift_sums, start = times[stop - 1], sums[-1], stop
        return levels

    def _compute_columns(self, values: Array) -> tuple[Array, Array]:
        """Return the (n, columns) standardized values, and their derivatives by their channels."""
        model, gains = self._model, 2 * np.pi / self._model.turns
        sines, cosines = np.sin(values[:, model.angles] * gains), np.cos(values[:, model.angles] * gains)
        columns, slopes = np.hstack((values, cosines)), np.hstack((np.ones_like(values), -sines * gains))
        columns[:, model.angles], slopes[:, model.angles] = sines, cosines * gains
        for channels, axis in zip(model.quaternions, model.quaternion_axes, strict=True):
            parts = values[:, channels].clip(-1e3, 1e3)
            columns[:, channels] = parts * (parts @ axis)[:, None]
            slopes[:, channels] = np.copysign(1.0, parts @ axis)[:, None]
        columns = (columns - model.centre).clip(-1e3 * model.scale, 1e3 * model.scale) / model.scale
        return columns - columns.clip(-model.resolution, model.resolution), slopes / model.scale

    def _compute_states(self, times: Array, columns: Array) -> Array:
        model, rises = self._model, np.nan_to_num(columns - self._value_delay(columns))[:, None]
        midpoints = np.nan_to_num(columns[:, None] - rises / 2)
        means = self._mean(times, midpoints, rises if model.is_sloped else None)[:, 0]
        steps = times - self._time_delay(times)
        is_stall = steps > (2.1 * self._step_delay(steps)).clip(0.42 * model.gap_s, model.gap_s)
        valid_s = self._mean_timer(times, np.isnan(columns) | is_stall[:, None])
        means[valid_s < 1.01 * self._mean_span * model.period_s] = np.nan
        signs = np.tanh(1.5 * (columns + np.nan_to_num(model.centre / model.scale)))
        return np.stack((columns, signs, means), axis=1)

    def _compute_views(self, times: Array, relative: Array, is_partial: Array) -> Array:
        residuals, _, limits, _, floors = self._model.views.T
        inputs = relative[:, residuals.astype(int)].clip(-limits[:, None], limits[:, None])
        for view in np.flatnonzero(floors):
            logarithms = np.log(np.abs(inputs[:, view]) + floors[view]) - self._model.log_means[view]
            inputs[:, view] = logarithms * ~is_partial[:, None]
        means, caps = np.split(self._smooth(times, inputs), [len(limits)], axis=1)
        means[:, self._capped] = means[:, self._capped].clip(1.5 * caps.clip(max=0), 1.5 * caps.clip(0))
        return means

    def _append_window_view(self, model: LegacyWindows, times: Array, states: Array, vectors: Array) -> Array:
        lags = np.arange(len(model.mean) // len(model.ignored)) * self._model.period_s
        compressed = np.nan_to_num(np.arcsinh(states[:, VALUE].astype(np.float32)))
        clock, values = np.append(self._history[0], times), np.vstack((self._history[1], compressed))
        after = clock.searchsorted(lag_times := (times[:, None] - lags).ravel())
        fractions = ((clock[after] - lag_times) / (clock[after] - clock[after - 1])).astype(np.float32)
        windows = values[after] + (values[after - 1] - values[after]) * fractions[:, None]
        self._history = clock[after[-1] - 1 :], values[after[-1] - 1 :]
        vectors = np.hstack((vectors, model.compute_residuals(windows.reshape(len(times), -1))[:, None]))

        # In an incomplete window, other views replace this one and the logarithmic ones.
        is_partial = np.isnan(states[:, MEAN]) @ ~model.ignored
        is_partial |= (
            self._window_timer(times, is_partial | self._partial_delay(is_partial)) < 1.01 * lags[-1]
        )
        logarithmic = np.flatnonzero(self._model.views[:, 4])
        for view, source in *zip(logarithmic, self._model.views[logarithmic, 0], strict=True), (-1, OTHERS):
            vectors[is_partial, view] = 0.7 * vectors[is_partial, int(source)]
        return vectors


def migrate_detector(state: dict[str, Any]) -> None:
    """Convert the format 2 state of a detector of the kind "signals" to format 3, in place.

    Two rules hid faults: a plausible value is no longer an error code, and drift bounds become narrower.
    """
    timing, columns, normal = state.pop("timing"), state.pop("columns"), state.pop("normal")
    sampling, cells = timing["sampling"], normal["neighbours"]
    codes = [
        [code[key] for key in ("channel", "low", "high", "patience")]
        for code in sampling["codes"]
        if max(abs(code["low"]), abs(code["high"])) >= MIN_ERROR_CODE
    ]
    drift = sampling["drift"] or dict.fromkeys(("channels", "low", "high"), np.empty(0)) | {"span": 1.0}
    # The margin was 1.5 times the learned range, or 3/8 of the width, unless 15% of the level or 20 degrees
    # was more. It becomes half of that range, with the same minimum.
    width, level = drift["high"] - drift["low"], np.abs(drift["high"] + drift["low"]) / 2
    is_temperature = [
        bool(TEMPERATURE_NAME.search(split_name_words(state["channels"][c]))) for c in drift["channels"]
    ]
    min_margin = np.maximum(0.15 * level, 20.0 * np.array(is_temperature))
    excess = (3 / 8 * width - np.maximum(width / 8, min_margin)).clip(0)
    state["lessons"] = [lesson | {"min_cosine": LegacyModel.min_hazard_cosine} for lesson in state["lessons"]]
    view_keys = "residual", "span", "limit", "latest", "size_floor"
    state["kind"], state["model"] = (
        "signals",
        {
            "sampling": sampling,
            "error_codes": np.array(codes, float).reshape(-1, 4),
            "drift_bounds": np.column_stack(
                (drift["channels"], drift["low"] + excess, drift["high"] - excess)
            ),
            "drift_span_s": drift["span"],
            "period_s": timing["period"],
            "gap_s": timing["gap"],
            "max_span": timing["longest"],
            "timeouts_s": timing["patience"],
            "is_sloped": timing["sloped"],
            **{key: columns[key] for key in ("angles", "turns", "quaternions", "centre", "scale")},
            "quaternion_axes": columns["usual"],
            "mean": normal["regression"]["mean"],
            "precision": normal["regression"]["precision"],
            "sensors": normal["regression"]["sensor"],
            "cell_whitening": cells["whitener"],
            "cell_centres": cells["centres"],
            "cell_statistics": np.hstack((cells["means"], cells["log_spreads"])),
            "views": np.array([[view[key] for key in view_keys] for view in normal["views"]], float),
            "log_means": normal["sizes"],
            "whitening": normal["whitening"]["matrices"],
            "tails": normal["whitening"]["tails"],
            "weights": np.array(normal["pooling"]["weights"]),
            "solo_weights": np.array(normal["pooling"]["alone"], float),
            **{key: normal[key] for key in ("resolution", "windows", "states", "examples")},
        },
    )
