"""Detection of labels that aggregate overlapping windows, such as "spend in the next 90 days", at irregular times.

Three tests estimate the window's length:

- What enters a window leaves it one length later, so the label's changes have a single negative autocorrelation, at
  that lag. It is estimated from overlapping intervals, like the Hayashi-Yoshida covariance.
- An event stays in the window for its whole length, so runs of its class have a minimum duration.
- For series that are too sparse for those, the variogram has a corner at that lag (see `variogram.py`).

The timeline holds each row's time plus a large offset for its series, so that one binary search on it never pairs rows
of different series. `series` holds each row's series index, and a *change* is the difference in rank between two
consecutive labels of a series.
"""

import numpy as np

from latewood.core.metrics.group_stats import subtract_group_means
from latewood.core.metrics.scores import compute_average_ranks
from latewood.model_selection.checks.schedules import Changes, is_recurring_in_phase, select_large_changes
from latewood.model_selection.checks.variogram import find_variogram_range

_MAX_ROWS = 30_000  # Bounds the cost, since the changes are computed anew for each tested lag.
_MIN_PAIRS = 100  # Of consecutive rows of a series. Fewer give the tests too little power.
_MIN_SERIES = 10  # With fewer, the mean over series would remove much of each series' signal.
_BLOCK_ROWS = 20  # Rows that are consecutive in time, over which the shared level is averaged.
_MAX_CLOSE_VARIANCE = 0.5  # Of the differences between close rows, as a fraction of that between any two of a series.
_MIN_RUNS = 12  # With fewer, the absence of short runs may be chance.
_MAX_SHORT_RUN_RATIO = 0.1  # Observed over expected short runs. It tolerates a few wrong labels.
_LAG_RATIO = 1.03  # Between consecutive tested lags, which sets the resolution of the estimate.
_MAX_LAG_RANGE = 1000  # The longest series' span over the shortest tested lag. It bounds the number of lags.
_MIN_Z_SCORE = 4.0  # Of the negative autocorrelation. It is high because up to about 200 lags are tested.
_OTHER_LAG_Z_SCORE = 4.0  # Above it, an autocorrelation at another lag is significant, which suggests seasonality.
_MAX_SMOOTHNESS = 0.25  # The autocorrelation of adjacent changes. A window sum of independent events has 0.
_MIN_SHORT_VARIANCE = 0.75  # Per second, in the shorter half of the intervals, relative to all. A window sum has 1.
_MIN_DEPTH = 0.15  # The magnitude of the negative autocorrelation. A window sum has 0.5.
_MIN_CLASS_DEPTH = 0.06  # Replaces `_MIN_DEPTH` for classes, since thresholding a sum weakens the autocorrelation.


def infer_irregular_window(
    times: np.ndarray, series_hashes: np.ndarray, labels: np.ndarray, max_classes: int
) -> float | None:
    """Return the approximate seconds that each label covers, or None if the labels show no window.

    `check_label_overlap` stops a fit whose gap between sets is shorter than that.

    Args:
        times: Seconds, shape (row_count,), ascending.
        series_hashes: A hash that identifies each row's series, shape (row_count,).
        labels: Numbers or class codes, shape (row_count,).
        max_classes: Up to this many distinct labels count as classes.
    """
    _, first_rows, series = np.unique(series_hashes, return_index=True, return_inverse=True)
    # Series are numbered by their first row, so that the sample does not depend on the hash function.
    series = first_rows.argsort().argsort()[series]
    order = np.argsort(series, kind="stable")[:_MAX_ROWS]
    span = float(np.ptp(times))
    series_offsets = 4 * span * series[order]
    timeline, distinct_indices = np.unique(times[order] - times[0] + series_offsets, return_index=True)
    order = order[distinct_indices]
    series = series[order]
    ranks = compute_average_ranks(labels[order])
    series_count = series[-1] + 1
    residuals = _remove_shared_levels(times[order], ranks) if series_count >= _MIN_SERIES else ranks
    if not _are_close_labels_alike(timeline, series, residuals):
        return None
    classes = np.unique(ranks)
    has_classes = len(classes) <= max_classes
    window = _find_negative_lag(timeline, series, residuals, _MIN_CLASS_DEPTH if has_classes else _MIN_DEPTH)
    if has_classes:
        for label in classes:
            window = window or _find_minimum_run_duration(timeline, series, ranks == label)
    elif window is None:
        window = find_variogram_range(timeline, series, residuals)
    if window is None:
        return None
    changes = _compute_changes(timeline, ranks, window)
    return None if _is_reset_on_schedule(changes, window) or is_recurring_in_phase(changes, window) else window


