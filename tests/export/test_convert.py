"""Tests of `export/onnx/convert.py`: each error of an export names a remedy, and the remedy works.

A `Plan` is a model's configuration, and `but` returns a modified copy. `portable=True` restricts it to exportable
features, and `SMALL_PORTABLE` also makes the model small. `perturb_values` adds nulls, unseen values and unnormalized
labels. `run_cli` runs the `latewood` command in `tmp_path`.
"""

import json
from dataclasses import replace

import polars as pl
import pytest

import latewood as lw
from latewood.export.onnx import convert
from tests.datasets import make_listings, make_readings
from tests.export.helpers import (
    MODEL_FILE_NAME,
    SMALL_PORTABLE,
    assert_graph_matches_predict,
    onnxruntime,
    perturb_values,
    run_session,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def test_export_names_unsupported_transformer_and_portable_plan_omits_it(tmp_path):
    frame = make_listings(500).drop("seller", "buyer")
    plan = lw.Plan("price", time=("day",), features={"words": (("blurb",),)}, trees=8)
    with pytest.raises(lw.LatewoodError, match=r'"words" features of "blurb".*\n.*portable=True'):
        lw.fit(frame, plan).export(tmp_path / MODEL_FILE_NAME)
    assert not (tmp_path / MODEL_FILE_NAME).exists()
    assert_graph_matches_predict(lw.fit(frame, plan.but(portable=True)), perturb_values(frame), tmp_path)


def test_export_errors_for_unsupported_columns_give_working_remedies(tmp_path):
    frame = make_readings(400)
    plan = lw.Plan("y", time=("t",), **SMALL_PORTABLE)
    date_text = pl.col("t").dt.to_string()
    mixed_dates = frame.with_columns(due=pl.when(pl.col("x") < 0.6).then(date_text).otherwise(pl.lit("open")))
    split_zoned_time = frame.with_columns(clock=pl.lit("09:30+02:00"))
    joined_zoned_time = split_zoned_time.with_columns(t=date_text + "T" + pl.col("clock")).drop("clock")
    # Unsupported: an input named like the output, dates mixed with other text, and a time of day with a UTC offset.
    for remedy, failing_arguments, corrected_arguments in [
        ("Rename the column", (frame.rename({"x": "prediction"}), plan), (frame, plan)),
        ('drop="due"', (mixed_dates, plan), (mixed_dates, plan.but(drop=("due",)))),
        ("Join them into one column", (split_zoned_time, plan.but(time=("t", "clock"))), (joined_zoned_time, plan)),
    ]:
        with pytest.raises(lw.LatewoodError, match=remedy):
            lw.fit(*failing_arguments).export(tmp_path / MODEL_FILE_NAME)
        assert lw.fit(*corrected_arguments).export(tmp_path / MODEL_FILE_NAME).outputs == ("prediction",)


def test_export_command_suggests_portable_flag_that_works(run_cli, tmp_path):
    frame = make_listings(500)
    frame.write_csv(tmp_path / "rows.csv")
    lw.fit(frame, lw.Plan("price", time=("day",), trees=5)).save(tmp_path / "model.lw")
    # "amounts" are numbers parsed from labels, such as "dealer 3". ONNX cannot parse them from unseen labels.
    error_output = run_cli("export", "model.lw", "--out", MODEL_FILE_NAME, status=2).stderr
    assert "amounts" in error_output and "--portable" in error_output

    run_cli("train", "rows.csv", "--target", "price", "--time", "day", "--portable", "--out", "run")
    summary = json.loads(run_cli("export", "run", "--out", MODEL_FILE_NAME, "--json").stdout)
    assert summary["inputs"]["day"] == "int64" and summary["outputs"] == ["prediction"]
    new_rows = perturb_values(frame)
    actual = run_session(onnxruntime.InferenceSession(tmp_path / MODEL_FILE_NAME), new_rows)["prediction"]
    assert actual == pytest.approx(lw.load(tmp_path / "run").predict(new_rows)["prediction"].to_numpy(), rel=1e-9)


# 400 trees are rejected by their node count, and 90 only during serialization.
@pytest.mark.parametrize("tree_count", [90, 400])
def test_export_rejects_model_above_size_limit(tree_count, monkeypatch, tmp_path):
    monkeypatch.setattr(convert, "MAX_ONNX_BYTES", 100_000)
    plan = lw.Plan("y", trees=tree_count)
    with pytest.raises(lw.LatewoodError, match="fewer trees"):
        lw.fit(make_readings(300), plan).export(tmp_path / MODEL_FILE_NAME)
    assert lw.fit(make_readings(300), replace(plan, trees=5)).export(tmp_path / MODEL_FILE_NAME).bytes < 100_000
