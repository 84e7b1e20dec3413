"""Detection of a label window by fitting the variogram, for series too sparse to show a value enter and leave it.

The variogram is the mean squared difference of two labels as a function of the time lag between them. If each label
aggregates a window, it grows linearly until the windows no longer overlap and is constant from that lag, its range, on
(the bounded linear model). Under autocorrelation that decays smoothly it has no such corner. Both kinds of model are
fitted by weighted least squares, and compared by their chi-square.
"""

from typing import NamedTuple

import numpy as np

_MAX_ROW_OFFSET = 10  # Each row is paired with this many later rows, which keeps the cost linear.
_BIN_COUNT = 32  # Geometrically spaced lag bins.
_MIN_BIN_COUNT = 12  # Fewer usable bins cannot distinguish a corner from a curve.
_MIN_BIN_PAIRS = 40  # For the mean of a bin to be about normal.
_MIN_MEDIAN_RATIO = 0.2  # Of the median squared difference to the mean. A normal distribution has 0.45.
_MIN_CHI_SQUARE_GAIN = 12.0  # Of the window model over the best smooth model, in units of the dispersion.
_MAX_REDUCED_CHI_SQUARE = 2.5  # Above it, the window model does not fit either.
_CURVATURES = (0.01, 0.7)  # Ranks bend the linear part if few events make up each label.


class _Variogram(NamedTuple):
    """An empirical variogram. Each array has one entry for each lag bin."""

    lags: np.ndarray
    mean_squares: np.ndarray
    standard_errors: np.ndarray


def find_variogram_range(timeline: np.ndarray, series: np.ndarray, ranks: np.ndarray) -> float | None:
    """Return the variogram's range in seconds if a window fits it significantly better than smooth decay, else None.

    Args:
        timeline: Seconds, shape (row_count,), strictly ascending within a series.
        series: The index of each row's series, ascending.
        ranks: The rank of each row's label.
    """
    pair_lags, squares = _compare_pairs(timeline, series, ranks)
    variogram = _compute_variogram(pair_lags, squares)
    bin_count = len(variogram.lags)
    if bin_count < _MIN_BIN_COUNT:
        return None
    window, window_chi_square = _fit_window_model(variogram)
    if window > variogram.lags[-1] / 3:  # A seasonal peak resembles a corner, unless longer lags are observed.
        return None
    dispersion = max(window_chi_square / (bin_count - 2), 1.0)
    if dispersion > _MAX_REDUCED_CHI_SQUARE:
        return None
    if _fit_decay_models(variogram) - window_chi_square < _MIN_CHI_SQUARE_GAIN * dispersion:
        return None
    # A label that is reset on a schedule has the same variogram, but most of its close pairs are nearly equal.
    close_squares = squares[(pair_lags > 0.15 * window) & (pair_lags < 0.5 * window)]
    is_unequal = close_squares * len(close_squares) > _MIN_MEDIAN_RATIO * close_squares.sum()
    return window if is_unequal.sum() > len(close_squares) / 2 else None


def _compare_pairs(timeline: np.ndarray, series: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lag and the squared difference of each pair of nearby rows of a series."""
    offsets = np.arange(1, _MAX_ROW_OFFSET + 1)
    indices_by_offset = [np.flatnonzero(series[offset:] == series[:-offset]) for offset in offsets]
    left = np.concatenate(indices_by_offset)
    right = left + offsets.repeat([len(indices) for indices in indices_by_offset])
    return timeline[right] - timeline[left], np.square(ranks[right] - ranks[left])


def _compute_variogram(lags: np.ndarray, squares: np.ndarray) -> _Variogram:
    """Average the squared differences `squares` in bins of `lags`. Bins with too few pairs are dropped."""
    min_lag, max_lag = np.quantile(lags, [0.005, 0.99])
    bins = np.geomspace(min_lag, max_lag, _BIN_COUNT).searchsorted(lags)
    counts = np.bincount(bins).clip(1)
    mean_lags = np.bincount(bins, lags) / counts
    mean_squares = np.bincount(bins, squares) / counts
    # One pseudo-observation is added, so that a bin of equal labels has a positive standard error.
    variances = (np.bincount(bins, np.square(squares - mean_squares[bins])) + np.square(squares).mean()) / counts
    is_used = (counts >= _MIN_BIN_PAIRS) & (np.arange(len(counts)) < _BIN_COUNT)
    return _Variogram(mean_lags[is_used], mean_squares[is_used], np.sqrt(variances / counts)[is_used])


def _fit_window_model(variogram: _Variogram) -> tuple[float, float]:
    """Return the best range of the bounded linear model, by grid search, and its chi-square."""
    lags = variogram.lags
    ranges = np.geomspace(lags[2], lags[-1] / 1.5, 200)
    overlaps = np.maximum(1 - lags / ranges[:, None], 0)
    curve_sets = [1 - np.expm1(curvature * overlaps) / np.expm1(curvature) for curvature in _CURVATURES]
    chi_squares = np.min([_compute_chi_squares(curves, variogram) for curves in curve_sets], axis=0)
    return float(ranges[chi_squares.argmin()]), float(chi_squares.min())


def _fit_decay_models(variogram: _Variogram) -> float:
    """Return the lowest chi-square of the exponential, Matérn 3/2 and Gaussian models, each with a nugget of noise."""
    lags = variogram.lags
    scaled_lags = lags / np.geomspace(lags[0], 30 * lags[-1], 300)[:, None]
    exponential = np.exp(-scaled_lags)
    correlations = np.vstack([exponential, (1 + scaled_lags) * exponential, np.exp(-np.square(scaled_lags))])
    nuggets = np.linspace(0, 0.7, 27) ** 2
    return float(min(_compute_chi_squares(1 - (1 - nugget) * correlations, variogram).min() for nugget in nuggets))


def _compute_chi_squares(curves: np.ndarray, variogram: _Variogram) -> np.ndarray:
    """Return the chi-square of each of `curves`, shape (curve_count, bin_count), at its least-squares scale."""
    weighted = curves / variogram.standard_errors
    observed = variogram.mean_squares / variogram.standard_errors
    return np.asarray(observed @ observed - np.square(weighted @ observed) / np.square(weighted).sum(axis=1))
