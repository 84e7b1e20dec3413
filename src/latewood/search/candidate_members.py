"""The candidate members of an ensemble: the tuned forest, and boosters that differ in their settings.

The boosters differ in features, depth, randomization and loss, and above all in how they model time. A base margin is
an initial prediction, whose residuals the trees fit. The names of members are only displayed.

A variant is a dict of the fields of `Plan`, the model configuration, that it changes:

- `boosting_leaves`, `boosting_leaf`, `boosting_share` and `most_rounds` are `max_leaf_nodes`, `min_samples_leaf`, the
  fraction of features per tree, and `max_iter`. `random_cuts` draws split thresholds as extremely randomized trees do.
- `derived` enables target encodings, lags and other derived features. `elapsed` enables elapsed time and its proxies.
- `history` takes the base margin from earlier targets, `trend` from a function of time (the "price index" is piecewise
  linear), and `linear_start` from a linear model.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import MemberPlan, Plan
from latewood.ensemble.member_spec import resolve_member_specs
from latewood.search.state import SearchState
from latewood.search.temporal_stages import compute_recent_span_days
from latewood.targets.objectives import has_quantile_metric
from latewood.targets.regression import RegressionTarget

_ALL_FEATURES = "boosting, all features"
_NO_DERIVED = "boosting, no derived features"
_DEEP = "deep boosting, no time features"
_SHALLOW = "shallow boosting, no time features"
_DEEP_NO_DERIVED = "deep boosting, no derived or time features"
_RECENCY_WEIGHTS = "boosting, recency weights"
_LAG_MARGIN = "boosting, lag base margin"
_SLOPED_INDEX = "boosting, price index with slope"
_CONSTANT_INDEX = "boosting, price index"
_POISSON = "boosting, Poisson loss"
_SEASONAL_MARGIN_NO_TIME = "boosting, seasonal base margin, no time features"
_LEVEL_MARGIN = "boosting, level base margin"

# These members are tried first, in this order, in case the budget runs out.
_PRIORITY_ORDER = (
    _ALL_FEATURES,
    _SEASONAL_MARGIN_NO_TIME,
    _SLOPED_INDEX,
    _DEEP_NO_DERIVED,
    _LAG_MARGIN,
    _LEVEL_MARGIN,
    _NO_DERIVED,
    _DEEP,
    _CONSTANT_INDEX,
    "forest",
    _RECENCY_WEIGHTS,
)
# The settings that are tuned on the forest and need not suit a booster.
_FOREST_SETTINGS = ("drop_features", "trend", "trend_by", "window_days", "half_life_days", "history", "elapsed")
_MAX_NEGATIVE_FRACTION = 0.01  # Sales with a few returns still count as non-negative.
_MIN_TWEEDIE_ZERO_FRACTION = 0.2


def set_boosting_defaults(search: SearchState, row_count: int) -> None:
    """Size the boosters of `search.plan` for a fit on `row_count` rows.

    More rows get more leaves, fewer rounds and a higher learning rate.
    """
    class_count = search.proxy_evaluator.target.class_count
    output_count = class_count if class_count > 2 else 1
    feature_count = len(search.build_training_set().pipeline.features)
    # The added constants stand for the overhead of a round.
    cost_per_round = (min(row_count, 200_000) + 5000) * (feature_count + 15) * output_count
    round_count = int(np.clip(SEARCH_SETTINGS.max_boosting_cost / cost_per_round, 30, 800))
    learning_rate = float(np.clip(round(32 / round_count, 2), 0.04, 0.25))
    leaf_count = int(np.clip(2 ** round(np.log2(np.sqrt(row_count) / 5)), 4, 128)) - 1
    search.apply_settings({"most_rounds": round_count, "boosting_rate": learning_rate, "boosting_leaves": leaf_count})


def build_booster_variants(search: SearchState) -> dict[str, dict[str, Any]]:
    """Return the plan settings of each booster that suits the data of `search`, by member name."""
    plan = search.plan
    dataset = search.feature_cache.dataset
    target = search.proxy_evaluator.target
    predicts_mean = isinstance(target, RegressionTarget) and not has_quantile_metric(plan)
    robust = {"loss": "huber"} if predicts_mean else {}
    randomized = {"random_cuts": True, "boosting_leaves": 2 * plan.boosting_leaves}
    deep = {**randomized, "boosting_leaves": 3 * plan.boosting_leaves, "boosting_leaf": 8, "boosting_share": 0.7}
    shallow = {"boosting_leaves": max(3, plan.boosting_leaves // 4), "boosting_share": 0.3}
    no_time = {"elapsed": False}

    variants: dict[str, dict[str, Any]] = {
        _ALL_FEATURES: robust,
        _NO_DERIVED: {"derived": False},
        "boosting, random thresholds": randomized,
        _DEEP: deep | no_time,
        _SHALLOW: shallow | no_time,
        _DEEP_NO_DERIVED: {"derived": False} | deep | no_time,
    }
    if dataset.is_temporal:
        variants[_RECENCY_WEIGHTS] = {"half_life_days": compute_recent_span_days(dataset, 0.2)}
    if not isinstance(target, RegressionTarget):
        return variants

    if plan.history != "none":
        variants[_LAG_MARGIN] = {"history": "baseline"} | no_time
    if dataset.is_temporal:
        variants[_SLOPED_INDEX] = {"trend": "index+slope"} | randomized | no_time
        variants[_CONSTANT_INDEX] = {"trend": "index"} | no_time
    if "linear" in plan.features:
        variants["boosting, linear base margin"] = {"linear_start": True, "random_cuts": True} | no_time
    if predicts_mean and target.is_nonnegative and not plan.log_target:
        variants[_POISSON] = {"loss": "poisson"}
    if not plan.features.get("series"):
        return variants

    # The table is a panel of regular time series. With several series, forecasters replace four general variants.
    if plan.entity:
        for name in (_LAG_MARGIN, _DEEP_NO_DERIVED, _SHALLOW, _POISSON):
            variants.pop(name, None)
    variants["boosting, seasonal base margin"] = {"history": "season"} | robust
    variants[_SEASONAL_MARGIN_NO_TIME] = {"history": "season"} | robust | randomized | no_time
    variants[_LEVEL_MARGIN] = {"history": "level"} | no_time
    variants["seasonal naive"] = {"history": "naive", "most_rounds": 1}
    y_true = search.feature_cache.y_true
    if predicts_mean and not plan.log_target and (y_true < 0).mean() < _MAX_NEGATIVE_FRACTION:
        loss = "tweedie" if (y_true == 0).mean() > _MIN_TWEEDIE_ZERO_FRACTION else "poisson"
        name = f"boosting, {loss.title()} loss, level base margin"
        variants[name] = {"history": "ratio", "loss": loss} | randomized | no_time
    return variants


def build_candidate_members(search: SearchState, untuned_plan: Plan) -> list[MemberPlan]:
    """Return the distinct candidate members, in the order in which to try them.

    Args:
        search: Its plan is that of the tuned forest. A member's settings are its differences from that plan.
        untuned_plan: The plan before the forest was tuned, from which the boosters start.
    """
    plan = search.plan
    members_by_key = {}
    if "model" not in search.fixed_settings or untuned_plan.model == "blend":
        members_by_key["forest"] = MemberPlan("forest", settings={"model": "forest"})
    for name, variant in build_booster_variants(search).items():
        settings = {setting: getattr(untuned_plan, setting) for setting in _FOREST_SETTINGS} | variant
        if plan.entity and plan.history == "season" and not variant.keys() & {"history", "linear_start"}:
            settings["history"] = "season"  # Under strong seasonality, a member that ignores it harms the ensemble.
        changed_settings = {
            setting: value
            for setting, value in settings.items()
            if setting not in search.fixed_settings and value != getattr(plan, setting)
        }
        member = MemberPlan(name, settings={"model": "boosting", **changed_settings})
        spec = resolve_member_specs(build_ensemble_plan(plan, [member]), search.proxy_evaluator.target)[0]
        members_by_key.setdefault(spec.cache_key, member)  # Fixed settings can make two variants equal.
    priorities = {name: index for index, name in enumerate(_PRIORITY_ORDER)}
    return sorted(members_by_key.values(), key=lambda member: priorities.get(member.name, len(priorities)))


def build_ensemble_plan(plan: Plan, members: list[MemberPlan]) -> Plan:
    """Return `plan` as an ensemble of `members`."""
    return replace(plan, model="blend", members=tuple(members))
