"""`TargetEncoder` matches smoothed means that are computed directly.

`labeled_rows` holds the preprocessed rows and targets of `make_listings`, a synthetic table of property sales. "means"
is the name of `TargetEncoder`. The target is centered, so the mean for one column shrinks toward 0. That for a pair of
columns shrinks toward the average of its parents, which are the means for each column alone.
"""

from dataclasses import replace

import numpy as np
import pytest

from latewood.features.pipeline import fit_transformer
from tests.datasets import make_listings
from tests.features.helpers import build_labeled_rows, fit_after_ridge, select_rows

SMOOTHING = 5  # The encoder's pseudo-count.


@pytest.fixture(scope="module")
def labeled_rows():
    return build_labeled_rows(make_listings(900))


def encode_last_row(encoder, labeled_rows):
    """Return the last row's features by name, with all labels available."""
    row = select_rows(labeled_rows.preprocessed, slice(-1, None))
    [values] = encoder.transform(row, row.timestamps + 1)
    return {feature.name: value for feature, value in zip(encoder.features, values, strict=True)}


def find_rows_matching_last(labeled_rows, column_name):
    column = labeled_rows.preprocessed.source_rows[column_name]
    return (column == column[-1]).to_numpy()


def test_transform_shrinks_means_toward_parents(labeled_rows):
    encoder = fit_transformer("means", (("seller",), ("kind",), ("kind", "seller")), labeled_rows)
    actual = encode_last_row(encoder, labeled_rows)
    targets = labeled_rows.centered_target
    kind_mask = find_rows_matching_last(labeled_rows, "kind")
    seller_mask = find_rows_matching_last(labeled_rows, "seller")
    pair_mask = kind_mask & seller_mask
    kind_mean = targets[kind_mask].sum() / (kind_mask.sum() + SMOOTHING)
    seller_mean = targets[seller_mask].sum() / (seller_mask.sum() + SMOOTHING)
    prior_mean = (kind_mean + seller_mean) / 2
    pair_mean = (targets[pair_mask].sum() + SMOOTHING * prior_mean) / (pair_mask.sum() + SMOOTHING)
    assert actual["seller: target mean"] == pytest.approx(seller_mean)
    assert actual["seller: share of rows"] == pytest.approx(seller_mask.mean())
    assert actual["kind + seller: target mean"] == pytest.approx(pair_mean)


def test_transform_applies_sample_weight(labeled_rows):
    weights = np.random.default_rng(0).uniform(0.5, 1.5, 900)
    weighted_rows = replace(labeled_rows, sample_weight_or_none=weights)
    actual = encode_last_row(fit_after_ridge("means", weighted_rows), weighted_rows)
    seller_mask = find_rows_matching_last(labeled_rows, "seller")
    weighted_sum = weights[seller_mask] @ weighted_rows.centered_target[seller_mask, 0]
    assert actual["seller: target mean"] == pytest.approx(weighted_sum / (weights[seller_mask].sum() + SMOOTHING))
