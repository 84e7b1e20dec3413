"""Reading files, data frames and databases into typed Polars columns, and writing tables."""
