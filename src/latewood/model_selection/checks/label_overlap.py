"""Detection of labels that aggregate a window longer than the step between the rows of a series.

An example is "churns within 90 days" in weekly snapshots of each customer. Consecutive labels then share most of their
outcome, so without a gap the last training label leaks the next ones. Two tests distinguish that from ordinary
autocorrelation, which decays smoothly, and from seasonality, which recurs:

- An event stays in the window for a fixed number of periods, so runs of its class have a minimum length.
- A window sum is a moving average (MA) process. What enters it leaves it a fixed number of periods later, so its first
  differences have a single negative autocorrelation, at that lag.

Rows at regular steps are tested here, as a label matrix of shape (series_count, period_count) with NaN where there is
no row. Other rows are tested in `irregular_windows.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.metrics.scores import compute_average_ranks
from latewood.data.dataset import Dataset
from latewood.data.id_inference import is_text_or_integer
from latewood.data.timeseries.frequency_inference import MIN_REGULARITY
from latewood.data.timeseries.panel import find_panel, hash_series
from latewood.data.timeseries.spacing import compute_key_gaps, infer_spacing_seconds
from latewood.model_selection.checks.irregular_windows import infer_irregular_window
from latewood.model_selection.checks.schedules import Changes, is_recurring_in_phase

_MIN_PERIODS = 6  # Fewer leave no lags with which to compare the window's.
# These four bound the cost.
_MAX_PERIODS = 4000
_MAX_MATRIX_SIZE = 400_000  # Series × periods.
_MAX_EXAMINED_ROWS = 100_000
_MAX_LAG = 400  # In periods. It covers a year of daily rows.
_MAX_CLASSES = 5  # A target with more distinct values is tested as a number.
_MIN_RUNS = 15  # With fewer, a common run length may be chance.
_MIN_Z_SCORE = 5.0  # Of the autocorrelation at the window's length. It is high because many lags are tested.
_NOISE_Z_SCORE = 3.5  # Below it, an autocorrelation counts as zero.
_MIN_SERIES = 10  # The fewest over which a shared step or a shared change is estimated.
_MIN_DEPTH = 0.3  # The magnitude of the negative autocorrelation. A window sum has 0.5.
_MIN_CLASS_DEPTH = 0.06  # A threshold on a window sum of n periods has 0.5 / sqrt(2n).
_MIN_SCHEDULED_FRACTION = 0.8  # Of the changes, which must be at their series' modal phase to show a schedule.
_SEASON_LENGTHS = {SECONDS_PER_DAY: 7, SECONDS_PER_HOUR: 24}  # Periods in a seasonal cycle, by step.


class _Grid(NamedTuple):
    """The columns that identify a series, the step between its rows, and the period index of each row."""

    entity: tuple[str, ...]
    step_seconds: float
    periods: np.ndarray


class _Window(NamedTuple):
    """A detected label window, and the shortest gap between training and validation rows that is accepted for it."""

    entity: tuple[str, ...]  # The columns that identify a series. Empty if the table is one series.
    length_seconds: float
    min_gap_seconds: float


def check_label_overlap(dataset: Dataset, plan: Plan) -> None:
    """Raise a LatewoodError if consecutive labels of a series cover overlapping windows that no gap separates.

    Args:
        dataset: Labeled rows in time order.
        plan: The model configuration. Nothing is checked if it names a column of label arrival times (`known_at`), or
            exempts the target from checks (`keep`).
    """
    if not dataset.is_temporal or plan.known_at or plan.target in plan.keep:
        return
    target = dataset.frame[plan.target]
    labels = (target if target.dtype.is_numeric() else target.rank("dense")).to_numpy()
    window = next(_find_windows(dataset, plan, labels), None)
    if window is None or plan.gap_days * SECONDS_PER_DAY >= window.min_gap_seconds:
        return
    days = math.ceil(window.length_seconds / SECONDS_PER_DAY)
    series = f" of each {format_quoted_names(window.entity)}" if window.entity else ""
    raise LatewoodError(
        f'"{plan.target}" appears to cover a window of about {days:,} {dataset.duration_unit}, so consecutive '
        f"labels{series} overlap, and training labels would reveal the later ones. [overlapping-labels]",
        f"Pass {format_argument('gap', f'{days}d' if dataset.has_calendar else days)}, or the window's exact length. "
        "If each label is known at its row's time, as a trailing total is, pass "
        f"{format_argument('keep', plan.target)}.",
    )


def _find_windows(dataset: Dataset, plan: Plan, labels: np.ndarray) -> Iterator[_Window]:
    """Yield the windows that `labels` show: first on a grid of periods, then at the rows' exact times."""
    if grid := _find_grid(dataset, plan):
        matrix = _build_label_matrix(labels, hash_series(dataset.frame, grid.entity), grid.periods)
        if period_count := _infer_window(matrix, _SEASON_LENGTHS.get(grid.step_seconds)):
            # A gap excludes the row at its far end too, so one period less than the window is enough.
            yield _Window(grid.entity, period_count * grid.step_seconds, (period_count - 1) * grid.step_seconds)
        is_present = ~np.isnan(matrix)
        adjacent_pair_count = np.sum(is_present[:, 1:] & is_present[:, :-1])
        if adjacent_pair_count >= MIN_REGULARITY * (is_present.sum() - len(matrix)):
            return  # The grid is dense, so its result is conclusive.
    latest_rows = dataset[-_MAX_EXAMINED_ROWS:]
    for entity in [*_list_entities(latest_rows, plan), ()]:
        series = hash_series(latest_rows.frame, entity)
        if length := infer_irregular_window(latest_rows.times, series, labels[-_MAX_EXAMINED_ROWS:], _MAX_CLASSES):
            yield _Window(entity, 1.05 * length, 0.8 * length)  # The length is an estimate.


