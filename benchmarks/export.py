"""Compare ONNX exports with `predict`: python benchmarks/export.py DATA [--rows N] [--cost] [TASK ...]

Each task of DATA/tasks.toml is trained with `portable=True`, exported, and run by ONNX Runtime on the latest 15% of its
rows, both unchanged and with missing values and unseen categories. --cost also trains without `portable`, and compares
the errors.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
import unicodedata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from markdown_table import print_header, print_row
from tasks import TRAIN_FRACTION, load_tasks, read_task_table

import latewood as lw
from latewood.data.read_counts import ReadCounts
from latewood.export.onnx.verify import compute_max_relative_difference, create_inference_session
from latewood.io.options import ReadOptions
from latewood.io.parsing.dates import parse_time_of_day
from latewood.io.parsing.localize import extract_timestamps, get_offset_column_name

MISSING_TIME = -(2**63)  # The graph's sentinel value for a missing time.


def normalize_text(text: str) -> str:
    """Apply the normalization that docs/export.md requires of a caller, to the values that may need it."""
    if re.fullmatch(r"[0-9]+\.[0-9]+", text):
        return repr(float(text))
    if text.isascii() and text.isprintable() and not text.rstrip().endswith(("..", " .")):
        return text
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(". ")


def build_onnx_inputs(model: lw.Model, input_types: dict[str, str], rows: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the graph's inputs by name: numbers and times as latewood parses them, and text from the raw rows."""
    parsed_rows = pl.concat(
        batch.parse_columns() for batch in model.encoder.reader.iter_batches(rows, ReadOptions(), ReadCounts())
    )
    inputs = {}
    for name in model.columns:
        if input_types[name] == "string":
            inputs[name] = np.array([normalize_text(text or "") for text in rows[name].cast(pl.String)], object)
        elif input_types[name] == "double":
            inputs[name] = parsed_rows[name].cast(pl.Float64, strict=False).to_numpy()
        elif model.schema.formats[name].logical_type == "text":  # A time of day.
            seconds = [parse_time_of_day(text).local_seconds if text else MISSING_TIME for text in rows[name]]
            inputs[name] = np.array(seconds).astype(np.int64)
        else:
            utc_offsets = parsed_rows.get_column(
                get_offset_column_name(name), default=pl.zeros(rows.height, eager=True)
            )
            utc_offsets = utc_offsets.fill_null(0).to_numpy()
            utc_seconds = extract_timestamps(parsed_rows[name]) - utc_offsets
            inputs[name] = np.nan_to_num(utc_seconds, nan=float(MISSING_TIME)).astype(np.int64)
            if f"{name} offset" in input_types:
                inputs[f"{name} offset"] = utc_offsets.astype(np.int64)
    return inputs


def perturb_rows(rows: pl.DataFrame, input_types: dict[str, str], time_columns: list[str]) -> pl.DataFrame:
    """Set about 5% of each text column to an unseen category, and about 5% of every column to null."""
    rng = np.random.default_rng(0)
    columns = []
    for column in rows:
        if input_types.get(column.name) == "string" and column.name not in time_columns:
            column = column.cast(pl.String).scatter(rng.integers(rows.height, size=rows.height // 20), "New Label 7")
        columns.append(column.clone().scatter(rng.integers(rows.height, size=rows.height // 20), None))
    return pl.DataFrame(columns)


def load_or_train(train_path: Path, task: dict, data_directory: Path, run_directory: Path, portable: bool) -> lw.Model:
    """Return the model in `run_directory`, after training and testing it if the directory does not exist."""
    if not run_directory.exists():
        options = {"time": task["time"]} if task["time"] else {"time_order": True}
        options |= {"metric": task["metric"], "drop": task.get("drop", [])}
        options["tables"] = [spec | {"file": data_directory / spec["file"]} for spec in task.get("side", [])]
        run = lw.train(train_path, task["target"], portable=portable, out=run_directory, **options)
        run.test(again=True)
    return lw.load(run_directory)


def measure_single_row_seconds(session: Any, inputs: dict[str, np.ndarray], row_count: int) -> float:
    """Return the median CPU time of running `session` on each of the first `row_count` rows."""
    durations = []
    for index in range(row_count):
        row_inputs = {name: values[index : index + 1] for name, values in inputs.items()}
        start_time = time.process_time()
        session.run(None, row_inputs)
        durations.append(time.process_time() - start_time)
    return statistics.median(durations)


def report_task(name: str, task: dict, arguments: argparse.Namespace, temporary_directory: Path) -> None:
    """Train, export and compare one task, and print its row of the results."""
    table, _ = read_task_table(arguments.data, task)
    table = table.gather_every(max(1, table.height // (arguments.rows or table.height)))
    test_start = int(TRAIN_FRACTION * table.height)
    test_rows = table[test_start:]
    train_path = temporary_directory / "rows.csv"
    table[:test_start].write_csv(train_path)
    runs_directory = arguments.runs or temporary_directory
    model = load_or_train(train_path, task, arguments.data, runs_directory / f"{name}-True", portable=True)
    error_change = ""
    if arguments.cost:
        default_model = load_or_train(
            train_path, task, arguments.data, runs_directory / f"{name}-False", portable=False
        )
        error_change = f"{model.recorded_score.value / default_model.recorded_score.value - 1:+.1%}"

    onnx_path = temporary_directory / "model.onnx"
    export = model.export(onnx_path)
    session = create_inference_session(onnx_path.read_bytes())
    max_difference = 0.0
    for rows in (perturb_rows(test_rows, export.inputs, task["time"]), test_rows):
        inputs = build_onnx_inputs(model, export.inputs, rows)
        outputs = dict(zip(export.outputs, session.run(None, inputs), strict=True))
        max_difference = max(max_difference, compute_max_relative_difference(outputs, model.predict(rows)))
    seconds = measure_single_row_seconds(session, inputs, min(300, test_rows.height))
    print_row(
        name,
        f"{table.height:,}",
        f"{export.bytes / 1e6:.1f}",
        f"{max_difference:.0e}",
        f"{1000 * seconds:.2f}",
        error_change,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--rows", type=int, help="subsample to about this many evenly spaced rows")
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--runs", type=Path, help="keep the run directories here, and reuse them")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")

    print_header("Task", "Rows", "File, MB", "Largest difference", "One row, ms", "Error against the default")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LATEWOOD_HOME"] = temporary_directory
        for name, task in load_tasks(arguments.data).items():
            if not arguments.tasks or name in arguments.tasks:
                report_task(name, task, arguments, Path(temporary_directory))


if __name__ == "__main__":
    main()
