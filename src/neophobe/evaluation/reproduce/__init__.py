"""`neophobe reproduce`: runs each paper's experiments on its unmodified data set."""
