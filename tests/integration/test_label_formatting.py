"""Tests that labels keep their original text in partial dependence results and through a CSV header."""

import numpy as np
import polars as pl

import latewood as lw
from latewood.io.write import write_table


def test_partial_dependence_preserves_leading_zeros():
    frame = pl.DataFrame({"code": ["007", "010", "120"] * 40, "y": np.arange(120) % 3 + np.linspace(0, 0.1, 120)})
    model = lw.fit(frame, lw.Plan("y", trees=3), threads=1)
    assert model.partial_dependence(frame, "code").values == ("007", "010", "120")


def test_compare_reads_backtest_csv_with_whitespace_in_class_labels(tmp_path):
    rng = np.random.default_rng(0)
    # Each class label becomes part of the name of a probability column.
    frame = pl.DataFrame({"id": range(300), "x": rng.random(300), "y": rng.choice(["a\nb", "c  d", "e"], 300)})
    run = lw.train(frame, plan=lw.Plan("y", time_order=True, trees=3), threads=1)
    predictions = lw.backtest(run, windows=2, id="id", threads=1).to_frame()
    write_table([predictions], tmp_path / "backtest.csv")
    assert abs(lw.compare(run, tmp_path / "backtest.csv", id="id", threads=1).difference) < 1e-9
