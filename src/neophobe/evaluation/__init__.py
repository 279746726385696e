"""Measures a model against labels, or against faults injected into normal recordings."""
