"""`ClassificationTarget`: a label encoder that tolerates differences of letter case, spacing and boolean format."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.core.metrics.scores import CLASSIFICATION_METRICS, predict_class_indices
from latewood.data.dataset import Dataset
from latewood.data.normalize import BOOLEAN_LABELS, normalize_label, sort_labels
from latewood.data.target_column import MAX_CLASS_COUNT
from latewood.io.options import PARSER_VERSION, ColumnFormat
from latewood.io.parsing.numbers import parse_number
from latewood.preprocessing.column_encoder import factorize_column
from latewood.targets.base import ClassLabel, Target
from latewood.targets.objectives import Objective

_UNKNOWN_CLASS_INDEX = -1
_MAX_INDICATOR_COLUMNS = 4  # Limits the width of a multiclass target encoding.
_FALSE_LABELS, _TRUE_LABELS = BOOLEAN_LABELS


class _ClassLookup(NamedTuple):
    """Class indices by the exact text of a label, and by its normalized text."""

    exact: dict[str, int]
    normalized: dict[str | None, int]


class ClassificationTarget(Target, frozen=True, tag="classification"):
    """A categorical target.

    Its encoded labels are indices into `classes`, of shape (row_count,), with -1 for a label that training never saw.
    Its predictions are probabilities of shape (row_count, class_count).

    Attributes:
        classes: The class labels, each in its most frequent form in the training rows. Boolean labels take the
            most frequent pair of forms, such as "no" and "yes".
        positive_index: The index of the positive class.
    """

    task = "classification"
    metrics = CLASSIFICATION_METRICS

    classes: tuple[ClassLabel, ...] = ()
    positive_index: int = msgspec.field(default=0, name="positive")

    @classmethod
    def get_default_metric(cls, plan: Plan) -> str:
        return "logloss"

    @classmethod
    def resolve_plan(cls, plan: Plan, dataset: Dataset, can_disable_log_target: bool = False) -> Plan:
        """Reject the settings of regression, and return `plan` with the threshold that its costs imply."""
        _reject_regression_settings(plan)
        if (plan.cost_miss is None) != (plan.cost_false_alarm is None):
            raise LatewoodError(
                "only one misclassification cost was given, and the threshold depends on their ratio.",
                f"Give both {format_argument('cost_miss')} and {format_argument('cost_false_alarm')}.",
            )
        if plan.cost_miss and plan.cost_false_alarm and plan.threshold is None:
            # Above this probability, predicting the positive class has the lower expected cost.
            return replace(plan, threshold=plan.cost_false_alarm / (plan.cost_false_alarm + plan.cost_miss))
        return plan

    @classmethod
    def fit(cls, dataset: Dataset, plan: Plan) -> Self:
        """Learn the classes. The positive one is `plan.positive`, else a label such as "yes", else the rarest."""
        row_counts, label_by_key = _count_classes(dataset.frame[plan.target], dataset.schema.formats[plan.target])
        _check_class_count(row_counts, label_by_key, plan)
        keys = sort_labels(row_counts)
        target = cls(plan.target, plan.weight, classes=tuple(label_by_key[key] for key in keys))
        true_keys = [key for key in keys if key in _TRUE_LABELS]
        if plan.positive:
            positive_index = target.get_class_index(plan.positive)
        elif len(keys) == 2 and true_keys:
            positive_index = keys.index(true_keys[0])
        else:
            positive_index = keys.index(min(keys, key=row_counts.__getitem__))
        if len(keys) > 2 and (plan.increasing or plan.decreasing):
            raise LatewoodError(
                f'"{plan.target}" has {len(keys)} classes, so it cannot have a monotonic constraint.',
                f"Leave out {format_argument('increasing')} and {format_argument('decreasing')}, or predict one "
                "class against the rest.",
            )
        return msgspec.structs.replace(target, positive_index=positive_index)

    def get_objective(self, plan: Plan) -> Objective:
        return Objective("classes", self.class_count)

    def encode(self, frame: pl.DataFrame) -> np.ndarray:
        """Return each row's class index, or -1 if its label is missing or is no class."""
        distinct_values, inverse = factorize_column(frame[self.name])
        return np.array([self._find_class_index(value) for value in distinct_values])[inverse]

    def decode(self, y_true: np.ndarray) -> np.ndarray:
        """Return the label of each class index."""
        return np.array(self.classes)[y_true]

    def to_numeric(self, y_true: np.ndarray) -> np.ndarray:
        """Return 1.0 for the positive class and 0.0 for any other."""
        return (y_true == self.positive_index) * 1.0

    def build_target_matrix(self, y_true: np.ndarray, plan: Plan, class_fractions: np.ndarray) -> np.ndarray:
        """Return the class index for a binary target, and otherwise an indicator of each most frequent class."""
        if self.class_count <= 2:
            return y_true[:, None].astype(float)
        frequent_classes = np.argsort(-class_fractions, kind="stable")[:_MAX_INDICATOR_COLUMNS]
        return (y_true[:, None] == frequent_classes).astype(float)

    def build_ideal_predictions(self, y_true: np.ndarray) -> np.ndarray:
        """Return one-hot probabilities, smoothed so that a logarithm of them is finite."""
        return 0.98 * np.eye(self.class_count)[y_true] + 0.02 / self.class_count

    @cached_property
    def probability_columns(self) -> tuple[str, ...]:
        """The name of each class's column of probabilities."""
        return tuple(f"p_{label}" for label in self.classes)

    @property
    def output_columns(self) -> tuple[str, ...]:
        return ("prediction", *self.probability_columns)

    def compute_output_columns(self, predictions: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
        """Return the predicted label, and the probability of each class."""
        columns = {"prediction": self.decode(self.predict_class_indices(predictions, threshold))}
        for class_index, name in enumerate(self.probability_columns):
            columns[name] = predictions[:, class_index]
        return columns

    def compute_unknown_mask(self, y_true: np.ndarray) -> np.ndarray:
        return y_true == _UNKNOWN_CLASS_INDEX

    @property
    def output_count(self) -> int:
        return self.class_count

    def format_output_name(self, output_index: int) -> str:
        return f"P({self.name} = {self.classes[output_index]})"

    def predict_class_indices(self, probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
        """Return the index of each row's predicted class, of shape (row_count,).

        Args:
            probabilities: Of shape (row_count, class_count).
            threshold: The positive class is predicted if and only if its probability is at least this, and otherwise
                the most probable other class is. With None, the most probable class is predicted.
        """
        return predict_class_indices(probabilities, self.positive_index, threshold)

    def get_class_index(self, label: ClassLabel) -> int:
        """Return the index of `label` in `classes`, or raise a `LatewoodError` if it is no class."""
        class_index = self._find_class_index(label)
        if class_index == _UNKNOWN_CLASS_INDEX:
            raise make_unknown_name_error("class", str(label), map(str, self.classes))
        return class_index

    def _find_class_index(self, value: Any) -> int:
        if value is None:
            return _UNKNOWN_CLASS_INDEX
        # An exact match has priority, since "3.1" and "3.10" may both be classes.
        normalized_match = self._lookup.normalized.get(normalize_label(value), _UNKNOWN_CLASS_INDEX)
        return self._lookup.exact.get(str(value).strip(), normalized_match)

    @cached_property
    def _lookup(self) -> _ClassLookup:
        indexed_labels = list(enumerate(self.classes))[::-1]  # Reversed, so that the first of equal labels wins.
        exact = {str(label): index for index, label in indexed_labels}
        normalized = {normalize_label(label): index for index, label in indexed_labels if normalize_label(label)}
        # If the two classes are false and true, every other form of a boolean matches them too.
        aliases = {
            alias: normalized[key] for forms in BOOLEAN_LABELS for key in forms if key in normalized for alias in forms
        }
        if self.class_count == 2 and len(aliases) == len(_FALSE_LABELS + _TRUE_LABELS):
            normalized = normalized | aliases
        return _ClassLookup(exact, normalized)


def _reject_regression_settings(plan: Plan) -> None:
    if plan.log_target or plan.trend != "none" or plan.history == "baseline":
        raise LatewoodError(
            "a log target, a trend and a lag base margin are for numbers, not classes.", "Take them out of the plan."
        )
    if plan.loss:
        raise LatewoodError(
            f"the {plan.loss} loss is for numbers, and the target is read as classes.",
            f"Leave out {format_argument('loss')}, or pass {format_argument('task', 'regression')}.",
        )
    if plan.quantiles:
        raise LatewoodError(
            f'{format_argument("quantile")} is for numbers, and "{plan.target}" is read as classes.',
            f"Leave it out, or pass {format_argument('task', 'regression')}.",
        )


def _count_classes(column: pl.Series, column_format: ColumnFormat) -> tuple[Counter[str], dict[str, ClassLabel]]:
    """Return the row count and the most frequent form of each class of `column`, both keyed by `_get_class_key`."""
    row_counts = Counter[str]()
    label_by_key: dict[str, ClassLabel] = {}
    value_counts = column.alias("value").value_counts().iter_rows()
    for value, row_count in sorted(value_counts, key=lambda pair: (-pair[1], pair[0])):
        key = _get_class_key(value, column_format)
        row_counts[key] += row_count
        label_by_key.setdefault(key, key in _TRUE_LABELS if column_format.logical_type == "boolean" else value)
    return _merge_boolean_formats(row_counts), label_by_key


def _get_class_key(value: Any, column_format: ColumnFormat) -> str:
    """Return the text that identifies the class of `value`.

    Numeric text in a text column is only stripped, so "3.1" and "3.10" are two classes. Any other value is normalized,
    so letter case and spacing do not distinguish classes.
    """
    is_text_column = column_format.logical_type == "text" and column_format.parser_version >= PARSER_VERSION
    if is_text_column and isinstance(value, str) and parse_number(value) is not None:
        return value.strip()
    return normalize_label(value) or str(value).casefold()


def _merge_boolean_formats(row_counts: Counter[str]) -> Counter[str]:
    """Return `row_counts` under the most frequent false/true pair, if every key is a form of a boolean.

    A single letter without its opposite, such as `t` beside `y` and `n`, is a separate class. Keys that are all
    numerals, such as `0`, `1` and `01`, stay distinct too.
    """
    pairs = [pair for pair in zip(*BOOLEAN_LABELS, strict=True) if all(key in row_counts for key in pair)]
    unpaired_keys = row_counts.keys() - {key for pair in pairs for key in pair}
    are_all_boolean = all(normalize_label(key) in _FALSE_LABELS + _TRUE_LABELS for key in unpaired_keys)
    has_unpaired_letter = any(len(key) == 1 and key.isalpha() for key in unpaired_keys)
    has_word = any(map(str.isalpha, row_counts))
    if not pairs or not are_all_boolean or has_unpaired_letter or not has_word:
        return row_counts
    false_key, true_key = max(pairs, key=lambda pair: row_counts[pair[0]] + row_counts[pair[1]])
    merged_counts = Counter[str]()
    for key, row_count in row_counts.items():
        merged_counts[true_key if normalize_label(key) in _TRUE_LABELS else false_key] += row_count
    return merged_counts


def _check_class_count(row_counts: Counter[str], label_by_key: dict[str, ClassLabel], plan: Plan) -> None:
    if 2 <= len(row_counts) <= MAX_CLASS_COUNT:
        return
    remedy = f"Group the rare ones, or check {format_argument('target')}."
    if any(parse_number(key) is not None for key in row_counts):
        remedy += f" If these are numbers, pass {format_argument('task', 'regression')}."
    raise LatewoodError(
        f'"{plan.target}" has {len(row_counts):,} classes ({format_quoted_names(label_by_key.values(), max_count=3)}), '
        f"and latewood takes 2 to {MAX_CLASS_COUNT}.",
        remedy,
    )
