"""The fitted state of a model, and prediction from raw rows."""
