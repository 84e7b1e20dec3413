"""Updating a fitted model with new rows."""
