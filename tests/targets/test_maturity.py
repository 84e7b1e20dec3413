"""Every fit excludes labels that are not final, and each remedy that its errors name works.

Among recent rows, only the outcomes that arrive soonest are observed, so their labels are immature (right-censored).
`known_at` names the column with the time at which each label arrived. Without it, `gap` (`gap_days` in a `Plan`, a
model's configuration) states the delay. "labels-not-in" is the code of the warnings and errors about such labels. In
`make_loans`, about 30% of the loans default. A default is known within 30 days, and a repayment after 180 to 220.
"""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.targets.classification import ClassificationTarget
from latewood.targets.maturity import filter_immature_labels
from tests.datasets import make_loans, make_readings

SMALL_FOREST = {"trees": 20, "leaf": 30, "model": "forest"}
# A loan's label, "defaulted", arrives on its "settled" date.
LOANS = make_loans(6000)
EXPORT_DATE = LOANS["opened"][5400]
PAST_LOANS = LOANS.filter(pl.col("opened") <= EXPORT_DATE)
FUTURE_LOANS = LOANS.filter(pl.col("opened") > EXPORT_DATE)
IS_SETTLED = pl.col("settled") <= EXPORT_DATE
# The table as of `EXPORT_DATE`, by how it represents the loans that are still open.
EXPORTS = {
    "omitted": PAST_LOANS.filter(IS_SETTLED),
    "missing": PAST_LOANS.with_columns(pl.when(IS_SETTLED).then(pl.col("defaulted", "settled"))),
    "zero": PAST_LOANS.with_columns(
        pl.when(IS_SETTLED).then("defaulted").otherwise(0), pl.when(IS_SETTLED).then("settled")
    ),
}


def predict_future_default_rate(model):
    return model.predict(FUTURE_LOANS)["p_1"].mean()


def build_delayed_dataset(delay_days):
    """Return daily rows whose binary label is known `delay_days[label]` days after the row's date."""
    days = np.datetime64("2020-01-01") + np.arange(1000)
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 2, len(days))
    frame = pl.DataFrame({"day": days, "x": generator.normal(size=len(days)), "y": labels})
    frame = frame.with_columns(settled=days + np.array(delay_days)[labels])
    return lw.split(frame, "y", time="day", known_at="settled").fold.train


@pytest.mark.parametrize(("delay_days", "gap_days"), [((3, 20), 0), ((20, 3), 0), ((3, 20), 45)])
def test_filter_immature_labels_keeps_rows_older_than_slowest_class_delay(delay_days, gap_days):
    dataset = build_delayed_dataset(delay_days)
    plan = lw.Plan("y", time=("day",), known_at="settled", gap_days=gap_days)
    result = filter_immature_labels(dataset, plan)
    expected_gap_days = max(*delay_days, gap_days)
    cutoff_date = dataset.frame["settled"].max() - timedelta(days=expected_gap_days)
    assert result.plan.gap_days == expected_gap_days
    assert result.dataset.frame.equals(dataset.frame.filter(pl.col("day") <= cutoff_date))
    assert [finding.code for finding in result.findings] == ["labels-not-in"]


def test_filter_immature_labels_keeps_all_rows_of_stationary_target():
    dataset = build_delayed_dataset((0, 0))
    plan = lw.Plan("y", time=("day",))
    result = filter_immature_labels(dataset, plan)
    assert result.dataset.frame.equals(dataset.frame)
    assert result.plan == plan
    assert not result.findings


def test_filter_immature_labels_keeps_recent_rows_if_target_supports_censoring(monkeypatch):
    dataset = build_delayed_dataset((3, 20))
    plan = lw.Plan("y", time=("day",), known_at="settled", task="classification")
    monkeypatch.setattr(ClassificationTarget, "supports_censoring", True)
    assert filter_immature_labels(dataset, plan).dataset.frame.equals(dataset.frame)


@pytest.mark.parametrize("export_name", EXPORTS)
def test_known_at_gives_unbiased_default_rate(export_name, tmp_path):
    frame = EXPORTS[export_name]
    run = lw.train(frame, "defaulted", time="opened", known_at="settled", out=tmp_path / "run", **SMALL_FOREST)
    assert 180 < run.plan.gap_days <= 220
    assert "settled" not in run.model.columns
    assert predict_future_default_rate(run.test().model) == pytest.approx(FUTURE_LOANS["defaulted"].mean(), abs=0.04)


def test_split_trains_only_on_labels_known_before_the_next_set():
    split = lw.split(EXPORTS["omitted"], "defaulted", time="opened", known_at="settled")
    assert split.fold.train.frame["settled"].max() < split.fold.valid.frame["opened"].min()
    assert split.development_set.label_arrival_times.max() < split.sets[-1].first


@pytest.mark.parametrize("export_name", ["omitted", "missing"])
def test_split_of_censored_table_raises_and_suggests_known_at(export_name):
    with pytest.raises(lw.LatewoodError, match="known_at="):
        lw.split(EXPORTS[export_name], "defaulted", time="opened", drop="settled")


