"""Tests that models and runs saved in format 2 reproduce the outputs stored beside them, and can be updated.

A format is a version of the saved files. A run is the result of `train`: a model with its plan (configuration), rows
and report. A tested run was scored on its held-out test set, and `looks` counts the evaluations on a test set. An
update's `rows` and `corrected` count the new and the corrected rows. tests/fixtures/format-2/make.py generated the
fixtures.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.core.config.plan import read_plan
from latewood.features.registry import StoredTransformer
from tests.compatibility.helpers import assert_frame_matches_csv
from tests.paths import FIXTURES_DIRECTORY

FORMAT_DIRECTORY = FIXTURES_DIRECTORY / "format-2"
MODEL_PATHS = sorted(FORMAT_DIRECTORY.glob("models/*.lw"))
RUN_DIRECTORIES = sorted(FORMAT_DIRECTORY.glob("runs/*/"))
NEW_ROW_COUNT = 24  # Rows in the `.rows.csv` file beside each tested run.


def get_stem(path):
    return path.stem


def drop_interval_columns(frame):
    return frame.drop("lower", "upper", strict=False)


def copy_run(name, tmp_path):
    return Path(shutil.copytree(FORMAT_DIRECTORY / "runs" / name, tmp_path / name))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("path", MODEL_PATHS + RUN_DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_model_reproduces_released_outputs(path, is_saved_again, tmp_path):
    model = lw.load(path)
    rows_path = path.with_suffix(".rows.csv")
    if is_saved_again:
        model.save(tmp_path / "again.lw")
        model = lw.load(tmp_path / "again.lw")
    predicted = model.predict(rows_path, interval=None if model.target.classes else 0.8)
    expected = pl.read_csv(path.with_suffix(".predictions.csv"))
    assert predicted.columns == expected.columns
    assert_frame_equal(drop_interval_columns(predicted), drop_interval_columns(expected), rel_tol=1e-9, abs_tol=1e-9)
    assert_frame_matches_csv(model.explain(rows_path).to_frame(), path.with_suffix(".contributions.csv"))
    first_record = pl.read_csv(rows_path).row(0, named=True)
    assert model.predict(first_record) == pytest.approx(drop_interval_columns(expected).row(0, named=True))
    if path.with_suffix(".forecast.csv").exists():
        # The round trip through CSV gives the forecast the same dtypes as the stored file.
        forecast = pl.read_csv(model.forecast(4, future=rows_path).write_csv().encode())
        assert_frame_matches_csv(forecast, path.with_suffix(".forecast.csv"))


def test_fixtures_cover_every_released_transformer():
    covered_types = {type(transformer) for path in MODEL_PATHS for transformer in lw.load(path).pipeline.transformers}
    uncovered_types = set(StoredTransformer.__args__) - covered_types
    # Only format 1 has a static target encoder.
    assert [transformer_type.__name__ for transformer_type in uncovered_types] == ["StaticTargetEncoder"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_stem)
def test_model_update_is_idempotent(path, tmp_path):
    model_path = shutil.copy(path, tmp_path)
    rows_path = path.with_suffix(".rows.csv")
    first_update = lw.update(model_path, rows_path)
    assert first_update.rows > 0
    assert first_update.corrected == 0
    second_update = lw.update(model_path, rows_path)
    assert (second_update.rows, second_update.corrected) == (0, 0)
    assert_frame_equal(second_update.model.predict(rows_path), first_update.model.predict(rows_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["series", "side-tables", "sharded"])
def test_untested_run_reproduces_released_test_score(name, tmp_path):
    result = lw.test(copy_run(name, tmp_path))
    assert result.score == pytest.approx(
        lw.load(FORMAT_DIRECTORY / "runs" / f"tested-{name}").recorded_score.value, rel=1e-9
    )
    assert "<svg" in (tmp_path / name / "report.html").read_text()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["tested-series", "tested-side-tables", "tested-sharded", "updated"])
def test_tested_run_can_be_updated_refitted_and_backtested(name, tmp_path):
    run_directory = copy_run(name, tmp_path)
    rows_path = FORMAT_DIRECTORY / "runs" / f"{name}.rows.csv"
    model = lw.load(run_directory)
    buffered_row_count = len(model.update_buffer.buffered_rows) if model.update_buffer else 0
    row_count = model.profile.row_count + buffered_row_count
    assert lw.test(run_directory).score == model.recorded_score.value
    assert lw.update(run_directory, rows_path).rows == NEW_ROW_COUNT
    refitted = lw.update(run_directory, rows_path, refit=True)
    assert refitted.rows == 0
    assert refitted.model.profile.row_count == row_count + NEW_ROW_COUNT
    assert lw.backtest(run_directory, windows=2).score > 0


@pytest.mark.parametrize("path", RUN_DIRECTORIES, ids=get_stem)
def test_plan_preserves_score(path):
    plan_score = read_plan(path / "plan.json")[1]
    assert plan_score == lw.load(path).recorded_score


def test_recorded_test_evaluation_of_same_plan_is_not_counted_twice(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_DIRECTORY / "looks", tmp_path / "home" / "looks")
    monkeypatch.setenv("LATEWOOD_HOME", str(tmp_path / "home"))
    assert lw.test(copy_run("side-tables", tmp_path)).looks == 1
    assert len(list((tmp_path / "home" / "looks").glob("*.hashes"))) == len(
        list(FORMAT_DIRECTORY.glob("looks/*.hashes"))
    )
