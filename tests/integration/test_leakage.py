"""Tests that held-out rows and future labels never affect a model, and that target leakage stops training.

A `Plan` is a model's configuration, and `but` returns a modified copy. In it, `means` lists the column groups to
target-encode, `entity` identifies a time series, and `history` enables lag features. `keep` exempts a column from the
leakage check. A split's `development_set` is its training and validation rows, which under `test=0` are all rows.
`looks` counts the evaluations on a test set.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.executor import Executor
from latewood.features.cache import FeatureCache
from latewood.features.pipeline import resolve_transformer_specs
from latewood.targets.registry import fit_target
from latewood.training.prepare import resolve_plan
from tests.datasets import draw_sorted_dates, make_auctions, make_churn, make_readings, make_weekly_sales

SERIES_COUNT = 80  # Series, and so rows per week, in the default `make_weekly_sales` table.
READINGS_PLAN = lw.Plan("y", time=("t",), trees=10)
# Columns that reveal the target `y` of a `make_readings` table, indirectly or on only some rows.
LEAKING_EXPRESSIONS = {
    "date offset by target": pl.col("t") + pl.duration(days="y"),
    "target or null": pl.when(pl.col("x") > 0.5).then("y"),
    "scaled target or zero": pl.when(pl.col("x") > 0.5).then(3 * pl.col("y")).otherwise(0),
    "target or noise": pl.when(pl.col("x") > 0).then("y").otherwise(pl.col("y").reverse()),
    "target inside text": pl.format("{} days ({})", "y", pl.int_range(pl.len()) % 7),
}


def randomize_rows_from(auctions, start_index):
    """Return `auctions` with random numbers and unseen categories in the rows from `start_index`, keeping the dates."""
    row_mask = pl.Series(np.arange(auctions.height) >= start_index)
    random_numbers = pl.Series(np.random.default_rng(5).uniform(1, 1e6, auctions.height))
    random_labels = "new " + random_numbers.cast(pl.String)
    columns = {name: random_numbers.zip_with(row_mask, auctions[name]) for name in ("hours", "power", "price")}
    columns |= {name: random_labels.zip_with(row_mask, auctions[name]) for name in ("model", "size", "state")}
    return auctions.with_columns(**columns)


def serialize_model(model, path):
    model.save(path)
    return path.read_bytes()


def compute_training_features(frame, plan):
    """Return the columns of the training feature matrix for all rows of `frame`, by feature name."""
    dataset = lw.split(frame, plan.target, time=plan.time, test=0).development_set
    plan = resolve_plan(plan, dataset)
    cache = FeatureCache(dataset, fit_target(dataset, plan), plan, Executor(), len(dataset))
    pipeline, inputs = cache.get_pipeline_and_inputs(resolve_transformer_specs(plan), plan)
    feature_names = [feature.name for feature in pipeline.features]
    return dict(zip(feature_names, inputs.feature_matrix.T, strict=True))


def test_train_outputs_are_independent_of_test_set(tmp_path):
    frame = make_auctions(2000, inflation=0.2)
    original_run = lw.train(frame, "price", time="sold", metric="rmsle")
    modified_frame = randomize_rows_from(frame, 2000 - original_run.model.test_row_count)
    # An unparseable value in the test set must not affect type inference either.
    modified_frame = modified_frame.with_columns(modified_frame["power"].cast(pl.String).scatter([1999], "broken"))
    modified_run = lw.train(modified_frame, "price", time="sold", metric="rmsle")
    assert modified_run.plan == original_run.plan
    assert modified_run.valid_score == original_run.valid_score
    assert serialize_model(modified_run.model, tmp_path / "a") == serialize_model(original_run.model, tmp_path / "b")
    assert modified_run.report() == original_run.report()


def test_fit_is_independent_of_held_out_rows(all_features_plan, tmp_path):
    frame = make_auctions(2000, inflation=0.2)
    split = lw.split(frame, "price", time="sold")
    for get_dataset in (lambda split: split.fold.train, lambda split: split.development_set):
        modified_split = lw.split(randomize_rows_from(frame, len(get_dataset(split))), "price", time="sold")
        original_model = lw.fit(get_dataset(split), all_features_plan)
        modified_model = lw.fit(get_dataset(modified_split), all_features_plan)
        assert serialize_model(modified_model, tmp_path / "a") == serialize_model(original_model, tmp_path / "b")


@pytest.mark.parametrize("week_index", [1, 60, 149])
def test_target_encoding_and_lag_features_ignore_current_and_later_targets(week_index):
    frame = make_weekly_sales()
    plan = lw.Plan(
        "sales",
        time=("week",),
        means=(("store",), ("store", "department")),
        entity=("store", "department"),
        history="features",
        horizon_days=28,
    )
    week_start = SERIES_COUNT * week_index
    week_stop = week_start + SERIES_COUNT
    multipliers = pl.Series(np.where(np.arange(frame.height) >= week_start, 1e9, 1))
    original_features = compute_training_features(frame, plan)
    modified_features = compute_training_features(frame.with_columns(pl.col("sales") * multipliers), plan)
    assert "store + department: a season ago" in original_features
    for name in original_features:
        np.testing.assert_array_equal(original_features[name][:week_stop], modified_features[name][:week_stop], name)
    if week_index < 149:  # Later weeks, if there are any, must reflect the change.
        assert not np.array_equal(original_features["store: target mean"], modified_features["store: target mean"])


def test_target_encoding_of_classes_ignores_later_label():
    frame = make_churn(300)
    plan = lw.Plan("outcome", time=("day",), means=(("customer",),), horizon_days=0.5)
    new_customer_rows = pl.DataFrame(
        {"day": frame["day"][[50, 150, 250]], "customer": 99, "spend": 0.0, "plan": "a"}, schema_overrides=frame.schema
    )

    def encode_new_customer(last_outcome):
        labeled_rows = new_customer_rows.with_columns(outcome=pl.Series(["No", "No", last_outcome]))
        features = compute_training_features(pl.concat([frame, labeled_rows]), plan)
        return features["customer: target mean"][features["customer"] == 99]

    encodings = encode_new_customer("Yes")
    np.testing.assert_array_equal(encodings, encode_new_customer("No"))
    # The encoding is centered, so it starts at 0 and decreases with each "No".
    assert encodings[0] == 0
    assert encodings[0] > encodings[1] > encodings[2]


def test_training_lags_span_the_forecast_horizon():
    plan = lw.Plan("sales", time=("week",), entity=("store", "department"), history="features", horizon_days=70)
    frame = make_weekly_sales()
    features = compute_training_features(frame, plan)
    row_indices = np.arange(2000, frame.height)  # Earlier rows may have no lagged value yet.
    lag_days = features["store + department: days since seen"][row_indices]
    assert (lag_days.min(), lag_days.max()) == (7, 70)
    # The "last value" feature is relative to the series' long-run level.
    last_values = features["store + department: last value"] + features["store + department: long-run level"]
    lagged_row_indices = row_indices - SERIES_COUNT * (lag_days // 7).astype(int)
    np.testing.assert_allclose(last_values[row_indices], frame["sales"].to_numpy()[lagged_row_indices])


@pytest.mark.filterwarnings("ignore:Unseen")
def test_entity_features_do_not_reveal_whether_entity_recurs():
    # After every visit a customer returns with probability 0.5, and the target is whether they do.
    rng = np.random.default_rng(0)
    visit_counts = rng.geometric(0.5, 3000)
    customer_indices = np.repeat(np.arange(3000), visit_counts)
    first_row_indices = visit_counts.cumsum() - visit_counts
    visit_indices = np.arange(len(customer_indices)) - first_row_indices[customer_indices]
    customer_names = np.char.add("c", rng.permutation(3000).astype(str))
    first_visit_dates = draw_sorted_dates(rng, 3000, 1000)
    columns = {
        "t": first_visit_dates[customer_indices] + 4 * visit_indices,
        "customer": customer_names[customer_indices],
        "x": rng.normal(size=len(customer_indices)),
        "y": visit_indices + 1 < visit_counts[customer_indices],
    }
    frame = pl.DataFrame(columns).sort("t")
    model = lw.fit(frame[:4500], READINGS_PLAN.but(trees=40, leaf=10, entity=["customer"], history="features"))
    assert model.predict(frame[4700:5700])["p_True"].mean() == pytest.approx(0.5, abs=0.06)

    unseen_customer_rows = lw.split(frame[5000:], "y", time="t", test=0).development_set.frame
    feature_matrix = model.encoder.encode_frame(unseen_customer_rows).feature_matrix
    level_index = [feature.name for feature in model.pipeline.features].index("customer: long-run level")
    assert np.isnan(feature_matrix[:, level_index]).all()


def test_encode_frame_within_training_period_ignores_current_and_later_targets():
    frame = make_weekly_sales(stores=3, departments=4, weeks=60)
    plan = lw.Plan(
        "sales", time=("week",), entity=("store", "department"), history="baseline", means=(("store",),), trees=3
    )
    # Rows 480 to 491 are one week. Its targets and all later ones are tripled.
    modified_frame = frame.with_columns(pl.col("sales") * pl.when(pl.int_range(720) >= 480).then(3).otherwise(1))
    query_rows = lw.split(frame[:492], "sales", time="week", test=0).development_set.frame[-12:]
    original_features = lw.fit(frame, plan).encoder.encode_frame(query_rows).feature_matrix
    modified_features = lw.fit(modified_frame, plan).encoder.encode_frame(query_rows).feature_matrix
    np.testing.assert_array_equal(modified_features, original_features)


@pytest.mark.parametrize("leak_name", LEAKING_EXPRESSIONS)
def test_fit_and_train_reject_leaking_column_unless_dropped(leak_name):
    frame = make_readings(1500).with_columns(y=np.random.default_rng(0).integers(1, 60, 1500))
    frame = frame.with_columns(leaked=LEAKING_EXPRESSIONS[leak_name])
    expected_message = r'(?s)"leaked".*drop="leaked"'
    with pytest.raises(lw.LatewoodError, match=expected_message):
        lw.fit(frame, READINGS_PLAN)
    with pytest.raises(lw.LatewoodError, match=expected_message):
        lw.train(frame, plan=READINGS_PLAN)
    with pytest.raises(lw.LatewoodError, match=expected_message):
        lw.train(frame, "y", time="t", model="forest", trees=10)
    assert "leaked" not in lw.fit(frame, READINGS_PLAN.but(drop=["leaked"])).columns


def test_fit_rejects_column_that_is_non_null_for_only_one_class():
    reason = pl.when(pl.col("outcome") == "Yes", pl.col("plan") != "a").then("plan")
    frame = make_churn(1500, rarity=1).with_columns(reason=reason)
    with pytest.raises(lw.LatewoodError, match='"reason" gives "outcome" away on some rows'):
        lw.fit(frame, lw.Plan("outcome", time=("day",), trees=5))


def test_train_rejects_column_proportional_to_target_unless_kept():
    frame = make_auctions(600).with_columns(tax=(0.2 * pl.col("price")).round(2))
    with pytest.raises(lw.LatewoodError, match=r'(?s)"tax" all but determines.*drop="tax".*keep="tax"'):
        lw.train(frame, "price", time="sold")
    run = lw.train(frame, "price", time="sold", keep="tax", model="forest")
    assert run.study.list_important_columns()[0] == "tax"


def test_train_rejects_columns_that_sum_to_target():
    fees = pl.Series(np.random.default_rng(0).uniform(0, 9000, 600).round(2))
    frame = make_auctions(600).with_columns(fee=fees, rest=pl.col("price") - fees)
    with pytest.raises(lw.LatewoodError, match='"fee", "rest" add up to'):
        lw.train(frame, "price", time="sold")


def test_train_treats_target_determined_by_time_as_trend():
    frame = make_auctions(500, running_id=True).with_columns(price=pl.col("sale id") * 1.5)
    assert lw.train(frame, "price", time="sold", model="forest").plan.trend != "none"


def test_train_detects_leakage_in_real_datasets(real_data_directory):
    with pytest.raises(lw.LatewoodError, match='"casual", "registered" add up to'):
        lw.train(real_data_directory / "tables/bike.csv.gz", "cnt", time="dteday")
    time_columns = [f"arrival_date_{part}" for part in ("year", "month", "day_of_month")]
    with pytest.raises(lw.LatewoodError, match=r'^"reservation_status" all but determines'):
        lw.train(real_data_directory / "tables/hotel.csv.gz", "is_canceled", time=time_columns)


def test_final_test_counts_evaluations_of_overlapping_test_sets():
    frame = make_auctions(500)
    plan = lw.Plan("price", trees=5)
    split = lw.split(frame, "price", time="sold")
    first_result = lw.final_test(split, plan)
    repeated_result = lw.final_test(split, plan)
    assert repeated_result.score == first_result.score
    assert repeated_result.looks == first_result.looks == 1
    assert first_result.model.profile.row_count == 500

    overlapping_split = lw.split(frame, "price", time="sold", test=0.17, drop="state")
    modified_plan = plan.but(drop=["state"])
    with pytest.raises(lw.LatewoodError, match="again=True"):
        lw.final_test(overlapping_split, modified_plan)
    assert lw.final_test(overlapping_split, modified_plan, again=True).looks == 2

    unrelated_split = lw.split(make_auctions(500, seed=1), "price", time="sold")
    assert lw.final_test(unrelated_split, plan).looks == 1
