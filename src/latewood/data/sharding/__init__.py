"""Store a table that is too large for memory as shards: Parquet files that each hold a random subset of its rows."""
