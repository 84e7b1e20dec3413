"""Checks for leakage: columns that reveal the target, and labels that overlap between training and validation rows."""
