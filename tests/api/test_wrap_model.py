"""Tests that users always receive a `Model`, and that it only adds methods to `FittedModel`.

`FittedModel` holds the fitted state that internal code uses, and `wrap_model` converts it to the public `Model`. The
fixture `price_model` is a `Model` of `make_auctions`. A run is the result of `train`: a model with its plan
(configuration), rows and report.
"""

import pickle

import msgspec
import polars as pl
import pytest

import latewood as lw
from latewood.api.model import wrap_model
from latewood.explain.predictions import get_explainer
from latewood.model.state import FittedModel
from tests.datasets import make_auctions

PLAN = lw.Plan("price", time=("sold",), trees=5)
TRAINING_ROWS = make_auctions(300)
NEW_ROWS = make_auctions(50, seed=1).with_columns(pl.col("sold").dt.offset_by("6y"))  # After every training row.


@pytest.fixture
def fitted_model(price_model):
    return FittedModel(*msgspec.structs.astuple(price_model))


def test_model_adds_no_fields():
    assert msgspec.structs.fields(lw.Model) == msgspec.structs.fields(FittedModel)


def test_wrap_model_shares_cached_properties(fitted_model):
    encoder = fitted_model.encoder
    explainer = get_explainer(fitted_model)
    model = wrap_model(fitted_model)
    assert model.encoder is encoder
    assert get_explainer(model) is explainer


def test_wrap_model_returns_model_unchanged(price_model):
    assert wrap_model(price_model) is price_model


def test_model_survives_pickling(price_model):
    restored_model = pickle.loads(pickle.dumps(price_model))
    assert restored_model.predict(NEW_ROWS).equals(price_model.predict(NEW_ROWS))


def test_fit_load_update_and_final_test_return_model(tmp_path):
    model_path = tmp_path / "model.lw"
    model = lw.fit(TRAINING_ROWS, PLAN)
    model.save(model_path)
    models = [
        model,
        lw.load(model_path),
        model.update(NEW_ROWS),
        lw.update(model_path, NEW_ROWS).model,
        lw.final_test(lw.split(TRAINING_ROWS, plan=PLAN), PLAN).model,
    ]
    assert set(map(type, models)) == {lw.Model}


@pytest.mark.parametrize("has_run_directory", [False, True])
def test_run_holds_model_after_each_step(tmp_path, has_run_directory):
    run = lw.train(TRAINING_ROWS, plan=PLAN, test=0.2, out=tmp_path / "run" if has_run_directory else None)
    assert type(run.model) is lw.Model
    assert type(run.test().model) is lw.Model
    assert type(run.test().model) is lw.Model  # A second call returns the recorded result.
    assert type(lw.update(run, NEW_ROWS, refit=True).model) is lw.Model
    assert type(run.model) is lw.Model
