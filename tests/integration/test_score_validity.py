"""Tests that a reported score is not optimistic, and belongs to the model and the rows that it is reported for.

A run is the result of `train`: a model with its plan (configuration), rows and report. A model that is refitted from a
saved plan inherits its `recorded_score`, marked as `earlier_run`. `looks` counts the evaluations on a test set.
`again=True` allows a test set that was already used to evaluate another plan. A finding is a diagnostic with a code.
`make_readings` has dates `t`, and `y` = 10 + 2x + z + noise.
"""

import json
import re

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions, make_readings, make_weekly_sales

PLAN = lw.Plan("y", time=("t",), trees=10)


def compute_rmse(actual, predicted):
    return np.sqrt(((actual - predicted) ** 2).mean())


def test_saved_plan_fixes_inputs_and_loses_score_when_edited(tmp_path):
    frame = make_readings(400)
    run_directory = tmp_path / "run"
    lw.train(frame, "y", time="t", model="forest", trees=10, out=run_directory)
    refitted_model = lw.train(frame.with_columns(tax=0.2 * pl.col("y")), plan=run_directory).model
    assert "tax" not in refitted_model.columns
    assert refitted_model.recorded_score.earlier_run
    assert lw.train(frame, plan=run_directory, leaf=77).model.recorded_score is None

    plan_path = run_directory / "plan.json"
    plan_path.write_text(json.dumps(json.loads(plan_path.read_text()) | {"leaf": 77}))
    assert lw.train(frame, plan=plan_path).model.recorded_score is None
    with pytest.raises(lw.LatewoodError, match='no column "z"'):
        lw.train(frame.drop("z"), plan=plan_path)


@pytest.mark.parametrize("is_classification", [False, True])
def test_final_test_identifies_test_set_by_times_and_targets(is_classification):
    def evaluate_and_get_count(frame, **options):
        if is_classification:
            frame = frame.with_columns(pl.col("y") > 10)
        return lw.final_test(lw.split(frame, "y", time="t"), PLAN, **options).looks

    frame = make_readings(1500, span=100)
    assert evaluate_and_get_count(frame) == 1
    with pytest.raises(lw.LatewoodError, match="again=True"):
        evaluate_and_get_count(frame.with_columns(squared=pl.col("x") ** 2))
    assert evaluate_and_get_count(frame.drop("z"), again=True) == 2
    frame_with_other_targets = make_readings(1500, seed=1).with_columns(frame["t"])
    assert evaluate_and_get_count(frame_with_other_targets) == 1


def test_run_test_rejects_overwritten_run_and_stores_refitted_model(tmp_path):
    overwritten_run = lw.train(make_readings(300), plan=PLAN, test=0.15, out=tmp_path / "run")
    saved_run = lw.train(make_readings(300, seed=1), plan=PLAN, test=0.15, out=tmp_path / "run")
    with pytest.raises(lw.LatewoodError, match="another run"):
        overwritten_run.test()
    in_memory_run = lw.train(make_readings(300, seed=2), plan=PLAN, test=0.15)
    for run in (saved_run, in_memory_run):
        result = run.test()
        assert run.model is result.model
        assert run.model.profile.row_count == 300
        assert f"{result.score:.4g}" in run.report()
        assert run.test().score == result.score


def test_run_test_detects_flipped_bit_in_stored_rows(tmp_path):
    lw.train(make_readings(300), plan=PLAN, test=0.15, out=tmp_path / "run")
    rows_path = tmp_path / "run" / "rows.parquet"
    content = bytearray(rows_path.read_bytes())
    content[len(content) // 3] ^= 64
    rows_path.write_bytes(content)
    with pytest.raises(lw.LatewoodError, match="corrupt"):
        lw.test(tmp_path / "run")


def test_train_reports_scores_for_seen_and_unseen_entities():
    rng = np.random.default_rng(0)
    patient_indices = np.repeat(np.arange(300), 6)
    frame = pl.DataFrame({"patient": np.char.add("p", patient_indices.astype(str)), "x": rng.normal(size=1800)})
    # The best possible RMSE is about 0.4 for a patient seen in training, and 1.1 for a new one.
    patient_effects = rng.normal(size=300)
    frame = frame.with_columns(y=patient_effects[patient_indices] + rng.normal(0, 0.4, 1800))
    message_by_code = {finding.code: finding.message for finding in lw.train(frame, "y", model="forest").findings}
    message = message_by_code["repeated-entities"]
    seen_score, unseen_score = map(float, re.findall(r"\d\.\d+", message))
    assert seen_score < 0.7
    assert unseen_score > 0.9
    assert 'group="patient"' in message
    assert lw.train(frame, "y", model="forest", group="patient").valid_score == pytest.approx(unseen_score, rel=0.15)


def test_predict_rejects_interval_with_too_few_residuals_and_suggests_maximum():
    frame = make_readings(100)
    model = lw.fit(frame, PLAN)
    with pytest.raises(lw.LatewoodError, match="too few") as raised:
        model.predict(frame, interval=0.999)
    max_coverage = float(re.search(r"interval=([\d.]+\d)", raised.value.remedy)[1])
    assert 0.9 < max_coverage < 0.99
    assert model.predict(frame, interval=max_coverage).columns == ["prediction", "lower", "upper"]


def test_panel_baselines_include_naive_and_seasonal_naive():
    frame = make_weekly_sales(stores=3, departments=4, weeks=120)
    split = lw.split(frame, "sales", time="week", test="8w")
    evaluation = lw.final_test(split, lw.Plan("sales", trees=5)).tested
    score_by_baseline = {name.split(" by ")[0]: score for name, score in evaluation.baselines.items()}
    sales = frame["sales"].to_numpy().reshape(120, 12)  # Weeks by series.
    assert score_by_baseline["value a season ago"] == pytest.approx(compute_rmse(sales[-8:], sales[-60:-52]))
    assert score_by_baseline["last value"] == pytest.approx(compute_rmse(sales[-8:], sales[-9]))
    assert evaluation.findings[0].code == "no-better-than-baseline"


def test_train_reports_members_skipped_under_time_budget():
    run = lw.train(make_auctions(1000), "price", time="sold", budget="0.001s")
    assert any("no time to evaluate" in finding.message for finding in run.findings)
