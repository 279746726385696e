"""A small simulated robot: a camera moving along a tunnel, and an arm repeating a move."""
