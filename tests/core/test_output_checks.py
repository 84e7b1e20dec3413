"""Tests that no command or function overwrites an input, a file of a run or a file of another format.

A run is the directory that training writes: the model (model.lw), its configuration (plan.json, a `Plan`), the training
rows (rows.parquet), a report, and a record (run.json) that lists the input files. Related tables are inputs too. They
are passed with `--join`, or listed as `[[side]]` entries in a `--tables` file.
"""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import latewood as lw
from latewood.cli.app import app
from latewood.core.output_checks import check_output_path
from latewood.io.sql.tables import write_database
from latewood.serve.prediction_log import PredictionLog

PLAN = lw.Plan("sales", time=("day",), entity=("shop",), trees=5)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Build a directory with a sales table in two formats, a related table of shops, and a run trained on them."""
    directory = tmp_path_factory.mktemp("outputs")
    days = pl.date_range(pl.date(2022, 1, 1), pl.date(2022, 4, 30), eager=True)
    rows = pl.DataFrame({"day": days}).join(pl.DataFrame({"shop": ["a", "b"]}), how="cross")
    rows = rows.with_columns(sales=np.random.default_rng(0).normal(100, 10, rows.height))
    rows.write_csv(directory / "sales.csv")
    (directory / "parts").mkdir()
    rows.write_parquet(directory / "parts" / "0.parquet")
    pl.DataFrame({"shop": ["a", "b"], "size": [1, 2]}).write_csv(directory / "shops.csv")
    (directory / "tables.toml").write_text('[[side]]\nfile = "shops.csv"\n')
    lw.train(rows, plan=PLAN, join=directory / "shops.csv", out=directory / "run", threads=1)
    return directory


@pytest.fixture
def directory(template_directory, tmp_path, monkeypatch):
    """Change to a copy of the template directory, with links that give its files second names."""
    directory = shutil.copytree(template_directory, tmp_path / "work")
    monkeypatch.chdir(directory)
    (directory / "symbolic.csv").symlink_to("shops.csv")
    (directory / "hard.csv").hardlink_to("shops.csv")
    (directory / "toml.csv").hardlink_to("tables.toml")
    (directory / "record.csv").hardlink_to("run/run.json")
    (directory / "shops.onnx").hardlink_to("shops.csv")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_refused(directory, arguments):
    """Assert that the command fails because its output is an input, and changes no file in `directory`."""
    expected = read_files(directory)
    error = CliRunner().invoke(app, arguments).exception
    assert isinstance(error, lw.LatewoodError), error
    assert "input" in error.problem
    assert read_files(directory) == expected


@pytest.mark.parametrize(
    "command_line",
    [
        "predict run s*s.csv --out sales.csv",
        "predict run parts --out parts/0.parquet",
        "predict run parts --out parts/new.parquet",
        "predict run parts --out parts/new.csv",
        "predict run parts --out parts/new.sqlite --out-table new",
        "predict run sa*.csv --out same.csv",
        "predict run p*/*.parquet --out pages/new.parquet",
        "train **/0.parquet p*/**/*.parquet --plan run/plan.json --out parts/run",
        # The run was trained with shops.csv, so it is an input even if the command does not name it.
        "predict run sales.csv --out shops.csv",
        "explain run/model.lw sales.csv --out symbolic.csv",
        "predict run sales.csv --join shops.csv --out symbolic.csv",
        "predict run sales.csv --tables tables.toml --out hard.csv",
        "predict run sales.csv --tables tables.toml --out toml.csv",
        "predict run/model.lw sales.csv --out run/rows.parquet",
        "explain run sales.csv --out parts/../sales.csv",
        "forecast run --future sales.csv --out sales.csv",
        "forecast run --join shops.csv --out new.csv --out shops.csv",
        "forecast run --tables tables.toml --out shops.csv",
        "backtest run --out record.csv",
        "export run --tables tables.toml --out shops.onnx",
        "train run/rows.parquet --plan run/plan.json --out run",
        "train sales.csv --plan run/plan.json --join run/rows.parquet --out run",
        "train sales.csv --plan run/plan.json --test run/rows.parquet --out run",
    ],
)
def test_command_does_not_overwrite_an_input(directory, command_line):
    assert_refused(directory, command_line.split())


def test_command_does_not_overwrite_view_source_or_joined_database_table(directory):
    duckdb = pytest.importorskip("duckdb")
    with duckdb.connect("shop.duckdb") as connection:
        connection.execute("create view recent as select * from read_csv('sal*.csv')")
    write_database([pl.read_csv("shops.csv")], "shop.sqlite", "shops")
    assert_refused(directory, ["predict", "run", "shop.duckdb", "--query", "from recent", "--out", "sales.csv"])
    output = ["--out", "shop.sqlite", "--out-table", "Shops", "--replace"]
    assert_refused(directory, ["predict", "run", "sales.csv", "--join", "shop.sqlite#shops", *output])


def test_previous_outputs_can_be_overwritten(directory):
    model = lw.load("run")
    for _ in range(2):
        assert CliRunner().invoke(app, ["predict", "run", "sales.csv", "--out", "predictions"]).exit_code == 0
        for path in ("model.bin", "run/model.lw"):
            model.save(path)
        PredictionLog("log.jsonl").append_predictions([{"shop": "a"}], [{"prediction": 1.0}])
    lw.train("sales.csv", plan="run/plan.json", out="run", threads=1)


@pytest.mark.parametrize("path", ["sales.csv", "run/rows.parquet", "run/report.html", "link.lw", "link.png"])
def test_python_functions_do_not_overwrite_other_files(directory, path):
    for name in ("link.lw", "link.png"):
        (directory / name).symlink_to("sales.csv")
    model = lw.load("run")
    expected = read_files(directory)
    for write in (model.save, model.export, lambda out: model.forecast(1, out=out)):
        with pytest.raises(lw.LatewoodError):
            write(path)
    assert read_files(directory) == expected


def test_prediction_log_rejects_file_of_other_format(directory):
    (directory / "log.jsonl").hardlink_to("run/model.lw")
    with pytest.raises(lw.LatewoodError, match="not a prediction log"):
        PredictionLog("log.jsonl")


def test_check_output_path_rejects_run_file(directory):
    with pytest.raises(lw.LatewoodError, match="file of the run"):
        check_output_path(directory / "run" / "rows.parquet", (".csv", ".parquet"))


def test_training_sources_stay_protected_after_chdir_and_move(directory, monkeypatch):
    lw.train("sa*.csv", plan=PLAN, out="second", threads=1)
    monkeypatch.chdir("parts")
    assert_refused(directory, ["backtest", "../second", "--out", "../sales.csv"])
    monkeypatch.chdir(directory.parent)
    moved_directory = directory.rename("moved")
    assert_refused(moved_directory, ["forecast", "moved/second", "--out", "moved/sales.csv"])
    result = CliRunner().invoke(app, ["predict", "moved/second", "moved/sa*.csv", "--out", "moved/new.csv"])
    assert result.exit_code == 0


def test_training_table_is_protected(directory):
    write_database([pl.read_csv("sales.csv")], "shop.sqlite", "sales")
    lw.train("shop.sqlite", plan=PLAN, out="second", threads=1)
    arguments = ["predict", "second", "sales.csv", "--out", "shop.sqlite", "--replace", "--out-table"]
    assert_refused(directory, [*arguments, "sales"])
    for _ in range(2):
        assert CliRunner().invoke(app, [*arguments, "predictions"]).exit_code == 0
    assert_refused(directory, [*arguments, "sales"])


def test_database_output_requires_out_table(directory):
    error = CliRunner().invoke(app, ["predict", "run", "sales.csv", "--out", "new.sqlite"]).exception
    assert "--out-table" in error.remedy


def test_update_source_is_protected(directory):
    # The 120 days that follow the training rows.
    pl.read_csv("sales.csv", try_parse_dates=True).with_columns(pl.col("day").dt.offset_by("120d")).write_csv("new.csv")
    lw.update("run", "new.csv", threads=1)
    assert_refused(directory, ["forecast", "run", "--out", "new.csv"])


def test_run_without_recorded_inputs_protects_files_in_its_command(directory):
    path = directory / "run" / "run.json"
    document = json.loads(path.read_text())
    del document["run"]["inputs"]
    document["run"]["command"] = "latewood train sales.csv --target sales --out run"
    path.write_text(json.dumps(document))
    assert_refused(directory, ["backtest", "run", "--out", "sales.csv"])
