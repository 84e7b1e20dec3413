"""Generators of related tables that leak the target to any join that is not point-in-time correct.

Each generator divides every shop's timeline into intervals and draws an independent value for each. A main row's
target is that value plus noise, and the related table records the value only when the interval ends. So the target is
unpredictable, unless a feature reads a related value before it was written.

To cover a new type of related table, add a generator to `GENERATORS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

SHOPS = [f"shop {letter}" for letter in "abcdefgh"]
ROW_COUNT = 600  # Rows in the main table.
START = pd.Timestamp("2021-01-04")
DAY = pd.Timedelta("1D")


@dataclass(frozen=True)
class PlantedLeak:
    """A main table, a related table, and the true time at which each related value was written.

    Attributes:
        rows: The main table, with `shop`, `time` and `target`, in time order.
        side_rows: The related table, with `shop`, `value` and at least one date column.
        row_written: The time at which each related row was inserted.
        cells_written: For each column that is filled in after the insert, the time of that write. NaT means never.
        settings: Options for the related table's entry in `tables`.
        is_prompt: Whether the join must read a row as soon as it is written. False if the dates are ambiguous, so that
            a conservative join may read it later.
    """

    rows: pd.DataFrame
    side_rows: pd.DataFrame
    row_written: pd.Series
    cells_written: dict[str, pd.Series] = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    is_prompt: bool = True


def build_rows(rng, spans):
    """Return main rows at random times in the intervals `spans`, whose target is the `value` plus noise."""
    row_spans = spans.iloc[rng.integers(0, len(spans), ROW_COUNT)].reset_index(drop=True)
    # A tenth of the rows lie exactly at the start of their interval, to test the boundary.
    fractions = rng.random(ROW_COUNT) * (rng.random(ROW_COUNT) > 0.1)
    offsets = ((row_spans["stop"] - row_spans["start"]) * fractions).dt.floor("s")
    rows = pd.DataFrame({"shop": row_spans["shop"], "time": row_spans["start"] + offsets})
    rows["target"] = row_spans["value"] + rng.normal(0, 5, ROW_COUNT)
    return rows.sort_values("time", ignore_index=True)


def build_spans(rng, boundaries_by_shop):
    """Return the intervals between each shop's boundaries, with `shop`, `start`, `stop` and a random `value`."""
    frames = [
        pd.DataFrame({"shop": shop, "start": boundaries[:-1], "stop": boundaries[1:]})
        for shop, boundaries in zip(SHOPS, boundaries_by_shop, strict=True)
    ]
    spans = pd.concat(frames, ignore_index=True)
    for name in ("start", "stop"):
        spans[name] = spans[name].dt.as_unit("us")
    return spans.assign(value=rng.normal(100, 10, len(spans)))


def build_irregular_spans(rng, boundary_count):
    """Return intervals whose lengths are one hour plus an exponential variable with a mean of 9 days."""
    length_seconds = rng.exponential(9 * 86400, (len(SHOPS), boundary_count)).round() + 3600
    offsets_by_shop = np.cumsum(length_seconds, axis=1)
    return build_spans(rng, [START + pd.to_timedelta(offsets, "s") for offsets in offsets_by_shop])


def join_spans(rows, spans):
    """Return `rows` with the columns of the interval that contains each row."""
    return pd.merge_asof(rows, spans.sort_values("start"), left_on="time", right_on="start", by="shop")


def generate_totals(
    rng,
    frequency,
    date_columns=("start",),
    zone=None,
    shop_offset=DAY * 0,
    retained_fraction=1.0,
    boundary_count=48,
    **leak_fields,
):
    """Return a `PlantedLeak` with one total per shop and period, which is written when the period ends.

    Args:
        rng: The random generator.
        frequency: A pandas frequency string, or a repeating cycle of period lengths in days.
        date_columns: The related table's date columns. Each name selects a convention for dating a period.
        zone: The time zone of the periods. If set, the main table's times are in UTC.
        shop_offset: The shift of each shop's periods from those of the shop before it.
        retained_fraction: The fraction of the periods that have a related row.
        boundary_count: The number of period boundaries, if `frequency` is a string.
        **leak_fields: Passed to `PlantedLeak`.
    """
    if isinstance(frequency, str):
        boundaries = pd.date_range(START, periods=boundary_count, freq=frequency, tz=zone)
    else:
        boundaries = START + pd.to_timedelta(np.cumsum(np.tile(frequency, 16)), "D")
    spans = build_spans(rng, [boundaries + index * shop_offset for index in range(len(SHOPS))])
    rows = build_rows(rng, spans)
    if zone:
        rows["time"] = rows["time"].dt.tz_convert("UTC")
    spans = spans[rng.random(len(spans)) < retained_fraction].reset_index(drop=True)
    last_day = spans["stop"] - DAY
    days_after_friday = np.maximum(last_day.dt.day_of_week - 4, 0)
    dates_by_column = {
        "start": spans["start"],
        "stop": spans["stop"],
        "last_day": last_day,
        "week_ending": last_day,
        "last_business_day": last_day - pd.to_timedelta(days_after_friday, "D"),
        "last_second": spans["stop"] - pd.Timedelta("1s"),
    }
    related_rows = spans[["shop", "value"]].assign(**{name: dates_by_column[name] for name in date_columns})
    return PlantedLeak(rows, related_rows, spans["stop"], **leak_fields)


