"""Checks many recordings, in one process, in several or on a Dask cluster, and summarizes the results."""
