"""Snapshot tests of the command line: the keys and types of each `--json` output, and the text of common errors.

After a deliberate change, run this file with `RENEW_SNAPSHOTS=1` and review the diff of tests/snapshots.
"""

import json
import os
import shlex
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import latewood as lw
from latewood.cli.app import app
from latewood.core import arguments
from tests.datasets import make_churn, make_readings, make_weekly_sales
from tests.paths import PROJECT_DIRECTORY

SNAPSHOTS_DIRECTORY = PROJECT_DIRECTORY / "tests" / "snapshots"
# Suffixes of JSON paths whose contents depend on the data or on the search, and are omitted from the snapshot.
DATA_DEPENDENT_PATHS = (".plan", ".findings", ".baselines", ".leans_on", ".inputs", ".contributions[].value", ".values")

# These run in order, since later commands use the run directory that `train` creates.
JSON_COMMANDS = [
    "inspect sales.csv",
    "train sales.csv --target sales --time week --horizon 4w --quantile 0.9 --metric rmsle --model forest",
    "backtest run --windows 2",
    "test run",
    "compare run theirs.csv",
    "explain run new.csv --row 0",
    "explain run new.csv --dependence store",
    "monitor run new.csv",
    "update run new.csv",
    "forecast run --interval 0.8",
    "export run --out model.onnx",
]
INVALID_COMMANDS = [
    "inspect row.csv",
    "inspect empty.csv",
    "inspect ragged.csv",
    "inspect rows.csv --kind x",
    "train rows.csv --time t",
    "train rows.csv --target yy --time t",
    "train rows.csv --target y",
    "train rows.csv --target y --time t --metric smape",
    "train rows.csv --target x --time t --metric rmsle",
    "train rows.csv --target y --time t --horizon 30y",
    "train rows.csv --target y --time t --out .",
    "train few.csv --target y --time t",
    "train either.csv --target y --time t",
    "train leak.csv --target y --time t",
    "test nowhere",
    "predict rows.csv rows.csv",
    "predict numbers.lw lacking.csv",
    "predict numbers.lw rows.csv --out rows.csv",
    "predict numbers.lw rows.csv --out rows.pdf",
    "predict numbers.lw rows.csv --threshold 0.5",
    "predict classes.lw rows.csv --interval 0.9",
    "explain numbers.lw rows.csv --row 400",
    "explain numbers.lw rows.csv --out why.png",
    "forecast numbers.lw --horizon 4w",
]


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """A function that runs a command line in `tmp_path`, in this process to save a second of imports per command."""
    monkeypatch.chdir(tmp_path)
    # As under the real entry point, messages name options as `--flag` rather than as Python keywords.
    monkeypatch.setattr(arguments, "_uses_cli_flags", True)
    return lambda command: CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def assert_matches_snapshot(file_name, output_by_command):
    snapshot_path = SNAPSHOTS_DIRECTORY / file_name
    text = "\n".join(f"$ latewood {command}\n{output}\n" for command, output in output_by_command.items())
    if os.environ.get("RENEW_SNAPSHOTS"):
        snapshot_path.write_text(text, "utf-8")
    assert text == snapshot_path.read_text("utf-8")


def iter_leaf_types(value, path=""):
    """Yield the path, such as `.sets[].rows`, and the type name of each leaf of a parsed JSON value."""
    if path.endswith(DATA_DEPENDENT_PATHS):
        yield path, "..."
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from iter_leaf_types(child, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for element in value:
            yield from iter_leaf_types(element, f"{path}[]")
    else:
        yield path, "null" if value is None else type(value).__name__


def describe_json_types(json_text):
    """Return one line for each leaf path in `json_text`, with the types that occur there."""
    type_names_by_path = defaultdict(set)
    for path, type_name in iter_leaf_types(json.loads(json_text)):
        type_names_by_path[path].add(type_name)
    return "\n".join(f"{path}: {' or '.join(sorted(names))}" for path, names in sorted(type_names_by_path.items()))


def test_json_keys_and_types_match_snapshot(invoke_cli):
    pytest.importorskip("onnxruntime")
    sales = make_weekly_sales(stores=2, departments=4, weeks=70)
    sales[:-40].write_csv("sales.csv")
    sales[-40:].write_csv("new.csv")
    sales[-80:-40].rename({"sales": "prediction"}).write_csv("theirs.csv")
    types_by_command = {
        command: describe_json_types(invoke_cli(f"{command} --json").stdout) for command in JSON_COMMANDS
    }
    assert_matches_snapshot("json.txt", types_by_command)


def test_finding_json_has_stable_keys(invoke_cli):
    Path("gap.csv").write_text("a,b\n1,2\n,\n3,4\n")
    expected = {"code": "rows-left-out", "severity": "note", "message": "Left out: 1 empty row.", "columns": []}
    assert json.loads(invoke_cli("inspect gap.csv --json").stdout)["findings"] == [expected]


def test_error_messages_match_snapshot(invoke_cli):
    rows = make_readings(400)
    rows.write_csv("rows.csv")
    rows[:20].write_csv("few.csv")
    rows.drop("x").write_csv("lacking.csv")
    rows.with_columns(tax=0.2 * pl.col("y")).write_csv("leak.csv")
    # With no day above 12, the dates could be day-first or month-first.
    rows.filter(pl.col("t").dt.day() <= 12).write_csv("either.csv", date_format="%d/%m/%Y")
    Path("empty.csv").touch()
    Path("ragged.csv").write_text("a,b\n" + "1,2\n" * 5 + "1,2,3\n")
    lw.fit(rows, lw.Plan("y", time=("t",), trees=3)).save("numbers.lw")
    lw.fit(make_churn(200), lw.Plan("outcome", time=("day",), trees=3)).save("classes.lw")
    error_by_command = {}
    for command in INVALID_COMMANDS:
        with pytest.raises(lw.LatewoodError) as raised:
            invoke_cli(command)
        error_by_command[command] = raised.value
    assert_matches_snapshot("errors.txt", error_by_command)
