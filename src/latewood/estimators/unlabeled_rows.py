"""Reading `X`, which has no target, as a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.data.dataset import Dataset
from latewood.data.options import split_options
from latewood.data.schema import Schema
from latewood.data.time_inference import fit_time_spec
from latewood.io.column_names import resolve_column_name
from latewood.io.read import read_table


def read_unlabeled_rows(
    source: Any, time: str | Sequence[str] | None, date_format: str | None, **overrides: Any
) -> tuple[Dataset, Plan]:
    """Read a table that has no target, without sorting or dropping rows.

    Args:
        source: A path, a frame or a dict of columns.
        time: The time column or columns. If None, consecutive rows are treated as one day apart.
        date_format: The format of dates that are text, or None to infer it.
        **overrides: Fields of `Plan`, the model configuration, that list columns or are keyed by column.

    Returns:
        The dataset, in which a missing time is NaN, and a plan with `time` and `overrides`.
    """
    read_options, overrides = split_options({"time": time, "date_format": date_format, **overrides})
    table = read_table(source, read_options)
    columns = table.frame.columns
    # The target's name is empty, and `but` returns a copy with the given fields replaced.
    plan = Plan("").but(**{name: _resolve_column_names(value, columns) for name, value in overrides.items()})
    table.check_unambiguous(name for name in columns if name not in plan.drop)
    table, time_spec = fit_time_spec(table, plan, read_options)
    times = time_spec.compute_timestamps(table.frame) if time_spec else np.arange(table.frame.height) * SECONDS_PER_DAY
    return Dataset(table.frame, times, time_spec is not None, Schema(table.formats, time_spec)), plan


def _resolve_column_names(setting: Any, columns: list[str]) -> Any:
    """Replace the keys of a dict, or the items of a sequence, with the matching names in `columns`."""
    if isinstance(setting, dict):
        return {resolve_column_name(name, columns): value for name, value in setting.items()}
    return [resolve_column_name(name, columns) for name in setting]
