"""Handling of rare negative values, such as refunds, in a target that is fitted or scored on the log scale."""

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.findings import Finding
from latewood.core.metrics.scores import check_nonnegative_target

# Negative values are rare up to this count or this fraction of the rows, whichever is larger.
_MIN_ALLOWED_COUNT = 2
_MAX_NEGATIVE_FRACTION = 0.01


def are_negatives_rare(targets: np.ndarray) -> bool:
    """Return whether few enough of `targets` are negative for the log scale to suit the others."""
    negative_count = int((targets < 0).sum())
    allowed_count = max(_MIN_ALLOWED_COUNT, _MAX_NEGATIVE_FRACTION * len(targets))
    return negative_count <= allowed_count and 2 * negative_count < len(targets)


def clip_negative_targets(targets: np.ndarray, plan: Plan) -> np.ndarray:
    """Return `targets` with rare negative values clipped to the smallest other one, if `plan.log_target` is set."""
    if not plan.log_target or not (targets < 0).any() or not are_negatives_rare(targets):
        return targets
    return np.maximum(targets, targets[targets >= 0].min())


def find_unscorable_targets(
    targets: np.ndarray, fitted_targets: np.ndarray, plan: Plan
) -> tuple[np.ndarray, list[Finding]]:
    """Find the negative `targets` if the metric is RMSLE, which is undefined for them.

    Args:
        targets: The labels of new rows.
        fitted_targets: Labels that the model has learned, which count in deciding whether negatives are rare.
        plan: Supplies the metric.

    Returns:
        A mask of the `targets` to exclude, and a finding if there are any.

    Raises:
        LatewoodError: If the metric is RMSLE and negative values are not rare.
    """
    is_unscorable = (targets < 0) & (plan.metric == "rmsle")
    if not is_unscorable.any():
        return is_unscorable, []
    if not are_negatives_rare(np.append(fitted_targets, targets)):
        check_nonnegative_target(targets)
    message = (
        f'"{plan.target}" is negative in {is_unscorable.sum():,} rows (down to {targets.min():g}). '
        "RMSLE takes no negative value, so those rows are left out."
    )
    return is_unscorable, [Finding("rows-left-out", "warning", message, (plan.target,))]
