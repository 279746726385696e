"""The model of normal behaviour: features, six views of the residuals, and their combined score."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from neophobe.data import Array
from neophobe.detectors.signals.attribution import ResidualBatch
from neophobe.detectors.signals.estimators import GaussianMixture, LocalRegression
from neophobe.detectors.signals.filters import Delay, MovingAverage, ValidityTimer
from neophobe.detectors.signals.rows import Resampler, Rows, Timing
from neophobe.detectors.signals.transform import Standardizer, Transform

VIEW_NAMES = ("regression", "dynamics", "neighbours", "offset", "short spectrum", "long spectrum")
REGRESSION, DYNAMICS, NEIGHBOURS, OFFSET, SHORT_SPECTRUM, LONG_SPECTRUM = range(6)
# Spans are in periods.
STATE_SPAN = 4  # of the recent mean in a state
FAST_SPAN, SLOW_SPAN = 2, 12  # of the moving averages whose differences are the frequency bands
RESIDUAL_SPANS = (6, 32, 6, 32)  # of the first four views
MAX_OFFSET = 10.0  # deviations, so that a large transient does not dominate the offset view
SHORT_SPAN, MAX_LONG_SPAN, LONG_SPAN_S = 16, 128, 1.6  # of the spectrum views
STALE_FACTOR = 3  # times a timeout: moving averages bridge a shorter loss of samples
MIN_NOISE = 0.01  # standard deviations: no column is predicted more precisely
MIN_LOG_NOISE = 0.1  # of a log amplitude, which another rate or lost samples change by about this much
# The score is at least this fraction of each view's term. Views with a long memory would prolong alarms.
SOLO_WEIGHTS = (0.5, 0.0, 0.3, 0.0, 0.5, 0.0)
MAX_LONG_LOGARITHM = 3.0  # so that the long spectrum cannot prolong an alarm on its own
TAIL_QUANTILE = 0.99
NOISE_TAIL = 2.6  # that quantile of unit Gaussian noise: the lower bound for a constant column


class FeatureExtractor:
    """Computes the features of one contiguous segment."""

    def __init__(self, transform: Transform, timing: Timing) -> None:
        self._transform, self._timing = transform, timing
        self._standardize, self._timer = Standardizer(transform, timing.period_s), ValidityTimer()
        self._time_delay, self._column_delay = Delay(-np.inf), Delay(np.nan * transform.scales)
        gap_s = STALE_FACTOR * timing.max_step_s
        self._filter = MovingAverage([STATE_SPAN, FAST_SPAN, SLOW_SPAN], [0, 0, 0], timing.period_s, gap_s)
        self._spans = _compute_spectrum_spans(timing)
        input_count = 5 if timing.is_oversampled.any() else 3
        spans, inputs = self._spans.repeat(input_count).tolist(), [*range(input_count)] * 2
        self._average = MovingAverage(spans, inputs, timing.period_s, gap_s)
        self._noise_variances = compute_noise_variances(transform)
        self._step_limits = np.array([[1], [STALE_FACTOR]]) * timing.max_step_s
        self._age_limits = np.array([[1], [STALE_FACTOR]]) * timing.timeouts_s

    def __call__(self, rows: Rows) -> tuple[Array, Array]:
        """Return (n, features, columns) with NaN where missing, and the `Standardizer`'s references.

        The features are the state, and for each spectrum view the mean and the log amplitude in each band.
        """
        timing, times, is_late = self._timing, rows.times, rows.ages[:, None] > self._age_limits
        columns, references = self._standardize(times, np.where(is_late[:, 1], np.nan, rows.values))
        is_late |= np.isnan(columns[:, None])
        steps, rises = times - self._time_delay(times), (columns - self._column_delay(columns))[:, None]
        valid_periods = self._timer(times, is_late | (steps[:, None, None] > self._step_limits))
        valid_periods = valid_periods / timing.period_s + 0.27  # off whole numbers, where rounding decides

        rises[np.isnan(rises)] = 0.0
        values = np.where(is_late[:, 1], 0.0, columns)
        recent, fast, slow = self._filter(times, values[:, None] - rises / 2, rises).swapaxes(0, 1)
        inputs = [values, np.square(values - fast), np.square(fast - slow)]
        if timing.is_oversampled.any():
            has_variance = ~np.isnan(rows.variances) & timing.is_oversampled
            variances = np.minimum(rows.variances / self._transform.scales**2, 1e6)
            inputs += [np.where(has_variance, variances, 0.0), has_variance]
        means = self._average(times, np.stack(inputs, axis=1)).reshape(len(times), 2, len(inputs), -1)
        if timing.is_oversampled.any():
            means[:, :, 3] /= np.where(means[:, :, 4] > 0.01, means[:, :, 4], np.nan)
        spectra = means[:, :, :4]
        spectra[:, :, 1:] = np.log(np.abs(spectra[:, :, 1:]) + self._noise_variances) / 2
        is_warm = valid_periods[:, 1, None, None] > self._spans[:, None, None] + min(
            SLOW_SPAN, timing.max_span
        )
        spectra = np.where(is_warm, spectra, np.nan).reshape(len(times), -1, columns.shape[1])
        current = np.where(is_late[:, 0], np.nan, columns)
        recent = np.where(valid_periods[:, 0] > STATE_SPAN, recent, np.nan)
        return np.concatenate((current[:, None], recent[:, None], spectra), axis=1), references


def _compute_spectrum_spans(timing: Timing) -> Array:
    long_span = np.clip(LONG_SPAN_S / timing.period_s, SHORT_SPAN, MAX_LONG_SPAN)
    return np.minimum([SHORT_SPAN, long_span], timing.max_span)


def compute_noise_variances(transform: Transform) -> Array:
    """Return the (columns,) lower bounds on all variances, which allow for three quantization steps."""
    return MIN_NOISE**2 + np.square(3 * transform.resolutions)


@dataclass(frozen=True, eq=False)
class Predictor:
    """The estimators that cross-validation fits once for each fold."""

    regression: LocalRegression
    mixtures: list[GaussianMixture]  # of the short and the long spectrum

    @classmethod
    def fit(cls, features: Array, noise_variances: Array) -> Predictor:
        """`features` is (n, features, columns), in random order."""
        spectra = features[:, 2:].reshape(len(features), 2, -1).swapaxes(0, 1)
        log_noise = np.full(spectra.shape[2] - len(noise_variances), MIN_LOG_NOISE**2)
        mixtures = [GaussianMixture.fit(view, np.append(noise_variances, log_noise)) for view in spectra]
        return cls(LocalRegression.fit(features[:, :2].reshape(len(features), -1), noise_variances), mixtures)

    def compute_residuals(self, features: Array) -> Array:
        """Return (n, 11, columns), with residuals of 0 where a value is missing.

        Rows 0 to 3 are the regression's standardized residuals, and 4 to 7 their deviations. Rows 8 and 9 are
        the spectra's residuals, and row 10 is the bands' signed fraction of the short spectrum's square.
        """
        count, _, width = features.shape
        residuals, deviations = self.regression.compute_residuals(features[:, :2].reshape(count, -1))
        spectra = features[:, 2:].reshape(count, 2, -1).swapaxes(0, 1)
        whitened = np.stack(list(map(GaussianMixture.compute_residuals, self.mixtures, spectra)), axis=1)
        squares = (whitened * np.abs(whitened)).reshape(count, 2, -1, width)
        lengths = np.copysign(np.sqrt(np.abs(squares).sum(axis=2)), squares.sum(axis=2))
        band_fraction = squares[:, :1, 1:].sum(axis=2) / (np.square(lengths[:, :1]) + 1e-12)
        standardized = (residuals / deviations).reshape(count, 4, width) * ~np.isnan(features[:, :1])
        return np.hstack((standardized, deviations.reshape(count, 4, width), lengths, band_fraction))


class Smoother:
    """Averages the residuals of one contiguous segment. Lost rows are skipped, which preserves the noise."""

    def __init__(self, timing: Timing) -> None:
        spans = np.minimum(RESIDUAL_SPANS, timing.max_span).tolist()
        self._average = MovingAverage(spans, range(4), timing.period_s, timing.period_s)

    def __call__(self, times: Array, residuals: Array) -> Array:
        """Map the output of `Predictor.compute_residuals` to (n, views, columns)."""
        inputs = residuals[:, [REGRESSION, DYNAMICS, NEIGHBOURS, REGRESSION]]
        inputs[:, OFFSET] = np.minimum(np.maximum(inputs[:, OFFSET], -MAX_OFFSET), MAX_OFFSET)
        inputs[:, DYNAMICS] = np.log1p(np.square(inputs[:, DYNAMICS]))  # its size, so that vibration counts
        return np.concatenate((self._average(times, inputs), residuals[:, 8:10]), axis=1)


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Scales the views by their held-out spread, and combines them with equal weights."""

    medians: Array  # (views, columns) of the residuals
    tails: Array  # (views, columns) the 99th percentile of each residual's magnitude
    quantiles: Array  # (2, views) the median and the 99th percentile of each view's length

    @classmethod
    def fit(cls, views: Array) -> Normalizer:
        """`views` is the (n, views, columns) held-out output of `Smoother`."""
        min_tails = NOISE_TAIL / np.sqrt([*RESIDUAL_SPANS, 1, 1])[:, None]
        medians = np.median(views, axis=0)
        tails = np.maximum(np.quantile(np.abs(views - medians), TAIL_QUANTILE, axis=0), min_tails)
        draft = cls(medians, tails, np.empty(0))
        median, tail = np.quantile(_measure_views(draft.normalize(views)), [0.5, TAIL_QUANTILE], axis=0)
        min_length = np.sqrt(2 / views.shape[2])  # of one column at its tail
        return cls(
            medians, tails, np.array([median, np.maximum(tail, np.maximum(1.05 * median, min_length))])
        )

    def normalize(self, views: Array) -> Array:
        """Scale each column by its tail, and all so that a normal view's length is about 1 at most."""
        vectors = (views - self.medians) / (self.tails * np.sqrt(views.shape[2] / 2))
        vectors[:, DYNAMICS] = np.maximum(vectors[:, DYNAMICS], 0)  # lost samples lower it
        return vectors

    def compute_scores(self, vectors: Array) -> Array:
        """Map normalized (n, views, columns) to (n,) scores: 1 where every view is at its 99th percentile.

        The score is the geometric mean of r + sqrt(1 + r^2), a soft positive part of each view's length r,
        which is 0 at the held-out median and 1 at the 99th percentile.
        """
        median, tail = self.quantiles
        logarithms = np.arcsinh(np.maximum((_measure_views(vectors) - median) / (tail - median), -1))
        logarithms[:, LONG_SPECTRUM] = np.minimum(logarithms[:, LONG_SPECTRUM], MAX_LONG_LOGARITHM)
        solo = (np.exp(logarithms) * SOLO_WEIGHTS).max(axis=1)
        return np.maximum(np.exp(logarithms.mean(axis=1)), solo) / (1 + np.sqrt(2))


