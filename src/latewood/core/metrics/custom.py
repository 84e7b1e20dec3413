"""The registry of custom metrics, which are Python functions.

A saved configuration (`Plan`) stores only a metric's name, such as `my_loss()`. The parentheses distinguish it from a
built-in metric. The function itself must be registered in each process that uses it.
"""

import math
import re
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np

from latewood.core.errors import LatewoodError

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def use_metric(function: Callable[..., float], name: str | None = None) -> str:
    """Register a custom metric in this process, such as the one that a saved run was scored by.

    Args:
        function: Called as `function(actual, predicted)`, with `sample_weight=` too if rows have weights. It returns
            an error: 0 or more, and lower when better. With two classes, `actual` is 1 for the positive class and
            `predicted` is its probability. With more, they are class indices and rows of probabilities.
        name: The name to register, which ends in "()". By default, derived from the function's name.

    Returns:
        The name by which plans refer to the metric.
    """
    if not callable(function):
        raise LatewoodError(
            f"a metric of type {type(function).__name__} is not a function.", "Give a function of (actual, predicted)."
        )
    if name is None:
        name = _choose_metric_name(function)
    elif not is_custom_metric(str(name)):
        raise LatewoodError(
            f'name="{name}" does not end in "()", so no plan can refer to it.', f'Pass name="{name}()".'
        )
    _FUNCTIONS[name] = function
    return name


def _choose_metric_name(function: Callable[..., float]) -> str:
    """Return the first of `stem()`, `stem_2()`, ... that no other function is registered under."""
    stem = re.sub(r"\W", "", getattr(function, "__name__", "metric"))
    name = f"{stem}()"
    suffix = 1
    while _FUNCTIONS.get(name, function) is not function:
        suffix += 1
        name = f"{stem}_{suffix}()"
    return name


def is_custom_metric(metric: str | None) -> bool:
    """Return whether `metric` names a Python function, registered or not."""
    return metric is not None and metric.endswith("()")


def is_unregistered_metric(metric: str | None) -> bool:
    """Return whether `metric` names a Python function that this process has not registered."""
    return is_custom_metric(metric) and metric not in _FUNCTIONS


def require_registered_metric(metric: str | None) -> None:
    """Raise `LatewoodError` if `metric` is a custom metric that this process has not registered."""
    if is_unregistered_metric(metric):
        raise LatewoodError(
            f"the metric {metric} is a Python function, which no file holds.",
            f'Do this in Python, after latewood.use_metric(function, "{metric}").',
        )


def call_custom_metric(metric: str, y_true: np.ndarray, y_pred: np.ndarray, sample_weight: np.ndarray | None) -> float:
    """Call the function registered as `metric` on copies of `y_true` and `y_pred`, and return its result.

    Args:
        metric: The registered name, which ends in "()".
        y_true: Target values, 0/1 labels for two classes, or class indices for more. Shape (row_count,).
        y_pred: Values or positive-class probabilities of shape (row_count,), or else shape (row_count, class_count).
        sample_weight: Shape (row_count,). If None, the function is called without this keyword.

    Raises:
        LatewoodError: If the function is not registered, does not take these arguments, or does not return a finite,
            non-negative number.
    """
    require_registered_metric(metric)
    function = _FUNCTIONS[metric]
    keywords = {} if sample_weight is None else {"sample_weight": sample_weight}
    try:
        signature(function).bind(y_true, y_pred, **keywords)
    except TypeError:
        expected = ", ".join(["actual", "predicted", *keywords])
        raise LatewoodError(f"the metric {metric} takes other arguments.", f"Make it take ({expected}).") from None
    loss = function(y_true.copy(), y_pred.copy(), **keywords)
    if not (isinstance(loss, int | float | np.number) and 0 <= loss < math.inf):
        raise LatewoodError(
            f"the metric {metric} returned {loss!r:.60}, which is not a valid loss.",
            "Return one number that is 0 or more, and lower when better, such as 1 - score.",
        )
    return float(loss)
