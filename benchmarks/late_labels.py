"""Measure the handling of delayed labels: python benchmarks/late_labels.py DATA

The model is trained on the hotel bookings whose outcome was known on 2017-03-01, and scored on those made in March.
"""

import os
import sys
import tempfile
import warnings
from datetime import date
from pathlib import Path

import polars as pl
from sklearn.metrics import log_loss
from tasks import load_tasks, read_task_table

import latewood as lw

CUTOFF_DATE = date(2017, 3, 1)
TEST_END_DATE = date(2017, 3, 31)


def main() -> None:
    data_directory = Path(sys.argv[1])
    table, arrival_times = read_task_table(data_directory, load_tasks(data_directory)["hotel"])
    outcome_date = pl.col("reservation_status_date").str.to_date("%m/%d/%Y")
    table = table.with_columns(outcome_date, booked=arrival_times.dt.date() - pl.duration(days="lead_time"))
    table = table.drop("reservation_status", "assigned_room_type")  # Both leak the target.
    train_rows = table.filter(pl.col("booked") < CUTOFF_DATE, pl.col("reservation_status_date") < CUTOFF_DATE)
    test_rows = table.filter(pl.col("booked").is_between(CUTOFF_DATE, TEST_END_DATE))
    try:
        lw.train(train_rows, "is_canceled", time="booked", drop="reservation_status_date")
    except lw.LatewoodError as error:
        print(f"Without known_at: {error}\n")
    with tempfile.TemporaryDirectory() as state_directory, warnings.catch_warnings(action="ignore"):
        os.environ["LATEWOOD_HOME"] = state_directory
        run = lw.train(train_rows, "is_canceled", time="booked", known_at="reservation_status_date")
        print(run, run.test(), sep="\n\n")
        loss = log_loss(test_rows["is_canceled"], run.model.predict(test_rows)["p_1"])
        print(f"Log loss on March's bookings: {loss:.3f}")


if __name__ == "__main__":
    main()
