"""Saving and loading of model files, and upgrades from older formats."""
