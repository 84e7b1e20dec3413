"""Forecasting: builds the future rows of each time series that a model was fitted on, and predicts them."""
