"""The run directory, its report, and the only access to the test set."""
