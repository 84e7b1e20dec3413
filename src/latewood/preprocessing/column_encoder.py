"""`ColumnEncoder`: the fitted conversion of one input column to float features, with NaN for a missing value.

A number or a date gives one feature. A categorical value is first normalized to a *label* (letter case and spacing are
ignored), which gives some of these features, called *parts*:

- "value": the label's ordinal code, from 1.
- "amount", "upper bound", "kind": the two bounds and the code of the unit, for a quantity such as "2 to 3 kg".
- "length": the number of characters.
- "key": a hash of the label, by which target encodings and lag features group rows. Learners never split on it.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cached_property
from itertools import chain, compress, repeat
from typing import Any, Literal, TypeGuard, cast

import msgspec
import numpy as np
import polars as pl

from latewood.core.executor import make_batch_slices
from latewood.data.normalize import (
    BOOLEAN_LABELS,
    extract_words,
    find_irregular_labels,
    normalize_label,
    normalize_labels,
    parse_quantity,
)
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.dates import parse_utc_timestamp, to_epoch_seconds
from latewood.io.parsing.numbers import parse_number
from latewood.io.parsing.type_inference import is_missing_value

NAN = math.nan
_BOOLEAN_NUMBERS = {"true": 1.0, "false": 0.0}
_MAX_CACHE_SIZE = 5000  # Entries. With the next limit, this bounds the memory of a long-running server.
_MAX_CACHED_TEXT_LENGTH = 200
_MAX_UNFACTORIZED_ROW_COUNT = 100  # Finding the distinct values of so few rows takes longer than encoding them all.
_LABEL_BATCH_SIZE = 50_000  # Bounds the Python objects that exist at once.
_MAX_ENUM_SIZE = 50_000  # For few distinct strings, a cast to `pl.Enum` is faster than `replace_strict`.


class ColumnEncoder(msgspec.Struct, frozen=True, dict=True):
    """The encoding of one column, which `fit_column_encoder` learns.

    Attributes:
        name: The column's name.
        logical_type: How its values are interpreted.
        base_parts: The parts that it gives, which precede the one-hot and word indicators.
        is_integer: Whether every training value was an integer, so that the column may hold codes.
        is_year: Whether the values are years.
        sentinels: Numbers or timestamps that are treated as missing.
        missing_labels: Labels that are treated as missing.
        labels: The labels that have a code, in the order of their codes.
        one_hot_labels: The labels that have an indicator feature.
        quantity_units: The units that have a code in the "kind" part.
        is_m_minutes: Whether the unit "m" means minutes.
        indicator_words: The words that have an indicator feature.
        is_text: Whether the labels share words, as names, messages and lists of tags do.
        post_fit_labels: Labels seen only outside the fitted rows. They have keys, and so aggregates, but no codes.
        can_parse_unseen_amounts: Whether quantities are parsed from labels without a code. ONNX cannot do that.
        irregular_labels: Raw values, such as "Straße" for "strasse", that an ONNX export must list to match them.
    """

    name: str
    logical_type: Literal["number", "date", "category"] = msgspec.field(name="kind")
    base_parts: tuple[str, ...] = msgspec.field(default=("value",), name="parts")
    is_integer: bool = msgspec.field(default=False, name="whole")
    is_year: bool = msgspec.field(default=False, name="year")
    sentinels: tuple[float, ...] = msgspec.field(default=(), name="placeholders")
    missing_labels: tuple[str, ...] = msgspec.field(default=(), name="blank_labels")
    labels: tuple[str, ...] = ()
    one_hot_labels: tuple[str, ...] = msgspec.field(default=(), name="one_hot")
    quantity_units: tuple[str, ...] = msgspec.field(default=(), name="quantity_kinds")
    is_m_minutes: bool = msgspec.field(default=False, name="m_is_minutes")
    indicator_words: tuple[str, ...] = msgspec.field(default=(), name="words")
    is_text: bool = False
    post_fit_labels: tuple[str, ...] = msgspec.field(default=(), name="later_labels")
    can_parse_unseen_amounts: bool = msgspec.field(default=True, name="reads_new_amounts")
    irregular_labels: tuple[str, ...] = ()

    @property
    def feature_parts(self) -> list[str]:
        """The part name of each feature, in order."""
        return [
            *self.base_parts,
            *(f"is {label}" for label in self.one_hot_labels),
            *(f"has {word}" for word in self.indicator_words),
        ]

    @cached_property
    def seen_labels(self) -> frozenset[str]:
        """The labels that are not reported as unseen."""
        return frozenset(chain(self._code_by_label, self.missing_labels, self.post_fit_labels))

    @cached_property
    def encoding_cache(self) -> dict[str | None, list[float]]:
        """The results of `encode_value_cached`, by raw value."""
        return {}

    def encode_value(self, value: Any) -> list[float]:
        """Return the features of one value, whose text must be in canonical format. Do not modify the result."""
        if value is None:
            return self._missing_features
        if self.logical_type == "category":
            label = normalize_label(value)
            if not self._is_valid_label(label):
                return self._missing_features
            return [feature[0] for feature in self._encode_labels([label])]
        if isinstance(value, str):
            if self.logical_type == "date":
                value = parse_utc_timestamp(value)
            else:
                boolean_number = _BOOLEAN_NUMBERS.get(value.strip().casefold())
                value = parse_number(value) if boolean_number is None else boolean_number
        elif isinstance(value, date):
            value = to_epoch_seconds(value)
        is_missing = value is None or value in self.sentinels or abs(value) == math.inf
        return [NAN if is_missing else float(value)]

    def encode_value_cached(self, value: Any) -> list[float]:
        """Return `encode_value(value)`, and cache it for None or a short string.

        Numbers are not cached, since 1 and True would be the same key.
        """
        features = self.encoding_cache.get(value)
        if features is not None:
            return features
        features = self.encode_value(value)
        if value is None or (type(value) is str and len(value) <= _MAX_CACHED_TEXT_LENGTH):
            if len(self.encoding_cache) > _MAX_CACHE_SIZE:
                self.encoding_cache.clear()
            self.encoding_cache[value] = features
        return features

    def encode_column(self, column: pl.Series) -> np.ndarray:
        """Return the features of each value of `column`, of shape (row_count, feature_count)."""
        if self.logical_type != "category" and column.dtype != pl.String:
            divisor = 1e6 if column.dtype == DATETIME_DTYPE else 1  # From microseconds to seconds.
            values = column.to_physical().cast(pl.Float64).to_numpy() / divisor
            if self.sentinels:
                values = np.where(np.isin(values, self.sentinels), NAN, values)
            return values[:, None]
        if len(column) <= _MAX_UNFACTORIZED_ROW_COUNT:
            feature_rows = list(map(self.encode_value_cached, column.to_list()))
            return np.array(feature_rows).reshape(len(column), len(self._missing_features))
        distinct_values, inverse = _factorize_series(column)
        return self._encode_distinct_values(distinct_values).take(inverse, axis=1).T

    def extend_labels(self, column: pl.Series) -> "ColumnEncoder":
        """Return an encoder with the new labels of `column` in `post_fit_labels`, if this one has a "key" part."""
        if "key" not in self.base_parts:
            return self
        distinct_values = column.unique()
        labels = pl.Series(normalize_labels(distinct_values), dtype=pl.String).drop_nulls()
        new_labels = labels.filter(~labels.is_in([*self._code_by_label, *self.missing_labels]))
        post_fit_labels = pl.concat([pl.Series(self.post_fit_labels, dtype=pl.String), new_labels]).unique().sort()
        irregular_labels = sorted({*self.irregular_labels, *find_irregular_labels(distinct_values)})
        return msgspec.structs.replace(
            self, post_fit_labels=tuple(post_fit_labels.to_list()), irregular_labels=tuple(irregular_labels)
        )

    def is_unseen_label(self, label: str | None) -> bool:
        """Return whether the normalized `label` is neither missing nor one of `seen_labels`."""
        return bool(label) and label not in self.seen_labels

    def count_unparsed_or_unseen(self, column: pl.Series) -> int:
        """Return how many values of `column` are unseen categories, or text that is no number or date."""
        is_categorical = self.logical_type == "category"
        if "value" not in self.base_parts or (not is_categorical and column.dtype != pl.String):
            return 0
        if len(column) > _MAX_UNFACTORIZED_ROW_COUNT:
            values, value_counts = column.alias("value").value_counts()
            row_counts = value_counts.to_list()
        else:
            values = column
            row_counts = [1] * len(column)
        if is_categorical:
            return sum(compress(row_counts, map(self.is_unseen_label, normalize_labels(values))))
        return sum(compress(row_counts, map(self._is_unparseable, values)))

    @cached_property
    def _is_boolean(self) -> bool:
        return all(label in BOOLEAN_LABELS[0] + BOOLEAN_LABELS[1] for label in self.labels)

    @cached_property
    def _code_by_label(self) -> dict[str, float]:
        codes = dict(zip(self.labels, np.arange(1.0, len(self.labels) + 1).tolist(), strict=True))
        if not self._is_boolean:
            return codes
        # TRUE in one file is 1 or "yes" in another, so every form of a boolean gets the code of the fitted form.
        aliases = {
            alias: codes[label] for forms in BOOLEAN_LABELS for label in codes if label in forms for alias in forms
        }
        return aliases | codes

    @cached_property
    def _code_by_unit(self) -> dict[str, float]:
        return {unit: float(code) for code, unit in enumerate(self.quantity_units, 1)}

    @cached_property
    def _missing_features(self) -> list[float]:
        return [NAN] * len(self.feature_parts)

    def _is_valid_label(self, label: str | None) -> TypeGuard[str]:
        return label is not None and label not in self.missing_labels

    def _is_unparseable(self, text: str) -> bool:
        return not is_missing_value(text) and math.isnan(self.encode_value(text)[0]) and parse_number(text) is None

    def _encode_distinct_values(self, distinct_values: pl.Series) -> np.ndarray:
        """Return a table of shape (features, distinct values + 1), whose last column is NaN, for null."""
        table = np.full((len(self._missing_features), len(distinct_values) + 1), NAN)
        if self.logical_type != "category":
            table[0, :-1] = [self.encode_value(value)[0] for value in distinct_values.to_list()]
            return table
        for batch in make_batch_slices(len(distinct_values), _LABEL_BATCH_SIZE):
            labels = normalize_labels(distinct_values[batch])
            is_valid = list(map(self._is_valid_label, labels))
            if any(is_valid) and len(table):
                valid_labels = cast(list[str], list(compress(labels, is_valid)))
                table[:, batch][:, is_valid] = self._encode_labels(valid_labels)
        return table

    def _encode_labels(self, labels: list[str]) -> list[Sequence[float]]:
        """Return, for each feature, its value for each of the non-missing `labels`.

        There may be millions of labels, so each feature is computed in one pass over them.
        """
        codes = list(map(self._code_by_label.get, labels, repeat(NAN)))
        values_by_part: dict[str, Sequence[float]] = {"value": codes}
        if "length" in self.base_parts:
            values_by_part["length"] = list(map(float, map(len, labels)))
        if "key" in self.base_parts:
            values_by_part["key"] = _hash_labels(map(self._get_fitted_form, labels) if self._is_boolean else labels)
        if "amount" in self.base_parts:
            quantity_features = zip(*map(self._encode_quantity, labels, codes), strict=True)
            values_by_part |= zip(("amount", "upper bound", "kind"), quantity_features, strict=False)
        features = [values_by_part.get(part, ()) for part in self.base_parts]
        for one_hot_code in map(self._code_by_label.get, self.one_hot_labels):
            # `code == code` is false only for NaN, the code of an unseen label.
            features.append([float(code == one_hot_code) if code == code else NAN for code in codes])
        if self.indicator_words:
            word_sets = map(extract_words, labels)
            indicator_rows = ([float(word in words) for word in self.indicator_words] for words in word_sets)
            features += zip(*indicator_rows, strict=True)
        return features

    def _get_fitted_form(self, label: str) -> str:
        """Return the entry of `labels` of which `label` is an alias, or else `label`."""
        return self.labels[int(self._code_by_label[label]) - 1] if label in self._code_by_label else label

    def _encode_quantity(self, label: str, code: float) -> tuple[float, float, float]:
        """Return the "amount", "upper bound" and "kind" features of `label`, whose `code` is NaN if it is unseen."""
        quantity = parse_quantity(label, self.is_m_minutes) if code == code or self.can_parse_unseen_amounts else None
        if not quantity:
            return NAN, NAN, NAN
        return quantity.low, quantity.high, self._code_by_unit.get(quantity.unit_text, NAN)


def _hash_labels(labels: Iterable[str]) -> list[float]:
    """Return a 53-bit hash of each label, which a float holds exactly. Saved models depend on these values."""
    digests = b"".join([hashlib.blake2b(label.encode(errors="replace"), digest_size=8).digest() for label in labels])
    return (np.frombuffer(digests, ">u8") >> 11).astype(float).tolist()


def factorize_column(column: pl.Series) -> tuple[list[Any], np.ndarray]:
    """Return the distinct non-null values of `column` followed by None, and each row's index into that list."""
    distinct_values, inverse = _factorize_series(column)
    return [*distinct_values.to_list(), None], inverse


def _factorize_series(column: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct non-null values, and each row's index into them. A null's index is their count."""
    distinct_values = column.drop_nulls().unique()
    if column.dtype == pl.String and len(distinct_values) <= _MAX_ENUM_SIZE:
        inverse = column.cast(pl.Enum(distinct_values)).to_physical().cast(pl.Int64)
    else:
        indices = pl.int_range(distinct_values.len(), eager=True)
        inverse = column.replace_strict(distinct_values, indices, default=None, return_dtype=pl.Int64)
    return distinct_values, inverse.fill_null(distinct_values.len()).to_numpy()
