"""Drop sentinel targets and read label arrival times: the times at which labels became known.

These rules work row by row, so they apply alike to a table in memory and to each shard of a large one.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.sentinels import detect_target_sentinels
from latewood.io.dataframe import DATETIME_DTYPE


def drop_sentinel_targets(dataset: Dataset, plan: Plan) -> tuple[Dataset, list[Finding]]:
    """Drop the rows of `dataset` whose numeric target is a sentinel for a missing value, such as -999.

    Returns:
        The remaining rows, and a warning for each sentinel. No row is dropped if the target is in `plan.keep`, or if
        `plan.task` is classification.
    """
    labels = dataset.frame[plan.target]
    if not labels.dtype.is_numeric() or plan.task == "classification" or plan.target in plan.keep:
        return dataset, []
    # A sharded table's sentinels were counted over all its rows when it was written.
    sentinel_counts = dataset.partitions.sentinel_counts
    if sentinel_counts is None:
        sentinel_counts = tuple(
            (sentinel, dataset.sampling_factor * int(labels.eq(sentinel).sum()))
            for sentinel in detect_target_sentinels(labels.to_numpy())
        )
    findings = []
    for sentinel, row_count in sentinel_counts:
        is_valid = dataset.frame[plan.target].to_numpy() != sentinel
        if is_valid.all():
            continue
        message = (
            f'{sentinel:g} in "{plan.target}" is a sentinel value, far from every other value, so its '
            f"{row_count:,} rows are left out. If it is real, pass {format_argument('keep', plan.target)}."
        )
        findings.append(Finding("placeholder", "warning", message, (plan.target,)))
        dataset = dataset[np.flatnonzero(is_valid)]
    return dataset, findings


def assign_label_arrival_times(dataset: Dataset, plan: Plan) -> Dataset:
    """Return `dataset` with `label_arrival_times` read from the column `plan.known_at`.

    A missing date means that no event occurred, which was known `plan.gap_days` after the row's time.
    """
    arrival_times = dataset.times + plan.gap_days * SECONDS_PER_DAY
    recorded_times = extract_utc_timestamps(dataset, str(plan.known_at))
    if recorded_times is not None:
        arrival_times = np.where(np.isnan(recorded_times), arrival_times, recorded_times)
    return replace(dataset, label_arrival_times=arrival_times, label_arrival_column=plan.known_at)


def extract_utc_timestamps(dataset: Dataset, column_name: str) -> np.ndarray | None:
    """Return the dates in `column_name` as epoch seconds comparable with `dataset.times`.

    Returns:
        Shape (row_count,), with NaN for a missing or unparseable date. None if the column does not hold dates.
    """
    column = dataset.frame[column_name]
    if column.dtype == pl.String and dataset.schema.formats[column_name].logical_type == "date":
        column = column.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    if column.dtype != DATETIME_DTYPE:
        return None
    local_seconds = column.to_physical().cast(pl.Float64).to_numpy() / 1e6
    utc_offsets = dataset.local_times - dataset.times
    return local_seconds - utc_offsets
