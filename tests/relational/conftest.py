"""Fixtures that the tests of related tables share.

The main table, here the orders, has the target. A related table is joined to it to add features.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

from tests.relational.helpers import to_dates


class ShopData(NamedTuple):
    orders: pl.DataFrame
    tables: dict[str, pl.DataFrame]


@pytest.fixture(scope="package")
def shop():
    """Return 900 orders whose spend is the customer's payments of the last 31 days, plus 25 for the gold tier."""
    rng = np.random.default_rng(0)
    payer_ids = rng.integers(1, 81, 3000)
    payment_days = rng.integers(0, 400, 3000)
    amounts = rng.gamma(1, 10, 3000)
    customer_ids = rng.integers(1, 81, 900)
    order_days = np.sort(rng.integers(40, 400, 900))
    is_gold = rng.random(81) < 0.5
    recent_payments = [
        amounts[(payer_ids == customer_id) & (payment_days < day) & (payment_days >= day - 31)].sum()
        for customer_id, day in zip(customer_ids, order_days, strict=True)
    ]
    spend = recent_payments + 25 * is_gold[customer_ids] + rng.normal(0, 8, 900)
    orders = pl.DataFrame(
        {"day": to_dates(order_days), "customer_id": customer_ids, "x": rng.random(900), "spend": spend}
    )
    payments = pl.DataFrame({"customer_id": payer_ids, "paid": to_dates(payment_days), "amount": amounts})
    padded_ids = [f" {customer_id:03}" for customer_id in range(81)]  # They must still match the integer keys.
    customers = pl.DataFrame({"id": padded_ids, "tier": np.where(is_gold, "gold", "plain")})
    return ShopData(orders, {"payments": payments, "customers": customers})
