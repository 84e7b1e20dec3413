"""A seasonal naive member, which has no trees, matches a plain oracle in every use of a model.

A `Plan` is a model's configuration, and `but` returns a modified copy. A member is one model of an ensemble.
`history="naive"` makes it repeat the value of its series (`entity`) from a year earlier. With "features" the lags are
inputs of the trees, and with "season" the trees correct a seasonal forecast. `most_rounds` is the maximum number of
boosting rounds.
"""

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.data.sharding import partitioner
from latewood.ensemble.predictors.seasonal_naive import SeasonalNaivePredictor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHOPS = ["east", "north", "south", "west"]
TRAIN_WEEK_COUNT = 130
PLAN = lw.Plan("sold", time=("week",), task="regression", entity=("shop",), horizon_days=28).but(
    history="naive", features={"series": [["shop"]]}
)
MIXED_PLAN = PLAN.but(
    model="blend",
    history="features",
    trees=5,
    most_rounds=10,
    members=[
        {"name": "forest", "settings": {"model": "forest"}},
        {"name": "naive", "settings": {"history": "naive", "most_rounds": 1}},
        {"name": "season", "settings": {"history": "season"}},
    ],
)


def make_sales(week_count):
    """Return weekly sales with a yearly cycle that is too mild to be taken for a level shift."""
    weeks, shop_indices = np.indices((week_count, len(SHOPS))).reshape(2, -1)
    generator = np.random.default_rng(0)
    means = (100 + 20 * shop_indices) * (1 + 0.1 * np.sin(2 * np.pi * weeks / 52))
    columns = {
        "week": np.datetime64("2021-01-04") + 7 * weeks,
        "shop": np.array(SHOPS)[shop_indices],
        "price": generator.uniform(1, 2, len(weeks)),
        "sold": means + generator.normal(0, 3, len(weeks)),
    }
    return pl.DataFrame(columns)


SALES = make_sales(TRAIN_WEEK_COUNT + 60)


def select_weeks(start, count):
    return SALES.slice(start * len(SHOPS), count * len(SHOPS))


def look_up_year_earlier(rows):
    """The oracle: each row's sales in the same shop 52 weeks earlier."""
    sales_by_key = {(row["shop"], row["week"]): row["sold"] for row in SALES.to_dicts()}
    earlier = rows.with_columns(pl.col("week") - pl.duration(weeks=52))
    return np.array([sales_by_key[row["shop"], row["week"]] for row in earlier.to_dicts()])


TRAIN_ROWS = select_weeks(0, TRAIN_WEEK_COUNT)
FUTURE_ROWS = select_weeks(TRAIN_WEEK_COUNT, 4)


@pytest.fixture(scope="module")
def naive_model():
    return lw.fit(TRAIN_ROWS, PLAN, threads=1)


@pytest.fixture(scope="module")
def mixed_model():
    return lw.fit(TRAIN_ROWS, MIXED_PLAN, threads=1)


@pytest.mark.parametrize("settings", [{}, {"model": "boosting", "loss": "poisson"}, {"log_target": True}])
def test_predict_repeats_value_one_year_earlier(settings):
    model = lw.fit(TRAIN_ROWS, PLAN.but(**settings), threads=1)
    assert isinstance(model.members[0].predictor, SeasonalNaivePredictor)
    np.testing.assert_allclose(model.predict(FUTURE_ROWS)["prediction"], look_up_year_earlier(FUTURE_ROWS))


def test_predict_repeats_last_value_of_series_shorter_than_a_year():
    model = lw.fit(select_weeks(0, 30), PLAN, threads=1)
    np.testing.assert_allclose(model.predict(select_weeks(31, 1))["prediction"], select_weeks(29, 1)["sold"])


def test_saved_model_and_single_records_match_batch(mixed_model, tmp_path):
    expected = mixed_model.predict(FUTURE_ROWS)
    mixed_model.save(tmp_path / "model.lw")
    loaded = lw.load(tmp_path / "model.lw")
    # Single records use this faster form of the ensemble, which has all trees in one forest.
    assert loaded.merged_members
    assert loaded.predict(FUTURE_ROWS).equals(expected)
    assert [loaded.predict(record) for record in FUTURE_ROWS.to_dicts()] == expected.to_dicts()


@pytest.mark.parametrize("feature_index", [-1, 10_000])
def test_load_rejects_feature_index_out_of_range(naive_model, feature_index, tmp_path):
    member = msgspec.structs.replace(naive_model.members[0], predictor=SeasonalNaivePredictor(feature_index, 0.0))
    msgspec.structs.replace(naive_model, members=(member,)).save(tmp_path / "model.lw")
    with pytest.raises(lw.LatewoodError, match=f"reads feature {feature_index}"):
        lw.load(tmp_path / "model.lw")


