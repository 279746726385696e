"""ROS bag containers. Each is parsed into chunks of serialized messages, which `reader` merges by time."""
