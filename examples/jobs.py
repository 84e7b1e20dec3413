"""Write the synthetic tables of docs/guides.md: flats and their towns, weekly demand, and hotel bookings."""

import sqlite3
from contextlib import closing

import numpy as np
import polars as pl

rng = np.random.default_rng(0)
START_DATE = np.datetime64("2021-01-04")


def to_timedelta(day_counts):
    return np.asarray(day_counts).astype("timedelta64[D]")


def write_flats(row_count=1500, town_count=150):
    """Write flats.csv, and towns.csv, a related table whose distances affect the price."""
    distance = rng.uniform(1, 30, town_count).round(1)
    town = rng.integers(0, town_count, row_count)
    day = np.sort(rng.integers(0, 1400, row_count))
    area = rng.integers(35, 140, row_count)
    price = 4000 * area * np.exp(day / 7000 - distance[town] / 40 + rng.normal(0, 0.06, row_count))
    town_names = np.array([f"Town {index}" for index in range(town_count)])
    flats = {"sold": START_DATE + to_timedelta(day), "town": town_names[town], "area": area, "price": price.round(-2)}
    pl.DataFrame(flats).write_csv("flats.csv")
    pl.DataFrame({"town": town_names, "km_to_centre": distance}).write_csv("towns.csv")


def write_demand(shop_count=8, week_count=160):
    """Write seasonal demand, one further week for an update, and the promotions of the four weeks to forecast."""
    week, shop = np.divmod(np.arange(week_count * shop_count), shop_count)
    promotion = rng.random(len(week)) < 0.2
    mean_units = 40 * (shop + 2) * (1 + 0.3 * np.sin(2 * np.pi * week / 52))
    demand = pl.DataFrame(
        {
            "week": START_DATE + to_timedelta(7 * week),
            "shop": [f"Shop {index}" for index in shop],
            "promotion": promotion,
            "units": rng.poisson(mean_units * (1 + 0.4 * promotion)),
        }
    )
    demand.filter(week < week_count - 5).write_csv("demand.csv")
    demand.filter(week == week_count - 5).write_csv("last-week.csv")
    demand.filter(week > week_count - 5).drop("units").write_csv("promotions.csv")


def write_bookings(row_count=2500, day_count=900):
    """Write hotel.db with the bookings whose outcome is known within `day_count` days, so labels are delayed."""
    day = np.sort(rng.integers(0, day_count, row_count))
    lead_days = rng.integers(1, 45, row_count)
    deposit = rng.random(row_count) < 0.3
    cancelled = rng.random(row_count) < np.where(deposit, 0.04, 0.1 + lead_days / 90)
    settled = day + np.where(cancelled, rng.integers(0, lead_days), lead_days)
    bookings = pl.DataFrame(
        {
            "booked": (START_DATE + to_timedelta(day)).astype(str),
            "lead_days": lead_days,
            "deposit": np.where(deposit, "yes", "no"),
            "settled": (START_DATE + to_timedelta(settled)).astype(str),
            "cancelled": np.where(cancelled, "yes", "no"),
        }
    )
    with closing(sqlite3.connect("hotel.db")) as database, database:
        database.execute("drop table if exists bookings")
        database.execute("create table bookings (booked, lead_days integer, deposit, settled, cancelled)")
        database.executemany("insert into bookings values (?, ?, ?, ?, ?)", bookings.filter(settled < day_count).rows())


write_flats()
write_demand()
write_bookings()
