"""Measure the benefit and the cost of related tables.

python benchmarks/side_tables.py accuracy DATA lahman favorita    test scores with no, real and random related tables
python benchmarks/side_tables.py featuretools                     the same aggregates by both, compared and timed
python benchmarks/side_tables.py scale                            10 million events for 1 million rows
"""

import argparse
import os
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from tasks import load_tasks

import latewood as lw
from latewood.core.config.joins import Aggregate, Join

STATISTICS = ("sum", "mean", "min", "max")


def measure_accuracy(data_directory: Path, task_names: list[str], variants: list[str]) -> None:
    """Print each task's test score per variant: `none`, `own` (its related tables), `useless` (noise) or `context`."""
    tasks = load_tasks(data_directory)
    for name in task_names:
        task = tasks[name]
        main_path = data_directory / task["file"]
        specs = [spec | {"file": data_directory / spec["file"]} for spec in task.get("side", [])]
        options = {option: task[option] for option in ("time", "metric", "drop") if option in task}
        for variant in variants:
            tables = specs if variant == "own" else None
            if variant == "useless":
                tables = [make_noise_table(spec, main_path) for spec in specs]
            start_time = time.process_time()
            run = lw.train(main_path, task["target"], tables=tables, context=variant == "context", **options)
            seconds = time.process_time() - start_time
            score = run.test(again=True).score
            aggregate_count = sum(len(join.aggregates) for join in run.plan.tables)
            summary = f"{task['metric']} {score:.4f}, {aggregate_count} columns, {seconds:.0f} CPU s"
            print(f"{name}, {variant}: {summary}", flush=True)


def make_noise_table(spec: dict, main_path: Path) -> dict:
    """Return `spec` with a table of noise, whose keys and times are drawn uniformly from the main table's."""
    rng = np.random.default_rng(0)
    row_count, column_count = pl.read_csv(spec["file"], infer_schema=False).shape
    main_table = pl.read_csv(main_path, infer_schema=False)
    join_columns = dict.fromkeys([*spec["key"], *spec.get("time", [])])
    columns = {name: rng.choice(main_table[name].unique().sort().to_list(), row_count) for name in join_columns}
    columns |= {f"noise {index}": rng.random(row_count) for index in range(column_count - len(join_columns))}
    frame = pl.DataFrame(columns)
    if not spec.get("time"):
        frame = frame.unique(spec["key"], maintain_order=True)
    return spec | {"file": frame, "name": spec["file"].name.split(".")[0], "drop": []}


def make_tables(row_count: int, event_count: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a main table and an event table. Their times are odd and even seconds, so no event is on a window edge."""
    rng = np.random.default_rng(0)
    user_count = row_count // 10

    def draw_times(count: int, offset_seconds: int) -> pl.Series:
        seconds = 2 * rng.integers(0, 365 * 86400, count) + offset_seconds
        return pl.Series(np.datetime64("2020-01-01", "us") + seconds.astype("m8[s]"))

    rows = {"user": rng.integers(0, user_count, row_count), "at": draw_times(row_count, 1), "y": rng.random(row_count)}
    events = {
        "user": rng.integers(0, user_count, event_count),
        "at": draw_times(event_count, 0),
        "amount": rng.gamma(2, 9, event_count),
    }
    return pl.DataFrame(rows).sort("at"), pl.DataFrame(events)


def join_aggregates(rows: pl.DataFrame, events: pl.DataFrame, window_days: list[int | None]) -> pl.DataFrame:
    """Return `rows` with the count and `STATISTICS` of the user's events in each window (None is unbounded)."""
    aggregates = [Aggregate(f"events: count {days}", "count", days=days) for days in window_days]
    for statistic in STATISTICS:
        aggregates += [Aggregate(f"events: {statistic} {days}", statistic, "amount", days) for days in window_days]
    join = Join("events", ("user",), ("user",), ("at",), aggregates=tuple(aggregates))
    plan = lw.Plan("y", time=("at",), tables=(join,))
    return lw.split(rows, plan=plan, test=0, tables={"events": events}).development_set.frame


def compare_with_featuretools(row_count: int = 2000) -> None:
    """Assert that both libraries compute the same aggregates, and print their CPU times."""
    import featuretools

    warnings.simplefilter("ignore", FutureWarning)  # Raised by Featuretools' calls to pandas.

    rows, events = make_tables(row_count, 10 * row_count)
    join_aggregates(rows[:100], events[:100], [31])  # Keeps imports out of the timing.
    start_time = time.process_time()
    actual = join_aggregates(rows, events, [92])
    seconds = time.process_time() - start_time

    users = pl.DataFrame({"user": range(row_count // 10)}).to_pandas()
    cutoff_times = rows.select(instance_id="user", time="at").to_pandas()
    indexed_events = events.with_row_index("id").to_pandas()
    start_time = time.process_time()
    entity_set = featuretools.EntitySet(
        "shop",
        {"users": (users, "user"), "events": (indexed_events, "id", "at")},
        [("users", "user", "events", "user")],
    )
    entity_set.add_last_time_indexes()
    expected, _ = featuretools.dfs(
        entityset=entity_set,
        target_dataframe_name="users",
        cutoff_time=cutoff_times,
        training_window="92 days",
        agg_primitives=["count", *STATISTICS],
        trans_primitives=[],
    )
    peer_seconds = time.process_time() - start_time
    np.testing.assert_array_equal(actual["events: count 92"], expected["COUNT(events)"])
    for statistic in STATISTICS:
        expected_values = expected[f"{statistic.upper()}(events.amount)"].to_numpy(float, na_value=np.nan)
        np.testing.assert_allclose(actual[f"events: {statistic} 92"].to_numpy(), expected_values, rtol=1e-12)
    speedup = peer_seconds / seconds
    print(f"Equal values. CPU seconds: {seconds:.3f} against {peer_seconds:.1f}, {speedup:.0f} times as fast.")


def measure_large_join() -> None:
    rows, events = make_tables(1_000_000, 10_000_000)
    start_time = time.process_time()
    aggregate_count = join_aggregates(rows, events, [7, 31, 92, None]).width - rows.width
    seconds = time.process_time() - start_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{aggregate_count} aggregates in {seconds:.1f} CPU s.",
        f"The process, with both tables, peaked at {peak_gigabytes:.2f} GB.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["accuracy", "featuretools", "scale"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("tasks", nargs="*", default=["lahman", "favorita"])
    parser.add_argument("--variants", nargs="+", default=["none", "own", "useless"], help="none, own, useless, context")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as state_directory:
        os.environ["LATEWOOD_HOME"] = state_directory  # Keeps these test evaluations out of the user's record.
        if arguments.job == "accuracy":
            measure_accuracy(arguments.data, arguments.tasks, arguments.variants)
        elif arguments.job == "featuretools":
            compare_with_featuretools()
        else:
            measure_large_join()


if __name__ == "__main__":
    main()
