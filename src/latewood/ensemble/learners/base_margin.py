"""The base margin: an initial prediction that a member's trees correct, as in XGBoost's `base_margin`.

Trees are piecewise constant, so they approximate a linear relation over a wide range badly and cannot extrapolate it.

A linear margin can read the features of `SeasonalTransformer`. Those start with a *prior forecast*, which combines a
series' history with fixed weights, and the series' scale. They end with *deviations*: differences between averages of
that history and the series' level, in units of the scale.
"""

from typing import Literal

import msgspec
import numpy as np

from latewood.ensemble.learners.series_scaling import SeriesScaling
from latewood.ensemble.learners.trend import PiecewiseLinearTrend
from latewood.features.base import sum_rows_in_order
from latewood.features.lags import ROLLING_MEAN_PARTS
from latewood.features.pipeline import ModelInputs
from latewood.features.seasonal import (
    FIRST_DEVIATION_INDEX,
    HORIZON_DECAY_INDEX,
    PRIOR_FORECAST_INDEX,
    SCALE_INDEX,
    SeasonalTransformer,
)

# Beyond this, a deviation is left to the prior forecast: weights that are fitted on quiet weeks would flatten a peak.
MAX_FITTED_DEVIATION = 0.25
MIN_SCALE_FRACTION = 0.1  # Of the series' scale: the floor under a forecast whose log is taken.
_MAX_SEASONAL_FIT_ROW_COUNT = 150_000  # More rows are subsampled, since only a few dozen coefficients are fitted.
# A parent group's deviation is shared by many rows, so its effective sample size is smaller and its penalty larger.
_POOLED_PENALTY_FACTOR = 3
_MIN_LAG_FIT_WEIGHT = 200  # With a smaller total row weight, a lag margin is just its first feature.
_LAG_RIDGE_PENALTY = 1e-3
_MAX_EXTRAPOLATION = 1.25  # See `LinearBaseMargin.max_extrapolation`.
_MAX_RELATIVE_MAGNITUDE = 3.0  # In multiples of the median row's. A larger row has no more leverage than that.


