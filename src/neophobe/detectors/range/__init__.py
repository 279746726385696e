"""The `range` detector, which compares a lidar scan or a depth image with the most similar training ones."""
