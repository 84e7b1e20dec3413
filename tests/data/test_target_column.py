"""Tests of parsing the target: which values are labels, and the type in which classes are predicted.

A `Plan` is a model's configuration, whose first argument names the target, and `but` returns a modified copy. Its
`keep` exempts columns from checks, and its `missing` lists the values to read as missing. The `kinds` option overrides
a column's inferred type. `lw.split` returns notes and warnings as `findings`, and summaries of the training, validation
and test sets as `sets`.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw

INPUT_VALUES = np.arange(120.0)
PLAN = lw.Plan("y", keep=("x",), trees=5)  # Without `keep`, "x" could be rejected as a leak or a row number.


def make_table(labels):
    """Return 120 rows with `labels` in equal consecutive runs, so that "x" determines the target."""
    return pl.DataFrame({"x": INPUT_VALUES, "y": [labels[index * len(labels) // 120] for index in range(120)]})


def get_predicted_classes(source, plan=PLAN, **read_options):
    """Fit a model and return the sorted `repr` of each predicted class, asserting that records and batches agree."""
    model = lw.fit(source, plan, **read_options)
    record_predictions = {model.predict({"x": x})["prediction"] for x in INPUT_VALUES[5::10].tolist()}
    assert record_predictions == set(model.predict({"x": INPUT_VALUES[5::10]})["prediction"])
    return sorted(map(repr, record_predictions))


@pytest.fixture
def write_csv(tmp_path):
    def write(frame):
        frame.write_csv(tmp_path / "t.csv")
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize("labels", [[False, True], [0, 1, 2], [0.0, 1.0], [0.5, 1.5], ["0", "1"], ["True", "False"]])
def test_predicted_classes_keep_source_type(labels, tmp_path):
    frame = make_table(labels)
    frame.write_parquet(tmp_path / "t.parquet")
    frame.write_ndjson(tmp_path / "t.jsonl")
    pandas_frame = pd.DataFrame(frame.to_dict(as_series=False))
    nullable_frame = pandas_frame.assign(y=pd.array(pandas_frame["y"].tolist()))
    object_frame = pandas_frame.astype({"y": object})
    for source in (frame, frame.to_dicts(), pandas_frame, object_frame, nullable_frame, *tmp_path.glob("t.*")):
        assert get_predicted_classes(source) == sorted(map(repr, labels))


def test_false_can_be_positive_class():
    target = lw.fit(make_table([False, True]), PLAN.but(positive="False")).target
    assert target.classes[target.positive_index] is False


@pytest.mark.parametrize("labels", [["3.1", "3.10", "3.9"], ["01", "1", "2"]])
@pytest.mark.parametrize("options", [{}, {"kinds": {"y": "text"}}])
def test_numerically_equal_classes_remain_distinct(labels, options, write_csv):
    for source in (make_table(labels), write_csv(make_table(labels))):
        assert get_predicted_classes(source, **options) == sorted(map(repr, labels))


def test_formats_of_one_class_are_merged(write_csv):
    assert len(get_predicted_classes(write_csv(make_table(["0", "0.0", "1", "1.0"])))) == 2
    assert len(get_predicted_classes(write_csv(make_table(["no", "No ", "yes", "YES"])))) == 2


def test_na_is_class_among_uppercase_codes(write_csv):
    path = write_csv(make_table(["NA", "EU", "APAC"]))
    assert get_predicted_classes(path) == ["'APAC'", "'EU'", "'NA'"]
    assert lw.split(path, "y", test=path).sets[2].rows == 120
    assert len(lw.fit(path, PLAN.but(missing={"y": ["NA"]})).target.classes) == 2


@pytest.mark.parametrize("labels", [["yes", "no"], ["TRUE", "FALSE"], ["M", "F"], ["0", "1"]])
def test_na_is_missing_among_booleans_letters_and_numbers(labels, write_csv):
    path = write_csv(make_table([*labels, "NA"]))
    assert lw.split(path, "y").findings[0].message == "Left out: 40 rows with no target."


def test_na_among_words_is_dropped_with_hint_to_keep_it(write_csv):
    path = write_csv(make_table(["Europe", "Asia", "Africa", "NA"]))
    assert 'kinds={"y": "text"}' in lw.split(path, "y").findings[0].message
    assert "'NA'" in get_predicted_classes(path, kinds={"y": "text"})


@pytest.mark.parametrize("options", [{}, {"task": "regression"}, {"metric": "mae"}])
@pytest.mark.parametrize("word_interval", [2, 6])
def test_word_among_many_numbers_is_dropped(options, word_interval, write_csv):
    values = [f"${1000 + index:,}" if index % word_interval else "pending" for index in range(120)]
    # `time_order` keeps the row order, and with `test=0` the development set has all the valid rows.
    dataset = lw.split(write_csv(make_table(values)), "y", time_order=True, test=0, **options).development_set
    assert dataset.frame["y"].to_list() == [1000 + index for index in range(120) if index % word_interval]


def test_mostly_text_target_fits_with_suggested_regression_task(write_csv):
    values = [f"note {index}" if index % 3 else f"{1000 + index:,}" for index in range(600)]
    path = write_csv(pl.DataFrame({"x": range(600), "y": values}))
    with pytest.raises(lw.LatewoodError, match='task="regression"'):
        lw.fit(path, PLAN)
    assert lw.fit(path, PLAN.but(task="regression")).predict({"x": 300})["prediction"] == pytest.approx(1300, abs=30)


def test_log_target_rejects_negative_labels():
    frame = pl.DataFrame({"x": INPUT_VALUES, "y": INPUT_VALUES - 60})
    plan = PLAN.but(log_target=True)
    with pytest.raises(lw.LatewoodError, match=r"negative in 60.*\n.*log_target"):
        lw.fit(frame, plan)
    assert lw.fit(frame, plan.but(log_target=False)).predict({"x": 0})["prediction"] < -50
