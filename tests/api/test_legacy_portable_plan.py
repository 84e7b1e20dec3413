"""Tests that `backtest` and `compare` fit only the features that a portable run's model has.

A run is the result of `train`: a model with its plan (configuration), rows and report. A portable plan uses only
features that export to ONNX. Version 0.2 skipped the others when it fitted a model, but left them in the saved plan.
"""

import msgspec
import pytest
from sklearn.linear_model import Ridge

import latewood as lw
from tests.datasets import make_listings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Unseen values in the folds.


@pytest.fixture
def run():
    plan = lw.Plan("price", time=("day",), portable=True, trees=5)
    return lw.train(make_listings(500).drop("seller", "buyer"), plan=plan, threads=1)


def add_text_features_to_record(run):
    """Make the record of `run` like one that version 0.2 saved, with "words" features that its model lacks."""
    run.record = msgspec.structs.replace(run.record, plan=run.plan.but(features={"words": (("blurb",),)}))


@pytest.mark.parametrize("options", [{}, {"estimator": Ridge(), "on": "features"}], ids=["plan", "estimator"])
def test_backtest_skips_features_that_portable_disallows(run, options):
    expected = lw.backtest(run, windows=1, threads=1, **options).to_frame()
    add_text_features_to_record(run)
    assert lw.backtest(run, windows=1, threads=1, **options).to_frame().equals(expected)


def test_compare_skips_features_that_portable_disallows(run):
    predictions = run.model.predict(make_listings(500)[400:], id=["day", "blurb", "north"])
    expected_score = lw.compare(run, predictions, threads=1).ours
    add_text_features_to_record(run)
    assert lw.compare(run, predictions, threads=1).ours == expected_score
