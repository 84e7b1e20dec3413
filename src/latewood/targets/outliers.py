"""Winsorizing of the few values that are far larger than all others, such as those with a misplaced decimal point.

One such value would dominate every mean and squared error. Its row is kept, and scores use the original value.
A *series* is the rows of one entity, such as a shop, in a panel: a set of time series with a common frequency.
A *spike* is a value within a factor of `_MIN_MAGNITUDE_RATIO` of its group's largest. A group with only a few spikes
may have outliers.
"""

import math
from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_YEAR
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.timeseries.panel import find_panel
from latewood.targets.negative_values import clip_negative_targets

_MIN_MAGNITUDE_RATIO = 5.0  # Of an outlier's magnitude to the largest other one.
# The same ratio, for several outliers. A smaller spike that recurs is more likely a promotion than an error.
_MIN_EXTREME_RATIO = 20.0
_TAIL_SIZE = 10  # How many other non-zero values it takes to judge the scale and the tail.
_MAX_OUTLIER_COUNT = 5  # In one group.
_MAX_OUTLIER_FRACTION = 0.02  # Of a group's non-zero values.
_MAX_SERIES_FRACTION = 0.01  # Of the series. If more have a spike, spikes are a property of the data.
_MIN_ALLOWED_COUNT = 2  # The floor of the limits that those two fractions give.
_ANNUAL_TOLERANCE_SECONDS = 16 * SECONDS_PER_DAY
_SPACING_TOLERANCE = 0.15  # Of the mean time between spikes.


def winsorize_outliers(
    values: np.ndarray,
    group_indices: np.ndarray | None = None,
    times: np.ndarray | None = None,
    max_count: int = _MAX_OUTLIER_COUNT,
) -> np.ndarray:
    """Clip each group's outliers, as `_count_outliers` defines them, to the range of the group's other values.

    Args:
        values: Floats of shape (row_count,). NaN is ignored.
        group_indices: Non-negative integers of the same shape. By default, all values are one group.
        times: The rows' times in seconds. If given, spikes that recur on a schedule are not outliers.
        max_count: The maximum number of outliers in a group.

    Returns:
        `values` itself if there is no outlier, and otherwise a copy.
    """
    groups = np.zeros(len(values), np.intp) if group_indices is None else group_indices
    magnitudes = np.fmax(np.abs(values), 0)
    spike_counts = _count_spikes(magnitudes, groups)
    is_candidate = (spike_counts > 0) & (spike_counts <= max_count)
    if not is_candidate.any():
        return values
    row_indices = np.flatnonzero(is_candidate[groups] & ~np.isnan(values))
    row_indices = row_indices[np.lexsort((-magnitudes[row_indices], groups[row_indices]))]  # Largest first in a group.
    group_starts = np.flatnonzero(np.diff(groups[row_indices])) + 1
    winsorized = values
    for group_rows in np.split(row_indices, group_starts):
        outlier_rows, other_rows = np.split(group_rows, [_count_outliers(magnitudes[group_rows], max_count)])
        if len(outlier_rows) and (times is None or not _is_periodic(times[outlier_rows])):
            if winsorized is values:
                winsorized = values.copy()
            winsorized[outlier_rows] = values[outlier_rows].clip(values[other_rows].min(), values[other_rows].max())
    return winsorized


