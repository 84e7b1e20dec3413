"""Hash table values to uint64, such that a value has the same hash in every file format.

Updates use the hashes to recognize rows that a model has already seen. Saved models store them, so no hash in this
module may ever change.
"""

import hashlib
import zlib
from typing import Any

import numpy as np
import polars as pl

from latewood.data.row_ids import MAX_EXACT_FLOAT, normalize_case_and_spaces, normalize_ids
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.numbers import NA_STRINGS

_DROPPED_BIT_COUNT = 14  # Of a float's 52 mantissa bits, which leaves over 11 decimal digits.
_MAX_ROUND_TRIP_ULPS = 64  # Rounding to 15 digits moves a float by at most 45 units in the last place.
_MIN_LARGE_MAGNITUDE = 2**37  # From about here, dropping those bits would merge neighboring integers.
_NULL_SUBSTITUTE = -1.2345e300  # Replaces NaN, whose bit pattern is not unique.
_SALT = np.uint64(0x9E3779B97F4A7C15)  # Needed because 0 is a fixed point of `mix_bits`.


def mix_bits(bits: Any) -> Any:
    """Apply the SplitMix64 finalizer to `bits`, a uint64 scalar or array. Numba kernels also inline this function."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def salt_hashes(hashes: np.ndarray, column_name: str) -> np.ndarray:
    """Mix `column_name` into a column's `hashes`, so that a sum over columns depends on which has which value."""
    return mix_bits(hashes + np.uint64(zlib.crc32(column_name.encode())))


def count_previous_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return, for each of `hashes`, the number of equal ones before it."""
    order = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[order]
    counts = np.empty(len(hashes), np.int64)
    counts[order] = np.arange(len(hashes)) - sorted_hashes.searchsorted(sorted_hashes)
    return counts


def hash_ids(ids: pl.Series) -> np.ndarray:
    """Hash `ids` from `normalize_ids` exactly: integers by their bits, other text by BLAKE2, and null as 0."""
    integers = ids.cast(pl.Int64, strict=False)
    hashes = mix_bits(integers.fill_null(0).to_numpy().view(np.uint64))
    is_text = (integers.is_null() & ids.is_not_null()).to_numpy()
    if is_text.any():
        distinct_texts, inverse = _factorize(ids.filter(is_text))
        digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in distinct_texts.to_list()]
        hashes[is_text] = np.frombuffer(b"".join(digests), "<u8")[inverse]
    return hashes


def hash_times(times: np.ndarray) -> np.ndarray:
    """Hash `times` in epoch seconds to the millisecond, which is the precision of a spreadsheet."""
    return _hash_floats(times.round(3))


def hash_values(column: pl.Series) -> np.ndarray:
    """Hash a parsed column regardless of its dtype, since one unparseable value turns numbers or dates into text.

    Floats are compared after `round_floats`, and integers exactly. Letter case and spacing are ignored.
    """
    if column.dtype == DATETIME_DTYPE:
        return hash_times(column.to_physical().cast(pl.Float64).to_numpy() / 1e6)
    if column.dtype == pl.String:
        distinct_texts, inverse = _factorize(column)
        return _hash_texts(distinct_texts)[inverse]
    numbers = column.cast(pl.Float64).to_numpy()
    hashes = _hash_floats(round_floats(numbers))
    if column.dtype.is_integer():
        is_inexact = np.abs(numbers) >= MAX_EXACT_FLOAT
        if is_inexact.any():
            hashes[is_inexact] = hash_ids(normalize_ids(column.filter(is_inexact)))
    return hashes


def hash_row_values(frame: pl.DataFrame) -> np.ndarray:
    """Hash each row of `frame` as the sum of its salted `hash_values`, regardless of the order of the columns."""
    hashes = np.zeros(frame.height, np.uint64)
    for column in frame:
        hashes += salt_hashes(hash_values(column), column.name)
    return hashes


def round_floats(values: np.ndarray) -> np.ndarray:
    """Round a 1-D array of `values` so that the same number compares equal in every file format.

    A float then equals its copy with 15 significant digits, and a float32 equals its shortest decimal.
    """
    rounded = _round_mantissas(values)
    with np.errstate(over="ignore"):
        float32_values = rounded.astype(np.float32)
    is_float32_fraction = (float32_values == rounded) & (rounded != np.floor(rounded))
    shortest_decimals = pl.Series(float32_values[is_float32_fraction]).cast(pl.String).cast(pl.Float64)
    rounded[is_float32_fraction] = _round_mantissas(shortest_decimals.to_numpy())
    return rounded


def _round_mantissas(values: np.ndarray) -> np.ndarray:
    """Round away the low mantissa bits. Large values keep them, and are rounded to 15 digits unless integers."""
    values = np.array(values, np.float64)
    bits = values.view(np.int64)  # A view, so it reflects the assignment to `values` below.
    half_step = 1 << (_DROPPED_BIT_COUNT - 1)
    is_large = (np.abs(values) >= _MIN_LARGE_MAGNITUDE) & (np.abs(values) < MAX_EXACT_FLOAT)
    # Near a tie, a float and its 15-digit copy could round in opposite directions, so the copy replaces the float.
    is_near_tie = np.abs(bits % (2 * half_step) - half_step) <= _MAX_ROUND_TRIP_ULPS
    needs_round_trip = np.where(is_large, values != np.floor(values), is_near_tie)
    values[needs_round_trip] = [float(f"{value:.15g}") for value in values[needs_round_trip].tolist()]
    rounded_bits = (bits + half_step) >> _DROPPED_BIT_COUNT << _DROPPED_BIT_COUNT
    return np.where(is_large, values, rounded_bits.view(np.float64))


def _hash_texts(texts: pl.Series) -> np.ndarray:
    """Hash each text as the boolean, number or datetime that it represents, and otherwise as normalized text."""
    texts = normalize_case_and_spaces(texts).replace({"false": "0", "true": "1"})
    texts = texts.set(texts.is_in(NA_STRINGS).fill_null(True), None)
    numbers = texts.cast(pl.Float64, strict=False)
    hashes = hash_values(numbers)
    is_inexact_integer = (numbers.abs() >= MAX_EXACT_FLOAT) & texts.str.contains(r"^-?[0-9]+$")
    is_text = texts.is_not_null() & (numbers.is_null() | numbers.is_infinite() | is_inexact_integer)
    is_text = is_text.fill_null(False)
    hashes[is_text.to_numpy()] = hash_ids(texts.filter(is_text))
    datetimes = texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    hashes[datetimes.is_not_null().to_numpy()] = hash_values(datetimes.drop_nulls())
    return hashes


def _hash_floats(values: np.ndarray) -> np.ndarray:
    canonical_values = np.where(np.isnan(values), _NULL_SUBSTITUTE, values + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    return mix_bits(canonical_values.view(np.uint64) + _SALT)


def _factorize(texts: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct `texts`, null included, and the index among them of each text."""
    distinct_texts = texts.unique()
    inverse = texts.replace_strict(distinct_texts, pl.int_range(len(distinct_texts), eager=True))
    return distinct_texts, inverse.cast(pl.Int64).to_numpy()
