"""Build numeric matrices for the tree benchmarks, from real tables and from synthetic distributions unlike them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from tasks import load_tasks, read_task_table

CALENDAR_PARTS = ("year", "month", "week", "day", "weekday", "ordinal_day", "epoch")


@dataclass
class Problem:
    """A supervised learning problem.

    Attributes:
        name: The label in the printed results.
        X: Features, of shape (rows, features).
        y: Target values, or class indices, of shape (rows,).
        tree_count: The number of trees, or boosting rounds, to fit.
        is_classification: Whether `y` holds class indices.
    """

    name: str
    X: np.ndarray
    y: np.ndarray
    tree_count: int
    is_classification: bool = False


def load_problem(data_directory: Path, name: str, tree_count: int, keep_missing: bool = False) -> Problem:
    """Encode the real table `name` with ordinal category codes and calendar features.

    Missing values are imputed unless `keep_missing` is set, because some of the compared libraries reject them.
    """
    task = load_tasks(data_directory)[name]
    table, times = read_task_table(data_directory, task)
    y = table[task["target"]].to_numpy()
    table = table.drop(task["target"], *task["time"], *task.get("drop", []))
    codes = pl.col(pl.String).rank("dense")
    table = table.with_columns(codes if keep_missing else codes.fill_null(0)).cast(pl.Float64)
    if not keep_missing:
        table = table.with_columns(pl.all().fill_null(pl.all().median()))
    calendar = [] if times is None else [getattr(times.dt, part)().to_numpy() for part in CALENDAR_PARTS]
    X = np.column_stack([table.to_numpy(), *calendar])
    if task["metric"] == "logloss":
        return Problem(name, X, np.unique(y, return_inverse=True)[1], tree_count, is_classification=True)
    return Problem(name, X, np.log1p(y) if task["metric"] == "rmsle" else y.astype(float), tree_count)


def make_continuous_problem(
    name: str, row_count: int, feature_count: int, tree_count: int, class_count: int = 0
) -> Problem:
    """Generate Gaussian features, with a nonlinear regression target or, given `class_count`, multinomial classes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count)).astype(np.float32).astype(float)
    if class_count:
        logits = X[:, :8] @ rng.normal(size=(8, class_count)) + rng.gumbel(size=(row_count, class_count)) / 2
        return Problem(name, X, logits.argmax(axis=1), tree_count, is_classification=True)
    signal = 2 * np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + np.abs(X[:, 3]) + X[:, 4:9].sum(axis=1) / 2
    return Problem(name, X, signal + rng.normal(size=row_count), tree_count)


def make_sparse_problem() -> Problem:
    """Generate 80 categorical features: 8 dense, and 72 that are mostly zero. Every third one affects the target."""
    rng = np.random.default_rng(0)
    row_count = 400_000
    dense_level_counts = [2000] * 2 + [50] * 6
    columns = []
    y = rng.normal(size=row_count)
    for index in range(80):
        is_dense = index < len(dense_level_counts)
        level_count = dense_level_counts[index] if is_dense else int(rng.integers(2, 12))
        is_present = rng.random(row_count) < (1.0 if is_dense else rng.uniform(0.02, 0.25))
        codes = rng.integers(1, level_count + 1, row_count) * is_present
        columns.append(codes)
        y += rng.normal(size=level_count + 1)[codes] * (index % 3 == 2)
    return Problem("sparse categories", np.column_stack(columns).astype(float), y, 200)
