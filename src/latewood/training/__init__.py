"""Fitting a plan to a dataset, and scoring it."""
