"""Thresholds, debouncing and events, shared by all detectors."""
