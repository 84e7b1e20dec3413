"""Infers the key and time columns on which a related table joins, from column names and overlapping values.

The parent is the table that it joins: the main table, or another related table if it is a lookup `via` that one. A
lookup has one row per key and no time.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.joins import Join
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.time_inference import detect_time_columns
from latewood.io.column_names import find_column_name, normalize_column_name, resolve_column_name
from latewood.io.read import ParsedTable
from latewood.relational.columns import normalize_key
from latewood.relational.specs import RelatedTableSpec

_MAX_COMPARED_VALUES = 200_000  # Distinct values of a column, to bound the cost.
_LOW_CARDINALITY = 20  # Columns with fewer distinct values may overlap, or share a name, by chance.
# The fraction of distinct values that two columns must share, if their names match and if they do not.
_MIN_OVERLAP_BY_NAME = 0.05
_MIN_OVERLAP_BY_VALUE = 0.8
# The fraction of rows that must be distinct in a lookup's key, and in a dated table's key and time.
_MIN_UNIQUE_FRACTION = 0.98
_MIN_DATED_UNIQUE_FRACTION = 0.7
_MAX_DEDUPLICATED_ROWS = 1_000  # In a small table, one duplicate row may alone break _MIN_UNIQUE_FRACTION.


class _KeyPair(NamedTuple):
    name: str
    parent_name: str
    shared_value_count: int = 0


class _JoinColumns(NamedTuple):
    key_pairs: list[_KeyPair]
    time: tuple[str, ...]
    via: str | None


def infer_join_columns(
    spec: RelatedTableSpec,
    table: ParsedTable,
    main_frame: pl.DataFrame,
    main_time: Sequence[str],
    possible_parents: Mapping[str, ParsedTable],
) -> Join:
    """Return a `Join` with the key, time, parent and dropped columns of `table`.

    Args:
        spec: The user's settings. What they declare is not inferred.
        table: The related rows.
        main_frame: The main table's columns that may be keys.
        main_time: The names of its time columns.
        possible_parents: The related tables, by name, of which `table` may be a lookup.

    Raises:
        LatewoodError: If no key is found, several are equally likely, or the settings contradict each other.
    """
    names = list(table.formats)
    drop = tuple(resolve_column_name(name, names) for name in spec.drop)
    declared_time = None if spec.time is None else tuple(resolve_column_name(name, names) for name in spec.time)
    via = resolve_column_name(spec.via, list(possible_parents)) if spec.via else spec.via
    parent = possible_parents[via].frame if via else main_frame
    if spec.key is not None:
        key_pairs, time, via = _resolve_declared_key(spec, table, parent, main_time, declared_time, drop, via)
    else:
        key_pairs, time, via = _infer_key(spec, table, parent, main_time, declared_time, drop, via, possible_parents)

    if not key_pairs and not time:
        raise _build_ambiguous_join_error("no column matches one of the main table's")
    if not time and spec.known in ("before", "same_time"):
        raise _build_ambiguous_join_error(f'known is "{spec.known}", but no column gives a time')
    if via and time:
        raise LatewoodError("a table that is joined via another must be a lookup.", "Leave out its time.")
    key = tuple(pair.name for pair in key_pairs)
    main_key = tuple(pair.parent_name for pair in key_pairs)
    return Join(spec.name, key, main_key, time, spec.known or ("before" if time else "always"), drop, via)


def _resolve_declared_key(
    spec: RelatedTableSpec,
    table: ParsedTable,
    parent: pl.DataFrame,
    main_time: Sequence[str],
    time: tuple[str, ...] | None,
    drop: Sequence[str],
    via: str | None,
) -> _JoinColumns:
    """Pair `spec.key` with the parent's columns, and infer `time` if it is None. Time columns leave the key."""
    assert spec.key is not None
    key = [resolve_column_name(name, list(table.formats)) for name in spec.key]
    main_key = [resolve_column_name(name, parent.columns) for name in spec.main_key or spec.key]
    if len(key) != len(main_key):
        raise LatewoodError("key and main_key differ in length.", f"Pair them up in {format_argument('tables')}.")
    key_pairs = [_KeyPair(name, parent_name) for name, parent_name in zip(key, main_key, strict=True)]
    if time is None:
        time_in_key = tuple(pair.name for pair in key_pairs if pair.parent_name in main_time and not via)
        if len(time_in_key) == len(main_time) > 0:
            time = time_in_key
        elif via is not None or (key and _is_nearly_unique(table, key) and spec.known in (None, "always")):
            time = ()
        else:
            time = _infer_time_columns(table, main_time, [*key, *drop])
    return _JoinColumns([pair for pair in key_pairs if pair.name not in time], time, via)


def _infer_key(
    spec: RelatedTableSpec,
    table: ParsedTable,
    parent: pl.DataFrame,
    main_time: Sequence[str],
    declared_time: tuple[str, ...] | None,
    drop: Sequence[str],
    via: str | None,
    possible_parents: Mapping[str, ParsedTable],
) -> _JoinColumns:
    """Find a key that matches `parent`, or else one that makes `table` a lookup of one of `possible_parents`."""
    time = _infer_time_columns(table, main_time, drop) if declared_time is None else declared_time
    candidate_names = [name for name in table.formats if name not in (*time, *drop)]
    key_pairs = _find_key_pairs(spec.name, table, candidate_names, parent, main_time)
    if not key_pairs and not via:
        for other_name, other_table in possible_parents.items():
            other_pairs = _find_key_pairs(spec.name, table, candidate_names, other_table.frame, ())
            if other_pairs and _is_nearly_unique(table, [other_pairs[0].name]):
                key_pairs = other_pairs
                via = other_name
                break
    has_main_time = bool(time) and all(find_column_name(name, main_time) for name in time)
    has_unique_key = bool(key_pairs) and _is_nearly_unique(table, [key_pairs[0].name])
    is_lookup = has_unique_key and spec.known in (None, "always") and not has_main_time
    if declared_time is None and (via or is_lookup):
        time = ()
    return _JoinColumns(_select_minimal_key(key_pairs, table, time), time, via)


