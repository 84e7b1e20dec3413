"""Infers the lower and upper limits of a regression target, to which predictions or their intervals are clipped.

The targets are split into consecutive time blocks, so that a value which a trend is about to cross is not a limit.
"""

import numpy as np

_BLOCK_COUNT = 8
_TREND_BLOCK_COUNT = 5  # The latest blocks, in which a trend is looked for.
_LOW_QUANTILE = 0.02  # Stands for a block's minimum, and is robust to outliers.
_MAX_NEGATIVE_FRACTION = 0.01  # Of the rows. So few negatives, such as refunds among sales, leave the floor at 0.
# An extreme value is a point mass if at least this fraction and this number of the rows have it.
_MIN_POINT_MASS_FRACTION = 0.02
_MIN_POINT_MASS_COUNT = 10
_MIN_CROSSING_COUNT = 3  # The number of recent negatives that can show that the target has just crossed 0.
# How far a trend is extrapolated, in blocks. A target that has never been negative must be about to cross.
_EXTRAPOLATED_BLOCKS = 2.0
_IMMINENT_BLOCKS = 0.25


def infer_target_range(targets: np.ndarray) -> tuple[float | None, float | None]:
    """Return the lower and the upper limit of `targets`, which are in time order. None stands for no limit.

    A limit is an extreme value that recurs throughout, or else 0 if negatives are rare, and 1 for a proportion.
    """
    lower_limit = _find_point_mass(targets, targets.min())
    upper_limit = _find_point_mass(targets, targets.max())
    if lower_limit is None and _has_zero_floor(targets):
        lower_limit = 0.0
    is_proportion = targets.min() >= 0 and targets.max() <= 1
    if upper_limit is None and is_proportion and not _is_falling_through_zero(1 - targets, _EXTRAPOLATED_BLOCKS):
        upper_limit = 1.0
    return lower_limit, upper_limit


def _find_point_mass(targets: np.ndarray, value: float) -> float | None:
    """Return `value` if it is frequent and occurs in most blocks, which the latest of rising list prices does not."""
    block_counts = np.array([block.sum() for block in np.array_split(targets == value, _BLOCK_COUNT)])
    is_frequent = block_counts.sum() >= max(_MIN_POINT_MASS_FRACTION * len(targets), _MIN_POINT_MASS_COUNT)
    return float(value) if is_frequent and (block_counts > 0).mean() > 0.5 else None


def _has_zero_floor(targets: np.ndarray) -> bool:
    is_negative = targets < 0
    if not is_negative.any():
        is_count = bool((targets % 1 == 0).all())
        return is_count or not _is_falling_through_zero(targets, _IMMINENT_BLOCKS)
    recent_negative_count = is_negative[-len(targets) // (2 * _BLOCK_COUNT) :].sum()  # In the last half block.
    has_just_crossed = recent_negative_count >= _MIN_CROSSING_COUNT and 2 * recent_negative_count > is_negative.sum()
    is_rare = is_negative.mean() <= _MAX_NEGATIVE_FRACTION
    return bool(is_rare and not has_just_crossed and not _is_falling_through_zero(targets, _EXTRAPOLATED_BLOCKS))


def _is_falling_through_zero(targets: np.ndarray, extrapolated_blocks: float) -> bool:
    """Return whether the blocks' low values keep falling, do not stop at 0, and pass it in `extrapolated_blocks`."""
    if len(targets) < _BLOCK_COUNT:
        return False
    blocks = np.array_split(targets, _BLOCK_COUNT)[-_TREND_BLOCK_COUNT:]
    low_values = np.array([np.quantile(block, _LOW_QUANTILE, method="lower") for block in blocks])
    changes = np.diff(low_values)
    stops_at_zero = low_values[-1] == 0 and targets.min() == 0
    extrapolated_low_value = low_values[-1] + extrapolated_blocks * changes[-1]
    return bool((changes < 0).all() and not stops_at_zero and extrapolated_low_value < 0)
