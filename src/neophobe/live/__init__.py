"""`neophobe watch`: live sources, input queues, and the outputs of a running `Monitor`."""
