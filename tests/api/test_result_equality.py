"""Tests that results which hold frames or arrays compare by identity."""

import copy

import latewood as lw
from tests.datasets import make_auctions


def test_results_with_frames_compare_by_identity():
    frame = make_auctions(300)
    split = lw.split(frame, "price", time="sold")
    run = lw.train(frame, "price", time="sold", model="forest", trees=3)
    for result in (split, split.fold, run.model.explain(frame[:2]), lw.backtest(run, windows=1)):
        # `index` calls `==` on the copy first, which must return False rather than compare arrays and raise.
        assert [copy.deepcopy(result), result].index(result) == 1
