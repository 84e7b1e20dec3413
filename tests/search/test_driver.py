"""Tests of the whole search, on synthetic tables with planted signals.

`lw.tune` searches for a plan (a model's configuration) and returns a study: the best plan, its validation score and the
findings (notes and warnings, each with a code). `lw.train` also fits the plan. In `make_auctions`, the log of "price"
is additive in "model", "size", "hours", "power" and "state", with noise that sets a floor of 0.1 on the RMSLE. In
`make_churn`, "outcome" depends on "spend" and "customer", and `rarity` lowers the log-odds of "Yes".
"""

import polars as pl
import pytest

import latewood as lw
from latewood.search import member_selection, temporal_stages
from tests.datasets import make_auctions, make_churn, make_weekly_sales
from tests.search.helpers import get_findings_by_code, make_fold


def test_search_finds_planted_trend_regime_change_id_and_noise():
    # The log price rises by 0.15 a year, "sale id" increases with time, and the effect of "power" changes sign midway.
    frame = make_auctions(8000, inflation=0.15, running_id=True, noise_columns=8, regime_change=True)
    study = lw.tune(make_fold(frame), metric="rmsle", model="forest")
    findings = get_findings_by_code(study)
    assert study.plan.trend != "none"
    # A sliding window or decaying sample weights discount the rows before the regime change.
    assert study.plan.window_days or study.plan.half_life_days
    assert findings["time-proxy"].columns == ("sale id",)
    assert "sale id" in study.plan.drop
    # A noise column must be dropped, or reported as unimportant ("idle-columns").
    unimportant_names = set(study.plan.drop_features)
    if "idle-columns" in findings:
        unimportant_names.update(findings["idle-columns"].columns)
    assert sum(name.startswith("noise") for name in unimportant_names) >= 7
    assert not {"power", "hours"} & {*study.plan.drop, *unimportant_names}
    assert study.valid_score < 0.18


@pytest.mark.parametrize("seed", range(3))
def test_search_keeps_defaults_on_stationary_table(seed):
    study = lw.tune(make_fold(make_auctions(4000, seed)), metric="rmsle", model="forest")
    plan = study.plan
    assert (plan.trend, plan.window_days, plan.half_life_days, plan.drop) == ("none", None, None, ())
    ranked_columns = {name for key in study.importance.error_increases for name in key.split(" + ")}
    assert ranked_columns >= {"model", "size", "hours", "power", "state"}
    assert not study.drift.drifting_columns
    assert not [finding for finding in study.findings if finding.severity == "warning"]


def test_search_infers_entity_of_panel():
    # Each store and department is a time series with its own level and seasonality, which a mean cannot follow.
    study = lw.tune(make_fold(make_weekly_sales(), "sales", "week"), model="forest")
    assert study.plan.entity == ("store", "department")
    assert study.valid_score < 0.35 * study.validation.baselines["mean by store + department"]


def test_search_is_independent_of_thread_count_and_matches_validate():
    fold = make_fold(make_churn(1500), "outcome", "day")
    serial = lw.tune(fold, threads=1)
    parallel = lw.tune(fold, threads=4)
    assert (serial.plan, serial.trials, serial.valid_score) == (parallel.plan, parallel.trials, parallel.valid_score)
    assert lw.validate(fold, serial.plan).score == serial.valid_score


def test_interrupted_search_keeps_best_plan(monkeypatch):
    def raise_interrupt(search):
        raise KeyboardInterrupt

    monkeypatch.setattr(temporal_stages, "try_recency", raise_interrupt)  # This stage follows the trend stage.
    study = lw.tune(make_fold(make_auctions(3000, inflation=0.3)), metric="rmsle")
    assert study.plan.trend != "none"
    assert "Ctrl-C" in get_findings_by_code(study)["search-cut-short"].message


@pytest.mark.parametrize(("requested_model", "expected_model"), [("blend", "forest"), ("boosting", "boosting")])
def test_interrupted_member_selection_keeps_tuned_plan(monkeypatch, requested_model, expected_model):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(member_selection, "select_ensemble_weights", raise_interrupt)
    # The search tunes a forest before it selects the members of a "blend", so the forest is what remains.
    run = lw.train(make_auctions(600), "price", time="sold", model=requested_model, trees=8, most_rounds=30)
    assert run.plan.model == expected_model
    assert "Ctrl-C" in get_findings_by_code(run.study)["search-cut-short"].message
    assert run.valid_score < run.study.validation.baselines["mean"]


def test_expired_budget_still_gives_model():
    run = lw.train(make_auctions(1000), "price", time="sold", budget="0.001s")
    assert "budget" in get_findings_by_code(run.study)["search-cut-short"].message
    assert run.valid_score < run.study.validation.baselines["mean"]


def test_search_tunes_threshold_for_rare_positive_class():
    frame = make_churn(4000, rarity=3.5)
    run = lw.train(frame, "outcome", time="day", model="forest")
    assert (run.plan.positive, run.plan.task) == ("Yes", "classification")
    assert 0 < run.plan.threshold < 0.5
    assert run.study.validation.scores["top_decile_lift"] > 2.5
    for threshold, expected_threshold in ((None, run.plan.threshold), (0.6, 0.6)):
        predictions = run.model.predict(frame, threshold=threshold)
        assert ((predictions["prediction"] == "Yes") == (predictions["p_Yes"] >= expected_threshold)).all()


def test_search_reports_unseen_categories_and_sentinels():
    row_index = pl.int_range(pl.len())
    frame = make_churn(3000).with_columns(
        # The category "f" first appears after the training rows.
        plan=pl.when(row_index % 10 == 0, row_index > 2200).then(pl.lit("f")).otherwise("plan"),
        spend=pl.when(row_index % 25 == 0).then(-999).otherwise("spend"),
    )
    findings = get_findings_by_code(lw.tune(make_fold(frame, "outcome", "day"), model="forest"))
    assert findings["unseen-categories"].columns == ("plan",)
    # "placeholder" is the code for a sentinel value, here -999.
    assert findings["placeholder"].columns == ("spend",)


def test_search_reports_missing_class_and_no_gain_on_shuffled_target():
    frame = make_churn(1000).with_columns(pl.col("outcome").shuffle(0))
    frame = frame.with_columns(frame["outcome"].scatter([800, 801, 802], "Maybe"))  # Only in the validation rows.
    findings = get_findings_by_code(lw.tune(make_fold(frame, "outcome", "day"), model="forest"))
    assert '"Maybe"' in findings["missing-class"].message
    assert "no-better-than-baseline" in findings


def test_search_rejects_fixed_members():
    frame = make_auctions(300)
    members = [{"name": "only", "weight": 1.0, "settings": {"model": "forest", "trees": 3}}]
    with pytest.raises(lw.LatewoodError, match="members= cannot stay fixed"):
        lw.train(frame, "price", time="sold", members=members)
    # With `plan`, there is no search.
    run = lw.train(frame, plan=lw.Plan("price", time=("sold",)).but(members=members))
    assert [member.name for member in run.plan.members] == ["only"]
