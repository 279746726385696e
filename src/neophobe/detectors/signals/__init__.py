"""The signals detector: anomaly detection in multivariate time series. docs/signals.md gives the method."""
