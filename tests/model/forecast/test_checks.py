"""A forecast warns of postdated rows and of nulls in `future`, and is otherwise unaffected by them.

A postdated row is dated after the end of the other rows, as by a typing error. `future` is the table of covariates for
the forecast's periods. The `build_panel_*` helpers return a panel: one row per `time` and `shop` (4 shops by default),
with noise as the target `sold`. `DAYS` has 120 days. `lw.split` holds out a test set and reports findings about the
data, and the remaining rows are its development set.
"""

import warnings

import msgspec
import numpy as np
import pandas as pd
import pytest

import latewood as lw
from tests.model.forecast.helpers import (
    DAYS,
    FOREST_PLAN,
    assert_same_predictions,
    build_panel_by_series,
    build_panel_by_time,
    fit_forest,
    get_finding_messages,
    list_times,
    split_rows,
)

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")


@pytest.mark.parametrize(("series_count", "day_count"), [(1, 20), (2, 1), (4, 1), (4, 2), (4, 200)])
def test_postdated_row_does_not_shift_forecast(series_count, day_count):
    rows = build_panel_by_time(DAYS, series_count)
    postdated = rows[-1:].assign(time=DAYS[-1] + pd.Timedelta(days=day_count))
    with pytest.warns(UserWarning, match=str(postdated["time"].iloc[0].date())):
        forecast = fit_forest(rows).update(postdated).forecast(2)
    assert forecast.height == 2 * series_count
    assert list_times(forecast) == list(pd.date_range(DAYS[-1], periods=3)[1:])


@pytest.mark.parametrize(("series_count", "day_count"), [(2, 5), (4, 2), (4, 200)])
def test_postdated_row_does_not_shift_split(series_count, day_count):
    rows = build_panel_by_time(DAYS, series_count)
    postdated = rows[-1:].assign(time=DAYS[-1] + pd.Timedelta(days=day_count))
    actual = lw.split(pd.concat([rows, postdated]), "sold", time="time", test="14d")
    expected = lw.split(rows, "sold", time="time", test="14d")
    assert actual.sets == expected.sets
    assert str(postdated["time"].iloc[0].date()) in actual.findings[0].message


def test_incomplete_last_period_is_learned_and_forecast():
    rows = build_panel_by_time(DAYS, 8)[:-6]  # Only 2 of the 8 series have the last day.
    assert len(lw.split(rows, "sold", time="time", test=0).development_set) == len(rows)
    with pytest.warns(UserWarning, match="Rows dated later: 2"):
        assert list_times(fit_forest(rows).forecast(1)) == [DAYS[-1]]


def test_forecast_counts_nulls_in_future_and_notes_unused_test_set():
    rows = build_panel_by_time(DAYS).assign(price=np.random.default_rng(1).uniform(1, 2, 480))
    future = rows[-8:].drop(columns="sold").assign(price=[None] * 3 + [1.5] * 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # `test_row_count` marks the model as having held-out rows, which the forecast notes by suggesting `run.test()`.
        msgspec.structs.replace(fit_forest(rows[:-8]), test_row_count=8).forecast(2, future=future)
    messages = " ".join(str(warning.message) for warning in caught)
    assert '3 in "price"' in messages and "run.test()" in messages


@pytest.mark.filterwarnings("error:.*has nulls")
def test_mostly_null_covariate_does_not_warn():
    rows = build_panel_by_series()
    has_event = np.random.default_rng(0).random(len(rows)) < 0.1
    history, future = split_rows(
        rows.assign(event=np.where(has_event, "fair", None), sold=rows["sold"] + 50 * has_event)
    )
    # `keep` stops the checks of the fit from excluding "event".
    model = lw.fit(history, FOREST_PLAN.but(keep=("event",)), threads=1)
    assert_same_predictions(model.forecast(4, future=future), model.predict(future))


def test_small_integer_target_is_regression_only_in_panel():
    rows = build_panel_by_time(DAYS).assign(sold=np.random.default_rng(0).choice(4, 480, p=[0.6, 0.25, 0.1, 0.05]))
    assert fit_forest(rows).plan.task == "regression"
    assert "counts" in get_finding_messages(rows)["scheme"]
    assert fit_forest(rows, task="classification").plan.task == "classification"
    # Each shop now has two rows per day, so the table is not a panel.
    assert fit_forest(rows.assign(shop=rows.index % 2)).plan.task == "classification"
