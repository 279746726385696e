"""Detects when the detectors lack usable input: a stream that is absent, silent, frozen or slow."""
