"""The keyword options of the public functions, and their conversion to `ReadOptions` and to `Plan` settings.

A plan is a model's configuration. Each option's type and description is written here once: editors read the
`TypedDict`, and `core.signatures` copies its `Attributes:` into `help()`. A value of None means that it is not set.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import (
    COST_SETTINGS,
    NAME_LIST_SETTINGS,
    AbsentPeriodPolicy,
    HistoryMode,
    LossName,
    MetricName,
    Plan,
    TaskName,
    TrendKind,
    normalize_name_lists,
)
from latewood.core.decorators import check_type
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.core.signatures import extract_attribute_entries
from latewood.data.sizes import SizeSpec, parse_duration_seconds
from latewood.io.options import LogicalType, ReadOptions

ColumnNames = str | Sequence[str]


class ReadOverrides(TypedDict, total=False):
    """Overrides for what is inferred when a table is read.

    Attributes:
        encoding: The file's text encoding, such as "cp1252".
        separator: The character between fields.
        header: The line number of the header, from 1, or 0 if there is none.
        sheet: The sheet of a workbook.
        table: The table of a database.
        query: SQL that selects the rows from a database.
        decimal: The decimal mark, "." or ",".
        date_format: The format of dates, such as "%d/%m/%Y".
        kinds: Column types by column name: "number", "date" or "text".
    """

    encoding: str | None
    separator: str | None
    header: int | None
    sheet: str | None
    table: str | None
    query: str | None
    decimal: str | None
    date_format: str | None
    kinds: Mapping[str, LogicalType] | None


_READ_OPTION_NAMES = tuple(ReadOverrides.__annotations__)


class PlanOverrides(TypedDict, total=False):
    """Settings of a plan. The search does not change one that is passed, though it may add to a list of columns.

    Attributes:
        task: "regression" or "classification". By default, inferred from the target.
        metric: rmse, rmsle, mae, r2, wape, mape, mase or pinball; logloss, auc, accuracy, average_precision or brier;
            or a function of (actual, predicted) for which lower is better. By default, rmse or logloss.
        loss: The boosting loss for regression: squared, absolute, huber, quantile, poisson or tweedie.
        seed: The random seed. The same rows and seed give the same model.
        weight: The column of sample weights, for fitting and scoring. A weight of 0 excludes a row.
        quantile: One or several quantile levels to predict as well. A single level is also that of the pinball metric
            and the quantile loss.
        increasing: Columns with a monotonic constraint, so that a higher value never lowers the prediction.
        decreasing: Columns with a monotonic constraint, so that a higher value never raises the prediction.
        positive: The positive class.
        threshold: The probability from which the positive class is predicted.
        cost_miss: The cost of a false negative. The two costs set the threshold.
        cost_false_alarm: The cost of a false positive.
        calibration: Probability calibration: "none", "sharpness" (temperature scaling), or "recent", which also fits a
            bias for each class.
        time: The column, or columns, with each row's time.
        time_order: The rows are already in time order. Durations are then in rows.
        group: For a table with no time, a column whose groups each stay on one side of a split.
        entity: The columns that identify a series, for lag features.
        id: The columns that identify a row, by which `update` matches corrections to stored rows.
        absent: What a period with no row means in a panel of series: "zero" or "missing".
        known_at: The column with the time at which each label became available.
        horizon: How far ahead the model will be used, as a duration such as "8w".
        horizon_days: The same as `horizon`, in days.
        gap: How long a label takes to become available, as a duration. A gap this long precedes each set.
        gap_days: The same as `gap`, in days.
        holidays: A country code for public holiday features, such as "US" or "DE-BY".
        inputs: The only columns that may be used.
        drop: Columns to exclude.
        keep: Columns to use even if a check objects to them.
        order: Ordered categories by column name, from the lowest to the highest.
        missing: Sentinel values that mean missing, by column name.
        one_hot: Columns to one-hot encode.
        context: Join the table's own earlier rows, without their target, as a related table.
        means: Lists of one to three columns to target encode.
        features: The lists of columns for each other feature transformer, by its name.
        derived: Whether to use `means`, `features` and lag features.
        elapsed: Whether to use elapsed time, and the columns that rise with it.
        drop_features: Single features to exclude, such as "sold: weekday".
        portable: Use only the features that can be exported to ONNX.
        log_target: Fit log(1 + target).
        history: The use of lag features: "none", "features", or a base margin that the trees correct, such as
            "baseline".
        linear_start: Use a linear model as the base margin that the trees correct.
        trend: The time trend to remove before fitting trees: "none", "index", "index+slope", "line" or "offset".
        trend_by: A column whose values each get their own trend.
        window_days: Train on only this many of the latest days.
        half_life_days: The age at which a row's weight is halved.
        model: "forest", "boosting", or "blend" for an ensemble of both.
        forest_share: The forest's weight in the ensemble.
        trees: The number of trees in the forest.
        feature_share: The fraction of features that the forest tries at each split.
        leaf: The minimum number of rows in a leaf of the forest.
        rows_per_tree: The maximum number of rows that a tree of the forest samples.
        boosting_rate: The learning rate.
        most_rounds: The maximum number of boosting rounds. Early stopping chooses how many are used.
        boosting_leaves: The maximum number of leaves in a boosted tree.
        boosting_leaf: The minimum number of rows in a leaf of a boosted tree.
        boosting_share: The fraction of features that a boosted tree may use.
        random_cuts: Make boosting try one random threshold for each feature, as in extremely randomized trees.
    """

    task: TaskName | None
    metric: MetricName | Callable[..., float] | None
    loss: LossName | None
    seed: int | None
    weight: str | None
    quantile: float | Sequence[float] | None
    increasing: ColumnNames | None
    decreasing: ColumnNames | None
    positive: Any
    threshold: float | None
    cost_miss: float | None
    cost_false_alarm: float | None
    calibration: Literal["none", "sharpness", "recent"] | None

    time: ColumnNames | None
    time_order: bool | None
    group: str | None
    entity: ColumnNames | None
    id: ColumnNames | None
    absent: AbsentPeriodPolicy | None
    known_at: str | None
    horizon: SizeSpec | None
    horizon_days: float | None
    gap: SizeSpec | None
    gap_days: float | None
    holidays: str | None

    inputs: ColumnNames | None
    drop: ColumnNames | None
    keep: ColumnNames | None
    order: Mapping[str, Sequence[Any]] | None
    missing: Mapping[str, Any] | None
    one_hot: ColumnNames | None
    context: bool | None
    means: Sequence[Sequence[str]] | None
    features: Mapping[str, Sequence[Sequence[str]]] | None
    derived: bool | None
    elapsed: bool | None
    drop_features: ColumnNames | None
    portable: bool | None

    log_target: bool | None
    history: HistoryMode | None
    linear_start: bool | None
    trend: TrendKind | None
    trend_by: str | None
    window_days: float | None
    half_life_days: float | None

    model: Literal["forest", "boosting", "blend"] | None
    forest_share: float | None
    trees: int | None
    feature_share: float | None
    leaf: int | None
    rows_per_tree: int | None
    boosting_rate: float | None
    most_rounds: int | None
    boosting_leaves: int | None
    boosting_leaf: int | None
    boosting_share: float | None
    random_cuts: bool | None


class TrainOptions(PlanOverrides, ReadOverrides, total=False):
    pass


# A `TypedDict` inherits its bases' keys but not their docstrings.
TrainOptions.__doc__ = "\n".join(
    [
        "Settings of a plan, and overrides for reading.\n\nAttributes:",
        extract_attribute_entries(PlanOverrides),
        extract_attribute_entries(ReadOverrides),
    ]
)


def build_read_options(overrides: Mapping[str, Any]) -> ReadOptions:
    """Convert the keyword arguments `overrides` to `ReadOptions`. A value of None leaves the default.

    Raises:
        LatewoodError: If a name is not a key of `ReadOverrides`, or a value has the wrong type.
    """
    for name in overrides.keys() - set(_READ_OPTION_NAMES):
        raise make_unknown_name_error("option for reading", name, _READ_OPTION_NAMES)
    for name, value in overrides.items():
        check_type(name, value, ReadOverrides.__annotations__[name])
    return ReadOptions(**{name: value for name, value in overrides.items() if value is not None})


def split_options(options: Mapping[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Separate `TrainOptions` into read options and plan settings, the latter with the names and types of `Plan`."""
    settings = {name: value for name, value in options.items() if name not in _READ_OPTION_NAMES and value is not None}
    for name in settings.keys() & {"horizon", "gap"}:
        settings[f"{name}_days"] = parse_duration_seconds(settings.pop(name), name) / SECONDS_PER_DAY
    for name in settings.keys() & NAME_LIST_SETTINGS:
        check_type(name, settings[name], ColumnNames)
    settings = normalize_name_lists(settings)
    for name in settings.keys() & {"order", "missing"}:
        if not isinstance(settings[name], Mapping):
            raise LatewoodError(
                f"{format_argument(name)} names no columns.",
                f"Write it like {format_argument(name, {'size': ['S', 'M']})}.",
            )
        settings[name] = {column: _to_string_list(values) for column, values in settings[name].items()}
    if "quantile" in settings:
        quantile = settings.pop("quantile")
        settings["quantiles"] = quantile if isinstance(quantile, Sequence) or np.ndim(quantile) else [quantile]
    if "positive" in settings:
        settings["positive"] = str(settings["positive"])
    return build_read_options({name: options.get(name) for name in _READ_OPTION_NAMES}), settings


def _to_string_list(values: Any) -> list[str]:
    return list(map(str, values if isinstance(values, list | tuple) else [values]))


def apply_plan_overrides(plan: Plan, settings: dict[str, Any]) -> Plan:
    """Return a validated copy of `plan` with `settings`, as `split_options` returns them.

    `drop` and `keep` add to the plan's lists, so that dropping one column never restores a column that leaks.

    Raises:
        LatewoodError: If `settings` has both a threshold and costs, or an invalid value.
    """
    if "threshold" in settings and settings.keys() & COST_SETTINGS:
        raise LatewoodError(
            "the costs set the threshold.", f"Give the costs or {format_argument('threshold')}, not both."
        )
    keep_columns = settings.get("keep", ())
    drop_columns = [*(name for name in plan.drop if name not in keep_columns), *settings.get("drop", ())]
    merged_settings = settings | {"drop": drop_columns, "keep": [*plan.keep, *keep_columns]}
    return plan.but(**merged_settings)
