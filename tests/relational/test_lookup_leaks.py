"""Tests of `relational/lookup_leaks.py`: later events and target aggregates are rejected, and real attributes pass.

A lookup is a related table with one row per key and no time, so a point-in-time join cannot stop it from leaking.
`lw.split` joins the related tables and splits the rows, without fitting a model. It raises if it finds a leak, so a
call with no assertion checks that a table is accepted. A table that is passed as `join=` is named "side", and a joined
column "table: column". `drop` excludes such a column, and `keep` exempts it from the check. A `Plan` is a model's
configuration, a run is the result of `lw.train`, and `update` adds newer rows to a fitted model.
"""

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw

START = np.datetime64("2022-01-03")
PLAN = lw.Plan("spend", time=("day",))
SPEND = pl.col("spend")


def build_orders(customer_count, row_count=1500):
    """Return orders whose spend is the customer's wealth, which is its true expectation, plus noise."""
    rng = np.random.default_rng(0)
    customers = rng.integers(0, customer_count, row_count)
    orders = {
        "day": START + np.sort(rng.integers(0, 400, row_count)),
        "customer": [f"c{customer}" for customer in customers],
    }
    wealth = rng.normal(100, 10, customer_count)[customers]
    return pl.DataFrame(orders | {"wealth": wealth, "spend": wealth + rng.normal(0, 10, row_count)})


@pytest.mark.parametrize("customer_count", [12, 700])
@pytest.mark.parametrize(
    "statistic", [SPEND.mean(), (SPEND.mean() * 1.2).round(2), SPEND.sum()], ids=["mean", "scaled mean", "sum"]
)
def test_mean_or_sum_of_target_is_rejected(statistic, customer_count):
    orders = build_orders(customer_count).drop("wealth")
    customers = orders.group_by("customer").agg(lifetime=statistic)
    with pytest.raises(lw.LatewoodError, match='drop="side: lifetime"'):
        lw.split(orders, plan=PLAN, join=customers)
    lw.split(orders, plan=PLAN, join=customers, drop="side: lifetime")


@pytest.mark.parametrize(
    "statistic", [SPEND.max(), SPEND.min(), SPEND.last(), SPEND.median(), (SPEND.mean() / 3).exp()], ids=str
)
def test_other_statistic_of_target_is_rejected(statistic):
    orders = build_orders(200).drop("wealth")
    with pytest.raises(lw.LatewoodError, match="target-leak"):
        lw.split(orders, plan=PLAN, join=orders.group_by("customer").agg(lifetime=statistic))


@pytest.mark.parametrize("statistic", [(SPEND == "yes").mean(), (SPEND == "yes").any()], ids=["rate", "ever"])
def test_aggregate_of_class_is_rejected(statistic):
    orders = (
        build_orders(400)
        .drop("wealth")
        .with_columns(spend=pl.when(SPEND > 115).then(pl.lit("yes")).otherwise(pl.lit("no")))
    )
    with pytest.raises(lw.LatewoodError, match="target-leak"):
        lw.split(orders, plan=PLAN, join=orders.group_by("customer").agg(lifetime=statistic))


@pytest.mark.parametrize("customer_count", [6, 12, 50, 700])
def test_true_expectation_and_row_count_are_accepted(customer_count):
    orders = build_orders(customer_count)
    customers = orders.group_by("customer").agg(pl.col("wealth").first(), size=pl.len())
    lw.split(orders.drop("wealth"), plan=PLAN, join=customers)


def test_field_size_is_accepted_for_target_with_one_winner():
    """Each "customer" is a race with one winner, so 1 / size equals the mean target but is known in advance."""
    races = build_orders(200).select("day", "customer", spend=(SPEND.max().over("customer") == SPEND).cast(int))
    lw.split(races, plan=PLAN, join=races.group_by("customer").agg(odds=1 / pl.len(), size=pl.len()))


