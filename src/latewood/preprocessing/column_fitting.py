"""Fitting of a `ColumnEncoder` to a training column: its type, its sentinels or labels, and the features to make.

A *label* is a categorical value with letter case and spacing normalized. `column_encoder` describes the features.
"""

from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.logical_type import resolve_logical_type
from latewood.data.normalize import (
    HOUR_UNIT_PATTERN,
    extract_words,
    find_irregular_labels,
    normalize_label,
    normalize_labels,
    parse_quantity,
    sort_labels,
)
from latewood.data.sentinels import YEAR_SENTINELS, detect_sentinels
from latewood.io.options import ColumnFormat
from latewood.io.parsing.dates import parse_utc_timestamp
from latewood.io.parsing.numbers import parse_number
from latewood.preprocessing.column_encoder import ColumnEncoder

HIGH_CARDINALITY_THRESHOLD = 100  # Distinct labels.
_MAX_ONE_HOT_LABELS = 200
_MAX_INDICATOR_WORDS = 12
_MAX_SAMPLED_LABELS = 5000  # Limits the time spent in parsing labels as quantities and as words.
_MIN_RECURRING_FRACTION = 0.1  # Of the non-missing rows. With fewer repeated labels, codes do not generalize.


class _QuantityFormat(NamedTuple):
    """How a column's labels parse as quantities, such as "2 to 3 kg".

    Attributes:
        parts: Those of "amount", "upper bound" and "kind" that are informative.
        units: The units that get a code, if "kind" is one of the parts.
        is_m_minutes: Whether the unit "m" means minutes.
    """

    parts: tuple[str, ...]
    units: tuple[str, ...]
    is_m_minutes: bool


def fit_column_encoder(column: pl.Series, column_format: ColumnFormat, plan: Plan) -> ColumnEncoder | None:
    """Fit an encoder to the training values in `column`.

    Args:
        column: Parsed values, under the column's name.
        column_format: How the column was parsed.
        plan: Supplies the settings that name columns, such as `order`, `one_hot` and `missing`.

    Returns:
        The encoder, or None if the column gives no feature, as when it is constant or entirely missing.

    Raises:
        LatewoodError: If `plan.order` or `plan.one_hot` does not suit the column.
    """
    is_declared_categorical = column.name in plan.order or column.name in plan.one_hot
    logical_type = "category" if is_declared_categorical else resolve_logical_type(column, column_format)
    if logical_type == "category":
        return _fit_categorical_encoder(column, plan)
    return _fit_numeric_encoder(column, logical_type, plan)


def _is_informative(name: str, distinct_count: int, has_nulls: bool, plan: Plan) -> bool:
    """Return whether a column varies, or is in `plan.entity`.

    A constant entity column, as in the data of a single store, still distinguishes its series from later ones.
    """
    return distinct_count > 1 or (distinct_count == 1 and (has_nulls or name in plan.entity))


def _fit_numeric_encoder(
    column: pl.Series, logical_type: Literal["number", "date"], plan: Plan
) -> ColumnEncoder | None:
    name = column.name
    parse_text = parse_number if logical_type == "number" else parse_utc_timestamp
    sentinels = tuple(value for value in map(parse_text, plan.missing.get(name, ())) if value is not None)
    encoder = ColumnEncoder(name, logical_type, sentinels=sentinels)
    values = encoder.encode_column(column)[:, 0]
    distinct_values, row_counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not _is_informative(name, len(distinct_values), row_counts.sum() < len(values), plan):
        return None
    if logical_type == "date":
        return encoder
    is_integer = bool((distinct_values % 1 == 0).all())
    is_year = is_integer and _is_year_like(distinct_values, row_counts)
    if name not in (*plan.increasing, *plan.decreasing):  # A value that became NaN would break monotonicity.
        sentinels += detect_sentinels(distinct_values, row_counts, is_year)
    return ColumnEncoder(name, logical_type, is_integer=is_integer, is_year=is_year, sentinels=sentinels)


def _is_year_like(distinct_values: np.ndarray, row_counts: np.ndarray) -> bool:
    """Return whether over 80% of the rows, apart from `YEAR_SENTINELS`, are from 1800 to 2100."""
    valid_count = row_counts[~np.isin(distinct_values, YEAR_SENTINELS)].sum()
    year_count = row_counts[(distinct_values >= 1800) & (distinct_values <= 2100)].sum()
    return len(distinct_values) > 2 and bool(0 < 0.8 * valid_count < year_count)


