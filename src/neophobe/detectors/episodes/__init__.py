"""The `episode` detector: one verdict for each run of a repeated task. See docs/episodes.md."""
