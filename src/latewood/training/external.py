"""Cross-validates a user's scikit-learn estimator on latewood's folds, beside the same baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.core.executor import Executor
from latewood.core.frames import to_pandas
from latewood.core.metrics.scores import compute_all_scores, compute_score
from latewood.data.dataset import Dataset
from latewood.features.cache import FeatureCache
from latewood.features.pipeline import resolve_transformer_specs
from latewood.model_selection.baselines import check_against_baselines, evaluate_baselines
from latewood.model_selection.cross_validation import (
    CrossValidation,
    FoldPredictions,
    cross_validate,
)
from latewood.model_selection.splitters import Fold
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget
from latewood.training.evaluate import ValidationScores
from latewood.training.fit import compute_max_fit_rows

# What an estimator receives: the raw columns as a frame, those columns encoded as numbers, or those numbers and the
# plan's derived features.
EstimatorInputMode = Literal["columns", "numbers", "features"]

_MAX_SCORED_TRAINING_ROWS = 10_000


@dataclass(frozen=True)
class FittedEstimator:
    """A scikit-learn estimator that was fitted to one fold, as a `FoldModel` for `cross_validate`.

    Attributes:
        estimator: The fitted clone.
        encode_frame: Converts a dataset's frame to the estimator's input.
        target: Encodes the labels.
        threshold: The decision threshold for two classes, if the plan has one.
        training_score: The plan's metric on a subsample of the training rows.
    """

    estimator: Any
    encode_frame: Callable[[pl.DataFrame], Any]
    target: Target
    threshold: float | None
    training_score: float

    def predict_dataset(self, dataset: Dataset) -> FoldPredictions:
        """Return the predictions for the labeled rows of `dataset`, with their true values."""
        y_pred = _predict_outputs(self.estimator, self.encode_frame(dataset.frame), self.target)
        scoring = self.target.build_scoring_params(dataset.frame).with_threshold(self.threshold)
        return FoldPredictions(dataset, self.target.encode(dataset.frame), y_pred, scoring=scoring)


@dataclass(frozen=True)
class ExternalEstimator:
    """A user's unfitted scikit-learn estimator, and its input mode. With None, the mode is inferred from its parts."""

    estimator: Any
    input_mode: EstimatorInputMode | None

    def cross_validate(
        self, folds: Sequence[Fold], plan: Plan, target: Target, executor: Executor
    ) -> CrossValidation[FittedEstimator]:
        """Fit a clone of the estimator to each fold, and predict that fold's validation rows.

        Args:
            folds: At least one fold, latest first.
            plan: The resolved plan (model configuration), which supplies the input columns, the features and the
                metric.
            target: Encodes the labels of all folds.
            executor: Supplies the threads that compute the features.

        Returns:
            The validation predictions of every fold, and the first fold's fitted estimator.
        """
        _check_estimator(self.estimator, target)
        return cross_validate(lambda _, fold: self._fit(fold.train, plan, target, executor), folds, str(plan.metric))

    def _fit(self, train_set: Dataset, plan: Plan, target: Target, executor: Executor) -> FittedEstimator:
        from sklearn.base import clone

        input_mode = self.input_mode or _infer_input_mode(self.estimator)
        dataset, inputs, encode_frame = _build_training_inputs(input_mode, train_set, plan, target, executor)
        y_true = target.encode(dataset.frame)
        scoring = target.build_scoring_params(dataset.frame)
        estimator = clone(self.estimator)
        fit_params = {} if scoring.sample_weight is None else {_get_weight_parameter(estimator): scoring.sample_weight}
        estimator.fit(inputs, y_true, **fit_params)
        subset = slice(None, None, len(dataset) // _MAX_SCORED_TRAINING_ROWS + 1)
        y_pred = _predict_outputs(estimator, inputs[subset], target)
        subset_scoring = scoring.with_threshold(plan.threshold)[subset]
        training_score = compute_score(str(plan.metric), y_true[subset], y_pred, subset_scoring)
        return FittedEstimator(estimator, encode_frame, target, plan.threshold, training_score)

    def evaluate_folds(
        self, folds: Sequence[Fold], plan: Plan, target: Target, group_columns: tuple[str, ...], executor: Executor
    ) -> ValidationScores:
        """Cross-validate the estimator and compare it with the baselines.

        Args:
            folds: At least one fold, latest first.
            plan: The resolved plan (model configuration), which supplies the input columns, the features and the
                metric.
            target: Encodes the labels of all folds.
            group_columns: The columns by which the baselines group rows. It may be empty.
            executor: Supplies the threads that compute the features.

        Returns:
            The scores. Those that describe trees are None or 0.
        """
        backtest, first_model = self.cross_validate(folds, plan, target, executor)
        baselines = evaluate_baselines(backtest, [fold.train for fold in folds], target, group_columns)
        return ValidationScores(
            metric=backtest.metric,
            score=backtest.score,
            scores=compute_all_scores(backtest.y_true, backtest.y_pred, target.positive_index, backtest.scoring),
            baselines={name: baseline.score for name, baseline in baselines.items()},
            training=first_model.training_score,
            out_of_bag=None,
            forest_score=None,
            nodes=0,
            median_depth=0.0,
            folds=len(folds),
            beats_baselines=not check_against_baselines(backtest, baselines, "validation"),
        )


def _check_estimator(estimator: Any, target: Target) -> None:
    """Raise `LatewoodError` unless `estimator` is an estimator instance that suits the task of `target`."""
    if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in ("fit", "predict", "get_params")):
        raise LatewoodError(f"{estimator!r:.60} is not a scikit-learn estimator.", "Give one such as Ridge().")
    if not isinstance(target, RegressionTarget | ClassificationTarget):
        raise target.make_unsupported_error("a scikit-learn estimator")
    is_classification = isinstance(target, ClassificationTarget)
    if is_classification != hasattr(estimator, "predict_proba"):
        label_type = "classes" if is_classification else "numbers"
        remedy = "Give a classifier that has predict_proba." if is_classification else "Give a regressor."
        message = f'"{target.name}" holds {label_type}, which {type(estimator).__name__} does not score.'
        raise LatewoodError(message, remedy)


