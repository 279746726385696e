"""Decodes ROS, Protobuf and JSON messages, from bags and live sources, into frames and samples."""