def _build_ambiguous_join_error(problem: str) -> LatewoodError:
    return LatewoodError(f"{problem}.", f"Give its key, main_key and time in {format_argument('tables')}.")


def _infer_time_columns(table: ParsedTable, main_time: Sequence[str], excluded_names: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that are named like all of `main_time`, or else those that look like a time."""
    formats = {name: column_format for name, column_format in table.formats.items() if name not in excluded_names}
    matched_names = tuple(filter(None, (find_column_name(name, formats) for name in main_time)))
    if matched_names and len(matched_names) == len(main_time):
        return matched_names
    ambiguous_dates = [name for name, error in table.format_errors.items() if error.logical_type == "date"]
    return tuple(detect_time_columns(table.frame, formats, ambiguous_dates))


def _is_nearly_unique(table: ParsedTable, names: Sequence[str]) -> bool:
    """Return whether `names` identify nearly all rows. A few repeats are errors, and no sign of a dated table."""
    frame = table.frame.unique() if table.frame.height <= _MAX_DEDUPLICATED_ROWS else table.frame
    keys = pl.DataFrame([frame[name] for name in names]).drop_nulls()
    return keys.n_unique() >= _MIN_UNIQUE_FRACTION * keys.height


def _collect_key_values(column: pl.Series) -> set[str]:
    """Return the distinct normalized values of `column`, or none if its type rules it out as a key."""
    has_fractions = column.dtype.is_float() and (column % 1 != 0).any()
    if has_fractions or column.dtype in (pl.Datetime, pl.Boolean):
        return set()
    return set(map(normalize_key, column.unique().sort().head(_MAX_COMPARED_VALUES))) - {""}


def _normalize_name(name: str) -> str:
    return normalize_column_name(name).replace(" ", "")


def _is_name_match(table_name: str, name: str, parent_name: str) -> bool:
    """Return whether the names are equal, or differ by the table's name, as `id` in `customers` and `customer_id`."""
    name = _normalize_name(name)
    parent_name = _normalize_name(parent_name)
    if name == parent_name:
        return True
    prefix = parent_name.removesuffix(name)
    return len(prefix) > 2 and prefix != parent_name and prefix.rstrip("y") in _normalize_name(table_name)


def _find_key_pairs(
    table_name: str, table: ParsedTable, names: Sequence[str], parent: pl.DataFrame, parent_time: Sequence[str]
) -> list[_KeyPair]:
    """Return the pairs that match by name, or else by value alone, those with the most shared values first."""
    values_by_name = {name: _collect_key_values(table.frame[name]) for name in names}
    values_by_parent_name = {
        column.name: _collect_key_values(column) for column in parent if column.name not in parent_time
    }
    name_matches = []
    value_matches = []
    disjoint_name_matches = []
    for name, values in values_by_name.items():
        for parent_name, parent_values in values_by_parent_name.items():
            if not values or len(parent_values) < 2:
                continue
            shared_count = len(values & parent_values)
            pair = _KeyPair(name, parent_name, shared_count)
            if _is_name_match(table_name, name, parent_name):
                if shared_count > _MIN_OVERLAP_BY_NAME * min(len(values), len(parent_values)):
                    name_matches.append(pair)
                # Two tables may each have an unrelated column such as "type", which is no error.
                elif len(values) > _LOW_CARDINALITY or _normalize_name(name).endswith("id"):
                    disjoint_name_matches.append(pair)
            elif shared_count >= max(3, _MIN_OVERLAP_BY_VALUE * len(parent_values), 0.5 * len(values)):
                is_key_like = table.formats[name].logical_type == "text" or _is_nearly_unique(table, [name])
                if is_key_like or shared_count >= max(_LOW_CARDINALITY, _MIN_OVERLAP_BY_VALUE * len(values)):
                    value_matches.append(pair)

    if not name_matches and disjoint_name_matches:
        pair = disjoint_name_matches[0]
        raise _build_ambiguous_join_error(
            f'"{pair.name}" shares next to no value with "{pair.parent_name}" of the table to join to'
        )
    key_pairs = sorted(name_matches or value_matches, key=lambda pair: -pair.shared_value_count)
    if len(key_pairs) > 1 and (not name_matches or key_pairs[0].name == key_pairs[1].name):
        formatted_pairs = format_quoted_names([f"{pair.name} = {pair.parent_name}" for pair in key_pairs])
        raise _build_ambiguous_join_error(f"the key may be any of {formatted_pairs}")
    return key_pairs


def _select_minimal_key(key_pairs: list[_KeyPair], table: ParsedTable, time: Sequence[str]) -> list[_KeyPair]:
    """Return the shortest prefix of `key_pairs` that, with `time`, identifies most rows, or else the first pair."""
    min_unique_fraction = _MIN_DATED_UNIQUE_FRACTION if time else _MIN_UNIQUE_FRACTION
    for pair_count in range(1, len(key_pairs) + 1):
        names = [*(pair.name for pair in key_pairs[:pair_count]), *time]
        keys = pl.DataFrame([table.frame[name] for name in names])
        if keys.n_unique() >= min_unique_fraction * keys.height:
            return key_pairs[:pair_count]
    return key_pairs[:1]