@pytest.mark.parametrize("shap", [False, True])
def test_explain_attributes_difference_from_mean_to_entity(naive_model, shap):
    explanations = naive_model.explain(FUTURE_ROWS, shap=shap)
    mean_sales = TRAIN_ROWS["sold"].mean()
    np.testing.assert_allclose(explanations.base_values, mean_sales)
    np.testing.assert_allclose(explanations.to_frame()["shop"], look_up_year_earlier(FUTURE_ROWS) - mean_sales)


@pytest.mark.parametrize("shap", [False, True])
def test_contributions_of_mixed_ensemble_sum_to_prediction(mixed_model, shap):
    explanations = mixed_model.explain(FUTURE_ROWS, shap=shap)
    totals = explanations.base_values + explanations.contribution_matrix.sum(axis=1)
    np.testing.assert_allclose(totals, mixed_model.predict(FUTURE_ROWS)["prediction"])


def test_update_makes_new_rows_the_previous_season(naive_model):
    updated = naive_model.update(select_weeks(TRAIN_WEEK_COUNT, 56), threads=1)
    future_rows = select_weeks(TRAIN_WEEK_COUNT + 56, 4)
    member = updated.members[0]
    # An update also recalibrates the level, by either the member's weight or its intercept.
    expected = member.weight * (look_up_year_earlier(future_rows) + member.base_margin.intercept)
    np.testing.assert_allclose(updated.predict(future_rows)["prediction"], expected)


def test_update_restarts_stateful_predictor_from_its_fitted_state(naive_model, monkeypatch, tmp_path):
    # The patched predictor adds up the rows that it is given. The second update gets all 2 + 3 weeks, so starting from
    # the state after the first update would count 2 weeks twice.
    def add_row_count(predictor, labeled_rows):
        return SeasonalNaivePredictor(
            predictor.feature_index, predictor.default_value + len(labeled_rows.target_matrix)
        )

    monkeypatch.setattr(SeasonalNaivePredictor, "update_state", add_row_count)
    naive_model.update(select_weeks(TRAIN_WEEK_COUNT, 2), threads=1).save(tmp_path / "model.lw")
    updated = lw.load(tmp_path / "model.lw").update(select_weeks(TRAIN_WEEK_COUNT + 2, 3), threads=1)
    fitted_value = naive_model.members[0].predictor.default_value
    assert updated.members[0].predictor.default_value == fitted_value + 5 * len(SHOPS)


def test_fit_on_shards_repeats_value_one_year_earlier(monkeypatch, tmp_path):
    # Lower the size limits, so that this small table is split into shards, as one too large for memory would be.
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 30 * TRAIN_ROWS.height // 2)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 30 * TRAIN_ROWS.height // 2)
    TRAIN_ROWS.write_parquet(tmp_path / "sales.parquet")
    run = lw.train(tmp_path / "sales.parquet", plan=PLAN, test=0, threads=1)
    assert any("shards" in finding.message for finding in run.record.findings)
    np.testing.assert_allclose(run.model.predict(FUTURE_ROWS)["prediction"], look_up_year_earlier(FUTURE_ROWS))


@pytest.mark.parametrize("model_fixture", ["naive_model", "mixed_model"])
def test_export_matches_predict(model_fixture, request, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = request.getfixturevalue(model_fixture)
    exported = model.export(tmp_path / "model.onnx")
    feeds = FUTURE_ROWS.with_columns(pl.col("week").cast(pl.Datetime("ms")).dt.epoch("s"))
    session = onnxruntime.InferenceSession(exported.path)
    (predictions,) = session.run(["prediction"], {name: feeds[name].to_numpy() for name in exported.inputs})
    np.testing.assert_allclose(predictions, model.predict(FUTURE_ROWS)["prediction"])


@pytest.mark.parametrize("options", [{"plan": PLAN}, {"history": "naive", "horizon": "4w", "budget": "30s"}])
def test_train_searches_validates_and_reports_model_without_trees(options):
    options = options if "plan" in options else {"target": "sold", "time": "week", **options}
    run = lw.train(TRAIN_ROWS, threads=1, **options)
    assert all(isinstance(member.predictor, SeasonalNaivePredictor) for member in run.model.members)
    assert "no trees" in str(run.model.small_tree())
    assert "1 parameter" in str(run.model)
    assert "<svg" in run.report()
