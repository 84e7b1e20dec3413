"""Tests of waterfall charts of feature contributions.

`lw.waterfall` draws labeled amounts as steps from a base value to their total. `SPECIAL_LABELS` are HTML markup,
invalid math text and non-Latin characters. `price_model` is fitted on the log of the prices of `make_auctions`, and
`make_readings` returns a table with the time "t" and a target "y" near 10.
"""

import re

import polars as pl

import latewood as lw
from tests.datasets import make_auctions, make_readings
from tests.display.helpers import SPECIAL_LABELS, list_svg_texts


def test_waterfall_displays_labels_literally(tmp_path):
    amounts = dict(zip(SPECIAL_LABELS, [5, -2.25, 1.125], strict=True))
    title = "$a$ 1.23456 <b>"
    chart = lw.waterfall(amounts, 10, title=title, out=tmp_path / "chart.html")
    # 13.88 is the rounded total: the base of 10 plus the amounts.
    assert {*SPECIAL_LABELS, "+5", "−2.25", "+1.125", "13.88", title} <= set(list_svg_texts(chart.to_svg()))
    assert "<script>" not in (tmp_path / "chart.html").read_text()


def test_waterfall_of_log_target_shows_percentages_and_untransformed_prediction(price_model):
    explanation = price_model.explain(make_auctions(1))[0]
    texts = list_svg_texts(explanation.waterfall().to_svg())
    assert f"{explanation.prediction:,.0f}" in texts
    assert f"{explanation.contributions[0].percent:+.1f}%".replace("-", "−") in texts


def test_small_contributions_avoid_scientific_notation():
    assert {"+12.5", "0"} <= set(list_svg_texts(lw.waterfall({"a": 12.5, "b": -4e-05}).to_svg()))
    assert {"+0.0000031", "−0.00004"} <= set(list_svg_texts(lw.waterfall({"a": 3.1e-6, "b": -4e-05}).to_svg()))
    frame = make_readings(300).with_columns(pl.col("y") / 1e6)
    explanations = lw.fit(frame, lw.Plan("y", time=("t",), trees=5)).explain(frame[:3])
    assert not re.search(r"\de-\d", repr(explanations) + repr(explanations[0]))
