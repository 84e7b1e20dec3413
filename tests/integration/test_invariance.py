"""Tests that models are invariant to daylight saving time, column order, target offsets and the pandas index."""

import numpy as np
import polars as pl

import latewood as lw
from tests.datasets import make_auctions, make_readings

# A model's configuration, with target `y` and time column `t`. `but` returns a modified copy.
PLAN = lw.Plan("y", time=("t",), trees=10)


def test_calendar_features_use_local_time_across_daylight_saving_change():
    times = pl.datetime_range(
        pl.datetime(2022, 9, 1), pl.datetime(2022, 12, 10), "1h", time_zone="America/New_York", eager=True
    )
    # The target is 100 during local office hours. Daylight saving time ends between rows 1500 and 1700.
    frame = pl.DataFrame({"t": times, "y": 100.0 * times.dt.hour().is_between(8, 16)})
    training_rows = frame[:1500].with_columns(pl.col("y") + np.random.default_rng(0).normal(size=1500))
    future_rows = frame[1700:]
    model = lw.fit(training_rows, PLAN.but(feature_share=1))
    assert (model.predict(future_rows)["prediction"] - future_rows["y"]).abs().max() < 5
    assert model.predict({"t": "2022-12-01 08:00"})["prediction"] > 95
    assert model.predict({"t": "2022-12-01 07:00"})["prediction"] < 5


def test_train_is_invariant_to_column_order_and_names():
    def train_and_predict(frame):
        return lw.train(frame[:800], "price", time="sold").model.predict(frame[800:])

    frame = make_auctions(900)
    rearranged_frame = frame.select(frame.columns[::-1]).rename({"hours": "a"})
    assert train_and_predict(rearranged_frame).equals(train_and_predict(frame))


def test_boosting_is_invariant_to_large_target_offset():
    frame = make_readings(800)

    def predict_with_offset(offset):
        model = lw.fit(frame[:600].with_columns(pl.col("y") + offset), PLAN.but(model="boosting"))
        return model.predict(frame[600:])["prediction"] - offset

    # Adjacent float32 values near 1.7e9 differ by 128, which is far more than the range of the target.
    assert (predict_with_offset(0) - predict_with_offset(1.7e9)).std() < 0.1


def test_preparer_ignores_named_pandas_index():
    frame = make_readings(50).drop("y").to_pandas().rename_axis("row")
    assert list(lw.Preparer(time="t").fit(frame).feature_names_in_) == list(frame.columns)
