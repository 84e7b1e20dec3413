"""`RegressionTarget`: a numeric target, which a plan may fit on the log scale."""

from dataclasses import replace
from typing import Self

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.metrics.scores import REGRESSION_METRICS, ScoringParams, check_nonnegative_target
from latewood.data.dataset import Dataset
from latewood.targets.base import Target
from latewood.targets.negative_values import are_negatives_rare
from latewood.targets.objectives import QUANTILE_METRIC_LOSSES, Objective

_DEFAULT_METRIC_BY_LOSS = {"absolute": "mae", "quantile": "pinball"}


class RegressionTarget(Target, frozen=True, tag="regression"):
    """A numeric target. Its encoded labels and its predictions are floats of shape (row_count,).

    Attributes:
        is_nonnegative: Whether no training label was negative.
        quantile: The level of the pinball metric.
        naive_error: The denominator of MASE, if that is the metric.
    """

    task = "regression"
    metrics = REGRESSION_METRICS

    is_nonnegative: bool = msgspec.field(default=False, name="never_negative")
    quantile: float = 0.5
    naive_error: float | None = None

    @classmethod
    def get_default_metric(cls, plan: Plan) -> str:
        """Return the metric that matches `plan.loss`, or RMSE."""
        return _DEFAULT_METRIC_BY_LOSS.get(plan.loss or "", "rmse")

    @classmethod
    def resolve_plan(cls, plan: Plan, dataset: Dataset, can_disable_log_target: bool = False) -> Plan:
        """Check `plan` against the labels of `dataset`, and return it with `log_target` resolved."""
        labels = _parse_numeric_labels(dataset.frame[plan.target], plan)
        _reject_classification_settings(plan)
        plan = _resolve_log_target(plan, labels, can_disable_log_target)
        _check_loss_and_metric(plan, labels, dataset.is_temporal)
        return plan

    @classmethod
    def fit(cls, dataset: Dataset, plan: Plan) -> Self:
        """Record whether any label is negative, and the parameters of the metric."""
        return cls(
            name=plan.target,
            weight_column=plan.weight,
            is_nonnegative=bool(dataset.frame[plan.target].cast(pl.Float64).ge(0).all()),
            quantile=plan.loss_quantile,
            naive_error=_compute_naive_error(dataset, plan) if plan.metric == "mase" else None,
        )

    def get_objective(self, plan: Plan) -> Objective:
        """Return `plan.loss`, or else the loss that matches `plan.metric`."""
        loss = plan.loss or QUANTILE_METRIC_LOSSES.get(plan.metric or "", "squared")
        return Objective(loss, quantile=plan.loss_quantile)

    def encode(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the target column as floats, with NaN for a value that is missing or not a number."""
        return frame[self.name].cast(pl.Float64, strict=False).to_numpy()

    def decode(self, y_true: np.ndarray) -> np.ndarray:
        return y_true

    def to_numeric(self, y_true: np.ndarray) -> np.ndarray:
        return y_true

    def build_target_matrix(self, y_true: np.ndarray, plan: Plan, class_fractions: np.ndarray) -> np.ndarray:
        """Return the transformed labels as a single column."""
        return self.transform(y_true, plan)[:, None].astype(float)

    def build_ideal_predictions(self, y_true: np.ndarray) -> np.ndarray:
        return y_true

    @property
    def output_columns(self) -> tuple[str, ...]:
        return ("prediction",)

    def compute_output_columns(self, predictions: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
        return {"prediction": predictions}

    def transform(self, values: np.ndarray, plan: Plan) -> np.ndarray:
        """Return log(1 + values) if `plan.log_target` is set.

        The negative labels of training rows have been clipped by then. Those of held-out rows keep their sign.
        """
        return np.sign(values) * np.log1p(np.abs(values)) if plan.log_target else values

    def inverse_transform(self, values: np.ndarray, plan: Plan) -> np.ndarray:
        """Return exp(values) - 1 if `plan.log_target` is set, which inverts `transform` for non-negative labels."""
        return np.expm1(values) if plan.log_target else values

    def get_scoring_params(self, sample_weight: np.ndarray | None = None) -> ScoringParams:
        return ScoringParams(sample_weight, self.quantile, self.naive_error, self.positive_index)


def _parse_numeric_labels(column: pl.Series, plan: Plan) -> np.ndarray:
    """Return the target `column` as floats, or raise if it holds text."""
    numbers = column.cast(pl.Float64, strict=False)
    if not numbers.null_count():
        return numbers.to_numpy()
    examples = format_quoted_names(column.filter(numbers.is_null()).unique(maintain_order=True), max_count=3)
    remedy = (
        f"For classes, pass {format_argument('task', 'classification')} and {format_argument('metric', 'logloss')}."
    )
    if numbers.count():
        remedy += f" To leave the words out, split the rows with {format_argument('task', 'regression')}."
    raise LatewoodError(f'"{plan.target}" holds text ({examples}), and {plan.metric} needs numbers.', remedy)


def _reject_classification_settings(plan: Plan) -> None:
    if plan.positive:
        raise LatewoodError(
            f"{format_argument('positive')} names a class, and the target is read as numbers.",
            f"Pass {format_argument('task', 'classification')}, or leave it out.",
        )
    if plan.threshold is not None or plan.cost_miss or plan.cost_false_alarm:
        raise LatewoodError(
            "a threshold and costs are for classes, and the target is read as numbers.",
            f"Leave them out, or pass {format_argument('task', 'classification')}.",
        )


def _resolve_log_target(plan: Plan, labels: np.ndarray, can_disable_log_target: bool) -> Plan:
    """Return `plan` with `log_target` on for RMSLE, and off if it may be disabled and many `labels` are negative."""
    if plan.metric == "rmsle":
        check_nonnegative_target(labels)
        return replace(plan, log_target=True)
    if not plan.log_target or are_negatives_rare(labels):
        return plan
    if not can_disable_log_target:
        raise LatewoodError(
            f'the plan has a log target, and "{plan.target}" is negative in {(labels < 0).sum():,} of the rows.',
            "Set log_target to false in the plan, or train without the plan.",
        )
    return replace(plan, log_target=False)


def _check_loss_and_metric(plan: Plan, labels: np.ndarray, is_temporal: bool) -> None:
    if plan.loss in ("poisson", "tweedie") and labels.min() < 0:
        raise LatewoodError(
            f'the {plan.loss} loss takes no negative target, and "{plan.target}" goes down to {labels.min():g}.',
            f"Use {format_argument('loss', 'squared')}.",
        )
    if plan.loss == "quantile" and len(plan.quantiles) != 1:
        raise LatewoodError(
            "the quantile loss aims at one quantile.", f"Give one, as in {format_argument('quantile', 0.9)}."
        )
    if plan.metric == "mase" and not is_temporal:
        raise LatewoodError(
            "mase measures against the change from one time to the next, and the rows have no time.",
            f"Pass {format_argument('time')}, or use {format_argument('metric', 'mae')}.",
        )


def _compute_naive_error(dataset: Dataset, plan: Plan) -> float:
    """Return the mean absolute error of the one-step naive forecast within each series, or 1 if that is 0."""
    labels = dataset.frame[plan.target].cast(pl.Float64)
    frame = pl.DataFrame({"time": dataset.times, "value": labels, "series": 0})
    series_hashes = _infer_series_hashes(dataset, plan)
    if series_hashes is not None:
        frame = frame.with_columns(series=series_hashes)
    period_means = frame.group_by("series", "time", maintain_order=True).mean()
    return float(period_means.select(pl.col("value").diff().over("series").abs().mean()).item() or 1.0)


def _infer_series_hashes(dataset: Dataset, plan: Plan) -> pl.Series | None:
    """Return a hash of each row's series, or None if the rows are treated as a single series.

    The series key is the column (or `plan.entity`) with the fewest values among those that, with the time, identify
    a row. Its series must average more than two rows.
    """
    row_count = len(dataset)
    if len(np.unique(dataset.times)) == row_count:
        return None
    candidate_keys: list[tuple[str, ...]] = [(name,) for name in dataset.frame.columns if name != plan.target]
    if plan.entity:
        candidate_keys.append(plan.entity)
    identifying_hashes = []
    for key in candidate_keys:
        hashes = pl.DataFrame([dataset.frame[name] for name in key]).hash_rows()
        if pl.DataFrame({"series": hashes, "time": dataset.times}).n_unique() == row_count:
            identifying_hashes.append(hashes)
    if not identifying_hashes:
        return None
    coarsest_hashes = min(identifying_hashes, key=pl.Series.n_unique)
    return coarsest_hashes if coarsest_hashes.n_unique() < row_count / 2 else None
