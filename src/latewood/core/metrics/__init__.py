"""Built-in and custom metrics, and statistics by group."""
