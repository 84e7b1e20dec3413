"""Tests that `monitor` excludes the rows that a model has learned from its error.

Those rows are recognized by their time if the model has a time column, and otherwise by their content hashes. In
`make_readings`, "t" is the date and "y" is the target. The report's `unchecked` lists the checks that the rows did not
allow, and its text says "No need to retrain" only if there are none.
"""

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.config.plan import RecordedScore
from tests.datasets import make_readings


def fit_model(rows, **settings):
    """Fit a model with a recorded RMSE so high that the error never counts as grown."""
    return msgspec.structs.replace(
        lw.fit(rows, lw.Plan("y", trees=5, **settings), threads=1), recorded_score=RecordedScore("rmse", 9.0, "test")
    )


@pytest.mark.parametrize("settings", [{"time": ("t",)}, {"drop": ("t",)}, {"drop": ("t",), "time_order": True}])
def test_error_is_measured_on_new_rows_only(settings):
    rows = make_readings(600)
    model = fit_model(rows[:400], **settings)
    assert "No need" not in repr(lw.monitor(model, rows[:400]))
    errors = model.predict(rows[400:])["prediction"] - rows[400:]["y"]
    report = lw.monitor(model, rows)
    assert report.score == pytest.approx(np.sqrt((errors**2).mean()))
    assert not report.unchecked
    assert "optimistic" in lw.monitor(model.update(rows[400:]), rows[400:]).unchecked[0]


def test_chance_duplicates_count_as_new_rows():
    generator = np.random.default_rng(0)
    rows = pl.DataFrame({name: generator.integers(0, 12, 900) for name in "xz"})
    # Only 12 * 12 * 3 distinct rows are possible, so most new rows equal a training row.
    rows = rows.with_columns(y=pl.col("x") * 3.5 + generator.integers(0, 3, 900))
    # `keep` exempts "x", which nearly determines "y", from the leakage check.
    report = lw.monitor(fit_model(rows[:600], task="regression", keep=("x",)), rows[600:])
    assert sum(period.rows for period in report.periods) == 300


def test_rows_without_a_time_are_monitored():
    rows = make_readings(500)
    model = fit_model(rows[:400], time=("t",))
    assert lw.monitor(model, rows[400:].with_columns(t=None)).rows == 100
