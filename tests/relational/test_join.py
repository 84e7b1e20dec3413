"""Tests of `relational/join.py`: inferred joins, from training to prediction with a saved model.

The `shop` fixture has 900 orders and two related tables: dated "payments", and "customers", a lookup with no time. An
order's "spend" is its customer's payments of the last 31 days, plus 25 for the gold tier, plus noise. Its "x" is
random. `SPEND_PLAN` is a `Plan` (a model's configuration) for "spend" by "day", and `but` returns a modified copy.
`lw.split` joins the related tables and splits the rows, without fitting a model. `tables=` takes related tables by
name, `join=` takes them without names, and `context=True` joins the main table to its own earlier rows. A run is the
directory that `train` writes, with the model and its plan.
"""

import json
import shutil
import warnings
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.relational.helpers import SPEND_PLAN, to_dates


@pytest.fixture(scope="module")
def model(shop):
    return lw.fit(shop.orders, SPEND_PLAN, tables=shop.tables)


def test_split_infers_keys_and_times_and_retains_all_rows(shop):
    split = lw.split(shop.orders, "spend", time="day", tables=shop.tables)
    payments, customers = split.fold.plan.tables
    # "before" means that an order reads only payments from strictly earlier times.
    assert (payments.key, payments.time, payments.known) == (("customer_id",), ("paid",), "before")
    assert (customers.key, customers.main_key, customers.time) == (("id",), ("customer_id",), ())
    assert sum(summary.rows for summary in split.sets) == 900
    assert str(split.findings).count("matches 100%") == 2


def test_loaded_model_predicts_and_explains_from_main_rows_only(shop, model, tmp_path):
    model.save(tmp_path / "m.lw")
    loaded = lw.load(tmp_path / "m.lw")
    rows = shop.orders.drop("spend").tail(20)
    assert set(loaded.columns) <= set(rows.columns)
    expected = model.predict(rows)["prediction"].to_list()
    assert [loaded.predict(row)["prediction"] for row in rows.iter_rows(named=True)] == expected
    assert loaded.predict(rows.with_columns(pl.col("customer_id").cast(float)))["prediction"].to_list() == expected
    assert {"payments: sum of amount, last 31 days", "customers: tier"} <= set(loaded.explain(rows).to_frame().columns)


def test_predict_warns_of_stale_table_and_uses_newer_rows(shop, model):
    # The stored payments end before day 400.
    row = {"day": to_dates([450])[0], "customer_id": 3, "x": 0.5}
    newer_payments = pl.DataFrame({"customer_id": [3] * 4, "paid": to_dates(range(446, 450)), "amount": [30.0] * 4})
    for rows in (row, [row]):
        with pytest.warns(UserWarning, match='past the end of .*"payments"'):
            model.predict(rows)
    with warnings.catch_warnings(action="ignore"):
        stale_prediction = model.predict(row)["prediction"]
    with warnings.catch_warnings(action="error"):
        fresh_prediction = model.predict(row, join=newer_payments)["prediction"]
    assert fresh_prediction > stale_prediction + 20
    assert (
        model.predict(row, tables={"payments": pl.concat([shop.tables["payments"], newer_payments])})["prediction"]
        == fresh_prediction
    )


def test_split_aggregates_columns_of_nested_lookup(shop):
    orders, tables = shop
    payments = tables["payments"].with_row_index("product").drop("amount")
    products = pl.DataFrame({"product": range(3000), "price": tables["payments"]["amount"]})
    split = lw.split(orders, "spend", time="day", tables={"payments": payments, "products": products})
    assert "payments: sum of products.price, last 31 days" in split.development_set.frame.columns


def test_fit_rejects_leaking_column_until_dropped(shop):
    orders = shop.orders.with_row_index("order")
    tables = {"invoices": orders.select("order", billed="spend")}
    with pytest.raises(lw.LatewoodError, match='drop="invoices: billed"'):
        lw.fit(orders, SPEND_PLAN, tables=tables)
    plan = lw.train(orders, plan=SPEND_PLAN, tables=tables, drop="invoices: billed").plan
    assert "invoices: billed" not in plan.inputs
    with pytest.raises(lw.LatewoodError, match="invoices: billed"):
        lw.split(orders, plan=SPEND_PLAN, tables=tables, drop="invoices: biled")  # A typo must not pass silently.