def _list_entities(dataset: Dataset, plan: Plan) -> list[tuple[str, ...]]:
    """Return the sets of columns that may identify a series, even if `plan` drops them."""
    if plan.entity:
        candidates = [plan.entity]
    else:
        candidates = [(column.name,) for column in dataset.frame.drop(plan.target) if is_text_or_integer(column)]
    return [entity for entity in candidates if 1 < dataset.frame.n_unique(entity) <= len(dataset) / 2]


def _find_grid(dataset: Dataset, plan: Plan) -> _Grid | None:
    """Return the series and periods of `dataset`, if each series has its rows at regular steps."""
    if dataset.schema.time_spec is None:
        return _Grid((), SECONDS_PER_DAY, np.arange(len(dataset)))
    # Other columns identify a series even when its id is dropped.
    panel = find_panel(dataset, replace(plan, drop=(), inputs=()))
    if panel and (panel.entity_columns or panel.period_count >= MIN_REGULARITY * len(dataset)):
        return _Grid(
            panel.entity_columns,
            panel.period_seconds,
            panel.schedule.get_period_indices(dataset.times, dataset.schema.time_spec),
        )
    # Series may be staggered, as snapshots are that count from each customer's first day.
    latest_rows = dataset[-_MAX_EXAMINED_ROWS:]
    for entity in _list_entities(latest_rows, plan):
        if step := _infer_series_step(latest_rows, entity):
            frame = pl.DataFrame({"series": hash_series(dataset.frame, entity), "period": dataset.times / step})
            first = pl.col("period").first()
            periods = frame.select(((pl.col("period") - first).round() + first.floor()).over("series"))
            return _Grid(entity, step, periods.to_series().to_numpy())
    return None


def _infer_series_step(dataset: Dataset, entity: tuple[str, ...]) -> float | None:
    """Return the seconds between most consecutive rows of a series of `entity`, if those are about equal."""
    series_count = dataset.frame.n_unique(entity)
    if series_count < _MIN_SERIES:
        return None
    _, gaps = compute_key_gaps(dataset.times, hash_series(dataset.frame, entity))
    step = infer_spacing_seconds(gaps, dataset.has_calendar)
    regular_gap_count = np.sum(np.abs(gaps - step) < 0.15 * step)
    return step if regular_gap_count >= MIN_REGULARITY * (len(dataset) - series_count) else None


