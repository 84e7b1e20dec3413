"""Measure out-of-core jobs: python benchmarks/large.py DIRECTORY [--rows N] [--columns N] [--workers N] [JOB ...]

Each customer has about ten rows and a random effect. The table is written to DIRECTORY once, and the jobs (train,
backtest, test, predict) go through the command line; predict gets the latest fifth. With --workers they run on a local
Dask cluster with a memory limit on the workers and the client, and one worker is killed (see --kill-after).
"""

import argparse
import json
import os
import signal
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl
import psutil
from synthetic_tables import NOISE_STD, generate_customer_batches
from timing import run_latewood

CLUSTER_LIMIT_GIGABYTES = 3  # Per process.
LOCAL_LIMIT_GIGABYTES = 8


class Traffic(NamedTuple):
    """Cumulative bytes that workers read and wrote, and that were sent over the loopback interface."""

    file_bytes: int
    network_bytes: int


class ResourceMonitor(threading.Thread):
    """Polls the peak memory and I/O of this process, which hosts the scheduler, and of its descendants."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peak_bytes_by_pid: dict[int, int] = {}
        self.file_bytes_by_pid: dict[int, int] = {}

    def run(self) -> None:
        while True:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    counters = process.io_counters()
                    self.file_bytes_by_pid[process.pid] = counters.read_chars + counters.write_chars
                    previous_peak = self.peak_bytes_by_pid.get(process.pid, 0)
                    self.peak_bytes_by_pid[process.pid] = max(previous_peak, process.memory_info().rss)
            time.sleep(0.25)

    def get_traffic(self) -> Traffic:
        """Return the traffic so far. Only direct children count, as an exited child's I/O is added to its parent's."""
        workers = [child for child in psutil.Process().children() if "multiprocessing" in " ".join(child.cmdline())]
        file_bytes = sum(self.file_bytes_by_pid.get(worker.pid, 0) for worker in workers)
        return Traffic(file_bytes, psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


@contextmanager
def start_cluster(worker_count: int, kill_after_seconds: float) -> Iterator[list[str]]:
    """Start a local cluster that will lose one worker, and yield its command-line options (none for no workers)."""
    if not worker_count:
        yield []
        return
    from distributed import Client, LocalCluster

    limits = {"memory_limit": f"{CLUSTER_LIMIT_GIGABYTES} GiB", "threads_per_worker": 1}
    with LocalCluster(n_workers=worker_count, host="127.0.0.1", dashboard_address=None, **limits) as cluster:
        with Client(cluster, set_as_default=False) as client:
            worker_pid = next(iter(client.run(os.getpid).values()))
        kill_timer = threading.Timer(kill_after_seconds, os.kill, (worker_pid, signal.SIGKILL))
        kill_timer.start()
        yield ["--cluster", cluster.scheduler_address]
        kill_timer.cancel()
        print("No worker was killed." if psutil.pid_exists(worker_pid) else "A worker was killed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("jobs", nargs="*", default=["train", "test"])
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--columns", type=int, default=10)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--kill-after", type=float, default=200, help="seconds")
    arguments = parser.parse_intermixed_args()
    table_directory = arguments.directory / f"{arguments.rows}x{arguments.columns}"
    run_directory = arguments.directory / f"run-{arguments.workers}"
    predictions_path = arguments.directory / "predictions.parquet"
    if not table_directory.exists():
        table_directory.mkdir(parents=True)
        batches = generate_customer_batches(arguments.rows, arguments.rows // 10, arguments.columns)
        for index, batch in enumerate(batches):
            batch.write_parquet(table_directory / f"{index:04}.parquet", compression="lz4")
    os.environ["LATEWOOD_HOME"] = str(arguments.directory)
    paths = sorted(table_directory.iterdir())
    commands = {
        "train": ["train", table_directory, "--target", "target", "--time", "day", "--out", run_directory],
        "backtest": ["backtest", run_directory, "--windows", 1, "--json"],
        "test": ["test", run_directory, "--again", "--json"],
        "predict": ["predict", run_directory, *paths[len(paths) * 4 // 5 :], "--out", predictions_path],
    }
    monitor = ResourceMonitor()
    monitor.start()
    max_gigabytes = CLUSTER_LIMIT_GIGABYTES if arguments.workers else LOCAL_LIMIT_GIGABYTES
    with start_cluster(arguments.workers, arguments.kill_after) as cluster_options:
        for job in arguments.jobs:
            start_traffic = monitor.get_traffic()
            result = run_latewood(*commands[job], *cluster_options, max_gigabytes=max_gigabytes)
            summary = [f"{result.seconds:.0f} s", f"{result.peak_gigabytes:.1f} GB"]
            if job == "train":
                summary.append(f"model {zlib.crc32((run_directory / 'model.lw').read_bytes()):08x}")
            elif job == "predict":
                summary.append(f"{pl.scan_parquet(predictions_path).select(pl.len()).collect().item():,} rows")
            else:
                summary.append(f"error {json.loads(result.stdout)['score'] / NOISE_STD:.4f} times the noise")
            if cluster_options:
                traffic = monitor.get_traffic()
                file_bytes = (traffic.file_bytes - start_traffic.file_bytes) / arguments.rows
                network_bytes = (traffic.network_bytes - start_traffic.network_bytes) / arguments.rows
                summary.append(f"any process at most {max(monitor.peak_bytes_by_pid.values()) / 2**30:.1f} GB")
                summary.append(f"bytes a row: {file_bytes:.0f} through files, {network_bytes:.0f} over the network")
            print(f"{job}: {', '.join(summary)}", flush=True)


if __name__ == "__main__":
    main()
