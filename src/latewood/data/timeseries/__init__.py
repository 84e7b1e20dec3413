"""Inference of the time series structure of a table: its frequency, its series and its absent periods."""
