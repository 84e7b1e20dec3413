"""Random forests (Breiman, 2001) with the interface of scikit-learn's `RandomForestRegressor` and its classifier.

This module validates parameters and inputs. `latewood.trees` grows and traverses the trees, which a `Forest` stores in
flat arrays. Pickles store the estimators' attributes by name, the private ones too.
"""

import copy
import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, RealNotInt, StrOptions
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from latewood.core.executor import Executor, get_cpu_count
from latewood.estimators.input_encoding import encode_columns, infer_categories
from latewood.trees import predictor
from latewood.trees.bagging.fit import (
    ForestFitInputs,
    RandomForestParams,
    compute_in_bag_bits,
    generate_tree_seeds,
    grow_forest,
    prepare_forest_inputs,
)
from latewood.trees.forest import Forest, compute_impurity_importance, compute_median_depth, merge_forests
from latewood.trees.ranks import rank_features

# Arguments of scikit-learn's `validate_data`.
_VALIDATION_OPTIONS = {"dtype": np.float64, "ensure_all_finite": False, "accept_sparse": True}


def _make_integer_constraint(minimum: int) -> Interval:
    return Interval(Integral, minimum, None, closed="left")


class _EncodedTarget(NamedTuple):
    """The target in the form that trees are grown on.

    Attributes:
        values: Floats for regression, or class indices, of shape (row_count,).
        class_count: 0 for regression.
        sample_weight: The sample weights times any class weights, or None if there are neither.
    """

    values: np.ndarray
    class_count: int
    sample_weight: np.ndarray | None