def _remove_shared_levels(times: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Subtract time fixed effects from `ranks` if they explain over 20% of the variance, as a shared season does."""
    blocks = np.unique(np.sort(times).searchsorted(times) // _BLOCK_ROWS, return_inverse=True)[1]
    residuals = subtract_group_means(blocks, ranks)
    return residuals if residuals.var() < 0.8 * ranks.var() else ranks


def _are_close_labels_alike(timeline: np.ndarray, series: np.ndarray, ranks: np.ndarray) -> bool:
    """Return whether labels that are close in time are similar, by a von Neumann ratio within series.

    This is the cheap test that most tables fail.
    """
    pairs = np.flatnonzero(np.diff(series) == 0)
    if len(pairs) < _MIN_PAIRS:
        return False
    gaps = np.diff(timeline)[pairs]
    close_pairs = pairs[gaps <= np.quantile(gaps, 0.25)]
    counts = np.bincount(series)[series]
    deviations = subtract_group_means(series, ranks)
    variances = np.bincount(series, deviations**2)[series] / np.maximum(counts - 1, 1)
    return bool(np.square(np.diff(ranks)[close_pairs]).sum() < _MAX_CLOSE_VARIANCE * 2 * variances[close_pairs].sum())


def _find_negative_lag(timeline: np.ndarray, series: np.ndarray, ranks: np.ndarray, min_depth: float) -> float | None:
    """Return the only lag at which the changes of `ranks` have an autocorrelation below `-min_depth`, or None."""
    is_same_series = np.diff(series) == 0
    gaps = np.diff(timeline)[is_same_series]
    span = np.bincount(series[1:][is_same_series], gaps).max()
    min_lag = max(2 * np.quantile(gaps, 0.25), span / _MAX_LAG_RANGE)
    lags = np.exp(np.arange(np.log(min_lag), np.log(0.8 * span), np.log(_LAG_RATIO)))
    statistics = [_correlate_changes(_compute_changes(timeline, ranks, lag), lag) for lag in lags]
    correlations, z_scores = np.array(statistics).reshape(-1, 2).T
    z_scores = np.where(correlations < -min_depth, z_scores, 0)
    if z_scores.min(initial=0) > -_MIN_Z_SCORE:
        return None
    lag = float(lags[z_scores.argmin()])
    depth = -correlations[z_scores.argmin()]
    changes = _compute_changes(timeline, ranks, lag)
    # Seasonality is smooth, or is correlated at other lags too.
    if _is_smooth(changes):
        return None
    for other_lag in [0.25 * lag, 0.5 * lag, *np.arange(1.5 * lag, min(30 * lag, span), lag / 10)]:
        correlation, z_score = _correlate_changes(changes, other_lag)
        if abs(z_score) > _OTHER_LAG_Z_SCORE and abs(correlation) > 0.6 * depth:
            return None
    return lag


def _is_smooth(changes: Changes) -> bool:
    """Return whether adjacent `changes` correlate, or their variance grows faster than their intervals' length."""
    starts, stops, sizes = changes
    squares = np.square(sizes)
    is_adjacent = starts[1:] == stops[:-1]
    if (sizes[1:] * sizes[:-1])[is_adjacent].sum() > _MAX_SMOOTHNESS * squares.sum():
        return True
    lengths = stops - starts
    # A variance ratio test.
    is_short = lengths < np.median(lengths)
    return bool(squares[is_short].sum() / squares.sum() < _MIN_SHORT_VARIANCE * lengths[is_short].sum() / lengths.sum())


def _compute_changes(timeline: np.ndarray, ranks: np.ndarray, lag: float) -> Changes:
    """Return the changes over intervals that are short relative to `lag`. One row is used for each ninth of `lag`.

    That subsampling makes the intervals wider than the step between tested lags, so no lag is missed.
    """
    row_indices = np.flatnonzero(np.diff(timeline // (lag / 9), prepend=-1))
    times = timeline[row_indices]
    is_short = np.diff(times) < 0.6 * lag
    return Changes(times[:-1][is_short], times[1:][is_short], np.diff(ranks[row_indices])[is_short])


def _pair_changes(changes: Changes, lag: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the pairs of changes whose intervals overlap once the left one is delayed by `lag`."""
    first_indices = changes.stops.searchsorted(changes.starts + lag, "right")
    counts = changes.starts.searchsorted(changes.stops + lag) - first_indices
    left = np.arange(len(counts)).repeat(counts)
    right = np.arange(len(left)) + (first_indices - counts.cumsum() + counts)[left]
    is_apart = changes.starts[right] > changes.stops[left]  # The noise of a shared row would correlate them.
    return left[is_apart], right[is_apart]


def _correlate_changes(changes: Changes, lag: float) -> tuple[float, float]:
    """Return the autocorrelation of `changes` at `lag`, beyond what decay explains, and its z-score."""
    left, right = _pair_changes(changes, lag)
    starts, stops, sizes = changes
    lengths = stops - starts
    overlaps = np.minimum(stops[left] + lag, stops[right]) - np.maximum(starts[left] + lag, starts[right])
    weights = overlaps / ((lengths[left] + lag / 9) * (lengths[right] + lag / 9))
    products = weights * sizes[left] * sizes[right]
    if not products.any():
        return 0.0, 0.0
    variance_rate = np.square(sizes).sum() / lengths.sum()
    # Exponential decay reverses changes a little too. This bounds its effect over all decay rates.
    max_decay_covariance = variance_rate * weights @ (lengths[left] * lengths[right]) / (2 * np.e * lag)
    excess_covariance = products.sum() - np.clip(products.sum(), -max_decay_covariance, 0)
    return excess_covariance / (variance_rate * weights @ overlaps), excess_covariance / np.linalg.norm(products)


def _find_minimum_run_duration(timeline: np.ndarray, series: np.ndarray, is_member: np.ndarray) -> float | None:
    """Return the minimum duration of the runs in which the mask `is_member` is true, or None if they have none.

    The null hypothesis is a two-state Markov chain, in which both classes have short runs. Durations are
    interval-censored, since a run starts and ends between two rows.
    """
    is_series_start = np.diff(series, prepend=-1) != 0
    boundaries = np.flatnonzero(is_series_start | np.diff(is_member, prepend=False))
    is_complete = ~is_series_start[boundaries[:-1]] & ~is_series_start[boundaries[1:]]
    starts = boundaries[:-1][is_complete]
    stops = boundaries[1:][is_complete]
    upper_bounds = timeline[stops] - timeline[starts - 1]
    lower_bounds = timeline[stops - 1] - timeline[starts]
    durations = np.sort(upper_bounds[is_member[starts]])
    is_other = ~is_member[starts]
    if min(len(durations), is_other.sum()) < _MIN_RUNS:
        return None
    # In a Markov chain, the count of a state's short runs is proportional to the frequency of the other state.
    class_fraction = is_member[np.isin(series, series[starts])].mean()
    other_shorter_counts = np.sort(upper_bounds[is_other]).searchsorted(durations)
    expected_shorter_counts = other_shorter_counts * (1 - class_fraction) / class_fraction
    shorter_counts = np.arange(len(durations))
    is_minimum = shorter_counts <= _MAX_SHORT_RUN_RATIO * (expected_shorter_counts - _MIN_RUNS)
    last_minimum_index = (shorter_counts * is_minimum).argmax()
    window = float(durations[last_minimum_index // 4])  # The very shortest runs may be mislabeled.
    # Under a fixed schedule, such as opening hours, the runs in between do not vary in length.
    short_fraction = np.mean(upper_bounds[is_other] < window / 2)
    long_fraction = np.mean(lower_bounds[is_other] > window / 2)
    is_random = min(short_fraction, long_fraction) > 0.03
    return window if is_minimum.any() and is_random else None


def _is_reset_on_schedule(changes: Changes, period: float) -> bool:
    """Return whether large `changes` stay a `period` apart, as those of a contract price do.

    The large changes within 0.75 periods after another are counted, and compared with a Poisson process.
    """
    starts, stops, sizes = changes
    is_large = select_large_changes(sizes)
    start_indices = np.flatnonzero(is_large) + 1
    end_indices = np.maximum(stops.searchsorted(starts[is_large] + 0.75 * period), start_indices)
    cumulative_counts = np.append(0, is_large.cumsum())
    cumulative_durations = np.append(0, (stops - starts).cumsum())
    exposure = np.sum(cumulative_durations[end_indices] - cumulative_durations[start_indices])
    expected_count = exposure * cumulative_counts[-1] / cumulative_durations[-1]
    observed_count = np.sum(cumulative_counts[end_indices] - cumulative_counts[start_indices])
    return bool(expected_count >= 2 and observed_count < 0.1 * expected_count)
