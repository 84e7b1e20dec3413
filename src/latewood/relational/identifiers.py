"""Finds and hashes the columns that identify a related row, so that a newer version of the row can replace it."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from latewood.core.config.joins import Join
from latewood.data.id_inference import MIN_UNIQUE_FRACTION, infer_id_column
from latewood.data.schema import Schema
from latewood.data.value_hashing import hash_row_values

UNKNOWN_HASH = np.uint64(0)  # Of a row that came without the columns that identify it.

_MIN_ID_ROWS = 20  # In a smaller table, a column may be unique by chance.


def find_id_column(frame: pl.DataFrame, names: Sequence[str]) -> tuple[str, ...] | None:
    """Return the id-like column of `frame` among `names` as a one-element tuple for `Join.id`, or None.

    It must have few nulls, since null ids would match each other.
    """
    if frame.height < _MIN_ID_ROWS:
        return None
    complete_names = [name for name in names if frame[name].count() >= MIN_UNIQUE_FRACTION * frame.height]
    id_name = infer_id_column(frame, complete_names, has_time=True)
    return (id_name,) if id_name else None


def list_identity_columns(join: Join, schema: Schema) -> list[str]:
    """Return the columns, besides the key and the time, on which two versions of a row agree.

    These are `join.id` if it is set. Otherwise a lookup has none, and a dated table has all columns of its `schema`
    that are not dropped or masked (null until a later date of the row).
    """
    if join.id is not None or not join.time:
        return [name for name in join.id or () if name in schema.formats]
    excluded_names = {*join.key, *join.time, *join.drop, *dict(join.masked_until)}
    return [name for name in schema.formats if name not in excluded_names]


def hash_identity_columns(frame: pl.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return a uint64 hash of the columns `names` for each row, or `UNKNOWN_HASH` if `frame` lacks any of them."""
    if not set(names) <= set(frame.columns):
        return np.full(frame.height, UNKNOWN_HASH)
    if names:
        hashes = hash_row_values(frame.select(frame[name] for name in names))
    else:
        hashes = np.zeros(frame.height, np.uint64)
    return hashes | np.uint64(1)  # So that no hash equals UNKNOWN_HASH.
