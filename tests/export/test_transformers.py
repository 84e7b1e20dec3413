"""Tests of `export/onnx/transformers.py`: exported features give the same predictions as `predict`.

In a `Plan`, the configuration of a model, `features` maps each feature transformer to its groups of input columns, and
`means` lists the groups to target-encode. `entity` identifies a series. The trees correct a base margin: a ridge model
with `linear_start`, a sum of lags with `history="baseline"`, and a seasonal forecast with "season" or, on a log scale,
"ratio". `SMALL_PORTABLE` holds `Plan` settings for a small model that uses only exportable features. `perturb_values`
adds nulls, unseen values and unnormalized labels.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_listings, make_weekly_sales
from tests.export.helpers import (
    SMALL_PORTABLE,
    assert_graph_matches_predict,
    perturb_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def test_tabular_transformers_match_predict(tmp_path):
    frame = make_listings(1200).with_columns(
        pl.col("blurb").str.slice(0, 14),  # Short enough to be categorical.
        pl.col("buyer").replace("dealer 3", "only buys"),  # A label that only one of two shared columns has.
        built=pl.col("day").shuffle(0),
        year=2020 - pl.col("age"),
    )
    numeric_pair = (("area", "age"),)
    features = {
        "linear": (("area", "age", "kind"),),
        "shared means": (("seller", "buyer"),),
        "differences": numeric_pair,
        "ratios": numeric_pair,
        "products": numeric_pair,
        "within group": (("area", "kind"),),
        "neighbours": (("north", "east"), ("area", "age")),
    }
    means = (("seller",), ("kind",), ("seller", "kind"), ("seller", "kind", "age"), ("blurb",))
    plan = lw.Plan("price", time=("day",), means=means, features=features, linear_start=True, **SMALL_PORTABLE)
    # Buyers appear as sellers, and some ratios divide by zero.
    edge_cases = frame.with_columns(seller="buyer", age=pl.col("age") % 3)
    assert_graph_matches_predict(lw.fit(frame[:1000], plan), pl.concat([perturb_values(frame), edge_cases]), tmp_path)


def test_lag_features_match_predict(tmp_path):
    frame = make_weekly_sales(stores=3, departments=4)
    plan = lw.Plan("sales", time=("week",), entity=("store", "department"), history="baseline", **SMALL_PORTABLE)
    assert_graph_matches_predict(lw.fit(frame[:1000], plan), perturb_values(frame), tmp_path)


@pytest.mark.parametrize(
    ("period_hours", "series_count", "period_count"), [(168, 4, 190), (24, 3, 900), (6, 1, 2000), (744, 8, 60)]
)
def test_seasonal_holiday_and_event_features_match_predict(period_hours, series_count, period_count, tmp_path):
    period_indices, series_indices = (indices.ravel() for indices in np.indices((period_count, series_count)))
    is_event = period_indices % 17 == 0
    # A yearly cycle (2π × 1400 hours), a cycle of 7 periods, and a lift on events.
    rates = 2 + np.sin(period_indices * period_hours / 1400) + period_indices % 7 / 4 + is_event
    frame = pl.DataFrame(
        {
            "at": np.datetime64("2019-01-04", "ms") + (period_indices * period_hours).astype("m8[h]"),
            "region": series_indices // 2,
            "till": series_indices % 2,
            "event": is_event * 1,
            "sales": np.random.default_rng(0).poisson((series_indices + 1) * rates) * 1.5,
        }
    )
    entity = ("region", "till") if series_count > 1 else ()
    # A single series has no entity columns, so its group names the elapsed-time feature instead.
    series_groups = (entity, ("region",), ("till",)) if entity else (("at: elapsed",),)
    uses_log_link = period_hours == 24
    plan = lw.Plan(
        "sales",
        time=("at",),
        entity=entity,
        history="ratio" if uses_log_link else "season",
        features={"series": series_groups, "events": (("event",),)},
        holidays="US",
        model="blend",
        loss="poisson" if uses_log_link else None,
        **SMALL_PORTABLE,
    )
    model = lw.fit(frame[: len(frame) * 9 // 10], plan)
    # Every member must have a seasonal base margin: "sum" is the formula of the other kinds.
    assert all(member.base_margin.linear_margin.formula != "sum" for member in model.members)
    assert_graph_matches_predict(model, perturb_values(frame), tmp_path)
