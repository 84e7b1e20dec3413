"""A model with a log target tolerates a rare negative label in `update` and `monitor`.

`lw.update` learns newer rows, and with `refit` also refits the trees. Its result counts the new `rows`, and the stored
rows whose label was `corrected`, matched by "sale_id". `lw.monitor` scores a model on new rows.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_sales(row_count=500):
    """Return house sales whose price is proportional to the area, with log-normal noise."""
    generator = np.random.default_rng(0)
    areas = generator.uniform(30, 120, row_count)
    dates = np.datetime64("2022-01-01") + np.sort(generator.integers(0, 300, row_count))
    prices = areas * generator.lognormal(0, 0.2, row_count) * 5000
    return pl.DataFrame({"sale_id": 70_000 + np.arange(row_count), "sold": dates, "area": areas, "price": prices})


SALES = make_sales()
NEGATIVE_PRICES = [-999.0, -250_000.0]  # A sentinel value, and a refund.


def train_run(metric):
    plan = lw.Plan("price", time=("sold",), metric=metric, log_target=True, trees=8)
    return lw.train(SALES[:400], plan=plan, id="sale_id", test=0, threads=1)


def set_price(frame, row_indices, price):
    return frame.with_columns(frame["price"].clone().scatter(row_indices, price))


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("price", NEGATIVE_PRICES)
@pytest.mark.parametrize("metric", ["rmsle", "rmse"])
def test_update_with_one_negative_price_changes_predictions_little(metric, price, refit):
    expected = lw.update(train_run(metric), SALES[400:480], refit=refit).model.predict(SALES[480:])["prediction"]
    result = lw.update(train_run(metric), set_price(SALES[400:480], [40], price), refit=refit)
    assert result.model.plan.log_target
    assert any(f"{price:g}" in finding.message for finding in result.findings)
    assert result.model.predict(SALES[480:])["prediction"].mean() == pytest.approx(expected.mean(), rel=0.03)


@pytest.mark.parametrize("price", NEGATIVE_PRICES)
def test_negative_price_under_rmsle_is_neither_scored_nor_a_correction(price):
    run = train_run("rmsle")
    expected = lw.monitor(run.model, SALES[401:]).score
    assert lw.monitor(run.model, set_price(SALES[400:], [0], price)).score == pytest.approx(expected)
    result = lw.update(run, set_price(SALES, [5], price))
    # The 100 rows after the 400 training rows are new. RMSLE is undefined for row 5, so it is ignored.
    assert (result.rows, result.corrected) == (100, 0)


def test_update_counts_refund_in_stored_row_as_correction():
    result = lw.update(train_run("rmse"), set_price(SALES[:480], [5], -250_000.0))
    assert (result.rows, result.corrected) == (80, 1)


def test_update_with_many_negative_prices_needs_refit_without_log_target():
    run = train_run("rmse")
    # 20 negative prices. They count as rare only up to 2 rows or 1% of the rows, whichever is more.
    rows = set_price(SALES[400:], list(range(0, 100, 5)), -250_000.0)
    with pytest.raises(lw.LatewoodError, match="refit"):
        lw.update(run, rows)
    assert not lw.update(run, rows, refit=True).model.plan.log_target