def build_reviews(later_fraction, earlier_fraction):
    """Return orders, and one review of each. Those fractions of the reviews follow and precede their order."""
    rng = np.random.default_rng(1)
    orders = build_orders(100).select("day", "spend", order=pl.format("o{}", pl.int_range(pl.len())))
    signs = rng.choice(
        [1, -1, 0], len(orders), p=[later_fraction, earlier_fraction, 1 - later_fraction - earlier_fraction]
    )
    reviewed = orders["day"].to_numpy() + signs * rng.integers(1, 30, len(orders))
    return orders, orders.select("order").with_columns(reviewed=reviewed, points=rng.random(len(orders)))


@pytest.mark.parametrize(("later_fraction", "earlier_fraction"), [(0.03, 0), (0.4, 0), (0.2, 0.7)])
def test_lookup_of_later_events_is_rejected_until_dated(later_fraction, earlier_fraction):
    orders, reviews = build_reviews(later_fraction, earlier_fraction)
    for drop in ((), "side: reviewed"):
        with pytest.raises(lw.LatewoodError, match='time = "reviewed"'):
            lw.split(orders, plan=PLAN, join=reviews, drop=drop)
    lw.split(orders, plan=PLAN, tables={"side": {"file": reviews, "time": "reviewed"}})


def test_few_mistyped_dates_are_accepted():
    """About 3 of the 1,500 reviews follow their order, which is too few to count as a leak."""
    orders, reviews = build_reviews(0.002, 0.5)
    lw.split(orders, plan=PLAN, join=reviews)


def test_later_events_via_another_table_are_rejected():
    """`via` joins the reviews to the related table "history" instead of the main table."""
    orders, reviews = build_reviews(0.4, 0)
    history = orders.select("order", "day", customer=build_orders(100)["customer"])
    tables = {"history": history, "reviews": {"file": reviews, "via": "history", "key": "order"}}
    with pytest.raises(lw.LatewoodError, match=r"history: reviews\.reviewed"):
        lw.split(build_orders(100), plan=PLAN, tables=tables)


def test_aggregate_with_default_for_half_of_keys_is_rejected():
    orders = build_orders(300).drop("wealth")
    customers = orders.group_by("customer", maintain_order=True).agg(lifetime=SPEND.mean())
    customers = customers.with_columns(pl.col("lifetime") * (pl.int_range(pl.len()) % 2))
    with pytest.raises(lw.LatewoodError, match='drop="side: lifetime"'):
        lw.split(orders, plan=PLAN, join=customers)


def test_empty_related_table_is_rejected():
    orders = build_orders(12)
    with pytest.raises(lw.LatewoodError, match="no rows"):
        lw.split(orders.drop("wealth"), plan=PLAN, join=orders.select("customer", "wealth").clear())