def test_split_rejects_ambiguous_joins(shop):
    orders = shop.orders.with_row_index("order")
    refunds = orders.select("order", refunded=pl.col("day") + timedelta(9), sum="x")
    with pytest.raises(lw.LatewoodError, match="later than 100% of the rows"):
        lw.split(orders, plan=SPEND_PLAN, tables={"refunds": refunds})
    assert (
        lw.split(orders, plan=SPEND_PLAN, tables={"refunds": {"file": refunds, "time": "refunded"}})
        .fold.plan.tables[0]
        .time
    )
    with pytest.raises(lw.LatewoodError, match="no column matches"):
        lw.split(orders, plan=SPEND_PLAN, join=pl.DataFrame({"a": ["p", "q"], "b": [0.5, 1.5]}))
    with pytest.raises(lw.LatewoodError, match="several rows"):
        lw.split(orders, plan=SPEND_PLAN, join=pl.DataFrame({"customer_id": [1, 1, 2], "b": [0.5, 1.5, 2]}))


def test_self_join_reads_earlier_rows_without_target():
    rng = np.random.default_rng(0)
    rain = rng.normal(size=900)
    table = pl.DataFrame(
        {"day": to_dates(range(900)), "rain": rain, "spend": np.roll(rain, 1) + rng.normal(0, 0.4, 900)}
    )
    # The target is the previous day's rain plus noise, so its standard deviation is about 1.1 without the self-join.
    model = lw.fit(table[:700], SPEND_PLAN.but(context=True))
    assert not [name for name in model.plan.inputs if "spend" in name]
    predicted = model.predict(table[700:].drop("spend"))["prediction"]
    assert (predicted - table["spend"][700:]).std() < 0.7
    assert model.predict(table.row(700, named=True))["prediction"] == predicted[0]


def test_moved_run_works_without_related_files(shop, run_cli, tmp_path):
    orders, tables = shop
    (tmp_path / "side").mkdir()
    orders.write_csv(tmp_path / "main.csv")
    for name, frame in tables.items():
        frame.write_csv(tmp_path / "side" / f"{name}.csv")
    (tmp_path / "side" / "t.toml").write_text('[[side]]\nfile = "customers.csv"\nkey = "id"\nmain_key = "customer_id"')
    (tmp_path / "plan.json").write_text(SPEND_PLAN.to_json())
    join_arguments = ("--join", "side/payments.csv", "--tables", "side/t.toml")
    assert "matches 100%" in run_cli("train", "main.csv", "--plan", "plan.json", "--test", 0.2, *join_arguments).stdout
    assert run_cli("predict", "run", "main.csv", *join_arguments).stdout == run_cli("predict", "run", "main.csv").stdout
    shutil.rmtree(tmp_path / "side")
    moved_directory = (tmp_path / "run").rename(tmp_path / "moved")
    assert lw.backtest(moved_directory, windows=1).score < 0.8 * orders["spend"].std()
    assert lw.test(moved_directory).score < 0.8 * orders["spend"].std()
    retrained = lw.train(orders, plan=moved_directory / "plan.json")
    assert retrained.model.predict(orders).equals(lw.load(moved_directory).predict(orders))
    assert "payments: sum of amount, last 31 days" in json.loads((moved_directory / "plan.json").read_text())["inputs"]


def test_lookup_joins_undated_rows_on_dropped_key(shop):
    orders = shop.orders.drop("day")
    plan = lw.Plan("spend", drop=("customer_id",), trees=5)
    model = lw.fit(orders, plan, tables={"customers": shop.tables["customers"]})
    gold_id, plain_id = (shop.tables["customers"].filter(tier=tier)["id"][0] for tier in ("gold", "plain"))
    predictions = model.predict(
        [{"customer_id": customer_id, "x": x / 20} for customer_id in (gold_id, plain_id) for x in range(20)]
    )["prediction"]
    assert model.predict({"customer_id": gold_id, "x": 0.0})["prediction"] == predictions[0]
    assert predictions[:20].mean() > predictions[20:].mean() + 10
    with pytest.raises(lw.LatewoodError, match="main rows have no time"):
        lw.fit(orders, plan, tables=shop.tables)
