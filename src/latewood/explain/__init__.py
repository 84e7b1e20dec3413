"""Contributions, partial dependence, feature importance and error analysis."""
