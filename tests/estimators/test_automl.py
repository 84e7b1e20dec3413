"""Tests of `Regressor` and `Classifier`, which run the search behind scikit-learn's interface.

The search is `lw.train`, and `options` passes further arguments to it. `make_shop_sales` has one row per "day" and the
target "sold". `SMALL_FOREST` holds the same settings as the regressor below, and `test=0` holds out no test set.
"""

import numpy as np
import pytest
from sklearn.base import clone

import latewood as lw
from latewood.core.frames import to_pandas
from tests.shop_table import SMALL_FOREST, make_shop_sales


def test_regressor_matches_train():
    frame = make_shop_sales()
    new_rows = make_shop_sales(seed=1)
    regressor = clone(lw.Regressor("day", options={"model": "forest", "trees": 5}))
    regressor.fit(to_pandas(frame.drop("sold")), frame["sold"])
    expected = lw.train(frame, "sold", test=0, **SMALL_FOREST).model.predict(new_rows)["prediction"]
    assert regressor.predict(new_rows) == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize("labels", [[False, True], [7, 2, 11], ["low", "High"], [0.0, 1.0]])
def test_classifier_predicts_original_labels(labels):
    X = np.random.default_rng(0).uniform(size=(300, 2))
    y = np.array(labels)[(X[:, 0] * len(labels)).astype(int)]
    classifier = lw.Classifier(options={"model": "forest", "trees": 9}).fit(X, y)
    assert classifier.score(X, y) > 0.9
    assert (classifier.classes_[classifier.predict_proba(X).argmax(axis=1)] == y).mean() > 0.9
