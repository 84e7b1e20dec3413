"""Measure single-row latency through each interface: python benchmarks/latency.py RUN FILE

FILE should hold rows later than the training set. The HTTP load comes from this process, over loopback.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import polars as pl
from timing import run_latewood, serve_model, time_call

import latewood as lw

REQUEST_COUNT = 20_000
CONNECTION_COUNT = 3
TIMEOUT_SECONDS = 120
HEADER = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


class LoadTestResult(NamedTuple):
    latency_seconds: list[float]
    error_count: int


async def run_load_test(port: int, bodies: list[bytes]) -> LoadTestResult:
    """Post `bodies` in a cycle over concurrent keep-alive connections."""
    latency_seconds = []
    error_count = 0
    requests = [HEADER % len(body) + body for body in bodies]

    async def run_client() -> None:
        nonlocal error_count
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index in range(REQUEST_COUNT // CONNECTION_COUNT):
            start_time = time.perf_counter()
            writer.write(requests[index % len(requests)])
            header = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(header.split(b"content-length: ")[1].split(b"\r")[0]))
            latency_seconds.append(time.perf_counter() - start_time)
            error_count += not header.startswith(b"HTTP/1.1 200")
        writer.close()

    await asyncio.wait_for(asyncio.gather(*(run_client() for _ in range(CONNECTION_COUNT))), TIMEOUT_SECONDS)
    return LoadTestResult(latency_seconds, error_count)


def measure_command_seconds(*arguments: object) -> float:
    return statistics.median(run_latewood(*arguments).seconds for _ in range(5))


def main(run_directory: str, rows_path: str) -> None:
    frame = pl.read_csv(rows_path, infer_schema_length=None).head(2000)
    model = lw.load(run_directory)
    rows = frame.to_dicts()
    warnings.simplefilter("ignore", UserWarning)  # Warnings about unseen categories.
    print(f"latewood --help: {measure_command_seconds('--help'):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        row_path = Path(directory, "one.csv")
        frame.head(100).tail(1).write_csv(row_path)
        print(f"latewood predict, one row: {measure_command_seconds('predict', run_directory, row_path):.2f} s")
    date_columns = [name for name in model.plan.time if model.schema.formats[name].logical_type == "date"]
    timestamp_rows = [row | {name: pd.Timestamp(str(row[name])) for name in date_columns} for row in rows]
    for label, records in (("dict", rows), ("dict with a Timestamp", timestamp_rows)):
        seconds = statistics.median(time_call(model.predict, record).seconds for record in records)
        print(f"model.predict({label}): {1e3 * seconds:.3f} ms")
    with serve_model(run_directory) as port:
        bodies = [json.dumps({"rows": [row]}).encode() for row in rows]
        result, seconds = time_call(asyncio.run, run_load_test(port, bodies))
    print(
        f"HTTP, {CONNECTION_COUNT} connections: {len(result.latency_seconds) / seconds:,.0f} requests a second, "
        f"median {1e3 * statistics.median(result.latency_seconds):.2f} ms, {result.error_count} errors"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
