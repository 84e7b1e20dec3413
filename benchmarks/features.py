"""Time each operation on a small and a large table: python benchmarks/features.py [SHAPE:ROWS ...]

The shapes are `sales`, which has time series and related tables, and those of `synthetic_tables.make_table`. The first
line is a bare `polars.read_csv` of the same file, the cost of reading the data once. A line is for the whole table
unless it says otherwise; the model is trained on the first nine tenths, and `update` gets the rest.
"""

import http.client
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import polars as pl
from markdown_table import print_header, print_row
from synthetic_tables import make_sales, make_table
from timing import measure_median_seconds, run_latewood, serve_model, time_call

import latewood as lw
from latewood.io.read import read_table
from latewood.io.sql.tables import write_database

DEFAULT_CASES = ["sales:2000", "sales:200000"]

Timings = Iterator[tuple[str, float]]  # Each operation's label and seconds.


class Workspace:
    """A synthetic table, its related tables, and the files that `time_training` writes for later stages."""

    def __init__(self, shape: str, row_count: int, directory: Path) -> None:
        if shape == "sales":
            self.rows, self.related_tables = make_sales(row_count)
        else:
            self.rows = make_table(shape, row_count)
            self.related_tables = {}
        self.new_rows = self.rows.tail(self.rows.height // 10)
        self.directory = directory
        self.all_csv = directory / "all.csv"
        self.new_csv = directory / "new.csv"
        self.run_directory = directory / "run"


def time_training(workspace: Workspace) -> Timings:
    workspace.rows.write_csv(workspace.all_csv)
    workspace.new_rows.write_csv(workspace.new_csv)
    yield "bare read", time_call(pl.read_csv, workspace.all_csv, infer_schema_length=1000).seconds
    yield "read", time_call(read_table, workspace.all_csv).seconds
    for engine in ("sqlite", "duckdb"):
        database_path = workspace.directory / f"rows.{engine}"
        write_database([workspace.rows], database_path, "rows")
        yield f"read {engine}", time_call(read_table, database_path).seconds
    yield "inspect", time_call(lw.inspect, workspace.all_csv).seconds
    train_rows = workspace.rows.head(-workspace.new_rows.height)
    options = {"time": "day", "test": 0, "portable": True, "out": workspace.run_directory}
    yield "train", time_call(lw.train, train_rows, "target", **options).seconds


def time_model_methods(workspace: Workspace) -> Timings:
    model, seconds = time_call(lw.load, workspace.run_directory)
    record = workspace.rows.row(-1, named=True)
    yield "load", seconds
    yield "save", time_call(model.save, workspace.directory / "model.lw").seconds
    yield "predict one dict", measure_median_seconds(partial(model.predict, record), 200)
    yield "predict", time_call(model.predict, workspace.all_csv).seconds
    yield "explain one dict", measure_median_seconds(partial(model.explain, record))
    yield "explain a tenth", time_call(model.explain, workspace.new_csv).seconds
    yield "explain 20 rows, with SHAP", time_call(model.explain, workspace.rows.tail(20), shap=True).seconds
    yield "monitor", time_call(lw.monitor, model, workspace.all_csv).seconds
    yield "update", time_call(model.update, workspace.new_csv).seconds
    if workspace.related_tables:  # Only `sales` has time series.
        yield "forecast 10 weeks", time_call(model.forecast, "10w", future=workspace.new_csv).seconds


def time_related_tables(workspace: Workspace) -> Timings:
    if not workspace.related_tables:
        return
    rows = workspace.rows
    plan = lw.Plan("target", time=("day",), trees=10)
    yield "fit 10 trees", time_call(lw.fit, rows, plan).seconds
    model, seconds = time_call(lw.fit, rows, plan, tables=workspace.related_tables)
    yield "fit 10 trees, with related tables", seconds
    yield "· predict one dict", measure_median_seconds(partial(model.predict, rows.row(-1, named=True)), 200)
    yield "· predict 50 dicts", measure_median_seconds(partial(model.predict, rows.tail(50).to_dicts()))
    yield "· predict", time_call(model.predict, rows).seconds
    latest_visits = workspace.related_tables["visits"].sort("seen").tail(rows.height // 2)
    yield "· add a tenth of the related rows", time_call(model.with_side_rows, {"visits": latest_visits}).seconds


def post_request(connection: http.client.HTTPConnection, path: str, body: bytes) -> None:
    connection.request("POST", path, body)
    response = connection.getresponse()
    content = response.read()
    if content and response.status != 200:
        raise SystemExit(content)


def time_http_requests(workspace: Workspace) -> Timings:
    requests = (("/predict", 1), ("/predict", 100), ("/predict", 2000), ("/explain", 1), ("/explain", 500))
    with (
        serve_model(workspace.run_directory) as port,
        closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        for path, row_count in requests:
            body = b'{"rows": %s}' % workspace.rows.tail(row_count).write_json().encode()
            seconds = measure_median_seconds(partial(post_request, connection, path, body), 5)
            yield f"HTTP: {path} {row_count:,}", seconds


def time_commands(workspace: Workspace) -> Timings:
    run = workspace.run_directory
    directory = workspace.directory
    csv_output = ("--out", directory / "out.csv")
    sqlite_output = ("--out", directory / "o.db", "--out-table", "o")
    commands = {
        "predict": ("predict", run, workspace.all_csv, *csv_output),
        "predict, SQLite to SQLite": ("predict", run, directory / "rows.sqlite", *sqlite_output),
        "explain one row": ("explain", run, workspace.all_csv, "--row", 0),
        "monitor": ("monitor", run, workspace.all_csv),
        "forecast 10 weeks": ("forecast", run, "--horizon", "10w", "--future", workspace.new_csv, *csv_output),
        "export": ("export", run, "--out", directory / "model.onnx"),
        "update": ("update", run, workspace.new_csv),
    }
    for label, arguments in commands.items():
        if workspace.related_tables or arguments[0] != "forecast":
            yield f"command: {label}", run_latewood(*arguments, allowed_exit_codes=(0, 1)).seconds


def run_stages(shape: str, row_count: int, stages: tuple) -> dict[str, float]:
    """Run the `time_*` functions in `stages` on a new workspace, and return the seconds by label."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LATEWOOD_HOME"] = directory
        workspace = Workspace(shape, row_count, Path(directory))
        return {label: seconds for stage in stages for label, seconds in stage(workspace)}


def main() -> None:
    warnings.simplefilter("ignore")
    cases = sys.argv[1:] or DEFAULT_CASES
    run_stages("sales", 1000, (time_training, time_model_methods, time_related_tables))  # Imports and compiles.
    stages = (time_training, time_model_methods, time_http_requests, time_commands, time_related_tables)
    results = defaultdict(dict)
    for case in cases:
        shape, row_count = case.split(":")
        for label, seconds in run_stages(shape, int(row_count), stages).items():
            results[label][case] = f"{seconds:.2g}" if seconds < 100 else f"{seconds:.0f}"
    print_header("Seconds", *cases)
    for label, seconds_by_case in results.items():
        print_row(label, *(seconds_by_case.get(case, "") for case in cases))


if __name__ == "__main__":
    main()
