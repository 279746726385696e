"""A model's stored fields, their serialization, and migrations from older formats."""
