"""Infer a table's entity column, and sample rows by entity.

An entity is something that rows refer to repeatedly, such as a customer. Features aggregate an entity's earlier rows,
so a shard or a sample must contain either all of its rows or none.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.metrics.scores import compute_average_ranks
from latewood.data.dataset import Dataset
from latewood.data.id_inference import is_text_or_integer
from latewood.data.sort_keys import hash_to_unit_interval

_MAX_EXAMINED_ROW_COUNT = 400_000
_MIN_Z_SCORE = 4.0  # Conservative, since many columns are tested.
_MIN_ROWS_PER_ENTITY = 10  # If the latest rows would have fewer, the sample is drawn by entity.


def infer_entity_column(dataset: Dataset, plan: Plan, min_entity_count: int) -> str | None:
    """Infer the column that identifies entities.

    The candidates are `plan.entity` and `plan.group`. If neither is set, they are the input columns in which rows with
    equal values have correlated labels.

    Args:
        dataset: Labeled rows. A large dataset is subsampled.
        plan: Supplies the declared entity or group, the input columns and the target.
        min_entity_count: The number of distinct values that a candidate needs.

    Returns:
        The candidate with the most distinct values, or None if no candidate has enough.
    """
    frame = dataset.subsample_rows(_MAX_EXAMINED_ROW_COUNT).frame
    declared_names = [*plan.entity, *filter(None, [plan.group])]
    excluded_names = {*plan.reserved_columns, *plan.drop}
    names = declared_names or [name for name in plan.inputs or dataset.schema.formats if name not in excluded_names]
    cardinalities = {
        name: frame[name].n_unique() for name in names if name in frame and is_text_or_integer(frame[name])
    }
    candidates = [name for name, cardinality in cardinalities.items() if cardinality >= min_entity_count]
    candidates.sort(key=lambda name: -cardinalities[name])
    if not candidates:
        return None
    if declared_names:
        return candidates[0]
    # Shuffling removes the correlation between rows that are merely close in time.
    frame = frame.sample(fraction=1.0, shuffle=True, seed=0)
    label_scores = _compute_standardized_ranks(frame[plan.target])
    return next((name for name in candidates if _has_entity_effect(frame[name], label_scores)), None)


def sample_latest_or_by_entity(dataset: Dataset, plan: Plan, sample_size: int) -> Dataset:
    """Return the latest rows or, if entities would rarely recur in those, all the rows of random entities.

    A sample by entity has `sample_size` rows on average, and is truncated to the latest `2 * sample_size`.

    Args:
        dataset: The rows to sample, in time order. The sample keeps their order.
        plan: Supplies the candidate entity columns and the target.
        sample_size: The number of rows to return, or all if there are fewer.
    """
    entity_column = None
    if len(dataset) > sample_size:
        entity_column = infer_entity_column(dataset, plan, sample_size // _MIN_ROWS_PER_ENTITY)
    if entity_column is None:
        return dataset[-sample_size:]
    entities = dataset.frame[entity_column]
    random_keys = np.random.default_rng(0).random(len(dataset))
    sampling_keys = np.where(entities.is_null(), random_keys, hash_to_unit_interval(entities, seed=1))
    row_indices = np.flatnonzero(sampling_keys < sample_size / len(dataset))
    return dataset[row_indices[-2 * sample_size :]]


def _compute_standardized_ranks(labels: pl.Series) -> np.ndarray:
    """Return the ranks of `labels` with mean 0 and variance 1. Text is first reduced to an indicator of its mode."""
    if not labels.dtype.is_numeric():
        labels = labels == labels.mode().sort()[0]
    ranks = compute_average_ranks(labels.to_numpy())
    return (ranks - ranks.mean()) / (ranks.std() or 1.0)


def _has_entity_effect(column: pl.Series, label_scores: np.ndarray) -> bool:
    """Return whether labels correlate more between rows with equal values than between rows with adjacent values.

    This is a z-test on consecutive rows in the order of `column`. A quantity with a smooth effect does not pass it.
    """
    ranks = column.rank("dense").cast(pl.Float64).to_numpy()
    order = np.argsort(ranks, kind="stable")[: column.count()]  # Nulls sort last, and are excluded.
    pair_products = label_scores[order[1:]] * label_scores[order[:-1]]
    is_equal_pair = np.diff(ranks[order]) == 0
    if is_equal_pair.all() or not is_equal_pair.any():
        return False
    difference = pair_products[is_equal_pair].mean() - pair_products[~is_equal_pair].mean()
    standard_error = np.sqrt(1 / is_equal_pair.sum() + 1 / (~is_equal_pair).sum())
    return bool(difference > _MIN_Z_SCORE * standard_error)
