"""Columns of related tables as float arrays that a model file can store, and the normalization of join keys."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.data.logical_type import resolve_logical_type
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import ColumnFormat
from latewood.io.parsing.dates import parse_utc_timestamp, to_epoch_seconds

ColumnArrayType = Literal["number", "date", "text"]

# Captures a minus sign, and the digits without leading zeros or a fraction of zeros.
_INTEGER_PATTERN = re.compile(r"\+?(-?)0*(\d+?)(?:\.0*)?")


class ColumnArray(msgspec.Struct, frozen=True, eq=False):
    """A column of any type as one float array. Text is dictionary-encoded.

    Attributes:
        logical_type: Whether the column holds numbers, dates or text.
        values: Numbers, epoch seconds, or indices into `labels`. NaN is a missing value. Shape (row_count,).
        labels: The dictionary of a text column.
    """

    logical_type: ColumnArrayType = msgspec.field(name="kind")
    values: np.ndarray
    labels: tuple[str, ...] = ()

    @classmethod
    def from_series(
        cls, series: pl.Series, column_format: ColumnFormat, logical_type: ColumnArrayType | None = None
    ) -> "ColumnArray":
        """Encode a parsed `series`. If `logical_type` is None, it is inferred from the values and `column_format`."""
        logical_type = logical_type or _infer_array_type(series, column_format)
        if logical_type == "text":
            texts = series.cast(pl.String)
            labels = texts.drop_nulls().unique().sort()
            return cls(logical_type, _to_floats(texts.cast(pl.Enum(labels)).to_physical()), tuple(labels))
        if logical_type == "date" and series.dtype == pl.String:
            seconds_by_text = {text: parse_utc_timestamp(text) for text in series.drop_nulls().unique()}
            series = series.replace_strict(seconds_by_text, default=None, return_dtype=pl.Float64)
        if series.dtype == DATETIME_DTYPE:
            return cls(logical_type, _to_floats(series.to_physical()) / 1e6)
        return cls(logical_type, _to_floats(series))

    def take_rows(self, row_indices: np.ndarray) -> "ColumnArray":
        """Return the values at `row_indices`, with a missing value for each index of -1."""
        if not len(self.values):
            return ColumnArray(self.logical_type, np.full(len(row_indices), np.nan), self.labels)
        return ColumnArray(self.logical_type, np.where(row_indices >= 0, self.values[row_indices], np.nan), self.labels)

    def concat_rows(self, other: "ColumnArray") -> "ColumnArray":
        """Return this column followed by `other`, whose new labels extend the dictionary."""
        code_by_label = {label: code for code, label in enumerate(dict.fromkeys(self.labels + other.labels))}
        other_values = other.values
        if self.logical_type == "text":
            new_codes = np.array([*map(code_by_label.get, other.labels), np.nan])  # Index -1 selects the NaN.
            other_values = new_codes[np.nan_to_num(other_values, nan=-1).astype(int)]
        return ColumnArray(self.logical_type, np.append(self.values, other_values), tuple(code_by_label))

    def to_series(self, name: str) -> pl.Series:
        """Decode the column into a Float64, Datetime or String series called `name`, with null for NaN."""
        numbers = pl.Series(name, self.values, nan_to_null=True)
        if self.logical_type == "text":
            return pl.Series(name, self.labels, pl.String).gather(numbers.cast(pl.Int64))
        if self.logical_type == "date":
            return (numbers * 1e6).round().cast(pl.Int64).cast(DATETIME_DTYPE)
        return numbers

    def to_list(self) -> list[Any]:
        """Decode the column into floats or strings, with None for a missing value. Dates stay epoch seconds."""
        values = [value if value == value else None for value in self.values.tolist()]
        if self.logical_type == "text":
            return [None if code is None else self.labels[int(code)] for code in values]
        return values


class FactorizedKeys(NamedTuple):
    """The join keys of a table's rows.

    Attributes:
        keys: The normalized key of each distinct combination of raw values, or None if a value is missing. Two
            combinations may have the same key.
        inverse: Each row's index into `keys`. Shape (row_count,).
    """

    keys: list[str | None]
    inverse: np.ndarray


def normalize_key(value: Any) -> str:
    """Return `value` as text that ignores case and spacing, and is equal for 7, 7.0 and "007". Missing gives ""."""
    if isinstance(value, date):
        value = to_epoch_seconds(value)
    if value is None or value != value:
        return ""
    text = " ".join(str(value).casefold().split())
    integer_match = _INTEGER_PATTERN.fullmatch(text)
    return integer_match[1] + integer_match[2] if integer_match else text


def build_composite_key(values: Sequence[Any]) -> str | None:
    """Return the normalized key of one row from the `values` of its key columns, or None if any is missing."""
    return _join_key_parts([normalize_key(value) for value in values])


def factorize_keys(columns: Sequence[pl.Series], row_count: int) -> FactorizedKeys:
    """Normalize the join keys of a table's rows, once for each distinct combination of values.

    Args:
        columns: The key columns. If there are none, every row has the key "".
        row_count: The number of rows, which is needed only if `columns` is empty.

    Returns:
        The normalized keys, and each row's index into them.
    """
    if not columns:
        return FactorizedKeys([""], np.zeros(row_count, np.int64))
    frame = pl.DataFrame([column.alias(str(index)) for index, column in enumerate(columns)])
    distinct = frame.unique(maintain_order=True)
    indexed = frame.join(
        distinct.with_row_index(), on=frame.columns, how="left", nulls_equal=True, maintain_order="left"
    )
    key_parts = [_normalize_key_column(column) for column in distinct]
    keys = list(map(_join_key_parts, zip(*key_parts, strict=True)))
    return FactorizedKeys(keys, indexed["index"].to_numpy())


def _normalize_key_column(column: pl.Series) -> Iterable[str]:
    if column.dtype.is_integer():  # A cast is faster, and gives the same text.
        return column.cast(pl.String).fill_null("").to_list()
    return map(normalize_key, column.to_list())


def _join_key_parts(parts: Sequence[str]) -> str | None:
    """Join normalized `parts` with tabs. Return None if one is empty, since a missing value matches nothing."""
    return "\t".join(parts) if all(parts) else None


def _to_floats(series: pl.Series) -> np.ndarray:
    return series.cast(pl.Float64, strict=False).to_numpy()


def _infer_array_type(series: pl.Series, column_format: ColumnFormat) -> ColumnArrayType:
    # A date column stays one even if many rows have a word, such as "open", for a date that has not come.
    if column_format.logical_type == "date":
        return "date"
    return "number" if resolve_logical_type(series, column_format) == "number" else "text"
