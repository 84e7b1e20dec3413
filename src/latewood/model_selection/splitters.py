"""Splits a dataset into cross-validation folds: rolling-origin folds, or grouped k-fold for few rows with no time.

A dataset is sorted by `times`. If the rows have no time, that is a random sort key which the rows of a group share.
A split never separates rows with equal `times`, unless it is the "random rows" strategy or there is no other way to
get two sets. The *horizon* is how far ahead the model must predict, and the *gap* is how long a label takes to become
known.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_52_WEEKS, SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.dataset import Dataset
from latewood.data.sizes import SizeSpec, resolve_row_range
from latewood.data.timeseries.panel import find_panel
from latewood.data.timeseries.schedule import Schedule

K_FOLD_ROW_LIMIT = 2000  # With no time, fewer rows than this are validated by k-fold.
MIN_TRAINING_ROWS = 10
VALIDATION_FRACTION = 0.15 / 0.85  # Of the rows outside the test set, so that it is 15% of the whole table.
MIN_VALIDATION_ROWS = 100
DEFAULT_CV_STRATEGY = "last period"

_K_FOLD_COUNT = 5
_REPEATED_K_FOLD_ROW_LIMIT = 400  # With fewer rows, k-fold is repeated once on a new shuffle.
_MIN_EXTRA_FOLD_TRAINING_ROWS = 50  # For any fold but the latest.


@dataclass(frozen=True, eq=False)
class Fold:
    """A training set and a validation set.

    Attributes:
        train: The rows to learn from.
        valid: The rows to score on, which are later if the rows have a time.
        plan: The model configuration under which the rows were split.
        fixed_settings: The fields of `plan` that the user chose, which a search leaves unchanged.
    """

    train: Dataset
    valid: Dataset
    plan: Plan
    fixed_settings: frozenset[str] = frozenset()


def build_fold(dataset: Dataset, start: int, stop: int, plan: Plan) -> Fold:
    """Pair the validation rows `dataset[start:stop]` with the earlier rows whose labels had arrived by then.

    Args:
        dataset: All rows, sorted by time.
        start: The index of the first validation row.
        stop: The index after the last one.
        plan: The model configuration, which supplies the gap.
    """
    return Fold(dataset.select_labeled_before_index(start, plan.gap_days), dataset[start:stop], plan)


def build_fold_before(dataset: Dataset, validation_set: Dataset, plan: Plan) -> Fold:
    """Pair `validation_set` with the rows of `dataset` whose labels had arrived by its first time.

    Args:
        dataset: The candidate training rows, sorted by time.
        validation_set: At least one row, sorted by time.
        plan: The model configuration, which supplies the gap.
    """
    return Fold(dataset.select_labeled_before_time(validation_set.times[0], plan.gap_days), validation_set, plan)


def compute_fixed_size_fold_slices(
    dataset: Dataset, fold_count: int, validation_size: SizeSpec, gap_days: float
) -> list[tuple[slice, slice]]:
    """Cut exactly `fold_count` consecutive rolling folds, backward from the last row.

    Args:
        dataset: The rows, sorted by time and with no `label_arrival_times`.
        fold_count: The number of folds.
        validation_size: The size of each validation set, as for the `valid` option.
        gap_days: The time left between each training set and its validation set.

    Returns:
        The training and validation slices of each fold, the latest first.

    Raises:
        LatewoodError: If a training or validation set would be empty.
    """
    slices = []
    stop = len(dataset)
    for _ in range(fold_count):
        start, stop = resolve_row_range(dataset, stop, len(dataset), validation_size, "valid")
        train_count = len(dataset.select_labeled_before_index(start, gap_days))
        if not train_count or start == stop:
            raise LatewoodError(f"the rows hold too few times for {fold_count} folds.", "Use fewer or smaller ones.")
        slices.append((slice(train_count), slice(start, stop)))
        stop = start
    return slices


def find_validation_start(dataset: Dataset, stop: int, plan: Plan, schedule: Schedule | None = None) -> int:
    """Return the start index of a validation set that ends before the index `stop`.

    The set spans the plan's horizon, unless that holds very few rows or over a third of them. Without a horizon, it
    has `VALIDATION_FRACTION` of the rows.

    Args:
        dataset: All rows, sorted by time. Fractions refer to its length, and not to `stop`.
        stop: The index after the last validation row.
        plan: The model configuration, which supplies the horizon.
        schedule: The periods of a panel of time series. With it, the set has as many periods as a forecast does,
            however few rows those hold.
    """
    row_count = int(VALIDATION_FRACTION * len(dataset))
    max_row_count = len(dataset) // 3
    horizon_seconds = (plan.horizon_days or 0) * SECONDS_PER_DAY
    if schedule and dataset.schema.time_spec and horizon_seconds:
        periods = schedule.get_period_indices(dataset.times[:stop], dataset.schema.time_spec)
        period_count = max(schedule.frequency.count_periods(int(periods[-1]), horizon_seconds), 1)
        row_count = min(int(np.count_nonzero(periods > periods[-1] - period_count)), max_row_count)
    elif dataset.is_temporal and horizon_seconds:
        horizon_start = int(np.searchsorted(dataset.times, dataset.times[stop - 1] - horizon_seconds, "right"))
        min_row_count = min(MIN_VALIDATION_ROWS, row_count)
        row_count = min(max(stop - horizon_start, min_row_count), max_row_count)
    return dataset[:stop].find_split_index(stop - max(row_count, 1))


def build_rolling_folds(
    dataset: Dataset, plan: Plan, fold_count: int, latest_fold: Fold | None = None, schedule: Schedule | None = None
) -> list[Fold]:
    """Return up to `fold_count` rolling-origin folds, latest first. A small table with no time gets k-fold instead.

    If the rows cover the coming horizon a year earlier and the other folds do not, that period is the last fold.

    Args:
        dataset: The rows to split.
        plan: Supplies the horizon, the gap and the seed.
        fold_count: The maximum number of rolling folds. It does not apply to k-fold.
        latest_fold: The first fold of the result. By default, it is cut from the end of `dataset`.
        schedule: As for `find_validation_start`.
    """
    if not dataset.is_temporal and len(dataset) < K_FOLD_ROW_LIMIT:
        return _build_k_folds(dataset, plan)

    def build_fold_ending_at(stop: int) -> Fold:
        return build_fold(dataset, find_validation_start(dataset, stop, plan, schedule), stop, plan)

    latest_fold = latest_fold or build_fold_ending_at(len(dataset))
    if len(latest_fold.train) < MIN_TRAINING_ROWS or not len(latest_fold.valid):
        return _build_k_folds(dataset, plan)
    folds = [latest_fold]
    while len(folds) < fold_count:
        fold = build_fold_ending_at(int(np.searchsorted(dataset.times, folds[-1].valid.times[0])))
        if not _has_enough_rows(fold):
            break
        folds.append(fold)
    seasonal_fold = _build_seasonal_fold(dataset, plan, end_limit=folds[-1].valid.times[0])
    if seasonal_fold and fold_count > 1:
        folds[fold_count - 1 :] = [seasonal_fold]
    return folds


def build_backtest_folds(dataset: Dataset, plan: Plan, fold_count: int) -> list[Fold]:
    """Return the rolling folds of a user's backtest. For a panel of numeric series, each is as long as a forecast.

    Args:
        dataset: The rows to split, sorted by time.
        plan: The resolved model configuration, which supplies the task, the horizon and the gap.
        fold_count: The maximum number of rolling folds. It does not apply to k-fold.

    Returns:
        The folds, latest first.
    """
    panel = find_panel(dataset, plan) if plan.task == "regression" else None
    return build_rolling_folds(dataset, plan, fold_count, schedule=panel.schedule if panel else None)


def _has_enough_rows(fold: Fold) -> bool:
    return len(fold.valid) > 0 and len(fold.train) >= max(_MIN_EXTRA_FOLD_TRAINING_ROWS, len(fold.valid))


def _build_seasonal_fold(dataset: Dataset, plan: Plan, end_limit: float) -> Fold | None:
    """Return a fold for the coming horizon a year earlier, unless most of that lies after the time `end_limit`."""
    horizon_seconds = (plan.horizon_days or 0) * SECONDS_PER_DAY
    start_time = dataset.times[-1] - SECONDS_PER_52_WEEKS
    if not dataset.has_calendar or start_time + horizon_seconds / 2 > end_limit:
        return None
    end_time = min(start_time + horizon_seconds, end_limit - 1e-3)  # Strictly before the other folds.
    start, stop = np.searchsorted(dataset.times, [start_time, end_time], "right").tolist()
    fold = build_fold(dataset, start, stop, plan)
    return fold if _has_enough_rows(fold) else None


def _build_k_folds(dataset: Dataset, plan: Plan) -> list[Fold]:
    """Return grouped k-folds, or one fold that holds out the last fifth if the rows are temporal or all one group.

    Temporal rows get here only when a rolling fold would have too few training rows or no validation rows. Their one
    fold has no gap.
    """
    group_ids = np.unique(dataset.times, return_inverse=True)[1]
    group_count = group_ids[-1] + 1
    if dataset.is_temporal or group_count == 1:
        nominal_index = len(dataset) * 4 // 5
        split_index = dataset.find_split_index(nominal_index)
        if split_index >= len(dataset):
            split_index = nominal_index
        return [Fold(dataset[:split_index], dataset[split_index:], plan)]
    group_orders = [np.arange(group_count)]
    if len(dataset) < _REPEATED_K_FOLD_ROW_LIMIT:
        group_orders.append(np.random.default_rng(plan.seed).permutation(group_orders[0]))
    fold_count = min(_K_FOLD_COUNT, group_count)
    folds = []
    for group_order in group_orders:
        fold_ids = group_order[group_ids] * fold_count // group_count
        for fold_id in range(fold_count):
            is_validation = fold_ids == fold_id
            folds.append(Fold(dataset[np.flatnonzero(~is_validation)], dataset[np.flatnonzero(is_validation)], plan))
    return folds


class CVStrategySplit(NamedTuple):
    """The row indices of one validation strategy, and the value of the `valid` option that selects it, or ""."""

    train_indices: np.ndarray
    holdout_indices: np.ndarray
    valid_option: str


def build_cv_strategy_splits(train_set: Dataset, validation_set: Dataset, plan: Plan) -> dict[str, CVStrategySplit]:
    """Return several ways to validate within `train_set`, by name, to compare with the later `validation_set`.

    Args:
        train_set: The rows to split, sorted by time. The indices of the result refer to them.
        validation_set: The later rows, whose dates determine the seasonal split and the suggested options.
        plan: The model configuration, which supplies the horizon and the seed.
    """
    indices = np.arange(len(train_set))
    start = find_validation_start(train_set, len(train_set), plan)
    shuffled_indices = np.random.default_rng(plan.seed).permutation(indices)
    short_start = train_set.find_split_index((start + 2 * len(train_set)) // 3)
    short_option = f"{max(validation_set.duration_days / 3, 1):.0f}d"
    splits = {
        "random rows": CVStrategySplit(np.sort(shuffled_indices[:start]), np.sort(shuffled_indices[start:]), ""),
        DEFAULT_CV_STRATEGY: CVStrategySplit(indices[:start], indices[start:], ""),
        "shorter last period": CVStrategySplit(indices[:short_start], indices[short_start:], short_option),
    }
    if train_set.has_calendar and validation_set.duration_days < 365:
        time_bounds = validation_set.times[[0, -1]] - [SECONDS_PER_52_WEEKS + SECONDS_PER_DAY, SECONDS_PER_52_WEEKS]
        start, stop = np.searchsorted(train_set.times, time_bounds)
        # The option names the period that follows the validation set, a year earlier.
        option_start = validation_set.times[-1] - SECONDS_PER_52_WEEKS
        option_end = option_start + validation_set.duration_days * SECONDS_PER_DAY
        date_range = "..".join(train_set.format_time(time)[:10] for time in (option_start, option_end))
        splits["same span a year earlier"] = CVStrategySplit(indices[:start], indices[start:stop], date_range)
    return splits