def _fit_categorical_encoder(column: pl.Series, plan: Plan) -> ColumnEncoder | None:
    name = column.name
    missing_labels = tuple(filter(None, map(normalize_label, plan.missing.get(name, ()))))
    distinct_values, value_counts = column.alias("value").value_counts()
    label_counts = _count_labels(distinct_values, value_counts, missing_labels)
    non_null_count = label_counts.total()
    if not _is_informative(name, len(label_counts), non_null_count < column.len(), plan):
        return None
    labels = _order_labels(name, label_counts, plan)
    _check_one_hot_size(name, len(labels), plan)

    is_high_cardinality = len(label_counts) > HIGH_CARDINALITY_THRESHOLD and name not in plan.order
    recurring_count = non_null_count
    if is_high_cardinality:
        recurring_count = sum(row_count for row_count in label_counts.values() if row_count > 1)
    has_codes = recurring_count >= _MIN_RECURRING_FRACTION * non_null_count
    sampled_labels = sorted(label_counts)[:: len(label_counts) // _MAX_SAMPLED_LABELS + 1]
    # An ONNX export looks amounts up by the label's code.
    quantity_format = _infer_quantity_format(sampled_labels, is_high_cardinality, has_codes or not plan.portable)
    has_length = recurring_count < 0.98 * non_null_count and len(set(map(len, sampled_labels))) > 1
    has_word_indicators = is_high_cardinality and not quantity_format.parts

    base_parts = list(quantity_format.parts)
    if has_length:
        base_parts.append("length")
    if has_codes:
        base_parts = ["value", *base_parts, "key"]
    encoder = ColumnEncoder(
        name,
        "category",
        base_parts=tuple(base_parts),
        missing_labels=missing_labels,
        labels=labels if has_codes else (),
        one_hot_labels=labels if name in plan.one_hot else (),
        quantity_units=quantity_format.units,
        is_m_minutes=quantity_format.is_m_minutes,
        indicator_words=_select_indicator_words(sampled_labels, label_counts) if has_word_indicators else (),
        is_text=is_high_cardinality and _has_shared_words(sampled_labels),
        can_parse_unseen_amounts=not plan.portable,
        irregular_labels=tuple(find_irregular_labels(distinct_values)) if has_codes else (),
    )
    return encoder if encoder.feature_parts or encoder.is_text else None


def _count_labels(distinct_values: pl.Series, value_counts: pl.Series, missing_labels: tuple[str, ...]) -> Counter[str]:
    label_counts = Counter[str]()
    for label, row_count in zip(normalize_labels(distinct_values), value_counts.to_list(), strict=True):
        if label and label not in missing_labels:
            label_counts[label] += row_count
    return label_counts


def _order_labels(name: str, labels: Collection[str], plan: Plan) -> tuple[str, ...]:
    """Return `labels` in natural order, except that those declared in `plan.order` come last, as declared."""
    sorted_labels = sort_labels(labels)
    if name not in plan.order:
        return tuple(sorted_labels)
    declared_labels = dict.fromkeys(filter(None, map(normalize_label, plan.order[name])))
    if declared_labels.keys().isdisjoint(sorted_labels):
        raise LatewoodError(
            f'none of the values in {format_argument("order")} is in "{name}".',
            f"It holds {format_quoted_names(sorted_labels)}.",
        )
    return (*(label for label in sorted_labels if label not in declared_labels), *declared_labels)


def _check_one_hot_size(name: str, label_count: int, plan: Plan) -> None:
    if name in plan.one_hot and label_count > _MAX_ONE_HOT_LABELS:
        raise LatewoodError(
            f'"{name}" has {label_count:,} categories, and one-hot takes at most {_MAX_ONE_HOT_LABELS}.',
            f"Leave it out of {format_argument('one_hot')}.",
        )


def _infer_quantity_format(labels: list[str], is_high_cardinality: bool, can_use_amounts: bool) -> _QuantityFormat:
    """Select the quantity features, which need half of `labels` to be quantities, of three or more amounts."""
    is_m_minutes = any(HOUR_UNIT_PATTERN.search(label) for label in labels)
    quantities = [quantity for label in labels if (quantity := parse_quantity(label, is_m_minutes))]
    distinct_amount_count = len({quantity.low for quantity in quantities})
    if not can_use_amounts or 2 * len(quantities) < len(labels) or distinct_amount_count <= 2:
        return _QuantityFormat((), (), is_m_minutes)
    parts = ["amount"]
    range_count = sum(quantity.high != quantity.low for quantity in quantities)
    if 4 * range_count > len(quantities):
        parts.append("upper bound")
    unit_counts = Counter(quantity.unit_text for quantity in quantities)
    units: list[str] = []
    if 1 < len(unit_counts) <= 0.7 * len(quantities):  # The units vary, and they recur.
        parts.append("kind")
        units = sorted(unit for unit, count in unit_counts.items() if count > 1 or not is_high_cardinality)
    return _QuantityFormat(tuple(parts), tuple(units), is_m_minutes)


def _has_shared_words(labels: list[str]) -> bool:
    """Return whether `labels` average over 1.3 words, and at least five words each occur in three or more of them."""
    label_count_by_word = Counter(word for label in labels for word in extract_words(label))
    shared_word_count = sum(label_count > 2 for label_count in label_count_by_word.values())
    return label_count_by_word.total() > 1.3 * len(labels) and shared_word_count >= 5


def _select_indicator_words(labels: list[str], label_counts: Counter[str]) -> tuple[str, ...]:
    """Return the most frequent words that occur in five or more of `labels`, and in 1% to 97% of their rows."""
    row_count_by_word = Counter[str]()
    label_count_by_word = Counter[str]()
    for label in labels:
        for word in sorted(extract_words(label)):
            row_count_by_word[word] += label_counts[label]
            label_count_by_word[word] += 1
    total_row_count = sum(label_counts[label] for label in labels)
    words = [
        word
        for word, row_count in row_count_by_word.most_common()
        if label_count_by_word[word] > 4 and 0.01 < row_count / total_row_count < 0.97
    ]
    return tuple(words[:_MAX_INDICATOR_WORDS])
