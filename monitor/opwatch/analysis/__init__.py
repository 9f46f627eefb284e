"""Answers from run folders, on DuckDB. Nothing here imports torch."""
