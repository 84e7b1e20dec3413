"""Parsing of numbers and dates, and inference of their formats."""
