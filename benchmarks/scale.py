"""Measure time and memory as the row count grows: python benchmarks/scale.py [train] [predict] [read]"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl
from synthetic_tables import make_table
from timing import measure_median_seconds, run_latewood

from latewood.io.read import read_table

TRAIN_OPTIONS = ("--target", "target", "--time", "day")


def measure_training(directory: Path) -> None:
    """Time `latewood train` as a whole process. Small tables report the faster of two runs."""
    path = directory / "t.csv"
    for row_count, repeat_count in ((5000, 2), (20_000, 2), (400_000, 1)):
        summaries = []
        for shape in ("numbers", "mixed"):
            make_table(shape, row_count).write_csv(path)
            runs = [
                run_latewood("train", path, *TRAIN_OPTIONS, "--out", directory / "run") for _ in range(repeat_count)
            ]
            fastest = min(runs, key=lambda run: run.seconds)
            summaries.append(f"{shape} {fastest.seconds:.1f} s, {fastest.peak_gigabytes:.1f} GB")
        print(f"train, {row_count:,} rows: {'; '.join(summaries)}", flush=True)


def measure_prediction(directory: Path) -> None:
    """Time `latewood predict` on 1 and 12 million rows of CSV."""
    train_rows = make_table("classes", 5000).with_columns(target=pl.col("x0") + pl.col("x1") * pl.col("x2"))
    train_rows.write_csv(directory / "t.csv")
    run_latewood("train", directory / "t.csv", *TRAIN_OPTIONS, "--out", directory / "run", "--model", "forest")
    batch = make_table("classes", 1_000_000, seed=1)
    for batch_count in (1, 12):
        with (directory / "new.csv").open("wb") as file:
            for index in range(batch_count):
                batch.write_csv(file, include_header=index == 0)
        result = run_latewood("predict", directory / "run", directory / "new.csv", "--out", directory / "out.parquet")
        summary = f"{result.seconds:.0f} s, {result.peak_gigabytes:.2f} GB"
        print(f"predict, {batch_count} million rows from CSV: {summary}", flush=True)


def measure_reading(directory: Path) -> None:
    """Compare latewood's CSV reader with `polars.read_csv`."""
    path = directory / "t.csv"
    for shape, row_count in (("numbers", 460_000), ("mixed", 450_000), ("text", 420_000)):
        make_table(shape, row_count).write_csv(path)
        polars_seconds = measure_median_seconds(partial(pl.read_csv, path), 5)
        seconds = measure_median_seconds(partial(read_table, path), 5)
        summary = f"{seconds:.2f} s, {seconds / polars_seconds:.1f}x polars.read_csv"
        print(f"read, {path.stat().st_size / 1e6:.0f} MB of {shape}: {summary}", flush=True)


def main() -> None:
    benchmarks = {"train": measure_training, "predict": measure_prediction, "read": measure_reading}
    selected_names = sys.argv[1:] or benchmarks
    for name, measure in benchmarks.items():
        if name in selected_names:
            with tempfile.TemporaryDirectory() as directory:
                os.environ["LATEWOOD_HOME"] = directory
                measure(Path(directory))


if __name__ == "__main__":
    main()