def _count_spikes(magnitudes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Count each group's values within `_MIN_MAGNITUDE_RATIO` of its largest. 0 if too few values are non-zero."""
    group_maxima = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(group_maxima, groups, magnitudes)
    spike_counts = np.bincount(groups, magnitudes * _MIN_MAGNITUDE_RATIO >= group_maxima[groups], len(group_maxima))
    nonzero_counts = np.bincount(groups, magnitudes > 0, len(group_maxima))
    return spike_counts * (nonzero_counts > _TAIL_SIZE)


def _count_outliers(magnitudes: np.ndarray, max_count: int) -> int:
    """Return how many of the descending `magnitudes` lie above a gap that the tail below it does not explain.

    In a Pareto tail, the largest value is rarely further above the next than the square of the ratio that the next
    `_TAIL_SIZE` values span. So a heavy tail needs a gap wider than `_MIN_MAGNITUDE_RATIO`.
    """
    nonzero_count = int(np.count_nonzero(magnitudes))
    allowed_count = max(_MIN_ALLOWED_COUNT, math.ceil(_MAX_OUTLIER_FRACTION * nonzero_count))
    for count in range(min(max_count, allowed_count, nonzero_count - _TAIL_SIZE), 0, -1):
        largest_other = magnitudes[count]
        tail_ratio = largest_other / magnitudes[count + _TAIL_SIZE - 1]
        has_gap = magnitudes[count - 1] / largest_other > max(_MIN_MAGNITUDE_RATIO, tail_ratio**2)
        if has_gap and (count == 1 or magnitudes[0] > _MIN_EXTREME_RATIO * largest_other):
            return count
    return 0


def _is_periodic(times: np.ndarray) -> bool:
    """Return whether two of `times` are a year apart, or three or more are evenly spaced."""
    if (np.abs(times[:, None] - times - SECONDS_PER_MEAN_YEAR) <= _ANNUAL_TOLERANCE_SECONDS).any():
        return True
    spacings = np.diff(np.sort(times))
    return len(spacings) > 1 and bool(np.ptp(spacings) < _SPACING_TOLERANCE * spacings.mean())


def winsorize_target_values(
    targets: np.ndarray, series_keys: np.ndarray | None, times: np.ndarray | None = None
) -> np.ndarray:
    """Return `targets` with both the global outliers and the outliers within each series winsorized.

    Args:
        targets: Floats of shape (row_count,).
        series_keys: A hash of each row's series, or None if the rows have no series.
        times: The rows' times in seconds, or None if they have none.
    """
    if series_keys is None:
        return winsorize_outliers(targets, times=times)
    # Only one global outlier is allowed, since several large values may be a large new series.
    globally_winsorized = winsorize_outliers(targets, max_count=1)
    distinct_keys, series_indices = np.unique(series_keys, return_inverse=True)
    series_winsorized = winsorize_outliers(targets, series_indices, times)
    is_outlier = series_winsorized != targets
    has_spike = _count_spikes(np.fmax(np.abs(globally_winsorized), 0), series_indices) == 1
    has_spike[series_indices[is_outlier & (globally_winsorized == targets)]] = True
    # Spikes in many series, such as promotions or bulk orders, are a property of the data. Then only global outliers
    # are winsorized, and a few extreme values that do not coincide in time.
    if has_spike.sum() > max(_MIN_ALLOWED_COUNT, _MAX_SERIES_FRACTION * len(distinct_keys)):
        is_extreme = is_outlier & (np.abs(targets) > _MIN_EXTREME_RATIO * np.abs(series_winsorized))
        extreme_count = is_extreme.sum()
        is_common_event = times is not None and 2 * len(np.unique(times[is_extreme])) <= extreme_count
        are_extremes_errors = extreme_count <= _MAX_OUTLIER_COUNT and not is_common_event
        is_outlier &= (globally_winsorized != targets) | (is_extreme & are_extremes_errors)
    # A value that is both kinds of outlier is clipped to the range of its series, which is the narrower one.
    return np.where(is_outlier, series_winsorized, globally_winsorized)


def is_target_winsorized(plan: Plan) -> bool:
    """Return whether the target's outliers are winsorized: in regression, unless `plan.keep` names the target."""
    return plan.task == "regression" and plan.target not in plan.keep


def get_series_columns(plan: Plan) -> tuple[str, ...]:
    """Return the columns that identify a series in the seasonal features of `plan`, if it has those."""
    return next(iter(plan.features.get("series", ())), ())


def _find_series_columns(dataset: Dataset, plan: Plan) -> tuple[str, ...]:
    series_columns = get_series_columns(plan)
    if series_columns:
        return series_columns
    # Outside a panel, an entity has few rows, and one large order or pay rise among them is normal.
    return plan.entity if plan.entity and find_panel(dataset, plan) else ()


def winsorize_target(dataset: Dataset, plan: Plan, reference_dataset: Dataset | None = None) -> Dataset:
    """Return `dataset` with the target values that a model should learn from: itself, if none changes.

    Args:
        dataset: Labeled rows.
        plan: Supplies `target`, `task`, `keep` and the columns that identify a series.
        reference_dataset: Other labeled rows that the values are compared with.
    """
    if not is_target_winsorized(plan) and not plan.log_target:
        return dataset
    parts = [dataset] if reference_dataset is None else [dataset, reference_dataset]
    series_columns = [name for name in _find_series_columns(parts[-1], plan) if name in dataset.frame.columns]
    columns = [plan.target, *series_columns]
    frame = pl.concat([pl.DataFrame([part.frame[name] for name in columns]) for part in parts], how="vertical_relaxed")
    targets = frame[plan.target].cast(pl.Float64, strict=False).to_numpy()
    series_keys = frame.drop(plan.target).hash_rows().to_numpy() if series_columns else None
    times = np.concatenate([part.times for part in parts]) if dataset.is_temporal else None
    winsorized = winsorize_target_values(targets, series_keys, times) if is_target_winsorized(plan) else targets
    winsorized = clip_negative_targets(winsorized, plan)[: len(dataset)]
    if np.array_equal(winsorized, targets[: len(dataset)], equal_nan=True):
        return dataset
    return replace(dataset, frame=dataset.frame.with_columns(pl.Series(plan.target, winsorized)))


def describe_target_outliers(dataset: Dataset, winsorized: Dataset, plan: Plan) -> list[Finding]:
    """Return warnings that name the target values that were clipped, if there are any.

    Args:
        dataset: The original rows.
        winsorized: The result of `winsorize_target` for `dataset`.
        plan: Supplies `target` and `log_target`.
    """
    if winsorized.frame is dataset.frame:
        return []
    original_values = dataset.frame[plan.target].cast(pl.Float64).to_numpy()
    clipped_values = winsorized.frame[plan.target].cast(pl.Float64).to_numpy()
    is_changed = original_values != clipped_values
    is_negative = is_changed & (original_values < 0) & plan.log_target
    outlier_indices = np.flatnonzero(is_changed & ~is_negative)
    messages = []
    if is_negative.any():
        messages.append(
            f'"{plan.target}" is negative in {is_negative.sum():,} rows (down to {original_values.min():g}). '
            f"The model has a log target, so those are learned as {clipped_values[is_negative].min():g}. "
            "Scores use them as given."
        )
    if len(outlier_indices):
        messages.append(_format_outlier_message(dataset, plan.target, original_values, clipped_values, outlier_indices))
    return [Finding("outlier", "warning", message, (plan.target,)) for message in messages]


def _format_outlier_message(
    dataset: Dataset,
    target_name: str,
    original_values: np.ndarray,
    clipped_values: np.ndarray,
    outlier_indices: np.ndarray,
) -> str:
    """Describe the outlier of the largest magnitude, and count the others."""
    index = outlier_indices[np.argmax(np.abs(original_values[outlier_indices]))]
    other_count = len(outlier_indices) - 1
    is_global_outlier = np.abs(clipped_values).max() * _MIN_MAGNITUDE_RATIO < abs(original_values[index])
    location = f" at {dataset.format_time(dataset.times[index])}" if dataset.is_temporal else ""
    reference = "ordinary value" if other_count else "other value"
    scope = "" if is_global_outlier else " of its series"
    count_sentence = f" Other such values: {other_count:,}." if other_count else ""
    return (
        f'{original_values[index]:g} in "{target_name}"{location} is over {_MIN_MAGNITUDE_RATIO:g} times as large as '
        f"every {reference}{scope}, so it is learned as {clipped_values[index]:g}.{count_sentence} "
        f"Scores use it as given. To learn it as given, pass {format_argument('keep', target_name)}."
    )