def generate_totals_with_odd_date(rng, frequency):
    """Return periodic totals in which one date is a second after its period boundary."""
    leak = generate_totals(rng, frequency)
    leak.side_rows.loc[5, "start"] += pd.Timedelta("1s")
    return leak


def generate_totals_written_in_utc(rng, zone, boundary_count=240):
    """Return totals for the calendar days of `zone`, whose start times are converted to UTC."""
    leak = generate_totals(rng, "D", zone=zone, boundary_count=boundary_count, is_prompt=False)
    utc_starts = leak.side_rows["start"].dt.tz_convert("UTC")
    return replace(leak, side_rows=leak.side_rows.assign(start=utc_starts))


def generate_totals_dated_by_first_row(rng, frequency):
    """Return periodic totals that are each dated by the first main row of their shop and period."""
    spans = build_spans(rng, [pd.date_range(START, periods=48, freq=frequency)] * len(SHOPS))
    rows = build_rows(rng, spans)
    first_rows = join_spans(rows, spans).drop_duplicates(["shop", "start"], ignore_index=True)
    related_rows = first_rows[["shop", "value"]].assign(first_order=first_rows["time"])
    return PlantedLeak(rows, related_rows, first_rows["stop"], is_prompt=False)


def generate_mixed_totals(rng, coarse_frequency, fine_frequency, coarse_shop_count=0, retained_fraction=1.0):
    """Return totals at two frequencies in one table.

    The first `coarse_shop_count` shops have `coarse_frequency` throughout, and the others `fine_frequency`. If that
    count is 0, every shop changes from the coarse to the fine frequency halfway. A `retained_fraction` of the periods
    have a related row.
    """
    coarse_boundaries = pd.date_range(START, periods=24, freq=coarse_frequency)
    change_time = coarse_boundaries[0 if coarse_shop_count else 12]
    fine_boundaries = pd.date_range(change_time, coarse_boundaries[-1], freq=fine_frequency)
    mixed_boundaries = coarse_boundaries[coarse_boundaries <= change_time].union(fine_boundaries)
    fine_shop_count = len(SHOPS) - coarse_shop_count
    spans = build_spans(rng, [coarse_boundaries] * coarse_shop_count + [mixed_boundaries] * fine_shop_count)
    # Sampling the intervals by length makes the main rows uniform in time.
    length_days = (spans["stop"] - spans["start"]) / DAY
    rows = build_rows(rng, spans.sample(10 * ROW_COUNT, replace=True, weights=length_days, random_state=rng))
    spans = spans[rng.random(len(spans)) < retained_fraction].reset_index(drop=True)
    return PlantedLeak(rows, spans[["shop", "value", "start"]], spans["stop"], is_prompt=False)


def generate_tickets(rng, open_fraction, extra_date_column=None, sentinel=pd.NaT, **leak_fields):
    """Return tickets that are inserted when they open, and whose `value` and `status` are written when they close.

    Args:
        rng: The random generator.
        open_fraction: The fraction of the tickets that never close.
        extra_date_column: The name of a third date column, which is 9 days after `opened`.
        sentinel: The value of `closed` for a ticket that is still open.
        **leak_fields: Passed to `PlantedLeak`.
    """
    spans = build_irregular_spans(rng, 40)
    idle_durations = (spans["stop"] - spans["start"]) * rng.uniform(0, 0.7, len(spans))
    spans["stop"] -= idle_durations.dt.floor("s")
    close_times = spans["stop"].mask(rng.random(len(spans)) < open_fraction)
    is_open = close_times.isna()
    tickets = pd.DataFrame({"shop": spans["shop"], "opened": spans["start"], "closed": close_times.fillna(sentinel)})
    tickets["value"] = spans["value"].mask(is_open)
    tickets["status"] = np.where(is_open, "open", np.where(spans["value"] > 100, "won", "lost"))
    if extra_date_column:
        tickets[extra_date_column] = spans["start"] + 9 * DAY
    write_times = dict.fromkeys(["closed", "value", "status"], close_times)
    return PlantedLeak(build_rows(rng, spans), tickets, spans["start"], write_times, is_prompt=False, **leak_fields)


