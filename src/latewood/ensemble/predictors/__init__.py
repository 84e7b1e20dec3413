"""Predictors: the fitted, stored part of an ensemble member that maps features to raw outputs."""