def _build_label_matrix(labels: np.ndarray, series_hashes: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return the latest labels of a sample of the series, as series × periods with NaN for no row."""
    first_period = max(periods.min(), periods.max() - _MAX_PERIODS + 1)
    period_count = int(periods.max() - first_period + 1)
    is_recent = periods >= first_period
    _, first_rows, series = np.unique(series_hashes[is_recent], return_index=True, return_inverse=True)
    # Ordered by first row before the shuffle, so that the sample does not depend on the hash function.
    appearance_ranks = first_rows.argsort().argsort()
    series = np.random.default_rng(0).permutation(len(first_rows))[appearance_ranks][series]
    matrix = np.full((min(len(first_rows), _MAX_MATRIX_SIZE // period_count), period_count), np.nan)
    is_sampled = series < len(matrix)
    columns = (periods[is_recent] - first_period).astype(int)
    matrix[series[is_sampled], columns[is_sampled]] = labels[is_recent][is_sampled]
    return matrix


def _infer_window(matrix: np.ndarray, season_length: int | None) -> int | None:
    """Return the window's length in periods, or None if the labels show no window."""
    values = np.unique(matrix[~np.isnan(matrix)])
    if matrix.shape[1] < _MIN_PERIODS or len(values) < 2:
        return None
    has_classes = len(values) <= _MAX_CLASSES
    if has_classes:
        for value in values:
            window = _find_minimum_run_length(matrix, value)
            if window and not _is_reset_on_schedule(matrix, window):
                return window
    lag = _find_negative_lag(_compute_differences(matrix, season_length), has_classes)
    return None if lag is None or _is_reset_on_schedule(matrix, lag) else lag


def _is_reset_on_schedule(matrix: np.ndarray, period_count: int) -> bool:
    """Return whether each series changes only every `period_count` periods, as a contract price does."""
    series, periods = np.nonzero(np.nan_to_num(np.diff(matrix, axis=1)))
    counts = np.zeros((len(matrix), period_count))
    np.add.at(counts, (series, periods % period_count), 1)
    # A single event also enters and leaves a window at one phase, so two changes show no schedule.
    modal_counts = counts.max(axis=1)
    if modal_counts[modal_counts > 2].sum() > _MIN_SCHEDULED_FRACTION * counts.sum():
        return True
    ranks = matrix.copy()
    ranks[~np.isnan(matrix)] = compute_average_ranks(matrix[~np.isnan(matrix)])
    differences = np.diff(ranks, axis=1)
    series, periods = np.nonzero(~np.isnan(differences))
    starts = 4.0 * matrix.shape[1] * series + periods  # The offset keeps the series far apart on one timeline.
    return is_recurring_in_phase(Changes(starts, starts + 1, differences[series, periods]), period_count)


def _measure_runs(is_member: np.ndarray, is_present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start period and the length of each uncensored run of `is_member`.

    A run is uncensored if a label precedes it, and either a label follows it or its series ends before the last period.

    Args:
        is_member: Whether each entry of the label matrix has the class.
        is_present: Whether each entry has a label.
    """
    edges = np.diff(np.pad(is_member, ((0, 0), (1, 1))).astype(int), axis=1)
    series, starts = np.nonzero(edges == 1)
    stops = np.nonzero(edges == -1)[1]
    period_count = is_present.shape[1]
    series_stops = period_count - is_present[:, ::-1].argmax(axis=1)
    padded = np.pad(is_present, ((0, 0), (1, 1)))
    is_exit = (stops == series_stops[series]) & (stops < period_count)
    is_complete = padded[series, starts] & (padded[series, stops + 1] | is_exit)
    return starts[is_complete], (stops - starts)[is_complete]


def _find_minimum_run_length(matrix: np.ndarray, value: float) -> int | None:
    """Return the minimum length of the runs of class `value`, if many have that length and they start at random."""
    is_present = ~np.isnan(matrix)
    starts, lengths = _measure_runs(matrix == value, is_present)
    if len(lengths) < _MIN_RUNS or np.bincount(starts).max() > len(starts) / 2:
        return None
    counts = np.bincount(lengths, minlength=lengths.max() + 4)
    # A window that is no multiple of the step gives two lengths.
    pair_counts = counts[:-1] + counts[1:]
    shorter_counts = np.maximum(counts.cumsum() - counts, counts[1])[:-1]
    is_minimum = (pair_counts >= _MIN_RUNS) & (shorter_counts <= 0.1 * pair_counts)
    if not is_minimum.any():
        return None
    shortest = int((pair_counts * is_minimum).argmax())
    window = shortest + int(counts[shortest + 1] > counts[shortest])
    # Under a fixed schedule, such as opening hours, the runs in between have a minimum length too.
    other_run_lengths = _measure_runs(is_present & (matrix != value), is_present)[1]
    if len(other_run_lengths) < _MIN_RUNS:
        return window
    short_run_fraction = np.mean(other_run_lengths <= max(1, other_run_lengths.mean() / 4))
    return None if short_run_fraction < 0.08 else window


def _compute_differences(matrix: np.ndarray, season_length: int | None) -> np.ndarray:
    """Return the signed ranks of each series' first differences, which are robust to outliers.

    Each series' seasonal medians are subtracted before ranking, and each period's mean over the series after it.
    """
    differences = np.ma.masked_invalid(np.diff(matrix, axis=1))
    if season_length and differences.shape[1] >= 8 * season_length:
        for phase in range(season_length):
            same_phase = differences[:, phase::season_length]
            same_phase -= np.ma.median(same_phase, axis=1, keepdims=True).filled(0)
    changes = differences.compressed()
    sizes = np.zeros(len(changes))
    sizes[changes != 0] = compute_average_ranks(np.abs(changes[changes != 0]))
    differences[~np.ma.getmaskarray(differences)] = np.sign(changes) * sizes
    is_shared = differences.count(axis=0) >= _MIN_SERIES
    differences -= np.where(is_shared, differences.mean(axis=0).filled(0), 0)
    return differences.filled(np.nan)


def _sum_lagged_products(values: np.ndarray, lag_count: int) -> np.ndarray:
    """Return the unnormalized autocovariance of `values` at each lag from 0, summed over series. It uses the FFT."""
    padded_length = 2 * values.shape[1]  # Padding prevents circular wraparound.
    power_spectrum = (np.abs(np.fft.rfft(values, padded_length)) ** 2).sum(axis=0)
    return np.fft.irfft(power_spectrum, padded_length)[:lag_count]


def _find_negative_lag(differences: np.ndarray, has_classes: bool) -> int | None:
    """Return the lag of an isolated negative autocorrelation of `differences`, if they have one."""
    values = np.nan_to_num(differences)
    if not values.any():
        return None
    values /= np.abs(values).max()
    lag_count = min(_MAX_LAG, values.shape[1] - 1)
    products = _sum_lagged_products(values, lag_count)
    pair_counts = _sum_lagged_products(~np.isnan(differences) * 1.0, lag_count).clip(1)
    correlations = products / pair_counts / (products[0] / pair_counts[0])
    # The standard errors are robust to heteroskedasticity.
    z_scores = products / np.sqrt(_sum_lagged_products(values**2, lag_count).clip(1e-6))
    lag = 2 + int(z_scores[2:].argmin())
    lags = np.arange(lag_count)
    distances = np.abs(lags - lag)
    # A window that is no multiple of the step spreads over two lags.
    neighbor = correlations[(distances == 1) & (lags > 1)].min(initial=0)
    depth = -(correlations[lag] + neighbor)
    min_depth = _MIN_CLASS_DEPTH if has_classes and lag > 3 else _MIN_DEPTH
    if z_scores[lag] > -_MIN_Z_SCORE or depth < min_depth:
        return None
    is_significant = np.abs(z_scores) > _NOISE_Z_SCORE
    is_other_peak = is_significant & (np.abs(correlations) > 0.6 * -correlations[lag]) & (distances > 1)
    # Autocorrelation of what is summed shows at the first lags, and a threshold makes the very first negative.
    ignored_lag_count = 1 + int(has_classes or correlations[1] > 0) + int(correlations[1] > 0.5)
    is_other_peak[:ignored_lag_count] = False
    # One episode that every series shares, such as a closure, is in a single period's products.
    period_products = (values[:, lag:] * values[:, :-lag]).sum(axis=0)
    is_recurring = period_products.min() > 0.6 * period_products.sum()
    return lag if is_recurring and not is_other_peak.any() else None
