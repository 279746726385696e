"""The default camera detectors, `hazard` and `place`, which use one encoder pass per frame."""
