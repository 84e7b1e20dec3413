"""Tests that an invalid value in a target of few classes changes neither the task nor any stored row.

Findings are the notes and warnings about a table. `keep` names columns that are exempt from checks, so naming the
target accepts all its labels as classes. `lw.train` returns a run, which stores a model with its rows. `lw.update` adds
or corrects rows of a run, and `lw.monitor` scores a model on new rows.
"""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import latewood as lw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FAST_TRAIN_OPTIONS = {"model": "forest", "trees": 3, "threads": 1}


def make_orders(classes, row_count=400):
    """Return three orders a day, whose "size" is the class index plus noise."""
    generator = np.random.default_rng(0)
    class_indices = generator.integers(0, len(classes), row_count)
    return pl.DataFrame(
        {
            "order_id": 7000 + np.arange(row_count),
            "day": [date(2023, 1, 1) + timedelta(days=index // 3) for index in range(row_count)],
            "size": class_indices + generator.normal(0, 1, row_count),
            "outcome": [classes[index] for index in class_indices],
        }
    )


def write_with_label(path, table, row_indices, text):
    """Write `table` as CSV, with the target replaced by `text` at `row_indices`."""
    table.with_columns(table["outcome"].cast(pl.String).scatter(list(row_indices), text)).write_csv(path)
    return path


def fit_classes(source, **options):
    """Return the classes of a model fitted on `source`, and the text of all findings from reading it."""
    split = lw.split(source, "outcome", time="day", **options)
    # `fold.plan` is the configuration that the split resolved, and `but` returns a modified copy.
    model = lw.fit(split.development_set, split.fold.plan.but(trees=3), threads=1)
    return model.target.classes, " ".join(finding.message for finding in split.findings)


@pytest.mark.parametrize(
    ("classes", "text", "row_count"),
    [
        *(((0, 1), text, 1) for text in ("pending", "-999", "on hold", "7", "0.5", "???")),
        ((0, 1), "pending", 30),
        ((0, 1), "-999", 60),
        (("no", "yes"), "-999", 1),
        (("churned", "stayed"), "pending", 5),
        (("churned", "stayed"), "styaed", 1),
        ((1, 2, 3), "-999", 1),
        ((1, 2, 3), "pending", 1),
    ],
)
def test_fit_drops_and_reports_invalid_labels(tmp_path, classes, text, row_count):
    path = write_with_label(tmp_path / "table.csv", make_orders(classes), range(0, 6 * row_count, 6), text)
    actual_classes, messages = fit_classes(path)
    assert actual_classes == classes
    assert text in messages


@pytest.mark.parametrize(
    ("classes", "text", "row_count", "keep"),
    [
        (("a", "b", "c"), "pending", 1, ()),  # One more word among three text classes.
        (("cat", "dog"), "bird", 4, ()),
        (("approved", "rejected"), "pending", 40, ()),  # 10% of the rows.
        (("cat", "dog"), "bird", 1, "outcome"),
    ],
)
def test_fit_keeps_plausible_rare_classes(tmp_path, classes, text, row_count, keep):
    path = write_with_label(tmp_path / "table.csv", make_orders(classes), range(0, 6 * row_count, 6), text)
    assert set(fit_classes(path, keep=keep)[0]) == {*classes, text}


@pytest.mark.parametrize("classes", [(0, 1), ("no", "yes")])
@pytest.mark.parametrize("text", ["pending", "-999", "2"])
def test_update_and_monitor_drop_invalid_labels(tmp_path, classes, text):
    table = make_orders(classes)
    table[:300].write_csv(tmp_path / "old.csv")
    run = lw.train(tmp_path / "old.csv", "outcome", time="day", test=0, **FAST_TRAIN_OPTIONS)
    expected = lw.monitor(run.model, table[301:]).score
    report = lw.monitor(run.model, write_with_label(tmp_path / "new.csv", table[300:], [0], text))
    assert report.score == pytest.approx(expected)
    assert any(text in finding.message for finding in report.findings)
    # Row 5 is already stored and must not be corrected. Row 300 is one of 100 new rows and must be dropped.
    result = lw.update(run, write_with_label(tmp_path / "all.csv", table, [5, 300], text), refit=True)
    assert (result.rows, result.corrected) == (99, 0)
    assert result.model.target.classes == classes


def test_update_learns_new_class_when_target_is_in_keep(tmp_path):
    table = make_orders(("cat", "dog"))
    run = lw.train(table[:300], "outcome", time="day", test=0, **FAST_TRAIN_OPTIONS)
    path = write_with_label(tmp_path / "new.csv", table[300:], [0], "bird")
    result = lw.update(run, path, keep="outcome", refit=True)
    assert result.model.target.classes == ("bird", "cat", "dog")
