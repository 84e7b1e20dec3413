"""Explanations do not depend on the form in which rows are passed.

The fixtures are in tests/conftest.py: `price_model` is a regressor fitted on `make_auctions`, and `class_model` a
three-class classifier fitted on `make_churn`. An explanation's `total` is its base value plus the `amount` of each
input column's contribution.
"""

import pytest

from tests.datasets import make_auctions, make_churn


def test_explain_single_record_matches_frame(price_model, class_model):
    for model, rows in ((price_model, make_auctions(30, seed=5)), (class_model, make_churn(30, seed=5))):
        for record, expected in zip(rows.iter_rows(named=True), model.explain(rows), strict=True):
            [actual] = model.explain(record)
            assert (actual.prediction, actual.total) == (expected.prediction, expected.total)
            expected_by_column = {
                item.column: (item.value, pytest.approx(item.amount)) for item in expected.contributions
            }
            assert {item.column: (item.value, item.amount) for item in actual.contributions} == expected_by_column
