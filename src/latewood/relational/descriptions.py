"""Builds the `side-table` finding, which tells the user how a related table was joined and when its rows are read."""

from latewood.core.arguments import format_argument
from latewood.core.config.joins import Join
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_WEEK
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.relational.availability import count_months
from latewood.relational.merge import is_keyed_by_time
from latewood.relational.selection import encode_dataset_keys
from latewood.relational.table import RelatedTable, RelatedTables

_DESCRIPTION_BY_RULE = {
    "before": "strictly earlier rows",
    "same_time": "rows up to the same time",
    "always": "known in advance",
}
_SECONDS_BY_UNIT = {"w": SECONDS_PER_WEEK, "d": SECONDS_PER_DAY, "h": SECONDS_PER_HOUR, "min": 60.0}


def describe_join(
    table: RelatedTable, aggregate_count: int, related_tables: RelatedTables, dataset: Dataset
) -> Finding:
    """Return a note on how `table` is joined, or a warning if its key matches no row.

    Args:
        table: The related table, with all its rows.
        aggregate_count: The number of columns that it adds.
        related_tables: All related tables, among them the parent if `table` is joined via another.
        dataset: The training rows.
    """
    join = table.join
    match_fraction = _compute_match_fraction(table, related_tables, dataset)
    parts = _describe_availability(join, dataset.has_calendar) if join.time else ["a lookup"]
    if join.key:
        key_pairs = [
            name if name == main_name else f"{name} = {main_name}"
            for name, main_name in zip(join.key, join.main_key, strict=True)
        ]
        left_rows = f'the rows of "{join.via}"' if join.via else "training rows"
        parts.append(f"joined on {format_quoted_names(key_pairs)}, which matches {match_fraction:.0%} of {left_rows}")
    else:
        parts.append("joined by time alone")
    if join.id:
        parts.append(f"rows identified by {format_quoted_names(join.id)}")
    elif join.time and is_keyed_by_time(table):
        parts.append("one row for each key and time")
    if not join.via:
        parts.append(f"columns added: {aggregate_count or 'none, as none helps'}")
    return Finding("side-table", "note" if match_fraction else "warning", f'"{join.name}": {"; ".join(parts)}.')


def _compute_match_fraction(table: RelatedTable, related_tables: RelatedTables, dataset: Dataset) -> float:
    """Return the fraction of the rows of `dataset`, or of the parent table, whose key occurs in `table`."""
    parent = related_tables.get_parent(table)
    if parent:
        key_codes = table.encode_key_arrays([parent.columns[name] for name in table.join.main_key])
    else:
        key_codes = encode_dataset_keys(table, dataset)
    return float((key_codes >= 0).mean()) if len(key_codes) else 0.0


def _describe_availability(join: Join, has_calendar: bool) -> list[str]:
    """Return a phrase for each rule that decides when the rows of a dated table are read."""
    dates = format_quoted_names([*join.time, *join.not_before])
    if join.not_before:
        dates = f"the latest of {dates}"
    parts = [f"dated by {dates}, {_DESCRIPTION_BY_RULE[join.known]}"]
    if join.period:
        period = _format_duration(join.period, has_calendar)
        parts.append(f"period {period}, dated by its {join.dated_by} and read after its end")
    if join.delay:
        delay = _format_duration(join.delay, has_calendar)
        parts.append(f"read after a delay of {delay} (delay = 0 in {format_argument('tables')} reads rows at once)")
    for end in join.end:
        masked_names = [name for name, mask_date in join.masked_until if mask_date == end]
        parts.append(f'null until "{end}": {format_quoted_names(masked_names)}')
    return parts


def _format_duration(seconds: float, has_calendar: bool) -> str:
    """Format `seconds` as in a `--tables` entry, in the largest unit that divides it."""
    if not has_calendar:
        return f"{seconds / SECONDS_PER_DAY:g} steps"
    if month_count := count_months(seconds):
        return f"{month_count}mo" if month_count % 12 else f"{month_count // 12}y"
    unit = next((unit for unit, unit_seconds in _SECONDS_BY_UNIT.items() if seconds % unit_seconds == 0), "s")
    return f"{seconds / _SECONDS_BY_UNIT.get(unit, 1.0):.10g}{unit}"
