"""Tests that models, runs and plans saved in format 1 load, and reproduce the outputs stored beside them.

A format is a version of the saved files. A run is the result of `train`: a model with its plan (configuration), rows
and report. A tested run was scored on its held-out test set, and `looks` counts the evaluations on a test set.
tests/fixtures/format-1/make.py generated the fixtures.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest

import latewood as lw
from tests.compatibility.helpers import assert_frame_matches_csv
from tests.datasets import make_churn
from tests.paths import FIXTURES_DIRECTORY

FORMAT_DIRECTORY = FIXTURES_DIRECTORY / "format-1"
MODEL_PATHS = [*sorted(FORMAT_DIRECTORY.glob("models/*.lw")), FORMAT_DIRECTORY / "run", FORMAT_DIRECTORY / "tested-run"]


@pytest.fixture
def fixtures_copy(tmp_path):
    """A copy of the format 1 fixtures that the test may modify."""
    return Path(shutil.copytree(FORMAT_DIRECTORY, tmp_path / "format-1"))


@pytest.mark.filterwarnings("ignore:Unseen")
@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_model_reproduces_released_outputs(path, is_saved_again, tmp_path):
    model = lw.load(path)
    rows_path = path.with_suffix(".rows.csv")
    if is_saved_again:
        model.save(tmp_path / "again.lw")
        model = lw.load(tmp_path / "again.lw")
    interval = None if model.target.classes else 0.8
    predicted = model.predict(rows_path, interval=interval)
    assert_frame_matches_csv(predicted, path.with_suffix(".predictions.csv"))
    assert_frame_matches_csv(model.explain(rows_path).to_frame(), path.with_suffix(".contributions.csv"))
    record_predictions = [model.predict(record, interval=interval) for record in pl.read_csv(rows_path).to_dicts()]
    assert record_predictions == predicted.to_dicts()
    assert len(model.explain(rows_path, shap=True)) == predicted.height


def test_tuned_classifier_reproduces_released_probabilities():
    rows_path = FORMAT_DIRECTORY / "churn.csv"
    expected = pl.read_csv(rows_path)["expected p_Stayed"]
    actual = lw.load(FORMAT_DIRECTORY / "classes.lw").predict(rows_path)["p_Stayed"]
    assert actual.to_list() == pytest.approx(expected.to_list(), rel=1e-9)


def test_untested_run_can_be_evaluated(fixtures_copy):
    run_directory = fixtures_copy / "run"
    result = lw.test(run_directory)
    assert result.looks == 1
    assert lw.load(run_directory).recorded_score.value == result.score
    assert "<svg" in (run_directory / "report.html").read_text()


def test_tested_run_preserves_score(fixtures_copy):
    run_directory = fixtures_copy / "tested-run"
    assert lw.test(run_directory).score == lw.load(run_directory).recorded_score.value


def test_plan_can_be_refitted(fixtures_copy):
    run = lw.train(make_churn(500), plan=fixtures_copy / "tested-run" / "plan.json")
    assert run.model.recorded_score.earlier_run
    assert run.plan.trees == 4


def test_recorded_test_evaluation_blocks_second_evaluation(fixtures_copy, monkeypatch):
    # The fixtures include the record of an evaluation on a test set that overlaps this one.
    monkeypatch.setenv("LATEWOOD_HOME", str(fixtures_copy))
    split = lw.split(make_churn(500)[:-24], "outcome", time="day")
    with pytest.raises(lw.LatewoodError, match="scored before"):
        lw.final_test(split, lw.Plan("outcome", trees=5))
