"""`split`: read a table and divide it into training, validation and test sets."""

from dataclasses import replace
from typing import Any, Unpack

from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.options import TrainOptions
from latewood.data.sharding.shuffle import ShardingContext
from latewood.data.sizes import SizeSpec
from latewood.model_selection.holdout import DEFAULT_HOLDOUT_FRACTION, Split, build_holdout_split
from latewood.relational.table import RelatedTables


@public_api
def split(
    source: Any,
    target: str | None = None,
    *,
    no_time: bool = False,
    valid: SizeSpec | None = None,
    test: Any = DEFAULT_HOLDOUT_FRACTION,
    plan: Plan | None = None,
    tables: Any = None,
    join: Any = (),
    **options: Unpack[TrainOptions],
) -> Split:
    """Read a table and divide it into training, validation and test sets, in time order if it has one.

    A table with dates needs `time`, `time_order` or `no_time`.

    Args:
        source: A path, a list of paths, a database URL or a frame.
        target: The column to predict. Required unless `plan` is passed.
        no_time: Split at random, even though the table has dates.
        valid: The validation set: a fraction, a row count, a duration, a start date or "START..END".
        test: The test set, in any form that `valid` takes, or as a file or frame of its own. 0 for none.
        plan: A plan whose settings the other options override.
        tables: Related tables by name, each with any keys and time column to join it by.
        join: Related tables as a list. Their keys and time columns are inferred.

    Returns:
        A `Split`, whose `fold` has the training and validation rows. Only `final_test` reads its test set.
    """
    arguments = {"target": target, "no_time": no_time, "valid": valid, "test": test, "tables": tables, "join": join}
    result = build_holdout_split(source, plan, {**options, **arguments}, ShardingContext(Executor()), RelatedTables())
    if not result.development_set.is_sample:
        return result
    message = (
        f"The table is in {result.development_set.sampling_factor:,} shards. A fit learns from all of them; the "
        "fold's frames and a search use one."
    )
    return replace(result, findings=(*result.findings, Finding("rows-sampled", "note", message)))
