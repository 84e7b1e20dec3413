"""Compare test error with other tools': python benchmarks/accuracy.py DATA [--model forest] [TASK ...]

Each task of DATA/tasks.toml goes through `latewood train` and `latewood test` with default settings.
To develop without evaluating on the final test set, pass --keep 0.85, which first drops the latest 15% of the rows.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import polars as pl
from markdown_table import print_header, print_row
from tasks import list_held_out_tasks, load_tasks, read_task_table
from timing import ProcessResult, run_latewood

PEERS = ("skrub", "AutoGluon", "FLAML", "fastforest")
BASELINE_RELEASE = "latewood 0.1"
MAX_LOG_LOSS = -math.log(1e-6)  # The loss of a row whose class is absent from the training set.


class TaskResult(NamedTuple):
    """The test error, the coverage of 90% prediction intervals (None for classes), and the cost of training."""

    error: float
    coverage: float | None
    training: ProcessResult


def load_peer_errors() -> dict[str, dict[str, float]]:
    """Return the recorded errors on the same rows, by task and tool. docs/accuracy.md gives the method."""
    rows = pl.read_csv(Path(__file__).with_name("peer_errors.csv")).rows_by_key("task", named=True, unique=True)
    return {task: {tool: error for tool, error in row.items() if error} for task, row in rows.items()}


def compute_comparable_error(test_result: dict, labels: pl.Series) -> float:
    """Return the test error without rows whose class is absent from the training set, as the peers were scored."""
    if test_result["metric"] != "logloss":
        return test_result["score"]
    row_count = test_result["rows"]
    unseen_count = (~labels.tail(row_count).is_in(labels.head(-row_count).implode())).sum()
    return (test_result["score"] * row_count - unseen_count * MAX_LOG_LOSS) / (row_count - unseen_count)


def evaluate_task(name: str, task: dict, arguments: argparse.Namespace, temporary_directory: Path) -> TaskResult:
    table, _ = read_task_table(arguments.data, task)
    path = arguments.data / task["file"]
    run_directory = (arguments.runs or temporary_directory) / name
    if arguments.keep < 1:
        table = table.head(int(arguments.keep * table.height))
        path = temporary_directory / "earlier.csv"
        table.write_csv(path)
    options = [f"--time={column}" for column in task["time"]] or ["--time-order"]
    options += [f"--drop={column}" for column in task.get("drop", [])]
    for option in ("model", "budget"):
        if value := getattr(arguments, option):
            options.append(f"--{option}={value}")
    training = run_latewood(
        "train", path, "--target", task["target"], "--metric", task["metric"], "--out", run_directory, *options
    )
    test_result = json.loads(run_latewood("test", run_directory, "--json").stdout)
    return TaskResult(compute_comparable_error(test_result, table[task["target"]]), test_result["coverage"], training)


def print_mean_ratios(ratios: dict[str, dict[str, float]], held_out_names: list[str]) -> None:
    """Print geometric means of `ratios`, which holds latewood's error over each tool's, by task and tool."""
    tools = ("best", *PEERS, BASELINE_RELEASE)
    groups = {
        "All": list(ratios),
        "Held out": [name for name in ratios if name in held_out_names],
        "Developed on": [name for name in ratios if name not in held_out_names],
    }
    print()
    print_header("Tables", *(f"vs {tool}" for tool in tools))
    for label, names in groups.items():
        columns = [[ratios[name][tool] for name in names if tool in ratios[name]] for tool in tools]
        print_row(label, *(f"{statistics.geometric_mean(column):.3f}" if column else "" for column in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--model")
    parser.add_argument("--budget")
    parser.add_argument("--keep", type=float, default=1.0)
    parser.add_argument("--runs", type=Path, help="keep the run directories here")
    arguments = parser.parse_intermixed_args()

    print_header(
        "Task", "Error", "Best peer", "vs best", f"vs {BASELINE_RELEASE}", "90% intervals cover", "Train, s", "CPU, s"
    )
    tasks = load_tasks(arguments.data)
    peer_errors = load_peer_errors()
    ratios = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LATEWOOD_HOME"] = temporary_directory
        for name in arguments.tasks or tasks:
            result = evaluate_task(name, tasks[name], arguments, Path(temporary_directory))
            errors = peer_errors[name]
            best_peer = min(errors.keys() - {BASELINE_RELEASE}, key=errors.__getitem__)
            ratios[name] = {tool: result.error / error for tool, error in errors.items()}
            ratios[name]["best"] = ratios[name][best_peer]
            print_row(
                name,
                f"{result.error:.4g}",
                f"{errors[best_peer]:g} ({best_peer})",
                f"{ratios[name]['best']:.3f}",
                f"{ratios[name][BASELINE_RELEASE]:.3f}",
                f"{result.coverage:.1%}" if result.coverage else "",
                f"{result.training.seconds:.0f}",
                f"{result.training.cpu_seconds:.0f}",
            )
    print_mean_ratios(ratios, list_held_out_tasks(arguments.data))


if __name__ == "__main__":
    main()
