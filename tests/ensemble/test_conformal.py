"""Conformal ranks and coverage, series with correlated errors or few rows, and the effect of one series on others.

A conformity score is a held-out residual divided by the error scale predicted for its row. A row's quantile is its
prediction plus a quantile of the scores times its scale. A `Plan` is a model's configuration, and `but` returns a
modified copy. Here `entity` identifies a series, and `history="season"` makes the trees correct a seasonal forecast of
it.
"""

import msgspec
import numpy as np
import polars as pl
import pytest
from scipy import stats

import latewood as lw
from latewood.core.executor import Executor
from latewood.ensemble.conformal import HoldoutResiduals, fit_conformal_intervals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PLAN = lw.Plan("y", time=("week",), task="regression", entity=("shop",), horizon_days=28).but(
    model="forest", trees=16, history="season", features={"series": [["shop"]]}
)


def build_panel(values):
    """Return weekly rows from `values`, of shape (week_count, series_count). NaN omits a row."""
    weeks, series = np.indices(values.shape).reshape(2, -1)
    dates = np.datetime64("2021-01-04") + 7 * weeks
    rows = pl.DataFrame({"week": dates, "shop": [f"shop {index}" for index in series], "y": values.ravel()})
    return rows.filter(pl.col("y").is_not_nan())


def measure_coverage(generator, is_random_walk):
    """Calibrate on 3 folds of 10 series and 12 periods, and return the coverage of 20 further folds."""
    folds, series, periods = np.indices((23, 10, 12)).reshape(3, -1)
    noise = generator.normal(size=(23, 10, 12))
    errors = (noise.cumsum(axis=2) if is_random_walk else noise).ravel()
    # The fields: features, predictions, residuals, lead times, weights, and an index for each pair of fold and series.
    rows = HoldoutResiduals(series[:, None] * 1.0, series * 1.0, errors, periods + 1.0, 0.5**folds, 10 * folds + series)
    # The scale model reads feature 0. None means no per-series state features, and the last argument is the seed.
    intervals = fit_conformal_intervals(rows.select_rows(folds < 3), (0,), None, Executor(1), 0)
    test_rows = rows.select_rows(folds >= 3)
    scores = test_rows.residuals / intervals.predict_error_scales(
        test_rows.feature_matrix, test_rows.raw_predictions, test_rows.lead_seconds, 1
    )
    return np.mean((intervals.get_score_quantile(0.05) <= scores) & (scores <= intervals.get_score_quantile(0.95)))


@pytest.mark.parametrize("is_random_walk", [False, True])
def test_intervals_cover_independent_and_serially_correlated_errors(is_random_walk):
    generator = np.random.default_rng(0)
    coverages = [measure_coverage(generator, is_random_walk) for _ in range(40)]
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("seed", range(2))
def test_forecast_keeps_level_of_short_series_beside_very_large_series(seed):
    values = 100.0 * np.arange(1, 9) + np.random.default_rng(seed).normal(0, 5, (140, 8))
    values[:, 6] *= 10_000
    values[:-1, 0] = np.nan  # Series 0 has one row, and series 1 has three.
    values[:-3, 1] = np.nan
    forecast = lw.fit(build_panel(values), PLAN, threads=1).forecast(1, interval=0.9).sort("shop")
    assert forecast["prediction"][:4].to_numpy() == pytest.approx(np.nanmean(values, axis=0)[:4], rel=0.04)
    relative_widths = (forecast["upper"] - forecast["lower"]) / forecast["prediction"]
    # Series 0, with one row, must be less certain than series 2, with 140.
    assert relative_widths[0] > 1.5 * relative_widths[2]


@pytest.mark.parametrize("outlier", [-16_000, 16_000, 600, 0])
def test_update_with_one_outlier_leaves_other_series_unchanged(outlier):
    values = np.random.default_rng(1).poisson(20 * np.arange(1, 9), (81, 8)).astype(float)
    # The last of the 8 series has a mean of 160. The update adds the last week, with or without that series' row.
    values[-1, -1] = outlier
    rows = build_panel(values)
    model = lw.fit(rows[:-8], PLAN.but(horizon_days=7), threads=1)
    with_outlier = model.update(rows[-8:]).forecast(1)["prediction"][:7].to_numpy()
    without_outlier = model.update(rows[-8:-1]).forecast(1)["prediction"][:7].to_numpy()
    assert with_outlier == pytest.approx(without_outlier, rel=0.02)


def fit_exponential_intervals(row_count):
    """Return intervals fitted to exponential errors of scale 1 where the only feature is 0, and 5 where it is 1."""
    groups = np.arange(row_count) % 2.0
    errors = np.random.default_rng(0).exponential(1 + 4 * groups)
    zeros = np.zeros(row_count)
    holdout = HoldoutResiduals(groups[:, None], zeros, errors, zeros, np.ones(row_count))
    return fit_conformal_intervals(holdout, (0,), None, Executor(1), 0)


@pytest.mark.parametrize("percent", [5, 10, 25, 75, 90, 95])
@pytest.mark.parametrize("score_count", [19, 20, 57, 99])
def test_score_quantile_is_tightest_bound_with_leave_one_out_coverage(score_count, percent):
    intervals = fit_exponential_intervals(100)
    scores = np.sort(np.random.default_rng(0).normal(size=score_count + 1))
    bounds = [
        msgspec.structs.replace(intervals, conformity_scores=np.delete(scores, index)).get_score_quantile(percent / 100)
        for index in range(len(scores))
    ]
    covered_count = np.sum(scores <= bounds if percent > 50 else scores >= bounds)
    # Exchangeability: the nominal fraction of the held-out scores is covered, with less than one score to spare.
    assert 100 * (covered_count - 1) < max(percent, 100 - percent) * len(scores) <= 100 * covered_count


@pytest.mark.parametrize("quantile", [0.05, 0.5, 0.95])
def test_quantiles_match_scipy_for_skewed_heteroscedastic_errors(quantile):
    intervals = fit_exponential_intervals(10_000)
    scales = intervals.predict_error_scales(np.array([[0.0], [1.0]]), np.zeros(2), np.zeros(2), 1)
    probabilities = stats.expon.cdf(intervals.get_score_quantile(quantile) * scales, scale=[1, 5])
    # The floor on the scale widens the low-noise group and narrows the other, so only the mean is calibrated.
    # Residuals normally come from proxy fits: cheap cross-validation fits with larger errors than the final fit.
    # The 4% shrinkage for proxy fits moves it by up to 0.014, and 2 standard errors add 0.01.
    assert probabilities.mean() == pytest.approx(quantile, abs=0.025)
    # Each scale is the group's mean error plus a floor of 0.2 times the overall mean error of 3.
    assert scales == pytest.approx([1.6, 5.6], rel=0.05)