class _ForestEstimator(BaseEstimator):
    """Base class of the forest estimators. Parameters have the same meaning as in scikit-learn's forests."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_estimators": [_make_integer_constraint(1)],
        "max_depth": [_make_integer_constraint(1), None],
        "min_samples_split": [_make_integer_constraint(2), Interval(RealNotInt, 0, 1, closed="right")],
        "min_samples_leaf": [_make_integer_constraint(1), Interval(RealNotInt, 0, 1, closed="neither")],
        "max_features": [
            _make_integer_constraint(1),
            Interval(RealNotInt, 0, 1, closed="right"),
            StrOptions({"sqrt", "log2"}),
            None,
        ],
        "max_samples": [_make_integer_constraint(1), Interval(RealNotInt, 0, None, closed="neither"), None],
        "bootstrap": ["boolean"],
        "oob_score": ["boolean", callable],
        "warm_start": ["boolean"],
        "n_jobs": [_make_integer_constraint(1), Interval(Integral, None, -1, closed="right"), None],
        "random_state": ["random_state"],
        "monotonic_cst": ["array-like", None],
    }
    forest_: Forest

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees or, with `warm_start`, add trees up to `n_estimators`.

        Args:
            X: An array, sparse matrix or frame of shape (row_count, feature_count). It may have missing values, text
                and dates.
            y: The target, of shape (row_count,).
            sample_weight: Shape (row_count,). These are sampling probabilities if rows are sampled, and ordinary
                weights if every tree uses every row.
        """
        self._validate_params()
        previous_forest = self.forest_ if self.warm_start and hasattr(self, "forest_") else None
        is_first_fit = previous_forest is None
        if is_first_fit:
            self._categories = infer_categories(X)
        X, y = validate_data(self, encode_columns(X, self._categories), y, reset=is_first_fit, **_VALIDATION_OPTIONS)
        X = _to_dense(X)
        if np.isinf(X).any():
            raise ValueError("Input X contains infinity. Replace it with NaN or a number.")
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        target = self._encode_target(y, sample_weight, is_warm_start=not is_first_fit)
        if target.sample_weight is not None and not target.sample_weight.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        if self.oob_score and not self.bootstrap and self.max_samples is None:
            raise ValueError("Out of bag estimation needs bootstrap=True, or max_samples.")
        previous_tree_count = previous_forest.tree_count if previous_forest else 0
        if self.n_estimators < previous_tree_count:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be at least the {previous_tree_count} trees grown, with "
                "warm_start=True."
            )

        if is_first_fit:
            self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        tree_seeds = generate_tree_seeds(self._seed, self.n_estimators)
        executor = Executor(self._get_thread_count())
        # Trees are grown on each value's rank within its feature. `thresholds` maps ranks back to split values.
        ranked_features, thresholds = rank_features(X, executor.thread_count)
        params = self._resolve_params(len(X), X.shape[1], target.sample_weight)
        inputs = prepare_forest_inputs(ranked_features, target.values, target.class_count, target.sample_weight, params)
        if self.n_estimators == previous_tree_count:
            warnings.warn("Warm-start fitting without increasing n_estimators does not fit new trees.", stacklevel=2)
        else:
            forest = grow_forest(inputs, thresholds, tree_seeds[previous_tree_count:], executor)
            if previous_forest:
                # The second argument is `Forest.divisor`, which turns the sum of the trees' outputs into their mean.
                forest = merge_forests([previous_forest, forest], float(self.n_estimators))
            self.forest_ = forest
        if self.oob_score:
            self._score_out_of_bag(X, target.values, inputs, tree_seeds)
        return self

    def apply(self, X: Any) -> np.ndarray:
        """Return the index of the leaf that each row reaches in each tree, of shape (row_count, tree_count)."""
        X = self._validate_inference_input(X)
        return predictor.find_leaf_indices(self.forest_, X, self._get_thread_count()).astype(np.intp)

    def predict_per_tree(self, X: Any) -> np.ndarray:
        """Return each tree's predictions.

        Returns:
            Values of shape (row_count, tree_count), or probabilities of shape (row_count, tree_count, class_count).
        """
        X = self._validate_inference_input(X)
        return self._convert_outputs(predictor.predict_per_tree(self.forest_, X, self._get_thread_count()))

    @property
    def estimators_(self) -> list[Self]:
        """Each tree as a fitted estimator with `n_estimators=1`."""
        check_is_fitted(self)
        estimators = [object.__new__(type(self)) for _ in range(self.forest_.tree_count)]
        for index, estimator in enumerate(estimators):
            single_tree = self.forest_.slice_trees(index, index + 1)._replace(divisor=1.0)
            estimator.__dict__.update(vars(self), n_estimators=1, forest_=single_tree)
        return estimators

    @property
    def feature_importances_(self) -> np.ndarray:
        """The impurity-based feature importances, of shape (feature_count,)."""
        check_is_fitted(self)
        return compute_impurity_importance(self.forest_, self.criterion in ("entropy", "log_loss"))

    @property
    def n_nodes_(self) -> int:
        """The total number of nodes in all trees."""
        return len(self.forest_.nodes)

    @property
    def median_depth_(self) -> float:
        """The median over the trees of their maximum depth."""
        return compute_median_depth(self.forest_)

    def __getstate__(self) -> dict[str, Any]:
        state = copy.copy(super().__getstate__())
        if "forest_" in state:  # Merging drops the thresholds that no tree uses.
            state["forest_"] = merge_forests([self.forest_], self.forest_.divisor)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"monotonic_cst": None, **state})  # Older pickles lack this parameter.
        if hasattr(self, "forest_") and not self.forest_.nodes.flags.writeable:  # Memory-mapped, as joblib may do.
            self.forest_ = copy.deepcopy(self.forest_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def _encode_target(self, y: np.ndarray, sample_weight: np.ndarray | None, is_warm_start: bool) -> _EncodedTarget:
        """Validate and encode `y`. A classifier also sets `classes_`."""
        raise NotImplementedError

    def _convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert raw tree outputs, whose last axis is the output index, to values or class probabilities."""
        raise NotImplementedError

    def _set_oob_attributes(self, predictions: np.ndarray, y_true: np.ndarray, has_prediction: np.ndarray) -> None:
        """Store the out-of-bag `predictions`, and score the rows in the mask `has_prediction`."""
        raise NotImplementedError

    def _get_thread_count(self) -> int:
        job_count = -1 if self.n_jobs is None else int(self.n_jobs)
        return job_count if job_count > 0 else max(1, get_cpu_count() + 1 + job_count)

    def _resolve_params(self, row_count: int, feature_count: int, weights: np.ndarray | None) -> RandomForestParams:
        """Return the hyperparameters with each fraction or named rule converted to a count."""

        def to_row_count(size: float) -> int:
            return int(size) if isinstance(size, Integral) else math.ceil(size * row_count)

        max_samples = self._resolve_max_samples(row_count, weights)
        constraints = self._validate_monotonic_constraints(feature_count)
        return RandomForestParams(
            max_features=self._resolve_max_features(feature_count),
            min_samples_leaf=to_row_count(self.min_samples_leaf),
            min_samples_split=to_row_count(self.min_samples_split),
            max_depth=None if self.max_depth is None else int(self.max_depth),
            uses_entropy=self.criterion in ("entropy", "log_loss"),
            max_samples=max_samples,
            uses_bootstrap=bool(self.bootstrap),
            uses_balanced_weights=bool(self.bootstrap) and getattr(self, "class_weight", None) == "balanced_subsample",
            increasing_features=tuple(np.flatnonzero(constraints > 0).tolist()),
            decreasing_features=tuple(np.flatnonzero(constraints < 0).tolist()),
        )

    def _resolve_max_features(self, feature_count: int) -> int:
        if isinstance(self.max_features, Integral):
            return int(self.max_features)
        if isinstance(self.max_features, Real):
            fraction: Any = self.max_features
            return max(1, int(fraction * feature_count))
        count_by_rule = {"sqrt": math.sqrt(feature_count), "log2": math.log2(feature_count), None: feature_count}
        return max(1, int(count_by_rule[self.max_features]))

    def _resolve_max_samples(self, row_count: int, weights: np.ndarray | None) -> int | None:
        if self.max_samples is None:
            return None
        sample_size = self.max_samples
        if not isinstance(sample_size, Integral):
            total_weight = weights.sum() if weights is not None and self.bootstrap else row_count
            sample_size = sample_size * total_weight
        if not self.bootstrap and sample_size > row_count:
            raise ValueError(
                f"max_samples={self.max_samples} draws more than the {row_count} rows, which needs bootstrap=True."
            )
        return max(1, int(sample_size))

    def _validate_monotonic_constraints(self, feature_count: int) -> np.ndarray:
        """Return -1, 0 or 1 for each feature."""
        if self.monotonic_cst is None:
            return np.zeros(feature_count)
        constraints = np.asarray(self.monotonic_cst)
        if constraints.shape != (feature_count,) or not np.isin(constraints, (-1, 0, 1)).all():
            raise ValueError(f"monotonic_cst must hold -1, 0 or 1 for each of the {feature_count} features of X.")
        if getattr(self, "n_classes_", 0) > 2:
            raise ValueError("Monotonicity constraints are not supported with multiclass classification.")
        return constraints

    def _validate_inference_input(self, X: Any) -> np.ndarray:
        """Check that the estimator is fitted, and return `X` as a dense float64 matrix."""
        # scikit-learn's validation takes longer than predicting one row, so a matrix that needs none skips it.
        is_float_matrix = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2 and len(X) > 0
        if (
            is_float_matrix
            and hasattr(self, "forest_")
            and X.shape[1] == self.n_features_in_
            and not hasattr(self, "feature_names_in_")
        ):
            return X
        check_is_fitted(self)
        return _to_dense(validate_data(self, encode_columns(X, self._categories), reset=False, **_VALIDATION_OPTIONS))

    def _predict_mean(self, X: Any) -> np.ndarray:
        """Return the mean over the trees of their values or class probabilities."""
        X = self._validate_inference_input(X)
        return self._convert_outputs(predictor.predict_forest(self.forest_, X, self._get_thread_count()))

    def _score_out_of_bag(
        self, X: np.ndarray, y_true: np.ndarray, inputs: ForestFitInputs, tree_seeds: np.ndarray
    ) -> None:
        thread_count = self._get_thread_count()
        in_bag_bits = compute_in_bag_bits(inputs.row_sampler, len(X), tree_seeds, thread_count)
        outputs = predictor.predict_out_of_bag(self.forest_, X, in_bag_bits, thread_count)
        has_prediction = ~np.isnan(outputs[:, 0])  # False for a row that is in every tree's sample.
        self.oob_coverage_ = float(has_prediction.mean())
        self.oob_score_ = math.nan
        self._set_oob_attributes(self._convert_outputs(outputs), y_true, has_prediction)


class ForestRegressor(RegressorMixin, _ForestEstimator):
    """A replacement for scikit-learn's `RandomForestRegressor`. Parameters match, but `n_jobs=None` uses all cores.

    Attributes:
        oob_prediction_: With `oob_score`, each training row's out-of-bag prediction, or NaN if it has none.
        oob_coverage_: With `oob_score`, the fraction of training rows that have an out-of-bag prediction.
        oob_score_: With `oob_score`, the score of those rows: R², unless `oob_score` is a function.
    """

    _parameter_constraints: ClassVar = {
        **_ForestEstimator._parameter_constraints,
        "criterion": [StrOptions({"squared_error"})],
    }

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: float | str | None = 1.0,
        bootstrap: bool = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
    ) -> None:
        _store_parameters(self, locals())

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean prediction of the trees, of shape (row_count,)."""
        return self._predict_mean(X)

    def _encode_target(self, y: np.ndarray, sample_weight: np.ndarray | None, is_warm_start: bool) -> _EncodedTarget:
        values = y.astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError("Input y contains NaN or infinity.")
        return _EncodedTarget(values, 0, sample_weight)

    def _convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0]

    def _set_oob_attributes(self, predictions: np.ndarray, y_true: np.ndarray, has_prediction: np.ndarray) -> None:
        self.oob_prediction_ = predictions
        if has_prediction.any():
            compute_score = self.oob_score if callable(self.oob_score) else r2_score
            self.oob_score_ = compute_score(y_true[has_prediction], predictions[has_prediction])