class LinearBaseMargin(msgspec.Struct, frozen=True):
    """A linear function of some features, in which a missing value counts as 0.

    Attributes:
        feature_indices: The features that it reads.
        coefficients: Shape (2, term_count). Index 1 is for rows with a value from one season earlier, 0 for others.
        default_margin: The margin of a row whose first feature is missing.
        formula: "sum" is a weighted sum of the features. "series" reads those of `SeasonalTransformer`, and adds
            weighted deviations to the prior forecast. "log series" is the log of that.
        seasonal_feature_index: For the series formulas, the position in `feature_indices` of the feature that is
            missing until a value from a year earlier exists, or 0 if there is no such feature.
        pooled_floor_fraction: For "log series", the fraction of the mean of all series that is added to the floor.
        max_extrapolation: For "sum", the other features move the first by at most this multiple of the largest of them.
    """

    feature_indices: tuple[int, ...] = msgspec.field(name="places")
    coefficients: np.ndarray = msgspec.field(name="weights")
    default_margin: float = msgspec.field(name="usual")
    formula: Literal["sum", "series", "log series"] = msgspec.field(default="sum", name="form")
    seasonal_feature_index: int = msgspec.field(default=0, name="season")
    pooled_floor_fraction: float = 0.001
    max_extrapolation: float | None = None

    def predict(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the margin of each row of the model's `feature_matrix`, of shape (row_count,)."""
        features = feature_matrix[:, self.feature_indices]
        return self._predict_sum(features) if self.formula == "sum" else self._predict_series(features)

    def _predict_sum(self, features: np.ndarray) -> np.ndarray:
        coefficients = self.coefficients[_has_seasonal_lag(features).astype(int)]
        margins = sum_rows_in_order(np.where(np.isnan(features), 0, features * coefficients))
        first_feature = features[:, 0]
        if self.max_extrapolation:
            max_change = self.max_extrapolation * np.fmax.reduce(np.abs(features[:, 1:]), axis=1, initial=0)
            margins = margins.clip(first_feature - max_change, first_feature + max_change)
        return np.where(np.isnan(first_feature), self.default_margin, margins)

    def _predict_series(self, features: np.ndarray) -> np.ndarray:
        prior_forecasts = features[:, PRIOR_FORECAST_INDEX]
        scales = features[:, SCALE_INDEX]
        has_yearly_lag = ~np.isnan(features[:, self.seasonal_feature_index])
        coefficients = self.coefficients[has_yearly_lag.astype(int)]
        margins = prior_forecasts + scales * sum_rows_in_order(_build_deviation_terms(features) * coefficients)
        if self.formula == "log series":
            floors = MIN_SCALE_FRACTION * scales + self.pooled_floor_fraction * np.exp(self.default_margin)
            margins = np.log(np.maximum(margins, floors))
        return np.where(np.isnan(prior_forecasts), self.default_margin, margins)


class BaseMargin(msgspec.Struct, frozen=True):
    """The part of a member's score that its predictor does not learn. It applies to the first output only.

    Attributes:
        trend: A function of time, which trees cannot extrapolate.
        linear_margin: A forecast from a few features, which trees correct.
        intercept: The bias correction of a log target, plus the level shift that incremental updates have fitted.
        series_scaling: Keeps the score on the scale of the row's series.
    """

    trend: PiecewiseLinearTrend | None = None
    linear_margin: LinearBaseMargin | None = msgspec.field(default=None, name="baseline")
    intercept: float = msgspec.field(default=0.0, name="shift")
    series_scaling: SeriesScaling | None = None

    @property
    def segment_feature_indices(self) -> tuple[int, ...]:
        """The index of the feature that selects a row's trend curve, or () if there are no segments."""
        if self.trend and len(self.trend.segment_values):
            return (self.trend.segment_feature_index,)
        return ()

    @property
    def margin_feature_indices(self) -> tuple[int, ...]:
        """The indices of the features that the linear margin and the series scaling read."""
        linear_indices = self.linear_margin.feature_indices if self.linear_margin else ()
        scaling_indices = self.series_scaling.feature_indices if self.series_scaling else ()
        return linear_indices + scaling_indices

    def compute_affine_map(
        self, inputs: ModelInputs, forecast: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray | float, np.ndarray | float]:
        """Return the `gain` and `offset` for which `score = gain * predicted_residual + offset`.

        Args:
            inputs: The rows.
            forecast: The forecast to start from if there is no `linear_margin`, of shape (..., row_count).
        """
        correction: np.ndarray | float = self.intercept
        if self.trend:
            correction = correction + self.trend.predict(inputs.timestamps, inputs.feature_matrix)
        if self.linear_margin:
            forecast = self.linear_margin.predict(inputs.feature_matrix)
        if not self.series_scaling:
            return 1.0, correction + forecast
        credibility, unit, fallback = self.series_scaling.compute_terms(inputs.feature_matrix)
        return credibility * unit, credibility * (forecast + unit * correction) + (1 - credibility) * fallback


def fit_seasonal_margin(
    feature_matrix: np.ndarray,
    transformer: SeasonalTransformer,
    first_feature_index: int,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    ridge_penalty: float,
) -> LinearBaseMargin:
    """Fit a "series" margin by ridge regression, separately for rows with and without a value from a year earlier.

    Args:
        feature_matrix: The training rows' features.
        transformer: The fitted seasonal transformer.
        first_feature_index: The column of `feature_matrix` at which its features start.
        targets: The rows' targets, on the model's scale.
        sample_weight: The rows' weights.
        ridge_penalty: How strongly the margin is shrunk toward the prior forecast, relative to each term's sum of
            squares.
    """
    feature_indices = tuple(range(first_feature_index, first_feature_index + transformer.deviation_indices.stop))
    subsample = slice(None, None, len(targets) // _MAX_SEASONAL_FIT_ROW_COUNT + 1)
    features = feature_matrix[subsample, feature_indices]
    targets = targets[subsample]
    sample_weight = sample_weight[subsample]
    seasonal_index = PRIOR_FORECAST_INDEX
    if transformer.windows.yearly_lag_seconds:
        seasonal_index = FIRST_DEVIATION_INDEX + len(transformer.windows.recent_window_sizes)
    has_history = ~np.isnan(features[:, HORIZON_DECAY_INDEX])
    has_yearly_lag = ~np.isnan(features[:, seasonal_index])
    design_matrix = _build_deviation_terms(features) * features[:, SCALE_INDEX, None]
    residuals = targets - features[:, PRIOR_FORECAST_INDEX]
    is_unpooled = [transformer.features[index].part.startswith("series") for index in transformer.deviation_indices]
    penalties = ridge_penalty * np.where(np.tile(is_unpooled, 2), 1, _POOLED_PENALTY_FACTOR)
    coefficients = []
    for row_mask in (has_history & ~has_yearly_lag, has_history & has_yearly_lag):
        weights = sample_weight[row_mask]
        small_sample_penalty = len(penalties) / max(weights.sum(), 1)
        coefficients.append(
            _solve_ridge(design_matrix[row_mask], residuals[row_mask], weights, penalties + small_sample_penalty)
        )
    return LinearBaseMargin(
        feature_indices,
        np.array(coefficients),
        default_margin=float(np.average(targets, weights=sample_weight)),
        formula="series",
        seasonal_feature_index=seasonal_index,
        pooled_floor_fraction=0.0,
    )


def _build_deviation_terms(features: np.ndarray) -> np.ndarray:
    """Return each deviation, then each times the horizon decay: recent values say more about the near future."""
    deviations = np.nan_to_num(features[:, FIRST_DEVIATION_INDEX:]).clip(-MAX_FITTED_DEVIATION, MAX_FITTED_DEVIATION)
    return np.hstack([deviations, deviations * np.nan_to_num(features[:, HORIZON_DECAY_INDEX, None])])


def fit_lag_margin(
    feature_matrix: np.ndarray, feature_indices: tuple[int, ...], targets: np.ndarray, sample_weight: np.ndarray
) -> LinearBaseMargin:
    """Fit a "sum" margin to lag features, separately for rows with and without a value from one season earlier.

    Args:
        feature_matrix: The training rows' features.
        feature_indices: The columns with the rolling means of `LagTransformer`, followed by its seasonal lags.
        targets: The rows' targets, on the model's scale.
        sample_weight: The rows' weights.
    """
    features = feature_matrix[:, feature_indices]
    has_history = ~np.isnan(features[:, 0])
    has_seasonal_lag = _has_seasonal_lag(features)
    coefficients = [
        _fit_lag_coefficients(features[row_mask], targets[row_mask], sample_weight[row_mask])
        for row_mask in (has_history & ~has_seasonal_lag, has_seasonal_lag)
    ]
    mean_target = float(np.average(targets, weights=sample_weight))
    return LinearBaseMargin(feature_indices, np.array(coefficients), mean_target, max_extrapolation=_MAX_EXTRAPOLATION)


def _has_seasonal_lag(features: np.ndarray) -> np.ndarray:
    """Return, per row, whether the feature after the rolling means exists and has a value."""
    seasonal_index = len(ROLLING_MEAN_PARTS)
    return ~np.isnan(features[:, seasonal_index : seasonal_index + 1]).all(axis=1)


def _fit_lag_coefficients(features: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
    """Solve least squares with bounded leverage, with the first coefficient fixed at 1."""
    design_matrix = np.nan_to_num(features[:, 1:])
    if sample_weight.sum() < _MIN_LAG_FIT_WEIGHT:
        return np.append(1.0, np.zeros(design_matrix.shape[1]))
    magnitudes = np.nanmax(np.abs(features), axis=1)
    if magnitudes.any():
        max_magnitude = _MAX_RELATIVE_MAGNITUDE * np.median(magnitudes[magnitudes > 0])
        sample_weight = sample_weight * (max_magnitude / np.maximum(magnitudes, max_magnitude)) ** 2
    return np.append(1.0, _solve_ridge(design_matrix, targets - features[:, 0], sample_weight, _LAG_RIDGE_PENALTY))


def _solve_ridge(
    design_matrix: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, penalties: np.ndarray | float
) -> np.ndarray:
    """Solve weighted ridge regression. `penalties` are relative to each column's weighted sum of squares."""
    weighted_transpose = design_matrix.T * sample_weight
    gram_matrix = weighted_transpose @ design_matrix
    penalty_matrix = np.diag(penalties * np.diag(gram_matrix) + 1e-12)
    return np.linalg.solve(gram_matrix + penalty_matrix, weighted_transpose @ targets)
