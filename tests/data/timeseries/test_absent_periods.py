"""Tests of absent periods: rows of 0 are removed from a complete table, which `absent="zero"` must restore.

A period is absent if a series, here an item, has no row for it. `absent="zero"` adds a row with target 0, and
`absent="missing"` adds none. If the option is unset and zeros appear to be omitted, an error asks for it.

A `Plan` is a model's configuration, whose first argument names the target, and `but` returns a modified copy. With
`test=0`, `lw.split` holds out no test set, so its `development_set` has all the valid rows.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw

DAYS = pd.date_range("2023-01-02", periods=150)
PLAN = lw.Plan("sold", time=("day",), model="forest", trees=3, horizon_days=7)


def build_sales(series_count=5, rate=0.7, days=DAYS):
    """Return Poisson sales for each item and day. The first and last days are nonzero, which fixes the date range."""
    frame = pd.DataFrame({"day": days}).merge(pd.DataFrame({"item": range(series_count)}), how="cross")
    sold = np.random.default_rng(0).poisson(rate, len(frame)) + frame["day"].isin([days[0], days[-1]])
    return frame.assign(sold=sold, size=10.5 * frame["item"], weekday=frame["day"].dt.day_name())


def split_sales(frame, **options):
    return lw.split(frame, "sold", time="day", **{"test": 0, **options})


def assert_same_rows(actual, expected):
    expected = pl.from_pandas(expected).cast(dict(actual.frame.select(list(expected.columns)).schema))
    assert actual.frame.select(expected.columns).sort("day", "item").equals(expected.sort("day", "item"))


@pytest.mark.parametrize(("series_count", "rate", "pack_size"), [(5, 0.7, 1), (5, 0.7, 6), (5, 2.5, 1), (1, 0.5, 1)])
def test_split_raises_on_omitted_zeros_until_absent_is_set(series_count, rate, pack_size):
    complete = build_sales(series_count, rate)
    # With packs of 6, the smallest nonzero target is 6 instead of 1.
    complete["sold"] *= pack_size
    sparse = complete.query("sold > 0")
    with pytest.raises(lw.LatewoodError, match=r'absent="zero".*absent="missing"'):
        split_sales(sparse)
    assert_same_rows(split_sales(sparse, absent="zero").development_set, complete)
    assert_same_rows(split_sales(sparse, absent="missing").development_set, sparse)


def test_fit_detects_leak_despite_added_zeros():
    sparse = build_sales(rate=1.2).query("sold > 0")
    with pytest.raises(lw.LatewoodError, match=r'"revenue".*target-leak'):
        lw.fit(sparse.assign(revenue=3.5 * sparse["sold"]), PLAN.but(absent="zero"), threads=1)


def test_absent_zero_raises_after_split():
    split = split_sales(build_sales().query("sold > 0"), absent="missing", test=0.15)
    for evaluate, data in ((lw.validate, split.fold), (lw.final_test, split)):
        with pytest.raises(lw.LatewoodError, match='absent="zero" to split'):
            evaluate(data, PLAN.but(absent="zero"))


def test_fit_learns_omitted_zeros():
    complete = build_sales()
    sparse = complete.query("sold > 0")
    with pytest.raises(lw.LatewoodError, match="absent="):
        lw.fit(sparse, PLAN, threads=1)
    model = lw.fit(sparse, PLAN.but(absent="zero"), threads=1)
    assert model.profile.row_count == len(complete)
    assert model.predict(complete)["prediction"].mean() == pytest.approx(complete["sold"].mean(), rel=0.1)


def test_split_reads_gaps_among_large_counts_as_missing():
    split = split_sales(build_sales(rate=500).sample(frac=0.7, random_state=0))
    assert len(split.development_set) == 525  # 70% of 5 items × 150 days, with none added.
    assert any(finding.code == "absent-periods" and "missing" in finding.message for finding in split.findings)


def test_zero_rows_follow_business_days_and_ignore_postdated_row():
    complete = build_sales(days=pd.bdate_range("2023-01-02", periods=150))
    # Ten weeks after the last day. The gap before it must not be filled with zeros.
    postdated = complete[-1:].assign(day=pd.Timestamp("2023-10-06"))
    assert_same_rows(
        split_sales(pd.concat([complete.query("sold > 0"), postdated]), absent="zero").development_set, complete
    )


def test_zero_rows_skip_periods_with_null_target():
    complete = build_sales().astype({"sold": float})
    complete.loc[100:120, "sold"] = None
    assert_same_rows(split_sales(complete.query("sold != 0"), absent="zero").development_set, complete.dropna())


def test_zero_rows_copy_shared_values_and_have_no_nulls():
    complete = build_sales(8, rate=1.5)
    # "is_fair" depends only on the day, so an added row can copy it from another item. "price" differs in every row.
    complete["is_fair"] = complete["day"].isin(DAYS[[9, 33, 34, 80, 121]]).astype(int)
    sparse = complete.assign(price=np.random.default_rng(1).uniform(1, 2, len(complete))).query("sold > 0")
    development_set = split_sales(sparse, absent="zero").development_set
    assert_same_rows(development_set, complete)
    assert development_set.frame["price"].null_count() == 0


def test_split_adds_zero_rows_to_separate_test_set():
    complete = build_sales()
    sparse = complete.query("sold > 0")
    split = split_sales(sparse[sparse["day"] < DAYS[120]], test=sparse[sparse["day"] >= DAYS[120]], absent="zero")
    assert [summary.rows for summary in split.sets][-1] == 150  # 5 items × 30 days.


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"no_time": True}, "no time column"),
        ({"time_order": True}, "no time column"),
        ({"time": "day", "drop": ["item", "size"]}, "repeat"),
        ({"time": "day", "task": "classification"}, "classes"),
        ({"time": "day", "id": ["size", "day"]}, "id="),
    ],
)
def test_split_raises_when_absent_cannot_apply(options, problem):
    with pytest.raises(lw.LatewoodError, match=f"absent=.*{problem}"):
        lw.split(build_sales(), "sold", absent="zero", **options)
