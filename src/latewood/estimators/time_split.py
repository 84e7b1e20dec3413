"""`TimeSplit`: rolling-origin cross-validation as a scikit-learn splitter."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.dataset import Dataset
from latewood.data.sizes import SizeSpec, parse_duration_seconds
from latewood.estimators.unlabeled_rows import read_unlabeled_rows
from latewood.io.column_names import resolve_column_name
from latewood.io.dataframe import is_frame, to_polars
from latewood.model_selection.splitters import compute_fixed_size_fold_slices


class TimeSplit(BaseCrossValidator):
    """A splitter for `cv=` whose folds validate on rows later than all their training rows.

    Rows with the same time are never divided between a fold's training and validation sets.
    """

    def __init__(
        self,
        time: str | Sequence[str] | None = None,
        n_splits: int = 3,
        *,
        valid: SizeSpec = 0.15,
        gap: SizeSpec = 0,
        date_format: str | None = None,
    ) -> None:
        """Store the parameters.

        Args:
            time: The column or columns of `X` that hold each row's time, or None if the rows are in time order.
            n_splits: The number of folds.
            valid: The size of each fold's validation set: a fraction, a row count or a duration.
            gap: The duration that is excluded between each fold's training and validation sets.
            date_format: The format of dates that are text, such as "%d/%m/%Y". By default, it is inferred.
        """
        self.time = time
        self.n_splits = n_splits
        self.valid = valid
        self.gap = gap
        self.date_format = date_format

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds. The arguments are ignored."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Return an iterator of each fold's training and validation row indices, oldest fold first.

        Args:
            X: A frame or, if `time` is None, any array. With `time`, its rows may be in any order.
            y: Ignored.
            groups: Ignored.
        """
        dataset = self._read_times(X)
        missing_count = np.isnan(dataset.times).sum()
        if missing_count:
            raise LatewoodError(f"{missing_count:,} rows have no time.", "Remove them, or fill it in.")
        order = np.argsort(dataset.times, kind="stable")
        gap_days = parse_duration_seconds(self.gap, "gap") / SECONDS_PER_DAY
        fold_slices = compute_fixed_size_fold_slices(dataset[order], self.n_splits, self.valid, gap_days)
        return iter([(order[train_slice], order[valid_slice]) for train_slice, valid_slice in reversed(fold_slices)])

    def _read_times(self, X: Any) -> Dataset:
        """Return a dataset of only the time columns of `X`. If `time` is None, the row index serves as the time."""
        if self.time is None:
            row_count = X.shape[0] if hasattr(X, "shape") else len(X)
            dataset, _ = read_unlabeled_rows({"row": np.arange(row_count)}, "row", None)
            return dataset
        if not is_frame(X):
            raise LatewoodError("X has no named columns.", "Give a frame, or time=None for rows in time order.")
        requested_names = [self.time] if isinstance(self.time, str) else self.time
        time_columns = [resolve_column_name(name, list(X.columns)) for name in requested_names]
        dataset, _ = read_unlabeled_rows(
            to_polars(X[time_columns], include_index=False), time_columns, self.date_format
        )
        return dataset
