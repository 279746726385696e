"""Learns a model from good recordings, and updates it with lessons."""
