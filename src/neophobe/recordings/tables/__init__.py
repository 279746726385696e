"""Readers for delimited text, Parquet files and data frames."""
