"""The files and pages that `check` writes."""
