"""Helpers for all layers: atomic output, formatting, size limits, argument checks and parallelism."""
