"""Encoders that do not read the target."""
