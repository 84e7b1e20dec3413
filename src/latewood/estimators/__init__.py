"""Estimators with scikit-learn's interface. Pickled forests refer to their classes by this module's name."""

from latewood.estimators.forest import ForestClassifier, ForestRegressor

__all__ = ["ForestClassifier", "ForestRegressor"]
