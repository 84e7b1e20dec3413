"""Tests drift detection in columns, in predictions and by the model's age.

`lw.monitor` compares new rows with a model's training rows. Its report has `findings` (notes and warnings), and
`retrain` says whether to retrain. Most tests drop the target from the new rows, so that the error plays no part.
"""

import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions, make_churn, make_readings, make_weekly_sales


def test_column_drift_ignores_serial_id():
    # `running_id` adds a column that increases with time, so its new values are all outside the training range.
    frame = make_auctions(3000, running_id=True, inflation=0.2)
    model = lw.fit(frame[:2600], lw.Plan("price", time=("sold",), trees=10))
    assert not lw.monitor(model, frame[2600:].drop("price")).retrain


def test_serial_id_is_no_feature_when_times_are_tied():
    # The 900 rows have only 8 distinct dates.
    frame = make_readings(900, span=8).with_row_index("id")
    assert "id" not in lw.train(frame, "y", time="t", model="forest", trees=5).model.columns


def test_prediction_drift_detects_higher_positive_rate():
    # The class "Yes" is rare, and its log-odds increase with "spend", which is standard normal.
    frame = make_churn(5000, rarity=4)
    model = lw.fit(frame[:4000], lw.Plan("outcome", time=("day",), trees=20, leaf=10, feature_share=1.0))
    # The last training date, so that the model's age plays no part.
    new_rows = frame[4000:].drop("outcome").with_columns(day=frame["day"][3999])
    assert not lw.monitor(model, new_rows).retrain
    # Too few rows change for the column itself to count as drifted.
    high_risk_rows = new_rows.with_columns(spend=pl.when(pl.int_range(1000) % 5 == 0).then(3.0).otherwise("spend"))
    report = lw.monitor(model, high_risk_rows)
    assert report.predictions[0].mean == pytest.approx(model.predict(high_risk_rows)["p_Yes"].mean())
    assert report.predictions[0].usual == pytest.approx((frame[:4000]["outcome"] == "Yes").mean())
    assert report.retrain
    assert [finding.columns for finding in report.findings] == [("outcome",)]


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_prediction_drift_compares_with_training_predictions(loss):
    # The target is log-normal and increases with "x" and "z". Absolute loss predicts its median, which is below its
    # mean: that difference is not drift.
    frame = make_readings(3000).with_columns((pl.col("y") / 2 - 5).exp())
    model = lw.fit(frame[:2500], lw.Plan("y", time=("t",), model="boosting", loss=loss, most_rounds=80))
    new_rows = frame[2500:].drop("y").with_columns(t=frame["t"][2499])
    assert not lw.monitor(model, new_rows).findings
    assert lw.monitor(model, new_rows.with_columns(pl.col("x", "z") + 1.2)).predictions[0].drifted


def test_model_age_check_adds_gap_to_horizon():
    frame = make_auctions(2000)
    model = lw.fit(frame[:1800], lw.Plan("price", time="sold", horizon_days=10, gap_days=200, trees=10))
    # The new rows end about 200 days after training: past `horizon_days`, but not past it plus `gap_days`.
    assert "past-horizon" not in [finding.code for finding in lw.monitor(model, frame[1900:].drop("price")).findings]


def test_monitor_counts_unseen_categories_and_entities(tmp_path):
    # Store 1 and department 2 both occur in training, but never together.
    frame = make_weekly_sales(weeks=20).filter((pl.col("store") != 1) | (pl.col("department") != 2))
    plan = lw.Plan("sales", time=("week",), entity=("store", "department"), history="features", trees=5)
    lw.fit(frame, plan).save(tmp_path / "model.lw")
    # An unseen pair, an unseen store (so also an unseen pair), a known pair, and a missing store, which is not counted.
    rows = frame[-4:].with_columns(store=pl.Series([1, 99, 1, None]), department=pl.Series([2, 3, 3, 3]))
    (finding,) = lw.monitor(tmp_path / "model.lw", rows).findings
    assert '2 in "store + department", 1 in "store"' in finding.message


def test_predict_warns_of_unseen_category():
    frame = make_weekly_sales(weeks=20)
    model = lw.fit(frame, lw.Plan("sales", time=("week",), entity=("store",), history="features", trees=5))
    rows = frame[-1:].with_columns(store=99)
    for source in (rows, rows.row(0, named=True)):
        with pytest.warns(UserWarning, match='1 in "store"'):
            model.predict(source)
