"""Absent periods: those in which a series of a panel (one row for each series and period) has no row.

A sales export often omits the days with no sale, and a model that never sees those zeros overpredicts. `Plan.absent`
says whether an absent period means "zero" or "missing". This module adds the rows for "zero", and raises an error if
the option is unset although the target suggests that zeros were omitted.

A `Plan` is a model's configuration. Its *entity* is the set of columns that identifies a series.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset, concat_datasets
from latewood.data.target_column import get_requested_task
from latewood.data.time_index import TimeSpec
from latewood.data.timeseries.date_functions import DateFunction, infer_date_functions
from latewood.data.timeseries.panel import (
    MIN_SPARSE_REGULARITY,
    Panel,
    PanelProblem,
    describe_panel,
    drop_postdated_rows,
    hash_series,
    inspect_panel,
)
from latewood.data.timeseries.schedule import Schedule, build_time_columns, find_last_period

_MAX_ZERO_ROWS = 20_000_000  # Bounds the memory of the added rows.
_MIN_COUNT_ABSENT_FRACTION = 0.05  # Of all periods. Fewer omitted zeros hardly bias a model of counts.
_MIN_AMOUNT_ABSENT_FRACTION = 0.25  # Amounts are weaker evidence of omitted zeros than small counts are.
_MAX_CANCELED_FRACTION = 0.02  # Of the rows. An order and its refund in one period sum to 0.
_MIN_POSITIVE_FRACTION = 0.8  # Of the rows. The rest may be refunds.
_MIN_AMOUNT_SKEW_RATIO = 2.0  # The 0.9 quantile of the amounts, in units of each series' median.
_MAX_SMALL_COUNT = 3  # A process that often gives counts this small also gives zeros.
_MIN_SMALL_COUNT_FRACTION = 0.05  # Of the rows, for small counts to be frequent.
_MAX_ANOMALY_FRACTION = 0.005  # So few zeros, non-integers or typos do not change how a column is interpreted.
_CHANGES_PER_TYPO = 2  # A constant column changes to the mistyped value and back.
_MIN_SHARED_PERIOD_FRACTION = 0.98  # Of the periods, in which all series must agree for a column to be shared.
_MAX_NULL_KEYS_PER_PERIOD = 0.05  # Rarer null keys are data errors, not a series.


class AbsentPeriodsResult(NamedTuple):
    """The result of `resolve_absent_periods`.

    Attributes:
        dataset: The rows, with any zeros added and any postdated rows dropped.
        plan: If zeros were added, it has the entity of their series and the regression task.
        findings: Notes and warnings on the panel and its absent periods.
    """

    dataset: Dataset
    plan: Plan
    findings: list[Finding]


def resolve_absent_periods(dataset: Dataset, plan: Plan) -> AbsentPeriodsResult:
    """Apply `plan.absent` to `dataset`, and report the panel that it forms.

    Raises:
        LatewoodError: If `plan.absent` does not apply, or is unset though absent periods may be zeros.
    """
    panel = inspect_panel(dataset, plan)
    if plan.absent:
        _check_absent_applies(dataset, plan, panel)
    findings: list[Finding] = []
    if isinstance(panel, Panel):
        if plan.absent == "zero":
            plan = replace(plan, entity=panel.entity_columns, task="regression")
        dataset, findings = drop_postdated_rows(dataset, panel)
    findings += describe_panel(dataset, plan, panel)
    if isinstance(panel, Panel) and plan.absent == "zero":
        zero_rows = build_zero_rows(dataset, plan, panel.schedule)
        message = f'Added {len(zero_rows):,} rows with "{plan.target}" = 0, for periods in which a series has none.'
        filled_dataset = replace(concat_datasets([dataset, zero_rows]), zero_fill_entity=plan.entity)
        return AbsentPeriodsResult(filled_dataset, plan, [*findings, Finding("absent-periods", "note", message)])
    return AbsentPeriodsResult(dataset, plan, findings + _check_absent_periods(dataset, plan, panel))


def _check_absent_periods(dataset: Dataset, plan: Plan, panel: Panel | PanelProblem) -> list[Finding]:
    """Return a note on the periods that are read as missing, or raise an error if they may be omitted zeros."""
    may_omit_zeros = plan.absent is None and bool(plan.time) and _has_small_positive_counts(dataset, plan)
    if may_omit_zeros and isinstance(panel, PanelProblem):
        panel = inspect_panel(dataset, plan, min_regularity=MIN_SPARSE_REGULARITY)
    if isinstance(panel, PanelProblem):
        return []
    # A sample that was not drawn by series has gaps that the table lacks.
    if dataset.is_sample and dataset.partitions.entity_column not in panel.entity_columns:
        return []
    absent_count = _count_absent_periods(dataset, panel)
    absent_fraction = absent_count / (absent_count + len(dataset))
    summary = f"{dataset.format_row_count(absent_count)} periods of a series ({absent_fraction:.1%}) have no row"
    may_omit_amounts = (
        plan.absent is None
        and absent_fraction >= _MIN_AMOUNT_ABSENT_FRACTION
        and _has_skewed_amounts(dataset, plan, panel)
    )
    if may_omit_amounts or (may_omit_zeros and absent_fraction >= _MIN_COUNT_ABSENT_FRACTION):
        values = "small counts but no zeros" if may_omit_zeros else "widely varying amounts but hardly any zeros"
        raise LatewoodError(
            f'{summary}, and "{plan.target}" has {values}, so the rows with 0 may have been omitted.',
            f"Pass {format_argument('absent', 'zero')} if such a period had none, "
            f"or {format_argument('absent', 'missing')} if its value is unknown.",
        )
    if absent_count and dataset.frame[plan.target].dtype.is_numeric():
        hint = "" if plan.absent else f" If they are zeros, pass {format_argument('absent', 'zero')}."
        return [Finding("absent-periods", "note", f"{summary}. They are read as missing values.{hint}")]
    return []


def inherit_absent_setting(plan: Plan, split_plan: Plan) -> Plan:
    """Return `plan` with the `absent` of `split_plan`, under which the rows were split and any zeros added.

    Raises:
        LatewoodError: If `plan.absent` asks for other rows than the split has.
    """
    has_zeros = split_plan.absent == "zero"
    if plan.absent and (plan.absent == "zero") != has_zeros:
        raise LatewoodError(
            f"{format_argument('absent', plan.absent)} decides which rows there are, and these were split without it.",
            f"Pass {format_argument('absent', plan.absent)} to split.",
        )
    entity = split_plan.entity if has_zeros else plan.entity
    return replace(plan, absent=plan.absent or split_plan.absent, entity=entity)


def inherit_zero_fill(plan: Plan, dataset: Dataset) -> Plan:
    """Return `plan` with the `absent` setting under which `dataset`, one set of a split, was built.

    That setting is "zero" if `dataset.zero_fill_entity` is set. See `inherit_absent_setting` for the error.
    """
    if dataset.zero_fill_entity is None:
        return inherit_absent_setting(plan, replace(plan, absent=None))
    return inherit_absent_setting(plan, replace(plan, absent="zero", entity=dataset.zero_fill_entity))


def add_zero_rows_after(previous_rows: Dataset, new_rows: Dataset, plan: Plan) -> Dataset:
    """Return `new_rows` with a row of 0 for each absent period, if `plan.absent` is "zero".

    Args:
        previous_rows: They give the schedule. A series that occurs only here gets zeros too.
        new_rows: The rows to fill, such as a separate test set.
        plan: Supplies `absent`, `entity` and `target`.
    """
    if plan.absent != "zero":
        return new_rows
    panel = inspect_panel(previous_rows, plan)
    if not isinstance(panel, Panel):
        return new_rows
    start_time = new_rows.times[0]
    combined = concat_datasets([previous_rows.select_labeled_before_time(start_time, 0), new_rows])
    zero_rows = build_zero_rows(replace(combined, excluded_frame=new_rows.excluded_frame), plan, panel.schedule)
    filled_dataset = concat_datasets([new_rows, zero_rows[np.flatnonzero(zero_rows.times >= start_time)]])
    return replace(filled_dataset, zero_fill_entity=plan.entity)


def build_zero_rows(
    dataset: Dataset,
    plan: Plan,
    schedule: Schedule,
    period_range: tuple[int, int] | None = None,
    date_functions: Mapping[str, DateFunction] | None = None,
) -> Dataset:
    """Return a row with a target of 0 for each period that a series lacks, from its first row on.

    The other columns are imputed, since nulls would leak the target. A value is computed from the date, or is the one
    that all series share in the period, or else repeats the series' previous row.

    Args:
        dataset: Rows in time order. A period with a row in its `excluded_frame` is not absent.
        plan: Supplies `entity` and `target`.
        schedule: The periods of the rows.
        period_range: The indices of the first and last periods to fill. By default, the range that most rows span.
        date_functions: The columns that follow from the date. By default, they are inferred from the rows.

    Raises:
        LatewoodError: If more than `_MAX_ZERO_ROWS` rows would be added.
    """
    time_spec = _get_time_spec(dataset)
    periods = schedule.get_period_indices(dataset.times, time_spec)
    gaps = _list_gaps(dataset, plan.entity, schedule, period_range)
    count = (gaps["stop"] - gaps["start"]).sum()
    if count > _MAX_ZERO_ROWS:
        raise LatewoodError(
            f"{format_argument('absent', 'zero')} would add {count:,} rows, and the limit is {_MAX_ZERO_ROWS:,}.",
            "Sum the rows over longer periods, or keep the latest ones.",
        )
    absent = gaps.select("row", period=pl.int_ranges("start", "stop"))
    absent = absent.explode("period").sort("period", maintain_order=True)
    absent_periods, inverse = np.unique(absent["period"].to_numpy(), return_inverse=True)
    times = schedule.get_period_times(absent_periods, time_spec)
    frame = dataset.frame[absent["row"]]
    if len(frame):
        time_columns = build_time_columns(times, time_spec)
        local_times = times + time_spec.compute_utc_offsets(time_columns)
        excluded_names = {plan.target, *plan.entity, *time_columns.columns}
        columns = [column for column in dataset.frame if column.name not in excluded_names]
        if date_functions is None:
            date_functions = infer_date_functions(columns, dataset.local_times, dataset.has_calendar)
        series = hash_series(dataset.frame, plan.entity)
        new_columns = [column.gather(inverse) for column in time_columns]
        for column in columns:
            if column.name in date_functions:
                new_columns.append(date_functions[column.name].evaluate(local_times).gather(inverse).alias(column.name))
            elif (shared := _find_shared_values(column, periods, absent_periods)) is not None:
                new_columns.append(shared.gather(inverse).fill_null(frame[column.name]))
            else:
                new_columns.append(_correct_typos(column, series).gather(absent["row"]))
        new_columns.append(pl.zeros(len(frame), eager=True).alias(plan.target))
        frame = frame.with_columns(column.cast(frame[column.name].dtype, strict=False) for column in new_columns)
    return replace(dataset, frame=frame, times=times[inverse], label_arrival_times=None)


def _get_time_spec(dataset: Dataset) -> TimeSpec:
    assert dataset.schema.time_spec is not None
    return dataset.schema.time_spec


def _list_gaps(
    dataset: Dataset, entity: tuple[str, ...], schedule: Schedule, period_range: tuple[int, int] | None = None
) -> pl.DataFrame:
    """Return one row for each run of absent periods of a series.

    The columns are `start` and the exclusive `stop` (period indices), `row` (the index of the series' latest labeled
    row before the run), and `is_trailing` (whether the series has no later row).
    """
    time_spec = _get_time_spec(dataset)
    periods = schedule.get_period_indices(dataset.times, time_spec)
    present = pl.DataFrame({"series": hash_series(dataset.frame, entity), "period": periods}).with_row_index("row")
    if dataset.excluded_frame is not None:
        times = time_spec.compute_timestamps(dataset.excluded_frame)
        excluded = dataset.excluded_frame.filter(~np.isnan(times)).cast(
            {name: dataset.frame[name].dtype for name in entity}
        )
        keys = {
            "series": hash_series(excluded, entity),
            "period": schedule.get_period_indices(times[~np.isnan(times)], time_spec),
        }
        present = pl.concat([present, pl.DataFrame(keys)], how="diagonal")
    # An accidental null in the entity's columns does not start a series.
    has_null = np.any([dataset.frame[name].is_null().to_numpy() for name in entity], axis=0)
    if np.any(has_null) and has_null.sum() < _MAX_NULL_KEYS_PER_PERIOD * len(np.unique(periods)):
        null_series = present["series"][: len(dataset)].filter(has_null)
        present = present.filter(~pl.col("series").is_in(null_series.implode()))
    # The last of the negated periods is the first period that most series have reached.
    first_period, last_period = period_range or (-find_last_period(-periods), find_last_period(periods))
    return (
        present.sort("period", maintain_order=True)
        .select(
            pl.col("row").forward_fill().over("series"),
            start=(pl.col("period") + 1).clip(lower_bound=first_period),
            stop=pl.col("period").shift(-1).over("series"),
        )
        .with_columns(is_trailing=pl.col("stop").is_null(), stop=pl.min_horizontal("stop", last_period + 1))
        .filter(pl.col("row").is_not_null(), pl.col("stop") > pl.col("start"))
    )


def _count_absent_periods(dataset: Dataset, panel: Panel) -> int:
    """Count the absent periods between the rows of each series. Those after its last row mean that it has ended."""
    gaps = _list_gaps(dataset, panel.entity_columns, panel.schedule).filter(~pl.col("is_trailing"))
    return int((gaps["stop"] - gaps["start"]).sum())


def _find_shared_values(column: pl.Series, periods: np.ndarray, absent_periods: np.ndarray) -> pl.Series | None:
    """Return the value at each of `absent_periods` if all series agree in a period, as on a holiday flag, or None."""
    value = pl.col("value")
    groups = pl.DataFrame({"period": periods, "value": column}).group_by("period")
    by_period = groups.agg(value.first(), row_count=pl.len(), is_shared=value.n_unique() == 1)
    # A rare flag is shared in most periods by chance, so only periods that have another value than the mode count.
    mode = column.mode().sort().head(1)
    has_other_value = ~pl.col("is_shared") | value.ne_missing(pl.lit(mode).first())
    informative = by_period.filter(pl.col("row_count") > 1, has_other_value)
    if informative.is_empty() or informative["is_shared"].sum() < _MIN_SHARED_PERIOD_FRACTION * len(informative):
        return None
    joined = pl.DataFrame({"period": absent_periods}).join(by_period, on="period", how="left", maintain_order="left")
    return joined["value"].alias(column.name)


def _correct_typos(column: pl.Series, series: np.ndarray) -> pl.Series:
    """Replace each value that interrupts a constant run of its `series` with the previous one, if changes are rare.

    A change on a series' last row counts as a typo too.
    """
    frame = pl.DataFrame({"series": series, "value": column})
    value = pl.col("value")
    previous = value.shift().over("series")
    change_count = frame.select((value != previous).sum()).item()
    if change_count > max(_CHANGES_PER_TYPO, _MAX_ANOMALY_FRACTION * len(column)):
        return column
    is_typo = (previous == value.shift(2).over("series")) & value.ne_missing(value.shift(-1).over("series"))
    return frame.select(pl.when(is_typo).then(previous).otherwise(value).alias(column.name)).to_series()


def _is_quantity(dataset: Dataset, plan: Plan) -> bool:
    """Return whether the target is numeric and is not declared to hold classes."""
    is_numeric = dataset.frame[plan.target].dtype.is_numeric()
    return is_numeric and get_requested_task(plan) != "classification" and not plan.positive


def _is_nonzero_quantity(dataset: Dataset, plan: Plan, max_zero_fraction: float) -> bool:
    """Return whether the target is a quantity that is 0 in at most one row or `max_zero_fraction` of the rows."""
    target = dataset.frame[plan.target]
    if not _is_quantity(dataset, plan):
        return False
    return (target == 0).sum() <= max(1, max_zero_fraction * len(target))


def _has_skewed_amounts(dataset: Dataset, plan: Plan, panel: Panel) -> bool:
    """Return whether the target is rarely 0 and is right-skewed within its series, as a sum of a few orders is."""
    if not plan.time or not _is_nonzero_quantity(dataset, plan, _MAX_CANCELED_FRACTION):
        return False
    amounts = pl.DataFrame(
        {"series": hash_series(dataset.frame, panel.entity_columns), "amount": dataset.frame[plan.target]}
    )
    amount = pl.col("amount")
    positive = amounts.filter(amount > 0)
    if positive.height < _MIN_POSITIVE_FRACTION * amounts.height:
        return False
    relative_amount = amount / amount.median().over("series")
    return positive.select(relative_amount.quantile(0.9)).item() >= _MIN_AMOUNT_SKEW_RATIO


def _has_small_positive_counts(dataset: Dataset, plan: Plan) -> bool:
    """Return whether the target looks like zero-truncated counts: integers that go down to about 1, but not to 0."""
    if not _is_nonzero_quantity(dataset, plan, _MAX_ANOMALY_FRACTION):
        return False
    values = dataset.frame[plan.target].cast(pl.Float64).to_numpy()
    max_anomaly_count = max(1, _MAX_ANOMALY_FRACTION * len(values))
    if (values % 1 != 0).sum() > max_anomaly_count:
        return False
    counts = values[(values > 0) & (values % 1 == 0)]
    if len(counts) < (1 - _MIN_SMALL_COUNT_FRACTION) * len(values):
        return False
    # Items may be sold in packs, and one pack is then a small count.
    pack_size = np.quantile(counts, _MAX_ANOMALY_FRACTION, method="lower")
    is_in_packs = (counts % pack_size != 0).sum() <= max_anomaly_count
    return bool((counts <= max(_MAX_SMALL_COUNT, pack_size * is_in_packs)).mean() >= _MIN_SMALL_COUNT_FRACTION)


def _check_absent_applies(dataset: Dataset, plan: Plan, panel: Panel | PanelProblem) -> None:
    """Raise a LatewoodError if `plan.absent` cannot be applied to `dataset`."""
    option = format_argument("absent", plan.absent)
    if isinstance(panel, PanelProblem):
        hint = (
            panel.hint
            if dataset.schema.time_spec is None or panel.is_panel_like
            else "Sum the rows by series and period."
        )
        raise LatewoodError(
            f"{option} needs one row for each series and period, but {panel.cause}.",
            f"{hint} Or leave out {format_argument('absent')}.",
        )
    if plan.absent != "zero":
        return
    if not _is_quantity(dataset, plan):
        raise LatewoodError(
            f'{option} is for quantities, and "{plan.target}" is read as classes.',
            f"Pass {format_argument('absent', 'missing')}, or add the absent rows with their class.",
        )
    extra_id_columns = set(plan.id) - {*panel.entity_columns, *plan.time}
    for name, value in {"id": extra_id_columns, "known_at": plan.known_at}.items():
        if value:
            raise LatewoodError(
                f"{option} adds rows, which have no value for {format_argument(name)}.",
                f"Leave out {format_argument(name)}, or add the rows with 0 to the table.",
            )
    if dataset.is_sample:
        raise LatewoodError(
            f"{option} cannot add rows to a table that is large enough to be sharded.",
            "Add the rows with 0 to the table, or keep the latest rows.",
        )