def generate_versions(rng, boundary_count, sentinel=pd.NaT):
    """Return a type 2 slowly changing dimension, whose rows are valid from `since` to `until`.

    Here `until` leaks, not `value`: the target is the number of days to the next version, which is unpredictable
    because the intervals are exponential. `sentinel` is the value of `until` in each shop's current version.
    """
    spans = build_irregular_spans(rng, boundary_count)
    rows = build_rows(rng, spans)
    next_change_times = join_spans(rows, spans)["stop"]
    rows["target"] = (next_change_times - rows["time"]) / DAY + rng.normal(0, 4, len(rows))
    is_current = ~spans["shop"].duplicated(keep="last")
    end_times = spans["stop"].mask(is_current)
    versions = spans[["shop", "value"]].assign(since=spans["start"], until=end_times.fillna(sentinel))
    versions["is_current"] = is_current.astype(int)
    return PlantedLeak(rows, versions, spans["start"], dict.fromkeys(["until", "is_current"], end_times))


GENERATORS: dict[str, Callable[[np.random.Generator], PlantedLeak]] = {
    **{
        f"totals-{frequency}": partial(generate_totals, frequency=frequency)
        for frequency in ("15min", "h", "6h", "12h", "D", "W-MON", "W-THU", "2W-SUN", "MS", "QS", "QS-FEB", "YS")
    },
    "totals-half-months": partial(generate_totals, frequency="SMS", is_prompt=False),
    "totals-4-4-5": partial(generate_totals, frequency=(28, 28, 35), is_prompt=False),
    "totals-anchor-per-shop": partial(generate_totals, frequency="W-MON", shop_offset=DAY),
    "totals-sparse": partial(generate_totals, frequency="W-MON", retained_fraction=0.4),
    "totals-odd-day": partial(generate_totals_with_odd_date, frequency="D"),
    "totals-odd-month": partial(generate_totals_with_odd_date, frequency="MS"),
    "totals-month-end": partial(generate_totals, frequency="MS", date_columns=["last_day"]),
    "totals-business-month-end": partial(generate_totals, frequency="MS", date_columns=["last_business_day"]),
    "totals-quarter-end": partial(generate_totals, frequency="QS", date_columns=["last_day"]),
    "totals-day-end": partial(generate_totals, frequency="D", date_columns=["last_second"], is_prompt=False),
    "totals-week-end-by-name": partial(generate_totals, frequency="W-MON", date_columns=["week_ending"]),
    "totals-week-end-unnamed": partial(generate_totals, frequency="W-MON", date_columns=["last_day"], is_prompt=False),
    "totals-week-end-declared": partial(
        generate_totals, frequency="W-MON", date_columns=["last_day"], settings={"dated_by": "end"}
    ),
    "totals-week-both-dates": partial(generate_totals, frequency="W-MON", date_columns=["start", "last_day"]),
    "totals-15min-both-dates": partial(generate_totals, frequency="15min", date_columns=["start", "stop"]),
    "totals-day-west": partial(generate_totals, frequency="D", zone="America/Los_Angeles", boundary_count=140),
    "totals-week-east": partial(generate_totals, frequency="W-MON", zone="Asia/Kolkata"),
    "totals-day-written-in-utc": partial(generate_totals_written_in_utc, zone="America/Los_Angeles"),
    "totals-london-written-in-utc": partial(generate_totals_written_in_utc, zone="Europe/London", boundary_count=140),
    "totals-month-by-first-row": partial(generate_totals_dated_by_first_row, frequency="MS"),
    "totals-week-by-first-row": partial(generate_totals_dated_by_first_row, frequency="W-THU"),
    "totals-monthly-for-some-shops": partial(
        generate_mixed_totals, coarse_frequency="MS", fine_frequency="D", coarse_shop_count=3
    ),
    "totals-monthly-then-weekly": partial(
        generate_mixed_totals, coarse_frequency="MS", fine_frequency="W-MON", retained_fraction=0.7
    ),
    "tickets-few-open": partial(generate_tickets, open_fraction=0.02),
    "tickets-many-open": partial(generate_tickets, open_fraction=0.3),
    "tickets-with-deadline": partial(generate_tickets, open_fraction=0.02, extra_date_column="due"),
    "tickets-many-open-with-deadline": partial(generate_tickets, open_fraction=0.3, extra_date_column="due"),
    "tickets-two-late-dates": partial(generate_tickets, open_fraction=0.02, extra_date_column="audited"),
    "tickets-early-sentinel": partial(generate_tickets, open_fraction=0.3, sentinel=pd.Timestamp("1900-01-01")),
    "tickets-time-declared": partial(generate_tickets, open_fraction=0.05, settings={"time": "opened"}),
    "versions-few": partial(generate_versions, boundary_count=9),
    "versions-many": partial(generate_versions, boundary_count=40),
    "versions-sentinel": partial(generate_versions, boundary_count=40, sentinel=pd.Timestamp("2199-12-31")),
}
