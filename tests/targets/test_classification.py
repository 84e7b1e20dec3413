"""`ClassificationTarget` matches the labels of a class in any of their formats."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.targets.classification import ClassificationTarget

SETTINGS = {"trees": 8, "most_rounds": 30, "boosting_rate": 0.25, "threads": 1}
LABEL_FORMATS = {"booleans": (False, True), "integers": (0, 1), "words": ("no", "yes")}


def make_sales(label_format):
    """Return the same 300 rows on every call, with a noisy binary label of a large area in `label_format`."""
    generator = np.random.default_rng(0)
    areas = generator.uniform(30, 150, 300)
    days = np.sort(generator.integers(0, 600, 300))
    labels = [LABEL_FORMATS[label_format][int(area > 90)] for area in areas + generator.normal(0, 25, 300)]
    dates = [dt.date(2022, 1, 1) + dt.timedelta(int(day)) for day in days]
    return pl.DataFrame({"id": np.arange(300) + 1000, "sold": dates, "area": areas, "label": labels})


def test_encode_ignores_case_and_spacing_and_flags_unknown_labels():
    target = ClassificationTarget("y", classes=("Stayed", "Left"))
    y_true = target.encode(pl.DataFrame({"y": ["left ", "STAYED", "moved", None]}))
    assert y_true.tolist() == [1, 0, -1, -1]
    assert target.compute_unknown_mask(y_true).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("training_format", "new_format"), [("booleans", "integers"), ("words", "booleans"), ("integers", "words")]
)
def test_monitor_and_update_accept_another_boolean_format(tmp_path, training_format, new_format):
    sales = make_sales(training_format)
    model = lw.train(sales.head(240), "label", time="sold", id="id", test=0, out=tmp_path / "run", **SETTINGS).model
    expected_score = lw.monitor(model, sales.tail(60)).score
    assert lw.monitor(model, make_sales(new_format).tail(60)).score == expected_score
    result = lw.update(tmp_path / "run", make_sales(new_format), refit=True)
    # 60 rows are new. The 240 stored ones, in another format, do not count as corrected labels.
    assert (result.rows, result.corrected) == (60, 0)
    assert result.model.predict(sales).columns == model.predict(sales).columns


def test_fit_merges_booleans_and_integers_from_different_files(tmp_path):
    make_sales("booleans").head(100).write_parquet(tmp_path / "a.parquet")
    make_sales("integers").tail(200).write_parquet(tmp_path / "b.parquet")
    assert lw.train(tmp_path, "label", time="sold", **SETTINGS).model.target.classes == (False, True)


@pytest.mark.parametrize("labels", [("A", "a", "b"), ("NA", "None", "b"), ("Y", "N", "T")])
def test_classifier_keeps_distinct_labels_distinct(labels):
    # Each set of labels could be merged by mistake: by case, as missing values, or as spellings of true.
    X = make_sales("booleans").select("sold", "area")
    y = np.array(labels)[np.digitize(X["area"].to_numpy(), [70, 110])]
    # `keep` exempts "area", which determines `y`, from the leakage check.
    classifier = lw.Classifier(time="sold", options={**SETTINGS, "keep": ["area"]}).fit(X, y)
    assert classifier.score(X, y) > 0.95