class ForestClassifier(ClassifierMixin, _ForestEstimator):
    """A replacement for scikit-learn's `RandomForestClassifier`. Parameters match, but `n_jobs=None` uses all cores.

    Attributes:
        classes_: The distinct labels of `y`, sorted.
        oob_decision_function_: With `oob_score`, each training row's out-of-bag probabilities, or NaN if it has none.
        oob_coverage_: With `oob_score`, the fraction of training rows that have an out-of-bag prediction.
        oob_score_: With `oob_score`, the score of those rows: accuracy, unless `oob_score` is a function.
    """

    _parameter_constraints: ClassVar = {
        **_ForestEstimator._parameter_constraints,
        "criterion": [StrOptions({"gini", "entropy", "log_loss"})],
        "class_weight": [StrOptions({"balanced", "balanced_subsample"}), dict, None],
    }

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: float | str | None = "sqrt",
        bootstrap: bool = True,
        oob_score: Any = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        class_weight: Any = None,
        max_samples: float | None = None,
        monotonic_cst: Any = None,
    ) -> None:
        _store_parameters(self, locals())

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row, of shape (row_count,)."""
        class_indices = self._predict_mean(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (row_count, class_count), in the order of `classes_`."""
        return self._predict_mean(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the natural logarithm of `predict_proba`, which is -inf for a probability of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def _encode_target(self, y: np.ndarray, sample_weight: np.ndarray | None, is_warm_start: bool) -> _EncodedTarget:
        check_classification_targets(y)
        classes = np.unique(y)
        class_indices = np.searchsorted(classes, y)
        if is_warm_start and not np.array_equal(classes, self.classes_):
            raise ValueError("With warm_start=True, y must have the classes of the first fit.")
        self.classes_: np.ndarray = classes
        self.n_classes_ = len(classes)
        is_balanced_per_tree = self.class_weight == "balanced_subsample" and self.bootstrap
        if self.class_weight is None or is_balanced_per_tree:
            return _EncodedTarget(class_indices, len(classes), sample_weight)
        if isinstance(self.class_weight, dict):
            row_weights = compute_sample_weight(self.class_weight, y)
        else:
            class_weights = compute_class_weight("balanced", classes=classes, y=y, sample_weight=sample_weight)
            row_weights = class_weights[class_indices]
        if sample_weight is not None:
            # A class whose rows all have weight 0 has an infinite balanced weight, and inf * 0 is NaN.
            row_weights = np.where(sample_weight > 0, row_weights, 0) * sample_weight
        return _EncodedTarget(class_indices, len(classes), row_weights)

    def _convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        if outputs.shape[-1] > 1:
            return outputs[..., : self.n_classes_]
        probabilities = outputs.clip(0, 1)  # A binary forest stores only the probability of the second class.
        return np.concatenate([1 - probabilities, probabilities], axis=-1)[..., : self.n_classes_]

    def _set_oob_attributes(self, predictions: np.ndarray, y_true: np.ndarray, has_prediction: np.ndarray) -> None:
        self.oob_decision_function_ = predictions
        if has_prediction.any():
            compute_score = self.oob_score if callable(self.oob_score) else accuracy_score
            self.oob_score_ = compute_score(y_true[has_prediction], predictions[has_prediction].argmax(axis=1))


def _store_parameters(estimator: _ForestEstimator, arguments: dict[str, Any]) -> None:
    """Set each of a constructor's `arguments` as an attribute of the same name, as scikit-learn requires."""
    estimator.__dict__.update({name: value for name, value in arguments.items() if name != "self"})


def _to_dense(X: Any) -> np.ndarray:
    return X.toarray() if hasattr(X, "toarray") else X
