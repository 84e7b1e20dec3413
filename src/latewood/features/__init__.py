"""Feature transformers, which may read labels from before the as-of time of each row."""
