"""Run AutoGluon's best CPU preset on the held-out tasks: python benchmarks/strongest_peer.py DATA [TASK ...]

It needs a separate environment: pip install "autogluon.tabular[lightgbm,catboost,xgboost]" torch polars
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from autogluon.tabular import TabularPredictor
from tasks import TRAIN_FRACTION, list_held_out_tasks, load_tasks, read_task_table

TIME_COLUMN = "row time"


def load_train_and_test(data_directory: Path, task: dict) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split the task's rows in time. For RMSLE, the target is log-transformed."""
    table, times = read_task_table(data_directory, task)
    frame = table.drop(task.get("drop", [])).to_pandas()
    if len(task["time"]) == 1:
        frame = frame.drop(columns=task["time"])
    frame[TIME_COLUMN] = np.arange(len(frame)) if times is None else times.to_numpy()
    if task["metric"] == "rmsle":
        frame[task["target"]] = np.log1p(frame[task["target"]])
    is_train = frame[TIME_COLUMN] < frame[TIME_COLUMN].iloc[int(TRAIN_FRACTION * len(frame))]
    return frame[is_train], frame[~is_train]


def compute_error(predictor: TabularPredictor, test_rows: pd.DataFrame, model_name: str) -> float:
    """Return the RMSE, or the log loss of the rows whose class occurs in the training set."""
    y = test_rows[predictor.label]
    if predictor.problem_type == "regression":
        return float(np.sqrt(((predictor.predict(test_rows, model=model_name) - y) ** 2).mean()))
    probabilities = predictor.predict_proba(test_rows, model=model_name)
    class_indices = probabilities.columns.get_indexer(y)
    likelihoods = probabilities.to_numpy()[np.arange(len(y)), class_indices][class_indices >= 0]
    return float(-np.log(likelihoods.clip(1e-6, 1 - 1e-6)).mean())


def evaluate_task(data_directory: Path, name: str, time_limit_seconds: int, output_directory: str) -> None:
    """Print the test error of the best bagged model, and of its refit on the whole training set."""
    task = load_tasks(data_directory)[name]
    train_rows, test_rows = load_train_and_test(data_directory, task)
    is_classification = task["metric"] == "logloss"
    predictor = TabularPredictor(
        task["target"],
        problem_type=None if is_classification else "regression",
        eval_metric="log_loss" if is_classification else "rmse",
        path=output_directory,
        verbosity=0,
    )
    start_time = time.monotonic()
    predictor.fit(
        train_rows,
        presets="best_quality_v150",
        time_limit=time_limit_seconds,
        dynamic_stacking=False,  # Forward-only folds do not allow stacking.
        validation_structure={"time_on": TIME_COLUMN, "temporal_forward_only": True},
        num_cpus=len(os.sched_getaffinity(0)),
    )
    best_name = predictor.model_best
    error = compute_error(predictor, test_rows, best_name)
    print(f"{name} bagged {error:.5g} {time.monotonic() - start_time:.0f} s", flush=True)
    error = compute_error(predictor, test_rows, predictor.refit_full(best_name)[best_name])
    print(f"{name} refitted {error:.5g} {time.monotonic() - start_time:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_intermixed_args()
    for name in arguments.tasks or list_held_out_tasks(arguments.data):
        with tempfile.TemporaryDirectory() as output_directory:
            process = multiprocessing.get_context("spawn").Process(
                target=evaluate_task, args=(arguments.data, name, arguments.seconds, output_directory)
            )
            process.start()
            process.join(1.25 * arguments.seconds + 30)  # AutoGluon can overrun its time limit.
            process.kill()
            process.join()


if __name__ == "__main__":
    main()