@pytest.mark.parametrize("censored_label", [0, None])
def test_censored_labels_raise_in_every_fit_until_gap_is_passed(censored_label):
    is_censored = pl.col("opened") > EXPORT_DATE - timedelta(120)
    if censored_label is None:
        is_censored &= pl.col("defaulted") == 1  # Missing labels matter only if they bias the others.
    labels = pl.when(is_censored).then(censored_label).otherwise("defaulted")
    frame = PAST_LOANS.drop("settled").with_columns(defaulted=labels)
    plan = lw.Plan("defaulted", time=("opened",), **SMALL_FOREST)
    for run_fit in (
        lambda: lw.fit(frame, plan),
        lambda: lw.train(frame, plan=plan),
        lambda: lw.train(frame, "defaulted", time="opened"),
    ):
        with pytest.raises(lw.LatewoodError, match="not arrived yet") as error_info:
            run_fit()
    suggested_gap = re.search(r'gap="(\w+)"', error_info.value.remedy)[1]
    model = lw.train(frame, "defaulted", time="opened", gap=suggested_gap, **SMALL_FOREST).test().model
    # The true default rate is constant over time.
    assert predict_future_default_rate(model) == pytest.approx(LOANS["defaulted"].mean(), abs=0.05)
    # `keep` with the target's name disables the censoring check.
    assert lw.split(frame, "defaulted", time="opened", keep="defaulted").sets[-1].rows > 0


@pytest.mark.parametrize("seed", range(20))
def test_split_accepts_stationary_labels_followed_by_unlabeled_rows(seed):
    frame = make_loans(1500, seed).drop("settled")
    frame = frame.with_columns(pl.when(pl.int_range(1500) < 1400).then("defaulted"))
    assert [finding.code for finding in lw.split(frame, "defaulted", time="opened").findings] == ["rows-left-out"]


@pytest.mark.parametrize("row_indices", [[1490], range(1400, 1500, 12)])
def test_sentinel_among_latest_targets_is_not_learned(row_indices):
    frame = make_readings(1800)
    past_rows = frame[:1500].with_columns(frame["y"][:1500].scatter(list(row_indices), -9999))
    future_rows = frame[1500:]
    run = lw.train(past_rows, plan=lw.Plan("y", time=("t",), trees=20, feature_share=1), test=0.15)
    # "placeholder" is the code for a sentinel value.
    assert "placeholder" in [finding.code for finding in run.findings]
    errors = run.test().model.predict(future_rows)["prediction"].to_numpy() - future_rows["y"].to_numpy()
    # The noise has a standard deviation of 1.
    assert np.std(errors) < 1.4
    # `keep` with the target's name retains the rows with the sentinel.
    assert sum(summary.rows for summary in lw.split(past_rows, "y", time="t", keep="y").sets) == 1500


def test_folds_shortened_by_gap_do_not_stop_boosting_early():
    generator = np.random.default_rng(0)
    days = np.arange(1000)
    x = generator.normal(size=len(days))
    # With this gap, the folds train almost only on the first 400 days, which are noise.
    y = np.where(days < 400, 0, 3 * x) + generator.normal(size=len(days))
    frame = pl.DataFrame({"day": np.datetime64("2020-01-01") + days.astype("timedelta64[D]"), "x": x, "y": y})
    model = lw.fit(frame, lw.Plan("y", time=("day",), model="boosting", gap_days=450))
    assert model.predict({"day": "2023-01-01", "x": 1.0})["prediction"] == pytest.approx(3, abs=1)


def test_suggested_gap_covers_gradual_censoring():
    generator = np.random.default_rng(0)
    days = np.sort(generator.integers(0, 700, 6000))
    # A repeat purchase counts within 90 days, and the table ends on day 700.
    is_repeat = generator.exponential(85, len(days)) < np.minimum(90, 700 - days)
    frame = pl.DataFrame({"day": np.datetime64("2022-01-01") + days, "x": generator.random(len(days)), "y": is_repeat})
    with pytest.raises(lw.LatewoodError, match="labels-not-in") as error_info:
        lw.split(frame, "y", time="day")
    assert 55 <= int(re.search(r'gap="(\d+)d"', error_info.value.remedy)[1]) <= 100


@pytest.mark.parametrize(
    ("export_name", "dropped_columns"),
    [("omitted", []), ("missing", []), ("missing", ["settled"]), ("zero", [])],
    ids=str,
)
def test_monitor_scores_only_mature_labels(export_name, dropped_columns):
    training_end = EXPORT_DATE - timedelta(days=400)
    plan = lw.Plan("defaulted", time=("opened",), known_at="settled", **SMALL_FOREST)
    model = lw.fit(LOANS.filter(pl.col("settled") < training_end), plan)
    new_rows = EXPORTS[export_name].filter(pl.col("opened") > training_end).drop(dropped_columns)
    cutoff_date = EXPORT_DATE - timedelta(days=model.plan.gap_days)
    mature_rows = new_rows.filter(pl.col("opened") <= cutoff_date).drop_nulls("defaulted")
    probabilities = model.predict(mature_rows)["p_1"].to_numpy()
    expected_log_loss = -np.log(np.where(mature_rows["defaulted"] == 1, probabilities, 1 - probabilities)).mean()
    report = lw.monitor(model, new_rows)
    assert report.score == pytest.approx(expected_log_loss, rel=1e-4)
    assert "labels-not-in" in [finding.code for finding in report.findings]
    assert lw.monitor(model, new_rows.filter(pl.col("opened") > cutoff_date)).score is None
