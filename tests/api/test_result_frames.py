"""Tests that every result converts to a frame of the library that the input came from."""

import pandas as pd
import polars as pl
import pytest

import latewood as lw
from latewood.core.frames import to_pandas
from tests.shop_table import SMALL_FOREST, make_shop_sales


@pytest.mark.parametrize("frame_type", [pl.DataFrame, pd.DataFrame])
def test_to_frame_matches_input_frame_type(frame_type):
    frame = make_shop_sales(300) if frame_type is pl.DataFrame else to_pandas(make_shop_sales(300))
    split = lw.split(frame, "sold", time="day")
    run = lw.train(frame, "sold", **SMALL_FOREST)
    explanations = run.model.explain(frame[:3])
    # `run` is the result of `train`, and `run.study` is that of its search for a model configuration.
    results = [
        lw.inspect(frame),
        split,
        lw.validate(split.fold, trees=5),
        run,
        run.model,
        explanations,
        explanations[0],
        run.study,
        run.study.validation,
        run.study.importance,
        run.study.drift,
        run.study.scheme,
        lw.backtest(run, windows=1),
        run.model.partial_dependence(frame, "size"),
        run.model.small_tree(),
        lw.monitor(run.model, frame),
        run.test(),
        lw.compare(run, frame[-40:]),
    ]
    for result in results:
        assert type(result.to_frame()) is frame_type, type(result)
