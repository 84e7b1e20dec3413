"""A model of weekly sales that the tests of forecasts share.

Each member of the ensemble uses a series' past differently: with `history` "level" or "ratio" its trees correct a
seasonal base margin, and "naive" is the seasonal naive forecast. `most_rounds` is the maximum number of boosting
rounds.
"""

from datetime import timedelta

import polars as pl
import pytest

from tests.model.forecast.helpers import FORECAST_START, PAST_SALES, SERIES_FEATURES, fit_regressor


@pytest.fixture(scope="session")
def sales_model():
    """An ensemble fitted on `PAST_SALES`, with scattered gaps and with one series that ended 20 weeks early."""
    members = [
        {"name": "level", "settings": {"history": "level"}},
        {"name": "ratio", "settings": {"history": "ratio", "loss": "tweedie"}},
        {"name": "naive", "weight": 0.1, "settings": {"history": "naive", "most_rounds": 1}},
    ]
    has_ended = (
        (pl.col("shop") == "east") & (pl.col("item") == 4) & (pl.col("week") > FORECAST_START - timedelta(weeks=20))
    )
    is_gap = pl.int_range(pl.len()) % 37 == 0
    return fit_regressor(
        PAST_SALES.filter(~has_ended, ~is_gap),
        holidays="US",
        features=SERIES_FEATURES,
        model="blend",
        members=members,
        horizon_days=28,
        most_rounds=60,
    )
