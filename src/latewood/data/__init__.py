"""Datasets, their schema and their time index."""
