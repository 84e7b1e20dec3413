"""The configuration of point-in-time joins to related tables.

The main table has the target. A related table adds features to it, from only those of its rows that were available at
each main row's time. These records are stored in a `Plan`, and contain no path or database address.
"""

from dataclasses import dataclass, field
from typing import Literal

from latewood.core.config.fingerprint import SINCE_FORMAT_3

AvailabilityRule = Literal["before", "same_time", "always"]
TimeResolution = Literal["year", "month", "day", "hour", "instant"]
AggregateStatistic = Literal["value", "last", "count", "sum", "mean", "min", "max", "trend", "since", "until", "open"]
PeriodLabel = Literal["start", "end"]

SELF_JOIN_NAME = "earlier rows"  # The name of the main table when it is joined to itself.


@dataclass(frozen=True)
class Aggregate:
    """One feature column that a join adds to the main table.

    Attributes:
        name: The name of the new column.
        statistic: What is computed from the matching rows. "value" is a plain lookup, "last" the latest value, "trend"
            a difference between two windows' means, "since" and "until" the time from the previous row and to the
            next, and "open" the count of events that have not ended.
        column: The related table's column that is aggregated, if the statistic needs one.
        days: The length of the window. None is all earlier rows, and 0 is the main row's time only.
        against_days: The length of the longer window of a trend.
        label: If set, only rows with this value in `column` are counted.
    """

    name: str
    statistic: AggregateStatistic
    column: str | None = None
    days: float | None = None
    against_days: float | None = None
    label: str | None = None


@dataclass(frozen=True)
class Join:
    """How one related table is joined to the main table, and which aggregates it contributes.

    Attributes:
        name: The name of the related table.
        key: Its join key columns.
        main_key: The columns that `key` is matched to, in the same order.
        time: Its time columns. Empty for a static lookup table.
        known: Which of its rows are available to a main row: those strictly "before" it, also those at the
            "same_time", or all of them ("always").
        drop: Its columns to exclude.
        via: The related table that this one is a lookup for, if it is not joined to the main table directly.
        grain: The resolution of its timestamps. A row that is dated by its day covers that whole day.
        local: Whether to compare local times, because one of the two tables has no time zone.
        aggregates: The feature columns that the join adds.
        is_context: Whether this is a self-join on the main table's earlier rows.
        not_before: Other date columns. A row is available from the latest of these and `time`.
        masked_until: Pairs of a column and a date column. The first is null until the row's date in the second.
        end: The date columns that end a validity range or an open event.
        period: The seconds that a row covers. Multiples of a mean month stand for calendar months.
        delay: The seconds from the end of that period until the row is available.
        dated_by: Whether a row's timestamp marks the start or the end of its period.
        uses_side_zone: Whether the days of `grain` are those of the related table's time zone.
        id: The columns that identify a row together with its key and time. None if there are no such columns.
    """

    name: str
    key: tuple[str, ...] = ()
    main_key: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    known: AvailabilityRule = "before"
    drop: tuple[str, ...] = ()
    via: str | None = None
    grain: TimeResolution = "instant"
    local: bool = False
    aggregates: tuple[Aggregate, ...] = ()
    is_context: bool = False
    not_before: tuple[str, ...] = field(default=(), metadata=SINCE_FORMAT_3)
    masked_until: tuple[tuple[str, str], ...] = field(default=(), metadata=SINCE_FORMAT_3)
    end: tuple[str, ...] = field(default=(), metadata=SINCE_FORMAT_3)
    period: float = field(default=0.0, metadata=SINCE_FORMAT_3)
    delay: float = field(default=0.0, metadata=SINCE_FORMAT_3)
    dated_by: PeriodLabel = field(default="start", metadata=SINCE_FORMAT_3)
    uses_side_zone: bool = field(default=False, metadata=SINCE_FORMAT_3)
    id: tuple[str, ...] | None = field(default=None, metadata=SINCE_FORMAT_3)

    def get_source_name(self, aggregate: Aggregate) -> str:
        """Return the name by which all aggregates of one related column are dropped or kept: "table: column".

        An aggregate of no column, such as a row count, goes by its own name.
        """
        return f"{self.name}: {aggregate.column}" if aggregate.column else aggregate.name
