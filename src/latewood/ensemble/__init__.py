"""The ensemble: its members and their weights, probability calibration and conformal prediction intervals."""
