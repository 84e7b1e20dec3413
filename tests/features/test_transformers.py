"""The contract of `FeatureTransformer`, checked for every registered transformer.

A row's features may use only labels from strictly before its as-of time, the second argument of `transform`. A `tag` is
a transformer's name, and `fit_after_ridge` fits it on its `COLUMN_GROUPS`, after the ridge model whose residuals some
transformers use. `labeled_rows` holds the preprocessed rows and targets of `make_listings`, a synthetic table of
property sales.
"""

from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.features.registry import TRANSFORMER_TYPES
from tests.datasets import make_listings
from tests.features.helpers import COLUMN_GROUPS, build_feature_cache, build_labeled_rows, fit_after_ridge, select_rows


@pytest.fixture(scope="module", params=["regression", "classification"])
def labeled_rows(request):
    frame = make_listings(900)
    if request.param == "classification":  # The classes are the terciles of the price.
        frame = frame.with_columns(price="third " + (3 * pl.col("price").rank() // 901).cast(pl.String))
    return build_labeled_rows(frame)


@pytest.mark.parametrize("tag", TRANSFORMER_TYPES)
def test_transform_ignores_labels_from_as_of_on(tag, labeled_rows):
    rows = labeled_rows.preprocessed
    full_fit = fit_after_ridge(tag, labeled_rows)
    for cutoff_index in np.random.default_rng(0).integers(200, 880, 4):
        cutoff_timestamp = rows.timestamps[cutoff_index]
        past_slice = slice(np.searchsorted(rows.timestamps, cutoff_timestamp))
        past_rows = replace(
            labeled_rows,
            preprocessed=select_rows(rows, past_slice),
            target_matrix=labeled_rows.target_matrix[past_slice],
            label_timestamps=labeled_rows.label_timestamps[past_slice],
        )
        past_fit = fit_after_ridge(tag, past_rows)
        # The period length and the column modes use no target, so they may be computed from all rows.
        if tag == "history":
            past_fit = msgspec.structs.replace(past_fit, period_seconds=full_fit.period_seconds)
        if tag == "events":
            assert past_fit.column_modes == full_fit.column_modes
        queries = select_rows(rows, slice(cutoff_index, cutoff_index + 20))
        as_of = np.full(20, cutoff_timestamp)
        expected = past_fit.transform(queries, as_of)
        np.testing.assert_allclose(full_fit.transform(queries, as_of), expected, rtol=1e-9, atol=1e-12)
        assert np.nanstd(expected) > 0


@pytest.mark.parametrize("tag", TRANSFORMER_TYPES)
def test_transform_single_row_matches_batch(tag, labeled_rows):
    transformer = fit_after_ridge(tag, labeled_rows)
    rows = labeled_rows.preprocessed
    expected = transformer.transform(rows, rows.timestamps)
    assert expected.shape == (900, len(transformer.features))
    for row_index in range(0, 900, 37):
        row_slice = slice(row_index, row_index + 1)
        row = select_rows(rows, row_slice)
        np.testing.assert_array_equal(transformer.transform(row, row.timestamps), expected[row_slice])


def test_propose_column_groups_finds_planted_signals():
    # The price depends on the map position, on words in the blurb, and on dealers who both buy and sell.
    cache = build_feature_cache(make_listings(5000))
    # The screening holds the statistics from which each transformer proposes its input columns.
    screening = cache.get_screening(cache.plan)
    proposals = {
        tag: transformer_type.propose_column_groups(screening) for tag, transformer_type in TRANSFORMER_TYPES.items()
    }
    assert set(proposals["neighbours"][0]) == {"north", "east"}
    assert set(proposals["shared means"][0]) == {"seller", "buyer"}
    assert proposals["words"] == (("blurb",),)
    assert ("seller",) in proposals["means"]


@pytest.mark.filterwarnings("ignore:Unseen")
def test_ensemble_with_all_transformers_predicts_saves_and_explains(tmp_path):
    features = {tag: groups for tag, groups in COLUMN_GROUPS.items() if tag != "history"}  # `entity` enables that one.
    members = [
        {"name": "forest", "settings": {"model": "forest"}},
        {"name": "line", "settings": {"linear_start": True, "trend": "line"}},
        {"name": "counts", "settings": {"loss": "poisson", "random_cuts": True}},
    ]
    # A plan is a model's configuration, and `but` returns a modified copy. "blend" averages the `members`.
    plan = lw.Plan("price", time=("day",)).but(
        features=features, entity=["seller"], history="features", model="blend", members=members, trees=10
    )
    frame = make_listings(3000)
    model = lw.fit(frame[:2800], plan)
    queries = frame[2700:]  # The first 100 are training rows, so the single rows below straddle the end of training.

    expected = model.predict(queries, interval=0.8)
    assert [model.predict(row, interval=0.8) for row in queries[90:110].to_dicts()] == expected[90:110].to_dicts()
    assert (expected["prediction"] - queries["price"]).std() < 0.5 * queries["price"].std()

    model.save(tmp_path / "model.lw")
    assert lw.load(tmp_path / "model.lw").predict(queries, interval=0.8).equals(expected)

    for shap in (False, True):
        explanation = model.explain(queries[::10], shap=shap)
        totals = explanation.base_values + explanation.contribution_matrix.sum(axis=1)
        np.testing.assert_allclose(totals, expected["prediction"][::10])
    area_slope, _ = np.polyfit(queries["area"], model.explain(queries).to_frame()["area"], 1)
    assert area_slope == pytest.approx(0.3, rel=0.35)  # The true coefficient.
