"""Remove invalid values, such as "pending", -999 or a typing error, from a target that has few classes.

Treated as a class, one such value would turn binary classification into multiclass classification or regression.
Classes are compared as normalized labels: text in which letter case, spacing and number format are canonical.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import format_quoted_names
from latewood.data.normalize import BOOLEAN_LABELS, normalize_label
from latewood.data.sentinels import is_distant_sentinel
from latewood.data.target_column import (
    CARDINALITY_SAMPLE_SIZE,
    MAX_CLASS_COUNT,
    MAX_NUMERIC_CLASSES,
    MIN_CLASS_ROWS,
    get_requested_task,
)
from latewood.io.options import ColumnFormat
from latewood.io.parsing.numbers import NUMERIC_NA_STRINGS, parse_number
from latewood.io.parsing.type_inference import is_digit_code_column

MAX_UNKNOWN_CLASS_ROWS = 10  # More rows than this, if they are the majority, suggest that the classes were renamed.
_MAX_INVALID_FRACTION = 0.02  # Of the training rows.
_NO_OUTCOME_WORDS = NUMERIC_NA_STRINGS | {"pending", "tbd", "tba", "tbc"}
_DIGIT_BY_BOOLEAN_LABEL = {alias: aliases[-1] for aliases in BOOLEAN_LABELS for alias in aliases}


def infer_classes(labels: pl.Series, plan: Plan) -> tuple[str, ...]:
    """Return the sorted valid classes of a target that has two, or a few numeric ones. Otherwise return ().

    Args:
        labels: The parsed target of every training row.
        plan: Supplies the requested task.
    """
    if get_requested_task(plan) == "regression" or labels.head(CARDINALITY_SAMPLE_SIZE).n_unique() > MAX_CLASS_COUNT:
        return ()
    row_counts = _count_classes(labels)
    outcomes = [name for name, _ in row_counts.most_common() if name not in _NO_OUTCOME_WORDS]
    class_numbers = _parse_numeric_classes(outcomes[:2]) or _parse_numeric_classes(outcomes)
    candidates = [name for name in outcomes if not _is_missing_marker(name, class_numbers)]
    max_invalid_count = max(MIN_CLASS_ROWS - 1, _MAX_INVALID_FRACTION * row_counts.total())

    if len(candidates) >= 2:
        top_two = candidates[:2]
        other_names = row_counts.keys() - top_two
        # Beside two numbers, "pending" is invalid at any frequency. Beside two words, it may be a class.
        competing_names = candidates[2:] if class_numbers else other_names
        competing_count = sum(row_counts[name] for name in competing_names)
        are_others_rare = competing_count <= max_invalid_count and competing_count < row_counts[top_two[1]]
        if are_others_rare and _find_invalid_names(row_counts, top_two, plan) == other_names:
            return tuple(sorted(top_two))

    has_few_numeric_classes = 2 < len(candidates) <= MAX_NUMERIC_CLASSES and _parse_numeric_classes(candidates)
    marker_count = row_counts.total() - sum(row_counts[name] for name in candidates)
    return tuple(sorted(candidates)) if has_few_numeric_classes and marker_count <= max_invalid_count else ()


def remove_invalid_classes(
    labels: pl.Series, classes: Sequence[Any], plan: Plan, column_format: ColumnFormat
) -> tuple[pl.Series, Counter[str]]:
    """Return `labels` with null for each invalid value, and the number of those rows by reason.

    Args:
        labels: A parsed target.
        classes: The valid classes. If it is empty, nothing is removed.
        plan: Supplies the requested task. Nothing is removed if the target is in `plan.keep`.
        column_format: The format of the training table's target.
    """
    if not classes or plan.target in plan.keep:
        return labels, Counter()
    class_names = [str(normalize_label(value)) for value in classes]
    invalid_names = _find_invalid_names(_count_classes(labels), class_names, plan)
    if not invalid_names:
        return labels, Counter()
    invalid_values = [value for value in labels.unique(maintain_order=True) if normalize_label(value) in invalid_names]
    is_invalid = labels.is_in(invalid_values).fill_null(False)
    reason = (
        f"row whose target is not a class ({format_quoted_names(map(str, invalid_values), max_count=3)}; "
        f"if it is one, pass {format_argument('keep', plan.target)})"
    )
    labels = labels.set(is_invalid, None)
    if column_format.logical_type == "number" and labels.dtype == pl.String and not is_digit_code_column(labels):
        labels = _restore_numeric_dtype(labels)
    return labels, Counter({reason: int(is_invalid.sum())})


def _restore_numeric_dtype(labels: pl.Series) -> pl.Series:
    """Cast text `labels` to integers or floats, if every one is convertible."""
    for dtype in (pl.Int64, pl.Float64):
        numbers = labels.cast(dtype, strict=False)
        if numbers.count() == labels.count():
            return numbers
    return labels


def _count_classes(labels: pl.Series) -> Counter[str]:
    """Count the rows of each normalized label. Values are sorted so that ties in frequency are deterministic."""
    row_counts = Counter[str]()
    for value, row_count in labels.drop_nulls().alias("value").value_counts().sort("value").iter_rows():
        if name := normalize_label(value):
            row_counts[name] += row_count
    return row_counts


def _parse_numeric_classes(names: Sequence[str]) -> list[float]:
    """Return `names` as numbers, or an empty list if any is not a number."""
    numbers = [number for number in map(parse_number, names) if number is not None]
    return numbers if len(numbers) == len(names) else []


def _is_missing_marker(name: str, class_numbers: Sequence[float]) -> bool:
    """Return whether `name` is a word or a sentinel number that stands for a missing label."""
    number = parse_number(name)
    if number is None:
        return name in _NO_OUTCOME_WORDS
    other_numbers = np.array([other for other in class_numbers if other != number])
    return is_distant_sentinel(number, other_numbers)


def _find_invalid_names(row_counts: Counter[str], classes: Sequence[str], plan: Plan) -> set[str]:
    """Return the keys of `row_counts` that mark a missing label or, beside two `classes`, are rare or mistyped."""
    class_keys = {_DIGIT_BY_BOOLEAN_LABEL.get(name, name) for name in classes}
    unknown_names = {name for name in row_counts if _DIGIT_BY_BOOLEAN_LABEL.get(name, name) not in class_keys}
    class_numbers = _parse_numeric_classes(classes)
    missing_markers = {name for name in unknown_names if _is_missing_marker(name, class_numbers)}
    other_names = unknown_names - missing_markers
    other_row_count = sum(row_counts[name] for name in other_names)
    if len(classes) != 2 or other_row_count > max(MAX_UNKNOWN_CLASS_ROWS, row_counts.total() / 2):
        return missing_markers

    if class_numbers and get_requested_task(plan) != "classification":
        # A rare 2 beside 0 and 1 is the tail of a count distribution.
        other_names = {name for name in other_names if parse_number(name) != max(class_numbers) + 1}
    words_among_numbers = {name for name in other_names if class_numbers and not any(map(str.isdigit, name))}
    rare_names = {name for name in other_names if row_counts[name] < MIN_CLASS_ROWS}
    return missing_markers | words_among_numbers | rare_names
