"""Pairwise tests of the options of `train`: every pair works, or raises an error that names one of the two.

The table has the weekly `units` of 5 shops, which are linear in `shop`, `price` and `grade`, plus noise of standard
deviation `NOISE_STD`. `importance` is a sample weight, and `settled` is the date on which a label became available. The
docstring of `train` describes each option. `looks` counts the evaluations on a test set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.scenarios import (
    NOISE_STD,
    SCENARIOS,
    SMALL_MODEL,
    get_unused_columns,
    make_shop_lookup,
    make_visit_log,
    to_classes,
)
from tests.seeds import IS_LONG_PROFILE

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class Option:
    """An option of `train` under test.

    Attributes:
        keywords: The keyword arguments that set the option.
        requirements: Tags for what the option assumes about the table or the task. See `CONFLICTING_REQUIREMENTS`.
        check: Takes a model and some rows, and returns whether the option took effect.
    """

    keywords: dict
    requirements: tuple[str, ...] = ()
    check: Callable = lambda model, rows: True


def get_positive_class(model):
    return model.target.classes[model.target.positive_index]


def predict_scalar(model, row):
    """Return the prediction for a one-row frame, or for a classifier the probability of the positive class."""
    column = f"p_{get_positive_class(model)}" if model.target.classes else "prediction"
    return model.predict(row)[column].item()


def is_decreasing_in_price(model, rows):
    # Rows are predicted one at a time, since with `context` the earlier rows of a batch are inputs to the later ones.
    return all(
        predict_scalar(model, row.with_columns(pl.col("price") + 1)) <= predict_scalar(model, row) + 1e-9
        for row in rows.head(5).iter_slices(1)
    )


def applies_threshold(threshold, model, rows):
    positive_class = get_positive_class(model)
    predicted = model.predict(rows)
    return ((predicted["prediction"] == positive_class) == (predicted[f"p_{positive_class}"] >= threshold)).all()


def excludes_column(name, model, rows):
    return name not in model.columns


def has_ordered_quantiles(model, rows):
    predicted = model.predict(rows)
    return (predicted["q_0.2"] <= predicted["q_0.8"]).all()


OPTIONS = {
    "time_order": Option({"time_order": True}, ("time_order",)),
    "no_time": Option({"no_time": True}, ("no_time",)),
    "group": Option({"group": "batch"}, ("no_time",)),
    "entity": Option({"entity": "shop"}, ("order",)),
    "id": Option({"id": "order_id"}, check=partial(excludes_column, "order_id")),
    "absent": Option({"absent": "missing"}, ("dates",)),
    "horizon": Option({"horizon": "28"}, ("order",)),
    "gap": Option({"gap": "7"}, ("order",)),
    "known_at": Option({"known_at": "settled"}, ("dates",), partial(excludes_column, "settled")),
    "holidays": Option({"holidays": "US"}, ("dates",)),
    "context": Option({"context": True}, ("dates", "earlier rows")),
    "join": Option({"tables": {"shops": make_shop_lookup()}}),
    "tables": Option({"tables": {"visits": {"file": make_visit_log(), "time": "visited"}}}, ("dates",)),
    "weight": Option({"weight": "importance"}, check=partial(excludes_column, "importance")),
    "decreasing": Option({"decreasing": "price"}, check=is_decreasing_in_price),
    "drop": Option({"drop": ["grade"]}, check=partial(excludes_column, "grade")),
    "keep": Option({"keep": ["units"]}),
    "order": Option({"order": {"grade": ["basic", "plus", "top"]}}),
    "one_hot": Option({"one_hot": ["shop"]}),
    "missing": Option({"missing": {"price": [7.5]}}),
    "portable": Option({"portable": True}, ("export",)),
    "model": Option({"model": "forest"}, check=lambda model, rows: len(model.members) == 1),
    "budget": Option({"budget": "60s"}),
    "quantile": Option({"quantile": [0.2, 0.8]}, ("regression",), has_ordered_quantiles),
    "loss": Option({"loss": "poisson"}, ("regression",)),
    "metric": Option({"metric": "rmsle"}, ("regression",), lambda model, rows: model.recorded_score.metric == "rmsle"),
    "positive": Option({"positive": "high"}, ("classification",)),
    "threshold": Option({"threshold": 0.3}, ("classification", "threshold"), partial(applies_threshold, 0.3)),
    # These costs imply a threshold of 1 / (1 + 4).
    "cost_miss": Option(
        {"cost_miss": 4, "cost_false_alarm": 1}, ("classification", "costs"), partial(applies_threshold, 0.2)
    ),
}
# Options are incompatible if together they have both requirements of one of these sets.
# "dates" needs a time column, whereas "order" also accepts `time_order`, under which the row order stands for time.
CONFLICTING_REQUIREMENTS = [
    {"time_order", "no_time"},
    {"time_order", "dates"},
    {"no_time", "dates"},
    {"no_time", "order"},
    {"regression", "classification"},
    {"threshold", "costs"},
    {"export", "earlier rows"},
]
UPDATE_ROW_COUNT = 20
MAX_OPTIONS_PER_RUN = 10


def get_requirements(option_names):
    return {requirement for name in option_names for requirement in OPTIONS[name].requirements}


def is_compatible(option_names):
    requirements = get_requirements(option_names)
    return not any(conflict <= requirements for conflict in CONFLICTING_REQUIREMENTS)


def cover_pairs(pairs):
    """Return a few sets of compatible options that together contain all `pairs`, by randomized greedy covering."""
    rng = np.random.default_rng(0)
    uncovered_pairs = list(pairs)
    option_sets = []
    while uncovered_pairs:
        option_names = set()
        for index in rng.permutation(len(uncovered_pairs)):
            candidate = option_names.union(uncovered_pairs[index])
            if is_compatible(candidate) and len(candidate) <= MAX_OPTIONS_PER_RUN:
                option_names = candidate
        option_sets.append(tuple(sorted(option_names)))
        uncovered_pairs = [pair for pair in uncovered_pairs if not option_names.issuperset(pair)]
    return option_sets


PAIRS = list(combinations(OPTIONS, 2))
COMPATIBLE_PAIRS = list(filter(is_compatible, PAIRS))
# The quick profile packs the pairs into a few runs. The long profile also runs each pair alone.
OPTION_SETS = cover_pairs(COMPATIBLE_PAIRS) + (COMPATIBLE_PAIRS if IS_LONG_PROFILE else [])


def merge_keywords(option_names):
    """Return the keyword arguments of all the options, with their related tables merged into one `tables`."""
    keywords = {}
    tables = {}
    for name in option_names:
        keywords |= OPTIONS[name].keywords
        tables |= OPTIONS[name].keywords.get("tables", {})
    keywords["tables"] = tables or None
    return keywords


def build_train_arguments(option_names):
    """Return a table that meets the options' requirements, and the keyword arguments of `train`."""
    requirements = get_requirements(option_names)
    keywords = merge_keywords(option_names)
    rows = SCENARIOS["panel"](0).rows
    rng = np.random.default_rng(1)
    if "id" in option_names:
        rows = rows.with_columns(order_id=rng.permutation(rows.height) + 5000)
    if "group" in option_names:
        rows = rows.with_columns(batch=rng.integers(60, size=rows.height))
        if requirements.isdisjoint({"dates", "order", "time_order"}):
            keywords["no_time"] = True
    rows = rows.drop(get_unused_columns(rows, keywords))
    if keywords.get("no_time") or keywords.get("time_order"):
        rows = rows.drop("day")
    else:
        keywords["time"] = "day"
    if "classification" in requirements and "regression" not in requirements:
        rows = to_classes(rows)
    return rows, keywords