def label_quantiles(values, quantile_count):
    """Return an expression that labels the quantiles of `values` with names in no alphabetical order."""
    names = ["gold", "tin", "lead", "iron", "zinc"]
    return ((values.rank("ordinal") - 1) * quantile_count // pl.len()).replace_strict(dict(enumerate(names)))


MEAN = pl.col("mean")
FUNCTIONS_OF_THE_TARGET = {
    "quartile labels": label_quantiles(MEAN, 4),
    "decile numbers": (MEAN.rank() * 10 // (pl.len() + 1)),
    "above the median": MEAN.median() < MEAN,
    "null below the median": pl.when(MEAN.median() < MEAN).then(pl.lit("premium")),
    "labels for half of the keys": pl.when(pl.col("region") % 2 == 0).then(label_quantiles(MEAN, 5)),
    "mean of the region": (pl.col("sum").sum() / pl.col("count").sum()).over("region").round(2),
    "sum of the region": pl.col("sum").sum().over("region"),
    "rank of the region": (pl.col("sum").sum() / pl.col("count").sum()).over("region").rank("dense"),
    "shrunk mean": (pl.col("sum") + 300) / (pl.col("count") + 3),
    "recent mean": pl.col("recent"),
}


@pytest.mark.parametrize("name", FUNCTIONS_OF_THE_TARGET)
def test_function_of_target_is_rejected(name):
    orders = build_orders(300).drop("wealth")
    customers = orders.group_by("customer", maintain_order=True).agg(
        mean=SPEND.mean(), sum=SPEND.sum(), count=pl.len(), recent=SPEND.filter(pl.col("day") > START + 280).mean()
    )
    customers = customers.with_columns(region=pl.int_range(pl.len()) % 60)
    customers = customers.select("customer", "region", tier=FUNCTIONS_OF_THE_TARGET[name])
    with pytest.raises(lw.LatewoodError, match='drop="side: tier"'):
        lw.split(orders, plan=PLAN, join=customers)


@pytest.mark.parametrize("customer_count", [12, 50, 700])
@pytest.mark.parametrize("noise_scale", [0.02, 1.0])
def test_functions_of_true_expectation_are_accepted(customer_count, noise_scale):
    wealth = pl.col("wealth")
    orders = build_orders(customer_count).with_columns(spend=wealth + noise_scale * (SPEND - wealth))
    customers = orders.unique("customer", maintain_order=True).select(
        "customer", tier=label_quantiles(wealth, 4), is_rich=wealth > 100, region=pl.int_range(pl.len()) % 6
    )
    customers = customers.join(orders.unique("customer"), on="customer").drop("day", "spend")
    lw.split(orders.drop("wealth"), plan=PLAN, join=customers.with_columns(regional=wealth.mean().over("region")))


@pytest.mark.parametrize("is_staggered", [False, True])
def test_level_of_seasonal_series_is_accepted(is_staggered):
    """ "area" is each shop's true level. If `is_staggered`, the shops open in different weeks."""
    rng = np.random.default_rng(0)
    days, shops = np.indices((140, 60)).reshape(2, -1)
    levels = rng.normal(100, 3, 60)
    spend = levels[shops] * (1 + 0.5 * (days % 7 > 4)) + rng.normal(0, 1, len(days))
    sales = pl.DataFrame({"day": START + days, "shop": shops, "spend": spend})
    sales = sales.filter(days >= is_staggered * 7 * (shops % 9))
    lw.split(sales, plan=PLAN, join=pl.DataFrame({"shop": np.arange(60), "area": levels}))


@pytest.mark.parametrize("period", ["1d", "1mo"])
def test_signup_within_period_of_first_order_is_accepted(period):
    """Truncating the orders' times makes a signup appear later than the first order, but by less than `period`."""
    orders = build_orders(1200).with_columns(pl.col("day").cast(pl.Datetime).dt.offset_by("9h"))
    truncated = orders.with_columns(pl.col("day").dt.truncate(period))
    customers = orders.group_by("customer").agg(signup=pl.col("day").min())
    assert lw.split(truncated, plan=PLAN, join=customers).fold.plan.tables[0].time == ()
    with pytest.raises(lw.LatewoodError, match="is later than"):
        lw.split(truncated, plan=PLAN, join=orders.group_by("customer").agg(last_order=pl.col("day").max()))


def test_newer_lookup_that_was_computed_from_target_is_rejected(tmp_path):
    orders = build_orders(200)
    customers = orders.group_by("customer").agg(pl.col("wealth").first())
    recomputed = {"customers": orders.group_by("customer").agg(wealth=SPEND.mean())}
    orders = orders.drop("wealth")
    settings = {"time": "day", "test": 0, "trees": 4, "model": "forest", "threads": 1}
    run = lw.train(orders[:1200], "spend", tables={"customers": customers}, out=tmp_path / "run", **settings)
    for refit_model in (
        lambda: lw.update(run, orders[1200:], tables=recomputed),
        lambda: lw.update(run, orders[1200:], tables=recomputed, refit=True),
        lambda: lw.train(orders, plan=tmp_path / "run" / "plan.json", tables=recomputed),
        lambda: lw.fit(orders, run.plan, tables=recomputed),
    ):
        with pytest.raises(lw.LatewoodError, match='"customers: wealth" follows the mean'):
            refit_model()
    assert lw.update(run, orders[1200:1400], tables={"customers": customers}).rows == 200
    assert lw.update(run, orders[1400:], tables=recomputed, keep="customers: wealth").rows == 100


@pytest.mark.parametrize("is_classification", [False, True])
def test_newer_lookup_is_checked_by_model_without_its_run(tmp_path, is_classification):
    orders = build_orders(100)
    customers = orders.group_by("customer").agg(pl.col("wealth").first())
    orders = orders.drop("wealth").with_columns(SPEND > 100 if is_classification else SPEND)
    recomputed = {"customers": orders.group_by("customer").agg(wealth=SPEND.mean())}
    refreshed = {"customers": customers.with_columns(pl.col("wealth") * 1.1)}
    settings = {"time": "day", "test": 0, "trees": 4, "model": "forest", "threads": 1}
    lw.train(orders[:1400], "spend", tables={"customers": customers}, **settings).model.save(tmp_path / "alone.lw")
    model = lw.load(tmp_path / "alone.lw")
    batch = orders[1400:]
    for update_model in (
        lambda: model.update(batch, tables=recomputed),
        lambda: model.with_side_rows(recomputed).update(batch),
        lambda: lw.update(tmp_path / "alone.lw", batch, tables=recomputed),
    ):
        with pytest.raises(lw.LatewoodError, match='"customers: wealth" follows the mean'):
            update_model()
    model.update(batch, tables=refreshed)
    model.update(batch, tables=recomputed, keep="customers: wealth")

    # Without the stored keys of its training rows, the model can check a changed lookup only against the batch.
    without_keys = msgspec.structs.replace(
        model, fitted_rows=msgspec.structs.replace(model.fitted_rows, lookup_keys={})
    )
    with pytest.raises(lw.LatewoodError, match='keep="customers: wealth"'):
        without_keys.update(batch, tables=recomputed)
    without_keys.update(batch, tables={"customers": customers})
    without_keys.update(batch, tables=refreshed, keep="customers: wealth")


def build_department_orders():
    departments = np.random.default_rng(2).choice(["toys", "food", "books", "tools"], 3000)
    return build_orders(60, 3000).drop("wealth").with_columns(department=departments)


@pytest.mark.parametrize(
    ("statistic", "column_name"), [(SPEND.sum(), "department"), (SPEND.mean(), "department"), (SPEND.sum(), "aisle")]
)
def test_finer_totals_are_rejected_unless_dated_after_their_rows(statistic, column_name):
    orders = build_department_orders()

    # The totals are per customer and department, which is finer than the join key. `day` dates each total.
    def split_with_totals(rows, day):
        totals = rows.group_by("customer", "department", maintain_order=True).agg(since=day, lifetime=statistic)
        totals = totals.rename({"department": column_name})
        lw.split(orders, plan=PLAN, tables={"side": {"file": totals, "key": "customer"}})

    with pytest.raises(lw.LatewoodError, match='drop="side: lifetime"'):
        split_with_totals(orders, pl.col("day").min())
    for row_count in (300, 1500, 3000):
        split_with_totals(orders[:row_count], pl.col("day").max())


def test_pivoted_totals_are_rejected():
    orders = build_department_orders()
    totals = orders.group_by("customer").agg(spend_toys=SPEND.filter(pl.col("department") == "toys").mean())
    with pytest.raises(lw.LatewoodError, match='drop="side: spend_toys"'):
        lw.split(orders, plan=PLAN, join=totals)


def test_newer_lookup_with_later_date_is_rejected(tmp_path):
    orders = build_orders(100)
    # A date about 2,000 days before the orders that predicts the target. Adding 8 years moves most past the orders.
    reviewed = pl.lit(START) - pl.duration(days=(50 * pl.col("wealth").first() - 3000).cast(int))
    customers = orders.group_by("customer").agg(reviewed=reviewed)
    revised = {"customers": customers.with_columns(pl.col("reviewed").dt.offset_by("8y"))}
    orders = orders.drop("wealth")
    settings = {"time": "day", "test": 0, "trees": 4, "model": "forest", "threads": 1}
    run = lw.train(orders[:1200], "spend", tables={"customers": customers}, out=tmp_path / "run", **settings)
    for refit_model in (
        lambda: lw.train(orders, plan=tmp_path / "run" / "plan.json", tables=revised),
        lambda: lw.update(run, orders[1200:], tables=revised),
        lambda: run.model.update(orders[1200:], tables=revised),
    ):
        with pytest.raises(lw.LatewoodError, match="of the newer lookup is later"):
            refit_model()
    run.model.update(orders[1200:], tables={"customers": customers})
    run.model.update(orders[1200:], tables=revised, keep="customers: reviewed")
