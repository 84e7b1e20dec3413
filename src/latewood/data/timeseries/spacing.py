"""The step between rows that share no schedule: each key may have its own anchor, as billing cycles do.

Only gaps are examined. `infer_frequency` infers the schedule of rows that do share one.
"""

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.timeseries.frequency_inference import MIN_REGULARITY, select_typical_gaps

_MONTH_TOLERANCE_SECONDS = 4 * SECONDS_PER_DAY  # Months differ in length, and business days move their dates.
_MAX_LENGTH_VARIATION = 0.3  # Relative to the median gap. It admits a 5-week period among 4-week ones.


def compute_key_gaps(times: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the gaps between the consecutive distinct times of each key.

    Args:
        times: Epoch seconds, shape (row_count,).
        codes: An integer that identifies each row's key, shape (row_count,).

    Returns:
        The distinct times, sorted by key and then by time, and the seconds since the key's previous time (NaN for its
        first).
    """
    pairs = pl.DataFrame({"code": codes, "time": times}).unique().sort("code", "time")
    sorted_times = pairs["time"].to_numpy()
    is_first = pairs["code"].is_first_distinct().to_numpy()
    return sorted_times, np.where(is_first, np.nan, np.diff(sorted_times, prepend=np.nan))


def round_to_months(gaps: np.ndarray) -> np.ndarray:
    """Round each of `gaps` (seconds) that is near a multiple of the mean month to that multiple."""
    months = np.maximum(np.round(gaps / SECONDS_PER_MEAN_MONTH), 1) * SECONDS_PER_MEAN_MONTH
    return np.where(np.abs(gaps - months) < _MONTH_TOLERANCE_SECONDS, months, gaps)


def infer_spacing_seconds(gaps: np.ndarray, has_calendar: bool = True) -> float:
    """Return the seconds of which most `gaps` are a multiple, or that most are near. 0 if they are irregular.

    Args:
        gaps: Positive seconds. NaN is ignored.
        has_calendar: False if the times only count periods, which then have no months.
    """
    gaps = gaps[~np.isnan(gaps)]
    if len(gaps) < 2:
        return 0.0
    # Where many periods are absent, the median gap spans several, so a low quantile is tried too.
    for step in np.quantile(gaps, [0.5, 0.15], method="lower").tolist():
        is_exact = np.mean(gaps % step == 0) >= MIN_REGULARITY
        monthly_step = round(step / SECONDS_PER_MEAN_MONTH) * SECONDS_PER_MEAN_MONTH
        is_weekly = (is_exact and step % SECONDS_PER_WEEK == 0) or np.mean(gaps % SECONDS_PER_WEEK == 0) >= 0.9
        may_be_monthly = has_calendar and monthly_step > 0 and not is_weekly
        if may_be_monthly and np.mean(round_to_months(gaps) % monthly_step == 0) >= MIN_REGULARITY:
            return monthly_step
        if is_exact and np.mean(gaps == step) > 0.1:
            return step
    # Periods of uneven length, such as half months or 4-4-5 fiscal months, count as their longest.
    typical_gaps = select_typical_gaps(gaps, _MAX_LENGTH_VARIATION)
    if not len(typical_gaps):
        return 0.0
    return float(np.ceil(np.quantile(typical_gaps, 0.95, method="higher")))
