"""Label maturity: exclusion of the rows that are too recent for their labels to be final.

Among recent rows, only the outcomes that arrive soonest have been observed, so a model would learn too many of those.
Every fit therefore passes its rows through `filter_immature_labels`. The delay comes from the `known_at` column, which
says when each label arrived, or else from `gap_days`, the gap that separates training rows from later ones.
The extraction time is when the table was exported, and a label that is dated after it is postdated.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.labels import assign_label_arrival_times, drop_sentinel_targets, extract_utc_timestamps
from latewood.data.postdated_times import find_last_row_time, infer_extraction_time
from latewood.data.target_column import get_requested_task
from latewood.targets.censoring import Censoring, detect_censoring, has_outcome_shift
from latewood.targets.label_delay import compute_outcome_indices, estimate_label_delay
from latewood.targets.registry import TARGET_TYPES

_MIN_DETECTION_ROW_COUNT = 200  # A smaller table is not tested for censoring.
_MIN_MATURE_ROW_COUNT = 30
_MAX_PRINTABLE_TIME = 253_402_214_400  # 9999-12-31, in seconds since the epoch.


class MaturityResult(NamedTuple):
    """The result of `filter_immature_labels`.

    Attributes:
        dataset: The rows that a model can learn from.
        plan: The plan, whose `gap_days` covers the label delay.
        findings: Reports of the excluded rows.
    """

    dataset: Dataset
    plan: Plan
    findings: list[Finding]


def filter_immature_labels(dataset: Dataset, plan: Plan) -> MaturityResult:
    """Exclude the rows of `dataset` whose target is a sentinel value or is not final yet.

    Recent rows are kept if the target type of the requested task supports censoring.

    Raises:
        LatewoodError: If the latest labels look censored and `plan` does not account for that, or if too few rows
            are left.
    """
    dataset, findings = drop_sentinel_targets(dataset, plan)
    task = get_requested_task(plan)
    if task and TARGET_TYPES[task].supports_censoring:
        return MaturityResult(assign_label_arrival_times(dataset, plan) if plan.known_at else dataset, plan, findings)
    if plan.known_at:
        result = _filter_by_arrival_times(dataset, plan)
        return MaturityResult(result.dataset, result.plan, findings + result.findings)
    if not dataset.is_temporal or len(dataset) < _MIN_DETECTION_ROW_COUNT or plan.target in plan.keep:
        return MaturityResult(dataset, plan, findings)
    _check_undeclared_arrival_columns(dataset, plan)
    censoring = detect_censoring(dataset, plan.target)
    if censoring:
        _check_gap_covers_censoring(dataset, plan, censoring)
        dataset, finding = _drop_recent_rows(dataset, dataset.times[-1], plan.gap_days)
        findings.append(finding)
    return MaturityResult(dataset, plan, findings)


def _filter_by_arrival_times(dataset: Dataset, plan: Plan) -> MaturityResult:
    """Estimate the label delay from the column `plan.known_at`, and exclude the rows that are more recent than that."""
    arrival_times = extract_utc_timestamps(dataset, str(plan.known_at))
    if arrival_times is None or not dataset.has_calendar or np.isnan(arrival_times).all():
        raise LatewoodError(
            f'{format_argument("known_at")} needs dated rows, and dates in "{plan.known_at}".',
            f"Name the column that says when each label arrived, and the row's own {format_argument('time')}.",
        )
    extraction_time = infer_extraction_time(dataset.times, arrival_times)
    arrived_indices = np.flatnonzero(arrival_times <= extraction_time)
    delay_seconds = estimate_label_delay(dataset[arrived_indices], arrival_times[arrived_indices], plan.target)
    gap_days = max(plan.gap_days, math.ceil(delay_seconds / SECONDS_PER_DAY))
    plan = replace(plan, gap_days=float(gap_days))
    dataset = assign_label_arrival_times(dataset, plan)
    mature_dataset, finding = _drop_recent_rows(dataset, extraction_time, gap_days)
    findings = [finding, *_describe_postdated_labels(dataset, arrival_times, extraction_time, str(plan.known_at))]
    immature_rows = None if dataset.is_sample else dataset[len(mature_dataset) :]
    return MaturityResult(replace(mature_dataset, immature_rows=immature_rows), plan, findings)


def _describe_postdated_labels(
    dataset: Dataset, arrival_times: np.ndarray, extraction_time: float, column_name: str
) -> list[Finding]:
    postdated_times = arrival_times[arrival_times > extraction_time]
    if not len(postdated_times):
        return []
    distinct_times = np.unique(postdated_times.clip(max=_MAX_PRINTABLE_TIME))
    examples = format_quoted_names(map(dataset.format_time, distinct_times), max_count=3)
    message = (
        f"The labels end on {dataset.format_time(extraction_time)}, but "
        f'{dataset.format_row_count(len(postdated_times))} of the dates in "{column_name}" are far later ({examples}). '
        "Those do not count toward how long labels take. Correct any that is mistyped."
    )
    return [Finding("labels-not-in", "warning", message, (column_name,))]


def _drop_recent_rows(dataset: Dataset, end_time: float, gap_days: float) -> tuple[Dataset, Finding]:
    """Return the rows that are at least `gap_days` old at `end_time` (in seconds), and a finding."""
    cutoff_time = end_time - gap_days * SECONDS_PER_DAY
    mature_dataset = dataset[: int(np.searchsorted(dataset.times, cutoff_time, "right"))]
    delay = f"{gap_days:,.0f} {dataset.duration_unit}"
    if len(mature_dataset) < _MIN_MATURE_ROW_COUNT:
        raise LatewoodError(
            f"labels take {delay} to arrive, and only {len(mature_dataset):,} rows are that old.",
            "Give it older rows, or predict something that is known sooner.",
        )
    message = f"Labels take up to {delay} to arrive, so the sets are separated by that gap."
    immature_count = len(dataset) - len(mature_dataset)
    if immature_count:
        message += (
            f" The {dataset.format_row_count(immature_count)} labeled rows after "
            f"{dataset.format_time(mature_dataset.times[-1])} are left out."
        )
    return replace(mature_dataset, unlabeled_times=None), Finding("labels-not-in", "note", message)


def _check_gap_covers_censoring(dataset: Dataset, plan: Plan, censoring: Censoring) -> None:
    censored_days = _count_days_to_end(dataset, censoring.start_index)
    if plan.gap_days >= censored_days:
        return
    suggested_days = _count_days_to_end(dataset, censoring.onset_index)
    gap_argument = format_argument("gap", f"{suggested_days}d" if dataset.has_calendar else suggested_days)
    raise LatewoodError(
        f"{censoring.description} in the last {censored_days:,} {dataset.duration_unit}, as if those labels had "
        "not arrived yet. [labels-not-in]",
        f"Pass {gap_argument} to leave out the rows since that began, or {format_argument('known_at')} with the column "
        f"that says when each label arrived. If the labels are right, pass {format_argument('keep', plan.target)}.",
    )


def _count_days_to_end(dataset: Dataset, row_index: int) -> int:
    return max(1, math.ceil((dataset.times[-1] - dataset.times[row_index]) / SECONDS_PER_DAY))


def _check_undeclared_arrival_columns(dataset: Dataset, plan: Plan) -> None:
    """Raise if a date column shows that the rows whose outcome is still open were omitted from the table."""
    if not dataset.has_calendar:
        return
    for column_name in dataset.schema.formats:
        if column_name in plan.time or column_name in plan.keep:
            continue
        delay_seconds = _find_truncated_delay(dataset, column_name, plan)
        if delay_seconds is not None:
            raise LatewoodError(
                f'"{column_name}" comes up to {delay_seconds / SECONDS_PER_DAY:,.0f} days after each row, and stops '
                "where the table ends. So the newest rows hold only the outcomes that settle soonest. [labels-not-in]",
                f"If that is when each label arrived, pass {format_argument('known_at', column_name)}. "
                f"If the labels are right, pass {format_argument('keep', plan.target)}.",
            )


def _find_truncated_delay(dataset: Dataset, column_name: str, plan: Plan) -> float | None:
    """Return the label delay in seconds if a column looks like right-truncated arrival times, and otherwise None.

    Such a column has dates that follow each row's time but stop where the table ends. It matters only if the delay
    exceeds `plan.gap_days`, and the slow rows have other outcomes than the fast ones.
    """
    arrival_times = extract_utc_timestamps(dataset, column_name)
    if arrival_times is None:
        return None
    following_fraction = np.mean(arrival_times >= dataset.times - SECONDS_PER_DAY)
    if following_fraction < 0.98:
        return None
    extraction_time = infer_extraction_time(dataset.times, arrival_times)
    # A date that is missing, postdated or before its row's time counts as no delay.
    arrival_times = np.fmax(np.where(arrival_times > extraction_time, np.nan, arrival_times), dataset.times)
    delay_seconds = estimate_label_delay(dataset, arrival_times, plan.target)
    ends_with_table = extraction_time - find_last_row_time(dataset.times) < 0.1 * delay_seconds
    has_immature_rows = np.mean(dataset.times > extraction_time - delay_seconds) > 0.05
    if not (ends_with_table and has_immature_rows and delay_seconds > plan.gap_days * SECONDS_PER_DAY):
        return None
    is_slow = arrival_times - dataset.times > delay_seconds / 2
    outcomes = compute_outcome_indices(dataset.frame[plan.target])
    return delay_seconds if has_outcome_shift(outcomes[is_slow], outcomes[~is_slow], min_difference=0.1) else None
