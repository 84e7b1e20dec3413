"""The seasonal naive learner (Hyndman and Athanasopoulos, Forecasting: Principles and Practice, section 5.2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.ensemble.learners.base import FitStage, Learner
from latewood.ensemble.learners.training_set import TrainingSet, find_seasonal_transformer
from latewood.ensemble.predictors.seasonal_naive import SeasonalNaivePredictor
from latewood.features.seasonal import SEASONAL_NAIVE_INDEX
from latewood.targets.objectives import Objective


@dataclass(frozen=True, kw_only=True)
class SeasonalNaiveLearner(Learner):
    """Fits a `SeasonalNaivePredictor`, for a member with `history="naive"`. It has no hyperparameters."""

    predicts_residuals: ClassVar[bool] = False

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        return cls()

    def fit(
        self, training_set: TrainingSet, objective: Objective, executor: Executor, has_deadline: bool
    ) -> Iterator[FitStage]:
        feature_index = None
        if seasonal := find_seasonal_transformer(training_set.pipeline):
            feature_index = seasonal.first_feature_index + SEASONAL_NAIVE_INDEX
        mean_target = float(np.average(training_set.targets, weights=training_set.cache.sample_weight))
        yield FitStage(SeasonalNaivePredictor(feature_index, mean_target), 1.0)
