"""Decision tree kernels on NumPy arrays: feature encoding, fitting, prediction and feature attribution."""
