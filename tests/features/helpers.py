"""Builders that fit feature transformers on the synthetic listings of `make_listings`.

A tag is the name of a transformer in a `Plan`, the configuration of a model. "linear" is a ridge model, "means" target
encoding, "levels" random intercepts, "history" lags, "words" a ridge model of text, and "series" seasonal features.
"""

from dataclasses import replace

import latewood as lw
from latewood.core.executor import Executor
from latewood.features.cache import FeatureCache
from latewood.features.pipeline import add_ridge_predictions, fit_transformer
from latewood.preprocessing.preprocessor import PreprocessedRows
from latewood.targets.registry import fit_target
from latewood.training.prepare import resolve_plan

# The columns on which each transformer is tested, by tag.
COLUMN_GROUPS = {
    "linear": (("area", "age", "kind"),),
    "means": (("seller",), ("kind",), ("kind", "seller"), ("buyer", "kind", "seller")),
    "shared means": (("seller", "buyer"),),
    "levels": (("seller", "area", "age", "kind"),),
    "history": (("seller",),),
    "differences": (("area", "age"),),
    "ratios": (("area", "age"),),
    "products": (("area", "age"),),
    "within group": (("area", "seller"),),
    "neighbours": (("north", "east"), ("area", "age", "north")),
    "words": (("blurb",),),
    "series": (("seller", "kind"), ("kind",)),
    "events": (("kind",),),
}


def build_feature_cache(frame):
    """Return a `FeatureCache` whose training rows are all of `frame`, since `test=0` holds none out."""
    dataset = lw.split(frame, "price", time="day", test=0).development_set
    plan = resolve_plan(lw.Plan("price"), dataset)
    return FeatureCache(dataset, fit_target(dataset, plan), plan, Executor(1), len(dataset))


def build_labeled_rows(frame):
    """Return the preprocessed rows of `frame` with their targets, from which a transformer is fitted."""
    cache = build_feature_cache(frame)
    return replace(cache.get_screening(cache.plan).labeled_rows, ridge_predictions=None)


def select_rows(rows, row_indices):
    return PreprocessedRows(*(field[row_indices] for field in rows))


def fit_after_ridge(tag, labeled_rows):
    """Fit the transformer `tag` as a pipeline does, with the residuals of a ridge model available."""
    ridge = fit_transformer("linear", COLUMN_GROUPS["linear"], labeled_rows)
    return fit_transformer(tag, COLUMN_GROUPS[tag], add_ridge_predictions(labeled_rows, ridge))
