"""Tests of `Model.update`, which learns new labeled rows incrementally and leaves the trees unchanged.

A `Plan` is a model's configuration. `select_weeks(start, stop)` returns those weeks of 12 weekly sales series (3 stores
with 4 departments), and `SALES_PLAN` uses lag features and target encoding (`means`). A model keeps the rows that it
learned since its fit in `update_buffer`.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.api.helpers import READINGS_PLAN, SALES, SALES_PLAN, compute_mae, predict_with_interval, select_weeks
from tests.datasets import make_churn, make_listings, make_loans, make_readings

FUTURE_ROWS = select_weeks(80, 84)


@pytest.fixture(scope="module")
def sales_model():
    return lw.fit(select_weeks(0, 70), SALES_PLAN)


def test_update_leaves_trees_unchanged(sales_model):
    updated_model = sales_model.update(select_weeks(70, 80))
    for actual, expected in zip(updated_model.members, sales_model.members, strict=True):
        np.testing.assert_array_equal(actual.predictor.forest.nodes, expected.predictor.forest.nodes)
        np.testing.assert_array_equal(actual.predictor.forest.leaf_values, expected.predictor.forest.leaf_values)


def test_update_lag_features_match_full_fit_and_original_is_unchanged(sales_model):
    def compute_lag_features(model):
        indices = [index for index, feature in enumerate(model.pipeline.features) if feature.role == "history"]
        frame = FUTURE_ROWS.with_columns(pl.col("week").cast(pl.Datetime("us")))
        return model.encoder.encode_frame(frame).feature_matrix[:, indices]

    original_predictions = predict_with_interval(sales_model, FUTURE_ROWS)
    actual = compute_lag_features(sales_model.update(select_weeks(70, 80)))
    expected = compute_lag_features(lw.fit(select_weeks(0, 80), SALES_PLAN))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (predict_with_interval(sales_model, FUTURE_ROWS) == original_predictions).all()


def test_update_is_invariant_to_batching_repeats_and_corrections(sales_model, tmp_path):
    expected = predict_with_interval(sales_model.update(select_weeks(70, 80)), FUTURE_ROWS)
    sales_model.update(select_weeks(70, 75).with_columns(pl.col("sales") * 2)).save(tmp_path / "wrong.lw")
    select_weeks(0, 80).reverse().write_csv(tmp_path / "all.csv")
    model = lw.load(tmp_path / "wrong.lw").update(select_weeks(75, 80))
    assert (predict_with_interval(model, FUTURE_ROWS) != expected).any()
    # The first update corrects the doubled labels, and the others repeat rows.
    for rows in (select_weeks(70, 75), select_weeks(70, 80), tmp_path / "all.csv"):
        model = model.update(rows)
        assert (predict_with_interval(model, FUTURE_ROWS) == expected).all()


@pytest.mark.filterwarnings("ignore:Unseen")
@pytest.mark.parametrize("format_store", [lambda store: store, lambda store: "shop " + store.cast(pl.String)])
def test_update_learns_aggregate_features_of_new_entity(format_store):
    store_key = format_store(pl.col("store"))
    new_store_rows = select_weeks(70, 90).filter(store=0).with_columns(pl.col("store") + 9, pl.col("sales") * 5)
    new_store_rows = new_store_rows.with_columns(store=store_key)
    model = lw.fit(select_weeks(0, 70).with_columns(store=store_key), SALES_PLAN)
    # Learn 16 weeks of the new store's 4 departments, and score the remaining 4 weeks.
    updated_model = model.update(new_store_rows[:64])
    assert compute_mae(updated_model, new_store_rows[64:]) < 0.5 * compute_mae(model, new_store_rows[64:])


def test_update_moves_target_encoding_and_neighbor_features_toward_shift():
    rows = make_listings(3000)
    features = {"neighbours": (("north", "east"),), "linear": (("area", "age"),), "within group": (("area", "kind"),)}
    model = lw.fit(rows[:1000], lw.Plan("price", time=("day",), means=(("seller",),), features=features, trees=5))
    # Raise the price by 40 for one seller and one region, and then encode rows that are in both.
    shifted_price = pl.col("price") + 40 * ((pl.col("seller") == "dealer 3") | (pl.col("north") > 47.9))
    query_rows = rows[2950:].with_columns(pl.col("day").cast(pl.Datetime("us")), seller=pl.lit("dealer 3"), north=47.97)

    def encode_after_update(new_rows):
        return model.update(new_rows).encoder.encode_frame(query_rows).feature_matrix

    new_rows = rows[1000:2900]
    differences = encode_after_update(new_rows.with_columns(shifted_price)) - encode_after_update(new_rows)
    shifts = dict(zip((feature.part for feature in model.pipeline.features), differences.mean(axis=0), strict=True))
    assert 12 < shifts["target mean"] < shifts["recent target mean"] < 40
    assert 12 < shifts["target of the nearest 15"] < 40


def test_update_adapts_bias_and_intervals_to_shifted_labels():
    rows = make_readings(4000)
    model = lw.fit(rows[:2400], READINGS_PLAN)
    noise = np.random.default_rng(1).normal(0, 3, 1600)
    shifted_rows = rows[2400:].with_columns(pl.col("y") + 6 + noise)
    updated_model = model.update(shifted_rows[:1000])
    predictions = updated_model.predict(shifted_rows[1000:], interval=0.9)
    y_true = shifted_rows[1000:]["y"]
    assert abs((predictions["prediction"] - y_true).mean()) < 0.6
    assert 0.85 < y_true.is_between(predictions["lower"], predictions["upper"]).mean() < 0.95
    explanation = updated_model.explain(shifted_rows[-1:])[0]
    explained_total = explanation.base + sum(contribution.amount for contribution in explanation.contributions)
    assert explained_total == pytest.approx(predictions["prediction"][-1])


def test_update_recalibrates_to_lower_positive_rate():
    plan = lw.Plan("outcome", time=("day",), means=(("customer",),), trees=10, horizon_days=200)
    model = lw.fit(make_churn(1500), plan)
    # `rarity` lowers the log-odds of "Yes". The training rows span 700 days, so the shifted dates follow them.
    new_rows = make_churn(1500, seed=1, rarity=1.3).with_columns(pl.col("day") + pl.duration(days=700))
    positive_rate = (new_rows["outcome"] == "Yes").mean()
    original_bias = model.predict(new_rows[1200:])["p_Yes"].mean() - positive_rate
    updated_bias = model.update(new_rows[:1200]).predict(new_rows[1200:])["p_Yes"].mean() - positive_rate
    assert abs(updated_bias) < 0.45 * original_bias


@pytest.mark.parametrize(
    ("corruption", "warning"),
    [(pl.col("sales") * 0 - 999_999, "sentinel value"), (pl.col("week") + pl.duration(days=3650), "far")],
)
def test_update_drops_row_with_sentinel_label_or_outlier_time(sales_model, corruption, warning):
    valid_rows = select_weeks(70, 72)
    expected = predict_with_interval(sales_model.update(valid_rows), FUTURE_ROWS)
    with pytest.warns(UserWarning, match=warning):
        model = sales_model.update(pl.concat([valid_rows, select_weeks(72, 73)[:1].with_columns(corruption)]))
    assert (predict_with_interval(model, FUTURE_ROWS) == expected).all()


def test_update_drops_unparseable_labels_and_rejects_all_text(sales_model):
    expected = predict_with_interval(sales_model.update(select_weeks(70, 72)), FUTURE_ROWS)
    # Weeks 70 and 71 are 24 valid rows. Only the 25th label is unparseable.
    labels = pl.when(pl.int_range(25) < 24).then(pl.col("sales").cast(pl.String)).otherwise(pl.lit("pending"))
    with pytest.warns(UserWarning, match="Left out"):
        model = sales_model.update(select_weeks(70, 73)[:25].with_columns(labels))
    assert (predict_with_interval(model, FUTURE_ROWS) == expected).all()
    with pytest.raises(lw.LatewoodError, match="only text"):
        sales_model.update(select_weeks(70, 72).with_columns(sales=pl.lit("pending")))


def test_update_rejects_censored_labels_unless_kept(sales_model):
    # Labels that are all zero look like placeholders for values that have not arrived. `keep` overrides that check.
    censored_rows = select_weeks(70, 80).with_columns(sales=0.0)
    with pytest.raises(lw.LatewoodError, match="labels-not-in") as raised:
        sales_model.update(censored_rows)
    assert "keep=" in raised.value.remedy
    assert len(sales_model.update(censored_rows, keep="sales").update_buffer.buffered_rows) == len(censored_rows)


def test_update_excludes_rows_with_immature_labels():
    # Defaulted loans settle sooner than others, so the newest settled rows would overstate the true rate of 0.3.
    rows = make_loans(2000)
    # `known_at` names the column with the time at which each label became available.
    model = lw.fit(rows[:1400], lw.Plan("defaulted", time=("opened",), known_at="settled", trees=5))
    now = rows["opened"].max()
    with pytest.warns(UserWarning, match="too recent"):
        updated_model = model.update(rows[1400:].filter(pl.col("settled") <= now))
    assert updated_model.update_buffer.buffered_rows.y_true.mean() == pytest.approx(0.3, abs=0.05)


def test_forecast_after_update_starts_after_new_rows_and_includes_new_series():
    sales = SALES.with_columns(store="shop " + pl.col("store").cast(pl.String))
    model = lw.fit(select_weeks(0, 70, sales).filter(pl.col("store") != "shop 2"), SALES_PLAN)
    forecast = model.update(select_weeks(70, 74, sales)).update(select_weeks(74, 75, sales)).forecast("1w")
    assert sorted(forecast["store"].unique()) == ["shop 0", "shop 1", "shop 2"]
    assert forecast["week"].cast(pl.Date).unique().to_list() == [select_weeks(75, 76)["week"][0]]


def test_update_keeps_interval_coverage_with_text_features(tmp_path):
    rows = make_listings(1600)
    model = lw.fit(rows[:900], lw.Plan("price", time=("day",), features={"words": (("blurb",),)}, trees=5))
    model.update(rows[900:1100]).save(tmp_path / "model.lw")
    predictions = lw.load(tmp_path / "model.lw").update(rows[1100:1300]).predict(rows[1300:], interval=0.9)
    assert 0.84 < rows[1300:]["price"].is_between(predictions["lower"], predictions["upper"]).mean() < 0.96
