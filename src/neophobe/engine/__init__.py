"""The scoring pipeline, and its two drivers: batch checking and the live `Monitor`."""
