"""Decodes pixels: image files, raw ROS encodings, video packets, and images of more than 8 bits."""
