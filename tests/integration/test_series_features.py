"""The seasonal, holiday and event features of regular time series, checked against direct computations.

`PAST_SALES` has 130 weeks of sales of 4 items in 3 shops, and `FUTURE_SALES` the 4 weeks from `FORECAST_START`, sorted
by shop, item and week. `SERIES_FEATURES` requests seasonal features by shop and item, by shop, and by item.
`fit_regressor` passes its keywords to a `Plan`, which is a model's configuration. Under `history="naive"` the model is
a seasonal naive forecast with no trees, and under "level" the trees correct a seasonal base margin.
"""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from dateutil.easter import easter

import latewood as lw
from latewood.core.executor import Executor
from latewood.data.read_counts import ReadCounts
from latewood.features.cache import FeatureCache
from latewood.features.holidays import EventTransformer
from latewood.features.pipeline import fit_transformer
from latewood.features.series_index import SeriesIndex
from latewood.io.options import ReadOptions
from latewood.preprocessing.preprocessor import PreprocessedRows
from latewood.targets.registry import fit_target
from latewood.training.prepare import resolve_plan
from tests.model.forecast.helpers import (
    FORECAST_START,
    FUTURE_SALES,
    HISTORY_WEEK_COUNT,
    PAST_SALES,
    SALES_START,
    SERIES_FEATURES,
    fit_regressor,
)


def build_feature_cache(frame):
    dataset = lw.split(frame, "sold", time="week", test=0).development_set
    plan = resolve_plan(lw.Plan("sold", task="regression"), dataset)
    return FeatureCache(dataset, fit_target(dataset, plan), plan, Executor(1), len(dataset))


def compute_features(model, rows):
    """Return the values of each of the model's features for `rows`, by name."""
    names = [feature.name for feature in model.pipeline.features]
    [batch] = model.encoder.reader.iter_batches(rows, ReadOptions(), ReadCounts())
    return dict(zip(names, model.encoder.encode_frame(batch.parse_columns()).feature_matrix.T, strict=True))


def test_seasonal_features_and_naive_forecast_match_brute_force():
    model = fit_regressor(PAST_SALES, features=SERIES_FEATURES, model="boosting", history="naive")  # Seasonal naive.
    row = FUTURE_SALES[2]  # The third week of the forecast for item 1 in the east shop.
    history = PAST_SALES.filter(shop="east", item=1)
    features = compute_features(model, row)
    level = history["sold"][-52:].mean()
    year_ago = history.filter(week=row["week"][0] - timedelta(weeks=52))["sold"][0]
    assert model.predict(row)["prediction"][0] == pytest.approx(year_ago)
    assert features["shop + item: series level"] == pytest.approx(level)
    assert features["shop + item: series level of last 4"] == pytest.approx(history["sold"][-4:].mean() / level - 1)
    assert features["shop + item: series nearness"] == pytest.approx(3**-0.5)  # 1 / sqrt(periods ahead).
    pooled = PAST_SALES.filter(item=1).group_by("week").agg(pl.mean("sold")).sort("week")["sold"]
    yearly_deviations = [
        pooled[index] / pooled[index - 26 : index + 27].mean() - 1
        for index in (HISTORY_WEEK_COUNT + 2 - 52, HISTORY_WEEK_COUNT + 2 - 104)
    ]
    assert features["item: pooled same time in earlier years"] == pytest.approx(np.mean(yearly_deviations))


def test_holiday_features_count_days_and_yearly_lag_aligns_easter():
    days = pl.date_range(date(2021, 1, 1), date(2024, 4, 10), eager=True)
    frame = pl.DataFrame({"day": days, "sold": [9.0 if day == easter(day.year) else 0.0 for day in days]})
    # A lone series has no entity column, so its group names the time feature.
    settings = {"features": {"series": [["day: elapsed"]]}, "model": "boosting", "history": "naive"}
    model = fit_regressor(frame[:-20], ("day",), holidays="de-by", **settings)
    np.testing.assert_allclose(model.predict(frame[-20:])["prediction"], frame["sold"][-20:], atol=1e-9)
    features = compute_features(model, pl.DataFrame({"day": [date(2024, 3, 27), date(2024, 3, 29), date(2024, 4, 3)]}))
    # Good Friday is March 29, 2024, and Easter Monday is April 1. Both are holidays in Bavaria ("de-by").
    assert features["day: days to holiday"][0] == 2
    assert features["day: days since holiday"][1:].tolist() == [0, 2]
    with pytest.raises(lw.LatewoodError, match="not a country"):
        fit_regressor(frame, ("day",), holidays="Narnia")


def test_event_features_count_days_and_zero_runs_count_periods():
    # Item 1 sells nothing in the last 6 weeks, and item 4 never sells.
    frame = PAST_SALES.with_columns(
        fair=pl.col("week").is_in([SALES_START + timedelta(weeks=week) for week in (3, 70, 80, 128)]),
        sold=pl.when(pl.col("week") >= FORECAST_START - timedelta(weeks=6), item=1).then(0).otherwise("sold")
        * (pl.col("item") < 4),
    )
    cache = build_feature_cache(frame)
    assert EventTransformer.propose_column_groups(cache.get_screening(cache.plan)) == (("fair",),)
    model = fit_regressor(frame, features={**SERIES_FEATURES, "events": [["fair"]]}, history="level")
    features = compute_features(model, FUTURE_SALES[:1].with_columns(fair=False))
    # The row is in week 130. The last fair was in week 128, and that of week 80 recurs 52 weeks later, in week 132.
    assert features["fair: days since event"] == 14
    assert features["fair: days to last year's event"] == 14
    assert features["shop + item: periods since non-zero"] == 6


def test_update_state_matches_fit_on_all_rows():
    # The north shop opens in the last 2 weeks, which are the 24 rows of the update.
    frame = PAST_SALES.filter((pl.col("shop") != "north") | (pl.col("week") > FORECAST_START - timedelta(weeks=3)))
    cache = build_feature_cache(frame)
    all_rows = cache.get_screening(cache.plan).labeled_rows
    column_groups = tuple(map(tuple, SERIES_FEATURES["series"]))

    def select_rows(row_slice):
        return replace(
            all_rows,
            preprocessed=PreprocessedRows(*(field[row_slice] for field in all_rows.preprocessed)),
            target_matrix=all_rows.target_matrix[row_slice],
            label_timestamps=all_rows.label_timestamps[row_slice],
        )

    initial_rows = select_rows(slice(-24))
    new_rows = select_rows(slice(-24, None))
    # Each row may read only the labels from before its own time.
    as_of = all_rows.preprocessed.timestamps
    updated = fit_transformer("series", column_groups, initial_rows).update_state(new_rows)
    expected = fit_transformer("series", column_groups, all_rows)
    np.testing.assert_allclose(
        updated.transform(all_rows.preprocessed, as_of), expected.transform(all_rows.preprocessed, as_of), atol=1e-9
    )

    series_index = SeriesIndex.from_panel(
        cache.panel, cache.dataset[:-24], cache.preprocessor, initial_rows.preprocessed
    )
    assert "north" not in series_index.latest_values["shop"]
    latest_values = series_index.update_state(new_rows).latest_values
    actual_series = zip(latest_values["shop"], latest_values["item"], latest_values["floor"], strict=True)
    assert sorted(actual_series) == sorted(frame.select("shop", "item", "floor").unique().rows())
