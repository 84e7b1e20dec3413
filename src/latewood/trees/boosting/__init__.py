"""Histogram-based gradient boosting. `booster.py` is the entry point, and `iteration.py` holds the main kernel."""
