"""End-to-end tests of the commands, and of the run directory's integrity when they fail.

A run directory is where `train` saves a model with its plan (configuration), rows and report. `train` holds out a test
set. `test` scores the model on it and then refits on all rows, and `looks` counts the evaluations on a test set. A
finding is a diagnostic with a code. `run_cli` runs a command in `tmp_path` and asserts its exit `status`, 0 by default.
sales.csv has machine sales with the date `sold` and the target `price`.
"""

import errno
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

import latewood as lw
from latewood.core.output_checks import RUN_FILENAMES
from tests.datasets import make_auctions


@pytest.fixture
def run_directory(trained_run_directory, tmp_path):
    """Return a copy of a trained, untested run directory, next to its table sales.csv."""
    shutil.copy(trained_run_directory.parent / "sales.csv", tmp_path)
    return Path(shutil.copytree(trained_run_directory, tmp_path / "run"))


def read_directory_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".latewood-lock"}


def test_train_test_predict_and_retrain_workflow(run_cli, tmp_path):
    make_auctions(600, running_id=True).sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "sales.csv")
    options = ["--target", "price", "--time", "sold", "--order", "size=Small,Medium,Large", "--out", "first", "--json"]
    train_process = run_cli("train", "sales.csv", *options)
    findings = {finding["code"]: finding for finding in json.loads(train_process.stdout)["findings"]}
    # `sale id` increases with time, so it is reported as a proxy for the time column.
    assert findings["time-proxy"]["columns"] == ["sale id"]
    assert "latewood test first" in train_process.stderr
    assert "still held out" in run_cli("predict", "first", "sales.csv", "--out", "p.parquet").stderr

    (tmp_path / "first").rename(tmp_path / "moved")
    test_score = json.loads(run_cli("test", "moved", "--json").stdout)
    assert test_score["looks"] == 1
    assert test_score["interval"][0] < test_score["score"] < test_score["interval"][1]
    assert json.loads(run_cli("test", "moved", "--json").stdout) == test_score
    predict_process = run_cli("predict", "moved/model.lw", "sales.csv", "--id", "sale id", "--interval", 0.9)
    frame = pl.read_csv(io.StringIO(predict_process.stdout))
    assert frame.columns == ["sale id", "prediction", "lower", "upper"]
    assert "held out" not in predict_process.stderr
    assert frame["sale id"].equals(pl.read_csv(tmp_path / "sales.csv")["sale id"])

    retrain_process = run_cli("train", "sales.csv", "--plan", "moved/plan.json", "--out", "next")
    assert "carried over from an earlier run" in retrain_process.stdout
    retrained_predictions = lw.load(tmp_path / "next").predict(tmp_path / "sales.csv")
    assert retrained_predictions["prediction"].to_list() == frame["prediction"].to_list()
    assert "no rows were held out" in run_cli("test", "next", status=2).stderr


def test_explain_sums_to_total_and_monitor_detects_shift(run_cli, run_directory, tmp_path):
    explanation = json.loads(run_cli("explain", "run", "sales.csv", "--row", 3, "--json", "--out", "why.png").stdout)
    amounts = [contribution["amount"] for contribution in explanation["contributions"]]
    assert explanation["base"] + sum(amounts) == pytest.approx(explanation["total"])
    values = {contribution["column"]: contribution["value"] for contribution in explanation["contributions"]}
    assert values["size"] == make_auctions(1500)["size"][3]
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    run_cli("explain", "run", "sales.csv", "--out", "all.parquet")
    assert pl.read_parquet(tmp_path / "all.parquet")["total"][3] == explanation["total"]
    pl.read_csv(tmp_path / "sales.csv").with_columns(pl.col("price") * 3).write_csv(tmp_path / "inflated.csv")
    assert "Retraining is due" in run_cli("monitor", "run", "inflated.csv", status=1).stdout


@pytest.mark.parametrize(
    ("corrupt_table", "arguments", "message"),
    [
        (None, ["sale.csv", "--target", "price"], 'Did you mean "sales.csv"'),
        (None, ["sales.csv", "--target", "prize"], 'Did you mean "price"'),
        (lambda frame: frame.with_columns(price=5), ["bad.csv", "--target", "price"], "is 5 in every training row"),
        (
            lambda frame: frame.with_columns(pl.col("price") - 9000),
            ["bad.csv", "--target", "price", "--metric", "rmsle"],
            "--metric rmse",
        ),
        (lambda frame: frame[:29], ["bad.csv", "--target", "price"], "at least 30"),
        (None, ["sales.csv", "--target", "price", "--metric", "smape"], "smape"),
        (None, ["sales.csv", "--target", "price", "--out", "."], "not a run directory"),
    ],
)
def test_train_user_error_exits_2_and_leaves_run_unchanged(
    run_cli, run_directory, tmp_path, corrupt_table, arguments, message
):
    original_contents = read_directory_contents(run_directory)
    if corrupt_table:
        corrupt_table(make_auctions(300)).write_csv(tmp_path / "bad.csv")
    error = run_cli("train", "--time", "sold", "--out", "run", *arguments, status=2).stderr
    assert message in error
    assert error.splitlines()[-2].startswith("error: ")
    assert read_directory_contents(run_directory) == original_contents