def _infer_input_mode(estimator: Any) -> EstimatorInputMode:
    """Return "columns" if `estimator` or a part of it encodes raw columns itself, and "numbers" otherwise."""
    class_names = {type(part).__name__ for part in (estimator, *estimator.get_params().values())}
    return "columns" if class_names & {"ColumnTransformer", "Preparer", "Regressor", "Classifier"} else "numbers"


class _TrainingInputs(NamedTuple):
    dataset: Dataset  # The training rows, subsampled if their feature matrix would not fit in memory.
    inputs: Any
    encode_frame: Callable[[pl.DataFrame], Any]


def _build_training_inputs(
    input_mode: EstimatorInputMode, train_set: Dataset, plan: Plan, target: Target, executor: Executor
) -> _TrainingInputs:
    """Encode `train_set` for an estimator, and return the function that encodes other rows alike."""
    from sklearn.impute import SimpleImputer

    input_modes = get_args(EstimatorInputMode)
    if input_mode not in input_modes:
        raise make_unknown_name_error(f"value of {format_argument('on')}", str(input_mode), input_modes)
    if input_mode == "columns":
        select_columns = partial(_select_raw_columns, names=[*plan.time, *plan.inputs])
        return _TrainingInputs(train_set, select_columns(train_set.frame), select_columns)
    cache = FeatureCache(train_set, target, plan, executor, compute_max_fit_rows(train_set))
    transformer_specs = resolve_transformer_specs(plan) if input_mode == "features" else ()
    pipeline, inputs = cache.get_pipeline_and_inputs(transformer_specs, plan)
    encoder = cache.build_row_encoder(pipeline)
    feature_indices = [
        index
        for index, feature in enumerate(pipeline.features)
        if feature.role != "key" and feature.name not in plan.drop_features
    ]
    # Few estimators accept missing values, so each becomes the training median and an indicator.
    imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    training_matrix = imputer.fit_transform(inputs.feature_matrix[:, feature_indices])

    def encode_frame(frame: pl.DataFrame) -> np.ndarray:
        return imputer.transform(encoder.encode_frame(frame, executor.thread_count).feature_matrix[:, feature_indices])

    return _TrainingInputs(cache.sample_dataset, training_matrix, encode_frame)


def _select_raw_columns(frame: pl.DataFrame, names: list[str]) -> Any:
    """Return the columns `names` as a pandas frame, which most transformers expect, or else as a Polars frame."""
    columns = [frame[name] for name in names]
    return to_pandas(columns) if find_spec("pandas") else pl.DataFrame(columns)


def _get_weight_parameter(estimator: Any) -> str:
    """Return the keyword by which `estimator.fit` takes sample weights. A pipeline routes them to its last step."""
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(estimator, "steps", None):
        step_name, final_estimator = steps[-1]
        return f"{step_name}__{_get_weight_parameter(final_estimator)}"
    is_meta_estimator = hasattr(estimator, "estimator")
    if not has_fit_parameter(estimator, "sample_weight") and not is_meta_estimator:
        raise LatewoodError(
            f"the rows have weights, and {type(estimator).__name__} takes none.", "Give one that takes sample_weight."
        )
    return "sample_weight"


def _predict_outputs(estimator: Any, inputs: Any, target: Target) -> np.ndarray:
    """Return predictions of shape (row_count,), or probabilities of shape (row_count, class_count)."""
    if isinstance(target, RegressionTarget):
        return np.asarray(estimator.predict(inputs), float).ravel()
    probabilities = np.zeros((len(inputs), target.class_count))  # A fold's training rows may lack a class.
    probabilities[:, estimator.classes_] = estimator.predict_proba(inputs)
    return probabilities
