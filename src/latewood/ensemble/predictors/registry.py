"""The tagged union of predictor types that a model file can hold."""

from latewood.ensemble.predictors.seasonal_naive import SeasonalNaivePredictor
from latewood.ensemble.predictors.trees import TreePredictor

Predictor = TreePredictor | SeasonalNaivePredictor
