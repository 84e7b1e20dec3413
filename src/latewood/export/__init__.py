"""Export of a fitted model to other runtimes."""
