"""The contract of `Target`, which every registered target type must meet.

A `Target` converts the raw column to the labels that metrics score (`encode`), and those to the scale on which a model
is fitted (`transform`). A plan is a model's configuration.
"""

from typing import get_args

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.config.plan import TaskName
from latewood.core.metrics.scores import compute_mean_loss
from latewood.ensemble.output_transform import OutputTransform
from latewood.targets.registry import TARGET_TYPES, StoredTarget, fit_target, resolve_task

ROW_COUNT = 200
FEATURE = np.random.default_rng(0).uniform(0, 3, ROW_COUNT)
# By case name: the label columns, and the plan's settings. A new target type needs a case here.
CASES = {
    "regression": ({"y": FEATURE - 1}, {"task": "regression"}),
    "log regression": ({"y": np.exp(FEATURE)}, {"task": "regression", "log_target": True}),
    "binary": ({"y": (FEATURE > 2).astype(int)}, {"task": "classification"}),
    "multiclass": ({"y": np.array(["a", "b", "c"])[FEATURE.astype(int)]}, {"task": "classification"}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """Return a training set and its resolved plan."""
    label_columns, settings = CASES[request.param]
    days = np.datetime64("2020-01-01") + np.arange(ROW_COUNT)
    frame = pl.DataFrame({"day": days, "x": FEATURE, **label_columns})
    dataset = lw.split(frame, "y", time="day", task=settings["task"]).fold.train
    # `keep` exempts "x", which determines "y", from the leakage check.
    return dataset, resolve_task(lw.Plan("y", time=("day",), keep=("x",), trees=4, **settings), dataset)


@pytest.fixture
def dataset(case):
    return case[0]


@pytest.fixture
def plan(case):
    return case[1]


@pytest.fixture
def target(dataset, plan):
    return fit_target(dataset, plan)


def test_every_task_has_a_target_type_and_a_case():
    case_tasks = {settings["task"] for _, settings in CASES.values()}
    assert set(TARGET_TYPES) == set(get_args(TaskName)) == case_tasks


def test_fit_describes_the_task(target, plan):
    assert (target.name, target.task) == ("y", plan.task)
    assert plan.metric in target.metrics
    assert bool(target.classes) == (plan.task == "classification")
    assert target.get_objective(plan).class_count == target.class_count
    assert 0 <= target.positive_index < target.output_count
    assert target.name in target.format_output_name(target.positive_index)


def test_json_round_trip_keeps_type_and_fields(target):
    text = msgspec.json.encode(target)
    assert msgspec.json.decode(text)["task"] == target.task
    assert msgspec.json.decode(text, type=StoredTarget) == target


def test_decode_inverts_encode(target, dataset):
    y_true = target.encode(dataset.frame)
    assert not target.compute_unknown_mask(y_true).any()
    assert target.decode(y_true).tolist() == dataset.frame["y"].to_list()


def test_encode_single_row_matches_batch(target, dataset):
    np.testing.assert_array_equal(target.encode(dataset.frame[5:6]), target.encode(dataset.frame)[5:6])


def test_inverse_transform_inverts_transform(target, dataset, plan):
    y_true = target.encode(dataset.frame)
    np.testing.assert_allclose(target.inverse_transform(target.transform(y_true, plan), plan), y_true)


def test_output_transform_inverts_transform(target, dataset, plan):
    y_true = target.encode(dataset.frame)
    output_transform = OutputTransform.from_target(plan, target, y_true, tree_count=plan.trees)
    np.testing.assert_allclose(output_transform.inverse_transform_target(target.transform(y_true, plan)), y_true)


def test_target_matrix_has_finite_floats_for_each_row(target, dataset, plan):
    matrix = target.build_target_matrix(target.encode(dataset.frame), plan, np.ones(target.class_count))
    assert (matrix.ndim, len(matrix), matrix.dtype) == (2, len(dataset), np.float64)
    assert np.isfinite(matrix).all()


def test_ideal_predictions_match_labels_and_beat_shuffled_ones(target, dataset, plan):
    y_true = target.encode(dataset.frame)
    ideal = target.build_ideal_predictions(y_true)
    shuffled = np.random.default_rng(0).permutation(ideal)
    scoring = target.build_scoring_params(dataset.frame)
    # Ideal class probabilities are smoothed by up to 0.02, so that their log is finite.
    np.testing.assert_allclose(target.select_output(ideal, target.positive_index), target.to_numeric(y_true), atol=0.02)
    ideal_loss = compute_mean_loss(plan.metric, y_true, ideal, scoring)
    assert ideal_loss < compute_mean_loss(plan.metric, y_true, shuffled, scoring)


def test_saved_model_predicts_the_output_columns(target, dataset, plan, tmp_path):
    lw.fit(dataset, plan, threads=1).save(tmp_path / "model.lw")
    model = lw.load(tmp_path / "model.lw")
    assert model.target == target
    assert tuple(model.predict(dataset.frame).columns) == target.output_columns
    assert tuple(model.predict(dataset.frame.row(0, named=True))) == target.output_columns
