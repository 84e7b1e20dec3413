"""The last search stages for a classifier: probability calibration and the decision threshold."""

from dataclasses import replace

import numpy as np

from latewood.core.config.plan import Plan
from latewood.model_selection.cross_validation import CrossValidationResult, compute_relative_gain, replace_predictions
from latewood.search.state import SearchDecision, SearchState
from latewood.targets.base import Target
from latewood.training.uncertainty import fit_backtest_calibration

_RARE_CLASS_FRACTION = 0.25  # A threshold is tuned only for a positive class below this fraction of the weight.
_MIN_POSITIVE_ROWS = 10
_F1_PLATEAU_FRACTION = 0.97  # Thresholds that reach this fraction of the best F1 count as equally good.


def select_calibration(search: SearchState, backtest: CrossValidationResult) -> None:
    """Enable temperature scaling in `search.plan` if it significantly improves `backtest`.

    Each fold is calibrated on the folds that follow it in `backtest`, which for temporal rows are earlier in time. So
    the last fold is not scored.
    """
    if "calibration" in search.fixed_settings or len(backtest.folds) < 2:
        return
    calibrated_plan = replace(search.plan, calibration="sharpness")  # Temperature scaling without class biases.
    uncalibrated = replace(backtest, folds=backtest.folds[:-1])
    probabilities_by_fold = []
    for index, fold in enumerate(uncalibrated.folds):
        earlier_backtest = replace(backtest, folds=backtest.folds[index + 1 :])
        calibration = fit_backtest_calibration(earlier_backtest, calibrated_plan)
        probabilities_by_fold.append(calibration.calibrate_probabilities(fold.y_pred))
    calibrated = replace_predictions(uncalibrated, probabilities_by_fold)
    is_accepted = compute_relative_gain(uncalibrated, calibrated).is_significant
    search.decisions.append(
        SearchDecision("calibration", "temperature scaling", is_accepted, uncalibrated.score, calibrated.score)
    )
    if is_accepted:
        search.plan = calibrated_plan


def select_threshold(
    plan: Plan, fixed_settings: frozenset[str], target: Target, backtest: CrossValidationResult
) -> Plan:
    """Return `plan` with its positive class and, if that class is rare, the threshold with the best F1 in `backtest`.

    A rare class is seldom the most probable one, so without a threshold it would hardly ever be predicted. No
    threshold is tuned if `plan` has one, if the metric is accuracy, or if there are over two classes and "positive" is
    not in `fixed_settings`.

    Args:
        plan: The best plan (model configuration).
        fixed_settings: The fields of `plan` that the user chose.
        target: Supplies the classes, and which of them is positive.
        backtest: Out-of-sample class probabilities.
    """
    plan = replace(plan, positive=str(target.classes[target.positive_index]))
    is_positive_class_ambiguous = target.class_count > 2 and "positive" not in fixed_settings
    if plan.threshold is not None or plan.metric == "accuracy" or is_positive_class_ambiguous:
        return plan
    probabilities = backtest.y_pred[:, target.positive_index]
    order = np.argsort(-probabilities, kind="stable")
    is_positive = backtest.y_true[order] == target.positive_index
    weights = backtest.scoring.get_normalized_weights(len(order))[order]
    true_positives = (weights * is_positive).cumsum()  # With the threshold at each row's probability.
    positive_weight = true_positives[-1]
    if is_positive.sum() < _MIN_POSITIVE_ROWS or positive_weight >= _RARE_CLASS_FRACTION * len(order):
        return plan
    f1 = 2 * true_positives / (weights.cumsum() + positive_weight)
    # The median of the plateau has less variance than the argmax.
    plateau = probabilities[order][f1 >= _F1_PLATEAU_FRACTION * f1.max()]
    return replace(plan, threshold=float(f"{np.median(plateau):.2g}"))
