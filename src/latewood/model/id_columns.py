"""Id columns and the pandas index, which outputs copy from their input so that they can be joined to it."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from latewood.core.frames import to_pandas
from latewood.io.column_names import deduplicate_column_names, resolve_column_name, restore_column_name
from latewood.io.dataframe import build_pandas_column_getters


def select_pandas_ids(frame: Any, names: Sequence[str]) -> Any:
    """Copy columns of a pandas frame in their own dtypes, with its index.

    Args:
        frame: A pandas frame.
        names: Columns or index levels, in any letter case and spacing.
    """
    if not names:
        return type(frame)(index=frame.index)
    getters = build_pandas_column_getters(frame)
    column_names = dict.fromkeys(resolve_column_name(name, list(getters)) for name in names)
    # A Series keeps the object dtype, from which a frame would infer strings or times.
    columns = {name: getters[name]().reset_index(drop=True) for name in column_names}
    return type(frame)(columns, index=range(len(frame))).set_axis(frame.index)


def prepend_ids(ids: Any, id_names: Sequence[str], outputs: pl.DataFrame) -> Any:
    """Return `ids` followed by `outputs`, with the frame type and the index of `ids`.

    Args:
        ids: A Polars or pandas frame, which may have no columns.
        id_names: The output name of each column of `ids`.
        outputs: One row for each row of `ids`.
    """
    if isinstance(ids, pl.DataFrame):
        return pl.DataFrame([*(column.alias(name) for column, name in zip(ids, id_names, strict=True)), *outputs])
    frame = to_pandas(outputs)
    for index, name in enumerate(id_names):
        frame.insert(index, name, ids.iloc[:, index].reset_index(drop=True))
    frame.index = ids.index
    return frame


def prepend_deduplicated_ids(ids: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    """Return `ids` followed by `outputs`, renaming any id column that has the name of an output."""
    id_names = deduplicate_column_names([*outputs.columns, *ids.columns])[outputs.width :]
    return prepend_ids(ids, list(map(restore_column_name, id_names)), outputs)
