"""Search stages that select the target transform and the feature transformers of a plan (a model configuration).

Every transformer that proposes columns is enabled without a trial. On a sharded table, the most expensive ones must
show a significant gain. In a plan, `means` lists the columns to target-encode, `history` controls the lag features,
and `features` maps the tag of each other transformer to its groups of columns: "series" for seasonal forecasts,
"levels" for random intercepts, and so on. A table that is too large for memory is *sharded*, and the search sees only
a sample of it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.findings import Finding
from latewood.core.metrics.scores import compute_rank_correlation
from latewood.features.aggregate import AggregateTransformer
from latewood.features.partitioned import MAX_AGGREGATE_BYTES, estimate_aggregate_bytes
from latewood.features.registry import TRANSFORMER_TYPES
from latewood.search.state import CandidatePlan, SearchState, SearchTimeoutError
from latewood.targets.regression import RegressionTarget
from latewood.training.portability import list_allowed_transformers

_MIN_LOG_TARGET_SKEWNESS = 0.5
_MIN_ID_TIME_CORRELATION = 0.995  # As a fraction of the rank correlation of the row index with time.
_MIN_ID_DISTINCT_FRACTION = 0.9
_MAX_ID_SAMPLE_ROWS = 2000
_MIN_KEY_COVERAGE = 0.5  # The fraction of rows whose key must recur, to target-encode several columns when sharded.


def find_sequential_id_columns(search: SearchState) -> list[str]:
    """Return the input columns of `search` that are mostly distinct and monotonic in time, unless all of them are.

    Trees cannot use such a column, because every future value lies outside its training range.
    """
    cache = search.feature_cache
    dataset = cache.sample_dataset
    encoders = cache.preprocessor.column_encoders
    sample_matrix = cache.preprocessed_sample.feature_matrix[:: len(dataset) // _MAX_ID_SAMPLE_ROWS + 1]
    # Tied times limit the correlation that even a perfect counter can reach.
    max_correlation = compute_rank_correlation(np.arange(len(dataset), dtype=float), dataset.times)
    min_correlation = _MIN_ID_TIME_CORRELATION * max_correlation
    id_columns = []
    for encoder, feature_index in zip(encoders, cache.preprocessor.feature_offsets, strict=False):
        if encoder.logical_type == "date" or not encoder.feature_parts or encoder.name in search.plan.keep:
            continue
        if abs(cache.time_correlations[feature_index]) > min_correlation > 0:
            distinct_count = len(np.unique(sample_matrix[:, feature_index]))
            if distinct_count > _MIN_ID_DISTINCT_FRACTION * len(sample_matrix):
                id_columns.append(encoder.name)
    return id_columns if len(id_columns) < len(encoders) else []


def try_log_target(search: SearchState) -> None:
    """Try log(1 + y) in `search`, if the target is non-negative and right-skewed and the loss has no log link."""
    cache = search.feature_cache
    if search.plan.log_target or not cache.target.is_nonnegative or search.plan.loss in ("poisson", "tweedie"):
        return
    centered = cache.y_true - cache.y_true.mean()
    if (centered**3).mean() > _MIN_LOG_TARGET_SKEWNESS * centered.std() ** 3:
        candidate = CandidatePlan("learn log(1 + target)", replace(search.plan, log_target=True))
        search.try_candidates("log target", [candidate])


def add_proposed_features(search: SearchState) -> None:
    """Add the columns that each transformer proposes to `search.plan`, and lag features if the rows have an entity."""
    plan = search.plan
    cache = search.feature_cache
    screening = cache.get_screening(plan)
    groups_by_tag = {}
    for tag in list_allowed_transformers(plan):
        if column_groups := TRANSFORMER_TYPES[tag].propose_column_groups(screening):
            groups_by_tag[tag] = column_groups
    if not isinstance(cache.target, RegressionTarget):
        groups_by_tag.pop("series", None)
    encoded_groups = groups_by_tag.pop("means", ())
    if cache.dataset.is_sample:  # A key that seldom recurs would store a record for every row of a sharded table.
        recurring_keys = {
            key.column_names
            for key in screening.candidate_keys
            if len(key.column_names) == 1 or key.key_coverage > _MIN_KEY_COVERAGE
        }
        encoded_groups = tuple(names for names in encoded_groups if names in recurring_keys)
    if screening.panel and "series" in groups_by_tag:
        inferred_entity = screening.panel.entity_columns
    else:
        inferred_entity = screening.infer_entity_columns()
    entity = plan.entity or tuple(name for name in plan.inputs if name in inferred_entity)
    history = "features" if entity else "none"
    search.apply_settings({"entity": entity, "means": encoded_groups, "features": groups_by_tag, "history": history})


def prune_costly_features(search: SearchState) -> list[Finding]:
    """On a sharded table, remove the costliest features from `search.plan` unless they fit in memory and help.

    Returns:
        A note if lag features were removed for lack of memory.
    """
    if not search.feature_cache.dataset.is_sample or "features" in search.fixed_settings:
        return []
    findings = []
    if "history" not in search.fixed_settings and search.plan.history != "none":
        findings = _prune_lag_features(search)
    intercept_keys = [group[:1] for group in search.plan.features.get("levels", ())]
    if "means" not in search.fixed_settings and set(intercept_keys) & set(search.plan.means):
        encoded_groups = tuple(names for names in search.plan.means if names not in intercept_keys)
        description = f"by {intercept_keys[0][0]}, beside its random intercepts"
        _prune_unless_significant(search, "target encoding", description, search.plan.but(means=encoded_groups))
    if "neighbours" in search.plan.features:
        pruned_plan = _drop_transformer(search.plan, "neighbours")
        _prune_unless_significant(search, "nearest neighbors", "the nearest earlier rows", pruned_plan)
    return findings


def _prune_lag_features(search: SearchState) -> list[Finding]:
    """Remove the lag and series features, which store a record for each row, if they would take too much memory.

    If they fit and the plan has no series features, the lag features must still help significantly.
    """
    plan = search.plan
    byte_count = sum(
        estimate_aggregate_bytes(transformer, search.feature_cache.dataset)
        for transformer in search.build_training_set().pipeline.transformers
        if isinstance(transformer, AggregateTransformer)
    )
    if byte_count > MAX_AGGREGATE_BYTES / 2:
        search.plan = _drop_transformer(plan, "series", history="none")
        message = f"Lag features would take {byte_count / 2**30:.1f} GB, so they are left out. Target encoding is kept."
        return [Finding("search-cut-short", "note", message)]
    if "series" not in plan.features:
        description = f"lag features for each {' + '.join(plan.entity)}"
        _prune_unless_significant(search, "lags", description, plan.but(history="none"))
    return []


def _drop_transformer(plan: Plan, dropped_tag: str, **settings: Any) -> Plan:
    """Return `plan` without the transformer `dropped_tag`, and with `settings` applied."""
    return plan.but(features={tag: groups for tag, groups in plan.features.items() if tag != dropped_tag}, **settings)


def _prune_unless_significant(search: SearchState, stage: str, description: str, pruned_plan: Plan) -> None:
    """Switch to `pruned_plan`, unless the current plan proves significantly better before the deadline."""
    full_plan = search.plan
    search.plan = pruned_plan
    with suppress(SearchTimeoutError):
        search.try_candidates(stage, [CandidatePlan(description, full_plan)])
