"""Detection of the monitored rows that a model has already learned, on which its error is optimistic.

With a time column, those are the rows dated within the training period. Otherwise they are recognized by the content
hashes that the model stores. Model files in format 1 have no hashes, and those in format 2 have legacy ones.
"""

import numpy as np
import polars as pl

from latewood.core.errors import format_quoted_names
from latewood.data.dataset import Dataset
from latewood.model.state import FittedModel
from latewood.training.incremental.ingest import get_row_hasher


def list_hashed_columns(model: FittedModel) -> list[str]:
    """Return the columns by which a row is recognized, which are none for a model saved in format 1."""
    if not model.fitted_rows:
        return []
    if not model.fitted_rows.hashes:
        return [*model.fitted_rows.legacy_hasher.columns, model.target.name]
    hasher = get_row_hasher(model)
    return [*hasher.input_columns, *hasher.label_columns, model.target.name]


def hash_row_contents(model: FittedModel, frame: pl.DataFrame, times: np.ndarray) -> np.ndarray:
    """Hash each row as the model hashed its training rows.

    Args:
        model: The monitored model, which supplies the hasher.
        frame: Parsed rows, with their labels.
        times: Epoch seconds, shape (row_count,).

    Returns:
        uint64 hashes, shape (row_count,). All are 0 if `model` stores no hashes, or `frame` lacks one of
        `list_hashed_columns(model)`.
    """
    if not model.fitted_rows or not set(list_hashed_columns(model)).issubset(frame.columns):
        return np.zeros(frame.height, np.uint64)
    dataset = Dataset(frame, times, False, model.schema)
    if not model.fitted_rows.hashes:  # Format 2.
        return model.fitted_rows.legacy_hasher.hash_rows(dataset, model.target).hash_with_labels()
    return get_row_hasher(model).hash_rows(dataset, model.target).content_hashes


def compute_learned_mask(model: FittedModel, times: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that `model` has learned.

    Args:
        model: The monitored model.
        times: Epoch seconds, shape (row_count,). Ignored if the model has no time column.
        hashes: The result of `hash_row_contents`, shape (row_count,).
    """
    if not model.schema.time_spec:
        return _find_stored_rows(model, hashes)
    is_learned = times <= model.profile.last_timestamp
    is_at_last_time = times == model.profile.last_timestamp
    if is_at_last_time.any() and hashes.any() and not is_learned.all():  # The last date's rows may span two files.
        is_learned[is_at_last_time] = _find_stored_rows(model, hashes[is_at_last_time])
    return is_learned


def describe_undetected_rows(model: FittedModel, hashes: np.ndarray, is_learned: np.ndarray) -> str | None:
    """Return why rows outside the mask `is_learned` may be training rows too, or None if they cannot be.

    Args:
        model: The monitored model.
        hashes: The result of `hash_row_contents`, shape (row_count,).
        is_learned: The result of `compute_learned_mask`, shape (row_count,).
    """
    if model.schema.time_spec:
        return None
    if not model.fitted_rows:
        return "the model was saved in format 1, which has no hashes of its rows"
    if not hashes.any():
        return f"they lack some of the columns that identify one ({format_quoted_names(list_hashed_columns(model))})"
    # Unordered rows are shuffled, so the hashed ones are a random sample, which any set of training rows overlaps.
    if not model.fitted_rows.is_fully_hashed and (model.plan.time_order or is_learned.any()):
        return "the model holds hashes of only some of its rows"
    return None


def _find_stored_rows(model: FittedModel, hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the `hashes` that `model` stores. It is all False if chance explains their number."""
    if not model.fitted_rows:
        return np.zeros(len(hashes), bool)
    if model.fitted_rows.hashes:
        stored_hashes = model.fitted_rows.hashes.content_hashes
    else:
        stored_hashes = model.fitted_rows.latest_labels.hash_with_labels()
    if model.update_buffer and (legacy_rows := model.update_buffer.get_legacy_rows()):
        stored_hashes = np.append(stored_hashes, legacy_rows.hash_with_labels())
    if model.update_buffer and model.update_buffer.packed_rows:
        dataset = model.update_buffer.packed_rows.to_dataset(model.schema, False)
        stored_hashes = np.append(stored_hashes, hash_row_contents(model, dataset.frame, dataset.times))
    distinct_hashes, counts = np.unique(stored_hashes, return_counts=True)
    is_stored = np.isin(hashes, distinct_hashes)
    # A new row equals a stored one about as often as a stored row equals another (the Good-Turing estimate).
    chance_rate = 1 - (counts == 1).sum() / len(stored_hashes)
    # Three standard errors of a difference between two proportions.
    margin = 3 * np.sqrt(chance_rate * (1 - chance_rate) * (1 / len(hashes) + 1 / len(stored_hashes)))
    return is_stored & (is_stored.mean() >= min(chance_rate + margin, 1))
