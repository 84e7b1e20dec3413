"""Tests of `export/onnx/relational.py`: exported features from related tables match `predict`.

A related table is joined to the main table by a key. In tables.toml each is a `[[side]]`, whose `known` says which of
its rows a main row may read: strictly earlier ones, also those at the same time, or all. `SMALL_PORTABLE` and
`TINY_FOREST` are settings for small, exportable models. `perturb_values` adds nulls, unseen values and unnormalized
labels.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.export.helpers import (
    SMALL_PORTABLE,
    TINY_FOREST,
    assert_graph_matches_predict,
    assert_labels_match_predict,
    perturb_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def write_related_tables(directory, availability):
    """Write a table of payments, a lookup table of towns and tables.toml, and return the main table.

    The target is a customer's payments in the last 31 days, plus 25 if their town is in the gold tier.
    """
    rng = np.random.default_rng(0)
    start_date = np.datetime64("2020-01-01")
    payer_ids = rng.integers(1, 41, 1500)
    payment_days = rng.integers(0, 400, 1500)
    amounts = rng.gamma(1, 10, 1500)
    customer_ids = rng.integers(1, 41, 700)
    days = np.sort(rng.integers(40, 440, 700))
    is_gold = rng.random(41) < 0.5
    payments = pl.DataFrame({"id": payer_ids, "paid": start_date + payment_days, "amount": amounts})
    payments.write_csv(directory / "payments.csv")
    towns = pl.DataFrame({"town": [f"TOWN {index}" for index in range(41)], "tier": np.where(is_gold, "Gold", "Plain")})
    towns.write_csv(directory / "towns.csv")
    (directory / "tables.toml").write_text(
        f'[[side]]\nfile = "payments.csv"\nkey = ["id"]\ntime = ["paid"]\nknown = "{availability}"\n'
        '[[side]]\nfile = "towns.csv"\nkey = ["town"]\n'
    )
    recent_payments = [
        amounts[(payer_ids == customer_id) & (payment_days < day) & (payment_days >= day - 31)].sum()
        for customer_id, day in zip(customer_ids, days, strict=True)
    ]
    return pl.DataFrame(
        {
            "day": start_date + days,
            "id": customer_ids,
            "town": np.char.add("Town ", customer_ids.astype(str)),
            "spend": recent_payments + 25 * is_gold[customer_ids] + rng.normal(0, 8, 700),
        }
    )


@pytest.mark.parametrize("availability", ["before", "same_time", "always"])
def test_related_features_match_predict(availability, tmp_path):
    frame = write_related_tables(tmp_path, availability)
    model = lw.fit(frame[:600], lw.Plan("spend", time=("day",), **SMALL_PORTABLE), tables=tmp_path / "tables.toml")
    assert all(join.aggregates for join in model.related_tables.joins)
    assert_graph_matches_predict(model, perturb_values(frame), tmp_path)


def test_join_key_matches_case_variants(tmp_path):
    sizes = pl.DataFrame({"label": ["Straße", "BÜRO", "Hof"], "size": [1.5, 20.5, 300.5]})
    frame = pl.concat([sizes] * 30).rename({"size": "y"})
    plan = lw.Plan("y", **TINY_FOREST)
    # The joined column "sizes: size" equals the target, so `keep` is needed to stop the checks from excluding it.
    run = lw.train(frame, plan=plan, tables={"sizes": sizes}, no_time=True, keep=["label", "sizes: size"], threads=1)
    assert "sizes: size" in run.model.explain(frame[:1]).columns
    assert_labels_match_predict(run.model, ["Straße", "STRASSE", "BÜRO", "Büro", "Hof"], tmp_path)
