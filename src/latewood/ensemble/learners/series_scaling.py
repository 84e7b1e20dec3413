"""Keeps a member's score on the scale of the row's own series.

Trees are shared by all series, and their errors are in the target's units, so they swamp a series that is small, new or
discontinued. The score is therefore a credibility-weighted mean of the member's own value and a fallback:

    score = credibility × (forecast + unit × correction) + (1 − credibility) × fallback

`forecast` is the member's linear margin, and `correction` is its trees' output plus its trend and intercept. A member
that starts from a forecast of the series learns the correction in a `unit` that shrinks with the series. Any other
member has less `credibility` for a small or new series. After a level shift every member has less, unless such shifts
have tended to revert. The `fallback` is the prior forecast of `SeasonalTransformer` or, after a shift, the recent
level. All three depend only on the series' history, so monotonic constraints still hold.

A series' *state* is the features that `features/series_state.py` defines. Among them, *maturity* rises from 0 to 1 as
the series gains history.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from latewood.core.jit import jit_kernel
from latewood.features.seasonal import PRIOR_FORECAST_INDEX, SeasonalTransformer
from latewood.features.series_state import (
    CURRENT_SCALE_INDEX,
    LEVEL_SHIFT_INDEX,
    MATURITY_INDEX,
    MIN_SCALE,
    RECENT_LEVEL_INDEX,
    STATE_FEATURE_PARTS,
)

# What a member does about a small or new series: nothing, shrink the unit, or lower the credibility.
ScalingMode = Literal["none", "unit", "fallback"]

MIN_LOG_FRACTION = 0.01  # Of the current scale: the floor under a fallback whose log is taken.
# By mode, the fraction of the mean scale below which a series is small. So among similar series none is, however noisy.
_SMALL_SCALE_FRACTIONS = {"none": 1.0, "unit": 0.5, "fallback": 0.25}
_MIN_ROW_WEIGHT = 0.001
_TINY_UNIT = 0.05  # Series with a smaller unit show how the noise depends on the scale.
_PRIOR_SHIFT_ROW_COUNT = 50  # The weight, in rows, of the prior that a level shift persists in full.
# A shift's weight rises from 0 to 1 between these fractions of a level shift that have persisted in the training rows.
_PERSISTENCE_RANGE = (0.65, 0.85)
_PRIOR_FORECAST_POSITION = -1  # In `SeriesScaling.feature_indices`.


@dataclass(frozen=True)
class SeriesScaling:
    """The fitted scaling of one member.

    Attributes:
        feature_indices: The indices of the series' state features, followed by that of its prior forecast.
        mode: How a small or new series is treated.
        min_scale: The scale below which a series is small.
        has_log_link: Whether the member's score is the log of its prediction.
        quantile_offset: Moves the fallback from the mean to the target quantile, as a fraction of its magnitude.
        level_shift_weights: How far a downward and an upward level shift lower the credibility, from 0 to 1. It is 0
            where such shifts tend to revert, as stockouts and promotions do.
    """

    feature_indices: tuple[int, ...]
    mode: ScalingMode
    min_scale: float
    has_log_link: bool = False
    quantile_offset: float = 0.0
    level_shift_weights: tuple[float, float] = (1.0, 1.0)

    def __post_init__(self) -> None:
        expected_count = len(STATE_FEATURE_PARTS) + 1
        if len(self.feature_indices) != expected_count:  # The kernel checks no bounds.
            raise ValueError(f"feature_indices must have {expected_count} entries, got {len(self.feature_indices)}")

    def compute_terms(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return `credibility`, `unit` and `fallback` for the model's `feature_matrix`, with shape (3, row_count)."""
        terms = np.empty((3, len(feature_matrix)))
        _fill_terms(
            np.ascontiguousarray(feature_matrix[:, self.feature_indices]),
            self.mode == "unit",
            self.mode == "fallback",
            self.min_scale,
            self.has_log_link,
            self.quantile_offset,
            self.level_shift_weights,
            terms,
        )
        return terms

    def transform_targets(self, residuals: np.ndarray, feature_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets that the trees learn, and the factor on each row's weight.

        Args:
            residuals: The training targets minus the member's linear margin, of shape (row_count,).
            feature_matrix: The training rows' features.
        """
        _, units, _ = self.compute_terms(feature_matrix)
        max_residual = np.abs(residuals).max()  # A dormant series that resumes has almost no scale to divide by.
        targets = (residuals / units).clip(-max_residual, max_residual)
        # A new series must not pull the others toward its level. Its first rows have no maturity to weight them by.
        maturity = feature_matrix[:, self.feature_indices[MATURITY_INDEX]]
        is_first_row = np.isnan(feature_matrix[:, self.feature_indices[RECENT_LEVEL_INDEX]])
        mature_targets = targets[~is_first_row & (maturity == 1)]
        is_clipped = np.zeros(len(targets), bool)
        if len(mature_targets):
            is_clipped = is_first_row & ((targets < mature_targets.min()) | (targets > mature_targets.max()))
            targets[is_clipped] = targets[is_clipped].clip(mature_targets.min(), mature_targets.max())
        if self.mode == "fallback":
            return targets, np.maximum(maturity**2, _MIN_ROW_WEIGHT)
        if self.mode == "none":
            return targets, units
        weights = np.maximum(units, _estimate_min_weight(targets[~is_first_row], units[~is_first_row]))
        # A first row's residual is from its parent group's level. Trees would add that to the short series' own level.
        weights[is_clipped] = 0
        return targets, weights


def _estimate_min_weight(targets: np.ndarray, units: np.ndarray) -> float:
    """Return the inverse variance of the `targets` of tiny series, relative to that of series that are not small.

    A weight of `unit` suits Poisson noise. Under proportional noise it would leave the trees to a few large series,
    whose noise they would then apply to all the others.
    """
    tiny_series_targets = targets[units < _TINY_UNIT]
    large_series_targets = targets[units == 1]
    if not tiny_series_targets.any() or not len(large_series_targets):
        return 0.0
    return min(float(np.mean(large_series_targets**2) / np.mean(tiny_series_targets**2)), 1.0)


@jit_kernel
def _fill_terms(
    state: np.ndarray,
    uses_unit: bool,
    uses_fallback: bool,
    min_scale: float,
    has_log_link: bool,
    quantile_offset: float,
    shift_weights: tuple[float, float],
    out: np.ndarray,
) -> None:
    """Write credibility, unit and fallback to the rows of `out`. `state` has NaN for a row with no earlier label."""
    for row in range(len(state)):
        prior_forecast = state[row, _PRIOR_FORECAST_POSITION]
        if np.isnan(prior_forecast):
            prior_forecast = 0.0
        scale = min_scale if np.isnan(state[row, CURRENT_SCALE_INDEX]) else state[row, CURRENT_SCALE_INDEX]
        level_change = (
            0.0 if np.isnan(state[row, RECENT_LEVEL_INDEX]) else state[row, RECENT_LEVEL_INDEX] - prior_forecast
        )
        shift_weight = (shift_weights[0] if level_change < 0 else shift_weights[1]) * state[row, LEVEL_SHIFT_INDEX]
        relative_scale = min(scale / min_scale, 1.0)
        credibility = 1 - shift_weight
        if uses_fallback:
            credibility *= (relative_scale * state[row, MATURITY_INDEX]) ** 2
        fallback = prior_forecast + shift_weight / max(1 - credibility, MIN_SCALE) * level_change
        fallback += quantile_offset * abs(fallback)
        out[0, row] = credibility
        out[1, row] = relative_scale if uses_unit else 1.0
        out[2, row] = np.log(max(fallback, MIN_LOG_FRACTION * scale)) if has_log_link else fallback


def fit_series_scaling(
    transformer: SeasonalTransformer,
    first_feature_index: int,
    feature_matrix: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    *,
    mode: ScalingMode,
    has_log_link: bool,
    quantile: float | None,
) -> SeriesScaling | None:
    """Fit the scaling of one member, or return None if no training row has an earlier label.

    Args:
        transformer: The fitted seasonal transformer.
        first_feature_index: The column of `feature_matrix` at which its features start.
        feature_matrix: The training rows' features.
        targets: Their targets, on the model's scale.
        sample_weight: Their weights.
        mode: How the member treats a small or new series. A table with a single series gets "none".
        has_log_link: Whether the member's score is the log of its prediction.
        quantile: The quantile that the member predicts, or None for the mean.
    """
    feature_indices = tuple(first_feature_index + index for index in (*transformer.state_indices, PRIOR_FORECAST_INDEX))
    row_indices = np.flatnonzero(~np.isnan(feature_matrix[:, feature_indices[_PRIOR_FORECAST_POSITION]]))
    if not len(row_indices):
        return None
    state = feature_matrix[:, feature_indices][row_indices]
    targets = targets[row_indices]
    sample_weight = sample_weight[row_indices]
    min_scale = _SMALL_SCALE_FRACTIONS[mode] * np.average(state[:, CURRENT_SCALE_INDEX], weights=sample_weight)
    if mode == "fallback":
        prior_errors = targets - state[:, _PRIOR_FORECAST_POSITION]
        min_scale = min(min_scale, np.sqrt(np.average(prior_errors**2, weights=sample_weight)))
    scaling = SeriesScaling(
        feature_indices,
        mode if transformer.key_hasher else "none",
        max(float(min_scale), MIN_SCALE),
        level_shift_weights=(
            _estimate_shift_weight(state, targets, sample_weight, direction=-1),
            _estimate_shift_weight(state, targets, sample_weight, direction=1),
        ),
    )
    quantile_offset = 0.0
    if quantile is not None:
        credibility, _, fallbacks = scaling.compute_terms(feature_matrix)[:, row_indices]
        quantile_offset = _estimate_quantile_offset(targets, sample_weight, credibility, fallbacks, quantile)
    return replace(scaling, has_log_link=has_log_link, quantile_offset=quantile_offset)


def _estimate_quantile_offset(
    targets: np.ndarray, sample_weight: np.ndarray, credibility: np.ndarray, fallbacks: np.ndarray, quantile: float
) -> float:
    """Return the `quantile` of the fallback's relative errors, mostly over the rows whose score depends on it."""
    magnitudes = np.abs(fallbacks)
    relative_errors = (targets - fallbacks) / np.maximum(magnitudes, MIN_SCALE)
    weights = sample_weight * (1 - credibility + _MIN_ROW_WEIGHT) * (magnitudes > MIN_SCALE)
    if not weights.any():
        return 0.0
    return float(np.quantile(relative_errors, quantile, weights=weights, method="inverted_cdf"))


def _estimate_shift_weight(state: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, direction: int) -> float:
    """Weight level shifts in `direction` by how far later targets lay from the prior forecast toward the new level."""
    prior_forecasts = state[:, _PRIOR_FORECAST_POSITION]
    level_changes = state[:, RECENT_LEVEL_INDEX] - prior_forecasts
    is_shifted = (state[:, LEVEL_SHIFT_INDEX] > 0) & (direction * level_changes > MIN_SCALE)
    persisted_fractions = ((targets[is_shifted] - prior_forecasts[is_shifted]) / level_changes[is_shifted]).clip(-1, 2)
    weights = sample_weight[is_shifted] * state[is_shifted, LEVEL_SHIFT_INDEX]
    persistence = (weights @ persisted_fractions + _PRIOR_SHIFT_ROW_COUNT) / (weights.sum() + _PRIOR_SHIFT_ROW_COUNT)
    return float(np.interp(persistence, _PERSISTENCE_RANGE, (0.0, 1.0)))
