"""Tests that a target that is an exact sum or product of columns is reported as a leak."""

import polars as pl
import pytest

import latewood as lw
from tests.model_selection.checks.helpers import (
    INDEX,
    NOISE,
    ORDERS,
    PRICE,
    QUANTITY,
    RATE,
    ROW_COUNT,
    TARGET,
    check_leakage,
)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (QUANTITY * PRICE, ["price", "quantity"]),
        (1.2 * QUANTITY * PRICE, ["price", "quantity"]),
        (PRICE / QUANTITY, ["price", "quantity"]),
        ((RATE / PRICE).round(2), ["price", "rate"]),
        ((QUANTITY * PRICE / RATE).round(2), ["price", "quantity", "rate"]),
        (PRICE * NOISE * RATE, ["noise", "price", "rate"]),
        (pl.when(INDEX == 7).then(1e6).otherwise(QUANTITY * PRICE), ["price", "quantity"]),
        (pl.when(INDEX % 3 == 0).then(0).otherwise(QUANTITY * PRICE), ["price", "quantity"]),
    ],
)
def test_check_leakage_raises_on_product_or_quotient(target, expected):
    frame = ORDERS.with_columns(y=target)
    with pytest.raises(lw.LatewoodError, match="multiply or divide") as raised:
        check_leakage(frame)
    assert sorted(name for name in ORDERS.columns if f'"{name}"' in raised.value.problem) == expected
    assert check_leakage(frame, keep=tuple(expected)) == []
    assert check_leakage(frame, drop=("price",)) == []


@pytest.mark.parametrize("scale", [0.1, 1, 1000])
@pytest.mark.parametrize("null_step", [5, ROW_COUNT])
def test_check_leakage_raises_on_rounded_quotient(scale, null_step):
    unit_price = pl.when(INDEX % null_step > 0).then((TARGET / QUANTITY).round(2))
    frame = ORDERS.with_columns(y=(scale * PRICE * RATE).round(2)).with_columns(unit=unit_price).drop("price")
    with pytest.raises(lw.LatewoodError, match=r'"quantity".*"unit" multiply or divide'):
        check_leakage(frame)


@pytest.mark.parametrize("noise_scale", [0.02, 0.3])
def test_check_leakage_accepts_approximate_product(noise_scale):
    assert check_leakage(ORDERS.with_columns(y=QUANTITY * PRICE * (noise_scale * NOISE).exp()).drop("noise")) == []


@pytest.mark.parametrize("is_null_zero", [False, True])
def test_check_leakage_raises_on_sum_with_nulls(is_null_zero):
    price = pl.when(INDEX % 5 > 0).then(PRICE)
    frame = ORDERS.with_columns(y=(price.fill_null(0) if is_null_zero else PRICE) - QUANTITY, price=price)
    with pytest.raises(lw.LatewoodError, match=r'"price".*"quantity" add up'):
        check_leakage(frame)
