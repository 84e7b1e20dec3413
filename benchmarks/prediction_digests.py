"""Print a digest of each output for a cut of each real table. A refactoring must leave every line unchanged.

Digests depend on the processor and on the libraries' versions, so compare only runs on one machine.
"""

import argparse
import hashlib
import os
import tempfile
import tomllib
import warnings
from pathlib import Path

import polars as pl

import latewood as lw

TRAINING_ROW_COUNT = 2500
UPDATE_ROW_COUNT = 100
PREDICTION_ROW_COUNT = 100
SERIES_COUNT = 12


def compute_digest(frame: pl.DataFrame) -> str:
    return hashlib.sha256(frame.write_csv().encode()).hexdigest()[:12]


def read_rows(data_directory: Path, task: dict) -> pl.DataFrame:
    """Return the latest rows of `task` in time order, as text. Of a panel, only a few series are kept."""
    rows = pl.read_csv(data_directory / task["file"], infer_schema=False, encoding="utf8-lossy")
    rows = rows.drop(task.get("drop", [])).drop_nulls(task["target"])
    if task.get("kind") == "panel":
        series = rows.select(task["entity"]).unique(maintain_order=True).sample(SERIES_COUNT, seed=0)
        rows = rows.join(series, on=task["entity"], maintain_order="left")
    if len(task["time"]) == 1 and "%d" in task.get("time_format", ""):
        times = pl.col(task["time"][0]).str.to_datetime(task["time_format"], strict=False)
        rows = rows.sort(times, maintain_order=True)
    return rows.tail(TRAINING_ROW_COUNT + UPDATE_ROW_COUNT + PREDICTION_ROW_COUNT)


def print_digests(name: str, task: dict, data_directory: Path) -> None:
    rows = read_rows(data_directory, task)
    training_rows = rows.head(-UPDATE_ROW_COUNT - PREDICTION_ROW_COUNT)
    update_rows = rows.slice(len(training_rows), UPDATE_ROW_COUNT)
    new_rows = rows.tail(PREDICTION_ROW_COUNT)
    options = {"time": task["time"]} if task["time"] else {"time_order": True}
    if task.get("kind") == "panel":
        options["entity"] = task["entity"]
    options["tables"] = {
        Path(table["file"]).name.partition(".")[0]: table | {"file": str(data_directory / table["file"])}
        for table in task.get("side", [])
    }
    run = lw.train(training_rows, task["target"], metric=task["metric"], **options)
    print(name, "test score", repr(run.test(again=True).score))
    model = run.model
    interval = None if task["metric"] == "logloss" else 0.9
    print(name, "predict", compute_digest(model.predict(new_rows, interval=interval)))
    print(name, "explain", compute_digest(model.explain(new_rows).to_frame()))
    updated_model = model.update(update_rows, mode="append" if task.get("kind") != "panel" else None)
    print(name, "update", compute_digest(updated_model.predict(new_rows, interval=interval)))
    if task.get("kind") == "panel":
        print(name, "forecast", compute_digest(updated_model.forecast(3, future=new_rows.drop(task["target"]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="has the tables, and TOML files that describe their tasks")
    parser.add_argument("task_names", nargs="*", help="by default, every task that has a target")
    arguments = parser.parse_args()
    tasks = {}
    for path in sorted(arguments.data_directory.glob("*.toml")):
        tasks |= tomllib.loads(path.read_text("utf-8"))
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as state_directory:
        os.environ["LATEWOOD_HOME"] = state_directory
        for name in arguments.task_names or [name for name, task in tasks.items() if "target" in task]:
            try:
                print_digests(name, tasks[name], arguments.data_directory)
            except lw.LatewoodError as error:
                print(name, "refused:", error.problem)


if __name__ == "__main__":
    main()
