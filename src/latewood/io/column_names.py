"""Matching of column names that are written differently, and conversion of a header to unique names.

A name's *key* ignores case, spacing, underscores and Unicode composition, so `sale_price` matches `Sale Price`.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from latewood.core.errors import make_unknown_name_error


def normalize_column_name(name: str) -> str:
    """Return a key for matching the column `name` that ignores case, spacing, underscores and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def find_column_name(name: str, column_names: Iterable[str]) -> str | None:
    """Return `name` if it is in `column_names`, else the only one of them with the same key, else None."""
    column_names = list(column_names)
    if name in column_names:
        return name
    matches = [column for column in column_names if normalize_column_name(column) == normalize_column_name(name)]
    return matches[0] if len(matches) == 1 else None


def resolve_column_name(name: str, column_names: Sequence[str]) -> str:
    """Return the match for `name` in `column_names`, as `find_column_name` does, or raise `LatewoodError`."""
    column_name = find_column_name(str(name), column_names)
    if column_name is None:
        raise make_unknown_name_error("column", name, column_names)
    return column_name


def match_column_names(expected_names: Iterable[str], column_names: Sequence[str]) -> dict[str, str]:
    """Map `expected_names` one-to-one to `column_names`: exactly if possible, and else by their keys.

    An expected name with no match, or with several inexact ones, is omitted.
    """
    expected_names = list(expected_names)
    present_names = set(column_names)
    unmatched_keys = {name: normalize_column_name(name) for name in present_names.difference(expected_names)}
    key_counts = Counter(unmatched_keys.values())
    names_by_key = {key: name for name, key in unmatched_keys.items() if key_counts[key] == 1}
    matches = {
        name: name if name in present_names else names_by_key.pop(normalize_column_name(name), None)
        for name in expected_names
    }
    return {name: column_name for name, column_name in matches.items() if column_name}


def deduplicate_column_names(names: Sequence[str | None]) -> list[str]:
    """Return `names` in the same order, made unique and with collapsed whitespace.

    An empty name or None becomes `column_3`, by its position from 1, and a repeated name becomes `price_2`.

    Polars interprets `*` and `^a$` as column patterns, even in the methods of a Series. Such a name is escaped with a
    trailing space, which `normalize_column_name` ignores and `restore_column_name` removes.
    """
    source_names = [" ".join((name or "").split()) for name in names]
    reserved_names = set(source_names)  # A generated name must not collide with a later column's.
    unique_names: dict[str, None] = {}  # An ordered set.
    last_suffixes: dict[str, int] = {}
    for position, name in enumerate(source_names, 1):
        stem = name or f"column_{position}"
        candidate = stem
        while candidate in unique_names or (candidate != name and candidate in reserved_names):
            last_suffixes[stem] = last_suffixes.get(stem, 1) + 1
            candidate = f"{stem}_{last_suffixes[stem]}"
        unique_names[candidate] = None
    return [f"{name} " if _is_polars_pattern(name) else name for name in unique_names]


def restore_column_name(name: str) -> str:
    """Remove the escape that `deduplicate_column_names` adds to a `name` that looks like a Polars pattern."""
    return name[:-1] if name.endswith(" ") and _is_polars_pattern(name[:-1]) else name


def _is_polars_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))
