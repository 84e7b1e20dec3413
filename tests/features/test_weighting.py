"""Row weights reach every feature that is learned from the target, and only their ratios matter.

`labeled_rows` holds the preprocessed rows and targets of `make_listings`, a synthetic table of property sales.
`fit_after_ridge` fits the transformer named `tag`. `build_panel` draws Poisson sales from rates of shape (week_count,
item_count), and `fit_panel` fits a small ensemble on them, where `weight` names the column of sample weights.
"""

import numpy as np
import polars as pl
import pytest

from latewood.features.labeled_rows import LabeledRows
from tests.count_panels import ITEMS, build_panel, fit_panel, predict_item, split_last_periods
from tests.datasets import make_listings
from tests.features.helpers import COLUMN_GROUPS, build_labeled_rows, fit_after_ridge, select_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The excluded transformers do not use the target.
WEIGHTED_TRANSFORMER_TAGS = sorted(COLUMN_GROUPS.keys() - {"differences", "ratios", "products", "events"})


@pytest.fixture(scope="module")
def labeled_rows():
    return build_labeled_rows(make_listings(900))


def build_weighted_rows(labeled_rows, row_indices, target_matrix, weights):
    rows = select_rows(labeled_rows.preprocessed, row_indices)
    label_timestamps = labeled_rows.label_timestamps[row_indices]
    return LabeledRows.from_preprocessed(
        labeled_rows.preprocessor, rows, target_matrix, label_timestamps, labeled_rows.is_temporal, weights
    )


@pytest.mark.parametrize("tag", WEIGHTED_TRANSFORMER_TAGS)
def test_fit_with_negligible_weight_matches_omitted_row(tag, labeled_rows):
    row_indices = np.arange(900)
    weights = np.random.default_rng(0).choice([1.0, 3.0], 900)
    clean_rows = build_weighted_rows(labeled_rows, row_indices, labeled_rows.target_matrix, weights)
    # Every ninth row is duplicated, with 50 times its target and almost no weight.
    extended_indices = np.sort(np.append(row_indices, row_indices[5::9]))
    is_duplicate = np.diff(extended_indices, prepend=-1) == 0
    corrupt_targets = np.where(is_duplicate[:, None], 50, 1) * labeled_rows.target_matrix[extended_indices]
    extended_weights = np.where(is_duplicate, 1e-12, weights[extended_indices])
    corrupt_rows = build_weighted_rows(labeled_rows, extended_indices, corrupt_targets, extended_weights)
    queries = select_rows(labeled_rows.preprocessed, slice(-50, None))
    # A row reads only labels from before the second argument of `transform`, its as-of time.
    actual = fit_after_ridge(tag, corrupt_rows).transform(queries, queries.timestamps + 1)
    expected = fit_after_ridge(tag, clean_rows).transform(queries, queries.timestamps + 1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def panel():
    """Training and future rows of four weekly series, the first of which has a mean of 100."""
    return split_last_periods(build_panel(np.tile([100.0, 300, 400, 500], (90, 1))))


def test_fit_with_constant_weight_matches_unweighted(panel):
    training_rows, future_rows = panel
    actual = fit_panel(training_rows.with_columns(weight=0.1), weight="weight").predict(future_rows)
    np.testing.assert_allclose(actual, fit_panel(training_rows).predict(future_rows))


def test_fit_is_invariant_to_weight_scale(panel):
    training_rows, future_rows = panel
    weights = np.random.default_rng(0).uniform(1, 5, len(training_rows))
    first, second = (
        fit_panel(training_rows.with_columns(weight=factor * weights), weight="weight") for factor in (1, 1e-7)
    )
    np.testing.assert_allclose(first.predict(future_rows, interval=0.9), second.predict(future_rows, interval=0.9))


@pytest.mark.parametrize("is_update", [False, True])
def test_predict_ignores_corrupt_period_of_negligible_weight(panel, is_update):
    training_rows, future_rows = panel
    clean, corrupt = split_last_periods(training_rows.with_columns(weight=1.0), 1)
    corrupt = corrupt.with_columns(sold=pl.col("sold") * 20, weight=1e-6)
    reference = fit_panel(clean, weight="weight")
    model = reference.update(corrupt) if is_update else fit_panel(pl.concat([clean, corrupt]), weight="weight")
    # The period still moves the forecast origin, and in a fit it changes which rows the trees sample.
    np.testing.assert_allclose(
        model.predict(future_rows), reference.predict(future_rows), rtol=0.03 if is_update else 0.12
    )


def test_lags_keep_series_with_uniformly_small_weights(panel):
    training_rows, future_rows = panel
    weighted = training_rows.with_columns(weight=pl.when(item=ITEMS[0]).then(1e-4).otherwise(1.0))
    model = fit_panel(weighted, weight="weight", members=[{"name": "season", "settings": {"history": "season"}}])
    assert predict_item(model, future_rows, 0)["prediction"].mean() == pytest.approx(100, rel=0.2)


def test_predict_is_finite_with_one_dominant_weight(panel):
    training_rows, future_rows = panel
    weighted = training_rows.with_columns(weight=pl.when(pl.int_range(pl.len()) == 100).then(1e6).otherwise(1.0))
    assert np.isfinite(fit_panel(weighted, weight="weight").predict(future_rows, interval=0.8)).all()
