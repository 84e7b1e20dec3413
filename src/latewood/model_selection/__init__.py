"""Splitters, cross-validation and baselines."""