def assert_predictions_accurate(model, rows):
    predicted = model.predict(rows)
    if model.target.classes:
        accuracy = ((predicted["p_high"] > 0.5) == (rows["units"] == "high")).mean()
        assert accuracy >= 0.75
    else:
        rmse = np.sqrt(((predicted["prediction"] - rows["units"]) ** 2).mean())
        assert rmse < 2.5 * NOISE_STD


@pytest.mark.parametrize("option_names", OPTION_SETS, ids="+".join)
def test_compatible_options_work_through_whole_workflow(option_names, tmp_path):
    rows, keywords = build_train_arguments(option_names)
    new_rows = rows.tail(UPDATE_ROW_COUNT)
    run = lw.train(rows.head(-UPDATE_ROW_COUNT), "units", out=tmp_path / "run", **keywords, **SMALL_MODEL)
    assert run.test().looks == 1
    assert np.isfinite(lw.backtest(run, windows=2).score)
    assert_predictions_accurate(run.model, new_rows)

    assert lw.update(run, new_rows).rows > 0
    model = lw.load(tmp_path / "run")
    assert [name for name in option_names if not OPTIONS[name].check(model, new_rows)] == []
    explanation = model.explain(new_rows)[0]
    contribution_sum = sum(contribution.amount for contribution in explanation.contributions)
    assert explanation.base + contribution_sum == pytest.approx(explanation.total)
    if "portable" in option_names:
        assert model.export(tmp_path / "model.onnx").largest_difference < 1e-6


@pytest.mark.parametrize("option_names", [pair for pair in PAIRS if not is_compatible(pair)], ids="+".join)
def test_train_rejects_incompatible_options_by_name(option_names):
    rows, keywords = build_train_arguments(option_names)
    with pytest.raises(lw.LatewoodError) as raised:
        lw.train(rows, "units", **keywords, **SMALL_MODEL)
    alias_by_option = {"cost_miss": "cost", "tables": "visits"}  # How error messages refer to these options.
    assert any(alias_by_option.get(name, name) in raised.value.problem for name in option_names), str(raised.value)
