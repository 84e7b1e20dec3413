"""Tests of `TimeSplit`, the rolling-origin splitter with scikit-learn's interface.

`make_auctions` returns sales with the date "sold" and a "price" whose logarithm is additive in the other columns.
"""

from datetime import timedelta

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import latewood as lw
from tests.datasets import make_auctions


def test_time_split_validates_on_rows_after_gap():
    frame = make_auctions(600).sample(fraction=1, shuffle=True, seed=1)
    folds = list(lw.TimeSplit("sold", 3, gap="10d").split(frame))
    assert len(folds) == 3
    for train_indices, validation_indices in folds:
        assert frame["sold"][train_indices].max() + timedelta(10) < frame["sold"][validation_indices].min()
    pipeline = make_pipeline(lw.Preparer("sold", one_hot=["model"]), Ridge())
    scores = cross_val_score(pipeline, frame.drop("price"), np.log(frame["price"].to_numpy()), cv=lw.TimeSplit("sold"))
    assert scores.min() > 0.7
