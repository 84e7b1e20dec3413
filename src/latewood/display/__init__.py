"""Presentation of results: text tables, charts and progress indicators."""
