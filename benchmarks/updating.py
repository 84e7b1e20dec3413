"""Compare a frozen model, incremental updates and refits: python benchmarks/updating.py DATA [TASK ...]

The last 15% of each task's rows are split into steps of one horizon. Each step is predicted, and then trained on
(prequential evaluation). Errors and coverage exclude the first step, where all three are the same model. Times are CPU
seconds per step, on one thread.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from markdown_table import print_header, print_row
from tasks import TIME_COLUMN, TimeSplit, load_tasks, split_by_time

import latewood as lw
from latewood.core.metrics.scores import compute_score

DEFAULT_TASKS = ("avocado", "favorita", "king_county", "melbourne", "tetouan", "birdstrikes")


class Evaluation(NamedTuple):
    error: float
    coverage: float  # Of 90% prediction intervals; NaN for classification.


class Comparison(NamedTuple):
    frozen: Evaluation
    update: Evaluation
    refit: Evaluation
    update_seconds: float
    refit_seconds: float


def evaluate_models(models: list[lw.Model], steps: list[pl.DataFrame]) -> Evaluation:
    """Predict each step with the model at the same index, and score the pooled predictions."""
    target = models[0].target
    metric = str(models[0].plan.metric)
    y = target.encode(pl.concat(steps))
    interval = None if target.classes else 0.9
    predictions = pl.concat(model.predict(step, interval=interval) for model, step in zip(models, steps, strict=True))
    if target.classes:
        return Evaluation(compute_score(metric, y, predictions.drop("prediction").to_numpy()), np.nan)
    is_covered = (predictions["lower"].to_numpy() <= y) & (y <= predictions["upper"].to_numpy())
    return Evaluation(compute_score(metric, y, predictions["prediction"].to_numpy()), is_covered.mean())


def compare_strategies(split: TimeSplit, step_count: int) -> Comparison:
    elapsed_seconds = (split.test_rows[TIME_COLUMN] - split.train_rows[TIME_COLUMN].max()).dt.total_seconds()
    horizon_seconds = elapsed_seconds.max() / step_count
    step_ids = (elapsed_seconds / horizon_seconds - 1e-9).ceil()  # A row on a boundary belongs to the earlier step.
    steps = [split.test_rows.filter(step_ids == step_id) for step_id in step_ids.unique().sort()]
    horizon = f"{horizon_seconds / 3600:.0f}h"
    frozen_model = lw.train(split.train_rows, **split.train_options, horizon=horizon, threads=1).model
    updated_models = [frozen_model]
    refitted_models = []
    update_seconds = []
    refit_seconds = []
    for index, step in enumerate(steps[:-1]):
        start_time = time.process_time()
        updated_models.append(updated_models[-1].update(step, threads=1))
        update_seconds.append(time.process_time() - start_time)
        start_time = time.process_time()
        refitted_models.append(lw.fit(pl.concat([split.train_rows, *steps[: index + 1]]), frozen_model.plan, threads=1))
        refit_seconds.append(time.process_time() - start_time)
    return Comparison(
        frozen=evaluate_models([frozen_model] * len(refitted_models), steps[1:]),
        update=evaluate_models(updated_models[1:], steps[1:]),
        refit=evaluate_models(refitted_models, steps[1:]),
        update_seconds=statistics.mean(update_seconds),
        refit_seconds=statistics.mean(refit_seconds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=DEFAULT_TASKS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rows", type=int, default=25_000)
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", UserWarning)

    print_header("Task", "Frozen", "Update", "Refit", "Update, s", "Refit, s", "Frozen covers", "Update covers")
    results = []
    for name in arguments.tasks:
        split = split_by_time(arguments.data, load_tasks(arguments.data)[name], arguments.rows)
        result = compare_strategies(split, arguments.steps)
        results.append(result)
        errors = [f"{evaluation.error:.4g}" for evaluation in (result.frozen, result.update, result.refit)]
        coverages = [
            "" if np.isnan(value) else f"{value:.1%}" for value in (result.frozen.coverage, result.update.coverage)
        ]
        print_row(name, *errors, f"{result.update_seconds:.2f}", f"{result.refit_seconds:.2f}", *coverages)
    update_gain = np.mean([1 - result.update.error / result.frozen.error for result in results])
    refit_gain = np.mean([1 - result.refit.error / result.frozen.error for result in results])
    speedup = statistics.geometric_mean(result.refit_seconds / result.update_seconds for result in results)
    coverage = np.nanmean([result.update.coverage for result in results])
    gain_ratio = update_gain / refit_gain
    print(f"\nMean gain: {update_gain:.1%} by update and {refit_gain:.1%} by refit, so {gain_ratio:.0%} is kept.")
    print(f"Time: 1/{speedup:.0f} of a refit's. Coverage: {coverage:.1%}.")


if __name__ == "__main__":
    main()
