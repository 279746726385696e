"""Building ONNX graphs, running them, and downloading their weights."""
