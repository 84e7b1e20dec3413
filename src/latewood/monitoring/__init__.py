"""Detection of drift and of a growing error in production."""