@pytest.mark.parametrize("out", ["sales.csv", "run/rows.parquet", "run/model.lw"])
def test_predict_refuses_to_overwrite_input(run_cli, run_directory, out):
    assert "is an input" in run_cli("predict", "run", "sales.csv", "--out", out, status=2).stderr


def test_predict_failure_keeps_existing_output_file(run_cli, run_directory, tmp_path):
    (tmp_path / "out.csv").write_text("existing")
    (tmp_path / "bad.csv").write_text((tmp_path / "sales.csv").read_text().replace("2023-06", "someday"))
    assert "is not a time" in run_cli("predict", "run", "bad.csv", "--out", "out.csv", status=2).stderr
    assert [path.read_text() for path in tmp_path.glob("*out.csv*")] == ["existing"]


# Tests the run directory argv[1], and exits abruptly once argv[2] renames into it have been allowed.
CRASH_AT_RENAME_PROGRAM = """
import os, sys, latewood as lw
remaining_renames = int(sys.argv[2])
def exit_at_rename(event, arguments):
    global remaining_renames
    if event == "os.rename" and sys.argv[1] in str(arguments[1]):
        remaining_renames -= 1
        if remaining_renames < 0:
            os._exit(9)
sys.addaudithook(exit_at_rename)
lw.test(sys.argv[1])
"""


@pytest.mark.parametrize("rename_count", [1, 2, 4])
def test_killed_test_evaluation_leaves_consistent_run(run_directory, rename_count):
    process = subprocess.run([sys.executable, "-c", CRASH_AT_RENAME_PROGRAM, str(run_directory), str(rename_count)])
    assert process.returncode == 9
    # The second rename commits the staged files. The later ones move them to their final paths.
    is_committed = rename_count > 1
    assert (lw.load(run_directory).recorded_score.source == "test") == is_committed
    record = json.loads((run_directory / "run.json").read_text())["run"]
    assert (record["tested"] is not None) == is_committed
    assert lw.test(run_directory).looks == 1
    assert set(read_directory_contents(run_directory)) == set(RUN_FILENAMES)


def test_full_disk_leaves_run_unchanged(run_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_contents = read_directory_contents(run_directory)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        lw.test(run_directory)
    assert read_directory_contents(run_directory) == original_contents


def test_file_size_limit_exits_2_and_leaves_run_unchanged(run_directory):
    original_contents = read_directory_contents(run_directory)
    script = 'ulimit -f 8; exec "$0" -m latewood train sales.csv --plan run/plan.json --out run'
    process = subprocess.run(
        ["bash", "-c", script, sys.executable], capture_output=True, text=True, cwd=run_directory.parent
    )
    assert process.returncode == 2
    assert "free space" in process.stderr
    assert read_directory_contents(run_directory) == original_contents


def test_concurrent_test_commands_evaluate_once(run_cli, run_directory):
    (run_directory / "my notes.txt").write_text("mine")
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda _: run_cli("test", "run", "--json").stdout, range(2)))
    assert outputs[0] == outputs[1]
    assert json.loads(outputs[0])["looks"] == 1
    assert (run_directory / "my notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [(["--help"], {"numpy", "polars"}), (["predict", "run", "sales.csv"], {"sklearn", "matplotlib"})],
)
def test_commands_avoid_slow_imports(run_directory, arguments, forbidden_modules):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "latewood", *arguments],
        capture_output=True,
        text=True,
        cwd=run_directory.parent,
    )
    assert process.returncode == 0
    assert not forbidden_modules & {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def test_train_subsamples_and_reports_when_memory_is_low(monkeypatch):
    monkeypatch.setattr("latewood.training.fit.get_total_memory", lambda: 1)
    run = lw.train(make_auctions(14_000), "price", time="sold", plan=lw.Plan("price", trees=5))
    # The row limit that is derived from memory is never below 10,000.
    assert run.model.profile.row_count == 10_000
    assert "rows-sampled" in [finding.code for finding in run.findings]
