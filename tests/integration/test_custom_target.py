"""Tests that a target type that is neither a `RegressionTarget` nor a `ClassificationTarget` is trained and updated."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.config.plan import MemberPlan
from latewood.targets.base import Target
from latewood.targets.objectives import Objective
from latewood.targets.registry import TARGET_TYPES

ROW_COUNT = 500
TRAINING_ROW_COUNT = 400
# An update re-estimates the member weights only if there are several members.
MEMBERS = (MemberPlan("forest", settings={"model": "forest"}), MemberPlan("boosting"))
# The model's configuration. `keep` exempts `x` from the checks that exclude columns, "blend" is a weighted ensemble of
# `members`, and `most_rounds` is the maximum number of boosting rounds.
PLAN = lw.Plan(
    "y", time=("day",), keep=("x",), model="blend", members=MEMBERS, trees=4, most_rounds=20, log_target=True
)


class MinimalTarget(Target, frozen=True, tag="regression"):
    """A numeric target that is learned on the log scale. It reuses a task name, as `TaskName` is a closed set."""

    task = "regression"
    metrics = ("rmse",)

    @classmethod
    def get_default_metric(cls, plan):
        return "rmse"

    @classmethod
    def resolve_plan(cls, plan, dataset, can_disable_log_target=False):
        return plan

    @classmethod
    def fit(cls, dataset, plan):
        return cls(plan.target)

    def get_objective(self, plan):
        return Objective("squared")

    def encode(self, frame):
        return frame[self.name].to_numpy()

    def decode(self, y_true):
        return y_true

    def to_numeric(self, y_true):
        return y_true

    def build_target_matrix(self, y_true, plan, class_fractions):
        return self.transform(y_true, plan)[:, None]

    def build_ideal_predictions(self, y_true):
        return y_true

    @property
    def output_columns(self):
        return ("prediction",)

    def compute_output_columns(self, predictions, threshold):
        return {"prediction": predictions}

    def transform(self, values, plan):
        return np.log1p(values)

    def inverse_transform(self, values, plan):
        return np.expm1(values)


@pytest.fixture(autouse=True)
def register_target_type(monkeypatch):
    monkeypatch.setitem(TARGET_TYPES, "regression", MinimalTarget)


@pytest.fixture(scope="module")
def frame():
    x, noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    y = 100 + 10 * (x + noise)  # The noise has a standard deviation of 10, and log(1 + y) is about 4.6.
    return pl.DataFrame({"day": np.datetime64("2020-01-01") + np.arange(ROW_COUNT), "x": x, "y": y})


def test_train_writes_report_without_explanations(frame, tmp_path):
    run = lw.train(frame, plan=PLAN, out=tmp_path / "run", threads=1)
    assert isinstance(run.model.target, MinimalTarget)
    report = (tmp_path / "run" / "report.html").read_text()
    assert "Actual y against predicted" in report
    assert "contribution of each column" not in report


def test_update_keeps_predictions_correlated_with_target(frame):
    model = lw.fit(frame[:TRAINING_ROW_COUNT], PLAN, threads=1).update(frame[TRAINING_ROW_COUNT:])
    assert np.corrcoef(model.predict(frame)["prediction"], frame["y"])[0, 1] > 0.5


def test_validate_scores_in_target_units(frame):
    fold = lw.split(frame, "y", time="day").fold
    # Predictions that were left on the log scale would have an RMSE of about 95.
    assert lw.validate(fold, PLAN, threads=1).score < 20
