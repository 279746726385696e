"""Maps the stream names and times of a source to those of a model."""
