"""Compare pinball loss with LightGBM's and quantile-forest's: python benchmarks/quantiles.py DATA [TASK ...]

Each is trained on the first 85% of a task's rows. The peers get category codes and calendar features, and the log of
the target where its metric is RMSLE. The loss is the mean over the quantiles, in the target's units.
"""

import argparse
import statistics
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from lightgbm import LGBMRegressor
from markdown_table import print_header, print_row
from quantile_forest import RandomForestQuantileRegressor
from sklearn.metrics import mean_pinball_loss
from tasks import TIME_COLUMN, TimeSplit, load_tasks, split_by_time

import latewood as lw

DEFAULT_TASKS = ("avocado", "king_county", "melbourne", "beijing", "green_taxi")
QUANTILES = [0.1, 0.5, 0.9]


def encode_features(rows: pl.DataFrame) -> np.ndarray:
    """Return a numeric matrix with ordinal category codes, calendar features, and -1 for missing values."""
    time = pl.col(TIME_COLUMN).dt
    calendar = {"month": time.month(), "day": time.ordinal_day(), "weekday": time.weekday(), "hour": time.hour()}
    rows = rows.with_columns(time.epoch("s"), pl.col(pl.String).rank("dense"), **calendar)
    return rows.cast(pl.Float64).fill_null(-1).to_numpy()


def predict_with_peers(split: TimeSplit) -> list[np.ndarray]:
    """Return LightGBM's and quantile-forest's predictions, each of shape (test rows, quantiles)."""
    target = split.train_options["target"]
    is_log_target = split.train_options["metric"] == "rmsle"
    X = encode_features(pl.concat([split.train_rows, split.test_rows]).drop(target))
    X_train, X_test = np.split(X, [split.train_rows.height])
    y = split.train_rows[target].to_numpy()
    if is_log_target:
        y = np.log1p(y)
    settings = {"objective": "quantile", "n_estimators": 400, "learning_rate": 0.05, "n_jobs": 1, "verbose": -1}
    lightgbm_columns = [LGBMRegressor(alpha=level, **settings).fit(X_train, y).predict(X_test) for level in QUANTILES]
    forest = RandomForestQuantileRegressor(min_samples_leaf=5, max_features=0.33, max_samples_leaf=None, random_state=0)
    predictions = [np.column_stack(lightgbm_columns), forest.fit(X_train, y).predict(X_test, QUANTILES)]
    return [np.expm1(values) if is_log_target else values for values in predictions]


def compute_pinball_loss(y: pl.Series, predictions: np.ndarray) -> float:
    return statistics.mean(
        mean_pinball_loss(y, predictions[:, index], alpha=level) for index, level in enumerate(QUANTILES)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=DEFAULT_TASKS)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", UserWarning)

    print_header("Task", "latewood", "LightGBM", "quantile-forest", f"Our rows below {QUANTILES}")
    loss_ratios = []
    for name in arguments.tasks:
        split = split_by_time(arguments.data, load_tasks(arguments.data)[name], arguments.rows)
        model = lw.train(split.train_rows, **split.train_options, quantile=QUANTILES, threads=1).model
        y = split.test_rows[split.train_options["target"]]
        predictions = model.predict(split.test_rows).drop("prediction").to_numpy()
        loss = compute_pinball_loss(y, predictions)
        peer_losses = [compute_pinball_loss(y, peer_predictions) for peer_predictions in predict_with_peers(split)]
        loss_ratios.append([loss / peer_loss for peer_loss in peer_losses])
        fractions_below = (y.to_numpy()[:, None] <= predictions).mean(axis=0)
        print_row(
            name,
            *(f"{value:.4g}" for value in (loss, *peer_losses)),
            ", ".join(f"{fraction:.0%}" for fraction in fractions_below),
        )
    mean_ratios = [f"{statistics.geometric_mean(column):.3f}" for column in zip(*loss_ratios, strict=True)]
    print_row("Ours over theirs (geometric mean)", "", *mean_ratios, "")


if __name__ == "__main__":
    main()
