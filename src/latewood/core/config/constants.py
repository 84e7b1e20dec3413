"""The constants of the hyperparameter and model search.

The search compares candidates by rolling-origin cross-validation of proxy fits: cheap, low-fidelity models that are
trained on a subsample. A member is one model of the final ensemble.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchSettings:
    """Sizes, acceptance thresholds and cost limits of the search.

    Attributes:
        fold_count: The number of cross-validation folds.
        fold_weight_decay: The weight of a fold relative to the next later one.
        max_proxy_elements: The training rows × columns of a proxy fit, subject to `proxy_row_bounds`.
        proxy_row_bounds: The lower and upper bound on the row limit that `max_proxy_elements` implies.
        max_proxy_eval_rows: The maximum validation rows per fold for a proxy fit.
        max_eval_rows: The maximum validation rows per fold for a full fit.
        min_z_score: The loss reduction that a change needs to be accepted, in standard errors.
        min_relative_gain: The loss reduction that it also needs, as a fraction of the loss.
        max_members: The maximum number of members.
        weight_shrinkage: The fraction by which member weights are shrunk toward a softmax of the members' losses.
        relative_loss_tolerance: The temperature of that softmax. Members whose log(loss) is within about this of the
            best get similar weights.
        min_member_weight: The weight below which a member is dropped.
        max_boosting_cost: The limit on rounds × rows × features × outputs for one boosting member.
        max_forest_cost: The limit on trees × rows for a forest.
        max_forest_bytes: The limit on a forest's estimated size.
        max_fit_elements: The limit on the training rows × columns of a full fit.
    """

    fold_count: int = 3
    fold_weight_decay: float = 0.85
    max_proxy_elements: int = 2_000_000
    proxy_row_bounds: tuple[int, int] = (5000, 40_000)
    max_proxy_eval_rows: int = 12_000
    max_eval_rows: int = 300_000

    min_z_score: float = 1.5
    min_relative_gain: float = 0.002

    max_members: int = 8
    weight_shrinkage: float = 0.6
    relative_loss_tolerance: float = 0.3
    min_member_weight: float = 0.04

    max_boosting_cost: float = 1.2e10
    max_forest_cost: float = 8e6
    max_forest_bytes: float = 600e6
    max_fit_elements: int = 60_000_000


SEARCH_SETTINGS = SearchSettings()