@dataclass(frozen=True, eq=False)
class NominalModel:
    min_hazard_cosine = 0.5  # for a new `HazardLesson`

    timing: Timing
    transform: Transform
    is_averaged: Array  # (channels,) for the `Resampler`
    predictor: Predictor
    normalizer: Normalizer
    examples: Array  # (n, views, columns) normalized held-out residuals, which a taught hazard must not match

    @property
    def warm_up_s(self) -> float:
        return float(_compute_spectrum_spans(self.timing)[1] + SLOW_SPAN) * self.timing.period_s

    def compute_scores(self, vectors: Array) -> Array:
        return self.normalizer.compute_scores(vectors)

    def start(self) -> Callable[[Array, Array], ResidualBatch | None]:
        """Return a function that maps the next times and values of one segment to their residuals."""
        resample = Resampler(self.timing.sampling, self.is_averaged)
        extract, smooth = FeatureExtractor(self.transform, self.timing), Smoother(self.timing)
        width, period_s = len(self.transform.scales), self.timing.period_s
        average = MovingAverage(RESIDUAL_SPANS[:1], [0], period_s, period_s)

        def compute_batch(times: Array, values: Array) -> ResidualBatch | None:
            if not len(rows := resample(times, values)):
                return None
            features, references = extract(rows)
            residuals = self.predictor.compute_residuals(features)
            views, observed = smooth(rows.times, residuals), rows.values + 0 * features[:, 0]
            relative, tails = (views - self.normalizer.medians) / self.normalizer.tails, self.normalizer.tails

            def estimate(index: slice, is_suspect: Array) -> tuple[Array, Array]:
                spreads = residuals[index, 4:8][:, [REGRESSION, NEIGHBOURS]]
                errors = residuals[index][:, [REGRESSION, NEIGHBOURS]] * spreads
                if (mask := is_suspect.any(axis=1)).any():  # search again without the faulty channel
                    states, ignored = (
                        features[index, :2][mask].reshape(-1, 2 * width),
                        np.tile(is_suspect[mask], 2),
                    )
                    results = self.predictor.regression.compute_residuals(states, ignored)
                    errors[mask], spreads[mask] = np.reshape(results, (2, -1, 4, width))[
                        :, :, [REGRESSION, NEIGHBOURS]
                    ]
                error = np.where(spreads[:, 0] < spreads[:, 1], errors[:, 0], errors[:, 1])
                expected = self.transform.compute_expected(
                    observed[index], references[index], features[index, 0] - error
                )
                return expected, spreads.min(axis=1) * self.transform.scales

            return ResidualBatch(
                rows.times,
                observed,
                self.normalizer.normalize(views),
                evidence=np.square(relative[:, [NEIGHBOURS, SHORT_SPECTRUM]]).sum(axis=1),
                vibration=residuals[:, 10] * np.square(relative[:, SHORT_SPECTRUM]),
                residuals=average(rows.times, residuals[:, 3:4])[:, 0] / tails[REGRESSION],
                residual_units=residuals[:, 7] * tails[REGRESSION],
                crosstalk=self.predictor.regression.weights[:, -width:].reshape(2, width, width).sum(axis=0),
                salience=np.abs(residuals[:, REGRESSION]).max(axis=1),
                estimate=estimate,
            )

        return compute_batch


def _measure_views(vectors: Array) -> Array:
    """Return the (n, views) lengths: the maximum norm for the regression, else the Euclidean norm."""
    lengths = np.sqrt(np.einsum("nvc,nvc->nv", vectors, vectors))
    lengths[:, REGRESSION] = np.abs(vectors[:, REGRESSION]).max(axis=1)
    return lengths
