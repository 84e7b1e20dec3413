"""Tests of the HTML report of a run.

A run is the result of `lw.train`: a model, its plan (configuration), its `study` (the search, with validation scores)
and its `record` (the stored results). `make_churn` has the class target "outcome" and the date "day", and
`make_readings` the numeric target "y" and the date "t". `SPECIAL_LABELS` is a script tag, TeX math and Japanese text.
"""

import re
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_churn, make_readings
from tests.display.helpers import SPECIAL_LABELS

# These stop Chromium from making network requests of its own.
CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PHONE_WIDTH_PIXELS = 375


@pytest.fixture(scope="module")
def multiclass_run(tmp_path_factory):
    """A run whose class labels and column names need escaping."""
    frame = make_churn(900, classes=3)
    frame = frame.with_columns(pl.col("outcome").replace(["Left", "Paused", "Stayed"], SPECIAL_LABELS))
    frame = frame.rename(dict(zip(["spend", "customer", "outcome"], SPECIAL_LABELS, strict=True)))
    run_directory = tmp_path_factory.mktemp("multiclass") / "run"
    return lw.train(frame, SPECIAL_LABELS[2], time="day", model="forest", out=run_directory)


def test_report_orders_sections_and_collapses_details(multiclass_run):
    main_html, details_html = multiclass_run.report().split("Details for the modeler")
    assert re.findall("<h2>(.+)</h2>", main_html) == [
        "How accurate is it?",
        "Does it beat a baseline?",
        "How stable is it?",
        "Which threshold should it use?",
        "What drives it?",
        "Where does it fail?",
    ]
    assert "logloss" not in main_html
    assert "logloss" in details_html
    assert "<details open" not in details_html
    assert f"{multiclass_run.study.validation.scores['accuracy']:.0%} accuracy" in main_html


def test_report_cost_matches_confusion_matrix(multiclass_run):
    # `cost_miss` is the cost of a false negative, and `cost_false_alarm` that of a false positive.
    plan = replace(multiclass_run.record.plan, cost_miss=1000.0, cost_false_alarm=7.0)
    record = msgspec.structs.replace(multiclass_run.record, plan=plan, test_score=None, test_errors=None)
    report = replace(multiclass_run, record=record).report()

    matrix = np.array(record.report_data.error_analysis.confusion_matrix)
    positive_index = multiclass_run.model.target.positive_index
    true_positives = matrix[positive_index, positive_index]
    false_negatives = matrix[positive_index].sum() - true_positives
    false_positives = matrix[:, positive_index].sum() - true_positives
    assert f"cost <b>{1000 * false_negatives + 7 * false_positives:,}</b>" in report
    assert "cheapest" in report


def test_run_results_escape_html_but_not_text(multiclass_run):
    model = multiclass_run.model
    # One row in which every input is missing.
    explanation = model.explain(dict.fromkeys(model.columns))[0]
    for result in (multiclass_run, multiclass_run.study, model, explanation):
        assert "<script>" not in result._repr_html_()
        assert SPECIAL_LABELS[0] in repr(result)
    assert "<svg" in multiclass_run.study._repr_html_()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_report_loads_offline_escapes_labels_and_fits_phone(multiclass_run):
    from playwright.sync_api import sync_playwright

    report_path = multiclass_run.folder / "report.html"
    assert "provisional figures" in report_path.read_text()
    # Scoring the held-out test set rewrites the report, with final figures.
    multiclass_run.test()
    assert report_path.stat().st_size < 2_000_000
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS).new_page()
        unexpected_events = []
        requested_urls = []
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_path.as_uri())
        assert unexpected_events == []
        assert requested_urls == [report_path.as_uri()]
        assert page.locator("script").count() == 0

        body_text = page.inner_text("body")
        chart_text = " ".join(page.locator(".lw-chart").all_text_contents())
        assert "These are final figures" in body_text
        assert all(label in chart_text and label in body_text for label in SPECIAL_LABELS)

        page.evaluate("document.querySelectorAll('details').forEach(section => section.open = true)")
        page.set_viewport_size({"width": PHONE_WIDTH_PIXELS, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PIXELS


@pytest.mark.parametrize(
    ("frame", "target", "time"), [(make_readings(600), "y", ("t",)), (make_churn(600).drop("day"), "outcome", ())]
)
def test_train_from_plan_has_full_report_and_matches_fit(frame, target, time):
    plan = lw.Plan(target, time=time, trees=10)
    run = lw.train(frame, plan=plan)
    report = run.report()
    for expected_text in ("How accurate", "best baseline", "It relies most on", "Where does it fail"):
        assert expected_text in report
    assert run.model.predict(frame).equals(lw.fit(frame, plan).predict(frame))
