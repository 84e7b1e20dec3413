"""Read the real tables that the benchmarks use.

A task is an entry of tasks.toml in the data directory. It has a CSV `file`, a `target`, a `metric`, the `time` columns
and their `time_format`, and optionally columns to `drop` and related tables (`side`).
"""

import tomllib
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

TIME_COLUMN = "benchmark time"
TRAIN_FRACTION = 0.85  # The remaining, latest rows are the test set.


class TimeSplit(NamedTuple):
    """A task's training rows, the test rows that follow them, and the keyword arguments for `latewood.train`."""

    train_rows: pl.DataFrame
    test_rows: pl.DataFrame
    train_options: dict[str, Any]


def load_tasks(data_directory: Path) -> dict[str, dict]:
    """Return the tasks by name."""
    return tomllib.loads((data_directory / "tasks.toml").read_text())


def list_held_out_tasks(data_directory: Path) -> list[str]:
    """Return the name of every third task. No default setting is tuned on these."""
    return list(load_tasks(data_directory))[2::3]


def read_task_table(data_directory: Path, task: dict) -> tuple[pl.DataFrame, pl.Series | None]:
    """Return the rows that have a target, in time order, and their times (None if the task has no time column)."""
    table = pl.read_csv(
        data_directory / task["file"],
        separator=task.get("separator", ","),
        infer_schema_length=None,
        null_values=["NA", "NULL"],
    )
    table = table.drop_nulls(task["target"])
    if not task["time"]:
        return table, None
    texts = table.select(pl.concat_str(task["time"], separator=" ")).to_series()
    # Polars cannot parse a format without a day.
    times = texts.replace_strict({text: datetime.strptime(text, task["time_format"]) for text in texts.unique()})
    order = np.argsort(times.to_numpy(), kind="stable")
    return table[order], times[order]


def split_by_time(data_directory: Path, task: dict, max_row_count: int) -> TimeSplit:
    """Split the latest `max_row_count` rows between two distinct times. `TIME_COLUMN` replaces the time columns."""
    table, times = read_task_table(data_directory, task)
    table = table.drop(*task["time"], *task.get("drop", [])).with_columns(times.alias(TIME_COLUMN)).tail(max_row_count)
    sorted_times = table[TIME_COLUMN].to_numpy()
    test_start = int(np.searchsorted(sorted_times, sorted_times[int(TRAIN_FRACTION * table.height)]))
    train_options = {"target": task["target"], "time": TIME_COLUMN, "metric": task["metric"], "test": 0}
    return TimeSplit(table[:test_start], table[test_start:], train_options)
