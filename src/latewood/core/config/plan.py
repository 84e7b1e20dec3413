"""`Plan`, the configuration of a model, with its validation and its file format (plan.json)."""

import dataclasses
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from latewood.core.config.fingerprint import SINCE_FORMAT_3, compute_fingerprint
from latewood.core.config.joins import Join
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.core.metrics.custom import is_custom_metric, use_metric
from latewood.core.metrics.scores import CLASSIFICATION_METRICS, REGRESSION_METRICS

TaskName = Literal["regression", "classification"]
MetricName = str  # A built-in metric, or the registered name of a custom one.
LossName = Literal["squared", "absolute", "huber", "quantile", "poisson", "tweedie"]
TrendKind = Literal["none", "offset", "line", "index", "index+slope"]
HistoryMode = Literal["none", "features", "baseline", "level", "season", "ratio", "naive"]
AbsentPeriodPolicy = Literal["zero", "missing"]
PositiveDays = Annotated[float, Meta(gt=0)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
PositiveCount = Annotated[int, Meta(ge=1, le=10**9)]
ColumnGroups = tuple[tuple[str, ...], ...]

COST_SETTINGS = frozenset({"cost_miss", "cost_false_alarm"})


class SettingRole(Enum):
    """A marker in the annotation of a `Plan` field. The lists of setting names below `Plan` are derived from these."""

    COLUMN = auto()  # The name of one column.
    COLUMN_LIST = auto()  # Names of columns.
    FEATURE_LIST = auto()  # Names of features.
    MEMBER = auto()  # Members of an ensemble may differ in it. They share all other settings.
    TRAINING_SET = auto()  # Affects a member's training set, so it is part of the cache key of a low-fidelity fit.


_COLUMN = SettingRole.COLUMN
_COLUMN_LIST = SettingRole.COLUMN_LIST
_FEATURE_LIST = SettingRole.FEATURE_LIST
_MEMBER = SettingRole.MEMBER
_TRAINING_SET = SettingRole.TRAINING_SET


@dataclass(frozen=True)
class MemberPlan:
    """One member of an ensemble.

    Attributes:
        name: A label for reports.
        weight: Its weight, relative to the other members.
        settings: The `Plan` fields that it overrides. The keys must be in `MEMBER_SETTINGS`.
    """

    name: str
    weight: Annotated[float, Meta(gt=0)] = 1.0
    settings: dict[str, bool | int | float | str | tuple[str, ...] | None] = field(default_factory=dict)

    @property
    def learner_name(self) -> str:
        """The member's `model` setting, which is "boosting" by default."""
        return str(self.settings.get("model", "boosting"))


def _add_init_checks(plan_class: type["Plan"]) -> type["Plan"]:
    """Make `Plan(...)` reject unknown settings and accept a single name for a list, as `Plan.but` does."""
    dataclass_init = plan_class.__init__

    @wraps(dataclass_init)
    def init_checked(self: "Plan", *arguments: Any, **settings: Any) -> None:
        _check_setting_names(settings)
        if not arguments and "target" not in settings:
            raise LatewoodError("a plan needs a target.", 'Name the column to predict, as in Plan("price").')
        dataclass_init(self, *arguments, **normalize_name_lists(settings))

    plan_class.__init__ = init_checked  # type: ignore[method-assign]
    return plan_class


def normalize_name_lists(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with each string that stands for a list of names wrapped in a tuple."""
    return settings | {name: (settings[name],) for name in NAME_LIST_SETTINGS if isinstance(settings.get(name), str)}


def _check_setting_names(settings: dict[str, Any]) -> None:
    for name in settings.keys() - Plan.__dataclass_fields__:
        raise make_unknown_name_error("plan setting", name, Plan.__dataclass_fields__)


@_add_init_checks
@dataclass(frozen=True)
class Plan:
    """A model's configuration: all its column roles, features and hyperparameters, and no fitted value.

    A plan is immutable, and `but` returns a modified copy. `latewood.tune` searches for a plan, and `latewood.fit` fits
    one. Fields that end in `_days` are in days, or in rows under `time_order`.

    Attributes:
        target: The column to predict.
        task: "regression" or "classification". None infers it from the target.
        metric: The evaluation metric: a built-in name or a function. None is RMSE or log loss, by task.
        seed: The random seed.
        time: The columns that make up each row's timestamp.
        time_order: Whether the row order stands for time.
        group: Without time, the column whose groups a split keeps together. With time, an entity to try lags for.
        horizon_days: The forecast horizon: how far past its training rows the model will be used.
        gap_days: The gap between training rows and evaluation rows, for labels that arrive late.
        drop: The columns to exclude.
        keep: The columns to use even if a check would exclude them.
        drop_features: The single features to exclude, such as "sold: weekday".
        order: The categories of each ordinal column, in ascending order.
        missing: The sentinel values of each column, which are read as missing.
        one_hot: The columns to one-hot encode.
        means: The groups of one to three columns to target-encode.
        entity: The columns that identify a series, for lag features.
        history: How lags are used: "none", as "features", or as a "baseline" (base margin) that the trees correct.
            "season", "level" and "ratio" use a seasonal base margin, and "naive" is seasonal naive with no trees.
        log_target: Whether to learn log(1 + target).
        trend: The time trend that is removed before the trees are fitted. "offset" is the recent bias, and "line" is
            linear. "index" is piecewise linear and then constant, and "index+slope" extrapolates its slope.
        trend_by: The column whose segments each get a trend.
        window_days: The length of the sliding training window. None trains on all rows.
        half_life_days: The age at which a row's sample weight is halved. None is no decay.
        model: A random "forest", gradient "boosting", or "blend" for a weighted ensemble of both.
        forest_share: The forest's weight, from 0 to 1, in a "blend" without `members`.
        trees: The number of trees in a forest (`n_estimators`).
        feature_share: The fraction of features that a forest considers per split (`max_features`).
        leaf: The minimum rows per leaf in a forest (`min_samples_leaf`).
        rows_per_tree: The maximum rows sampled for each tree of a forest (`max_samples`).
        boosting_rate: The learning rate of boosting (`learning_rate`).
        boosting_leaves: The maximum leaves per boosted tree (`max_leaf_nodes`).
        most_rounds: The maximum boosting rounds (`max_iter`). Early stopping decides how many are used.
        calibration: The probability calibration: "none", "sharpness" for temperature scaling, or "recent" to also fit
            a bias for each class.
        positive: The label of the positive class.
        threshold: The decision threshold: the probability from which the positive class is predicted.
        inputs: The columns that may be used. If empty, all may.
        known_at: The column with the time at which each label became available.
        features: The groups of input columns of each other feature transformer, by the transformer's name.
        derived: Whether to use `means`, `features` and lags.
        elapsed: Whether to use elapsed time, and columns that are proxies for it.
        linear_start: Whether the trees correct the "linear" feature as their base margin.
        loss: The boosting objective for regression. None chooses it from `metric`.
        boosting_leaf: The minimum rows per leaf in a boosted tree (`min_samples_leaf`).
        boosting_share: The fraction of features that a boosted tree samples.
        random_cuts: Whether boosted trees use random split thresholds, as extremely randomized trees do.
        members: The members of the ensemble. If empty, they follow from `model`.
        tables: The joins to related tables.
        context: Whether to aggregate the main table's earlier rows, by a self-join.
        weight: The column of sample weights.
        quantiles: The quantile levels to predict, between 0 and 1.
        increasing: The columns with an increasing monotonic constraint.
        decreasing: The columns with a decreasing monotonic constraint.
        cost_miss: The cost of a false negative.
        cost_false_alarm: The cost of a false positive, in the same unit.
        holidays: The code of the country whose public holidays become features.
        portable: Whether to use only what can be exported to ONNX.
        id: The columns of the row key, by which an incremental update matches rows.
        absent: Whether a period with no row in a panel of series counts as "zero" or "missing". None infers it.
    """

    target: Annotated[str, _COLUMN]
    task: TaskName | None = None
    metric: MetricName | None = None
    seed: Annotated[int, Meta(ge=0), _MEMBER] = 0

    time: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    time_order: bool = False
    group: Annotated[str | None, _COLUMN] = None
    horizon_days: PositiveDays | None = None
    gap_days: Annotated[float, Meta(ge=0)] = 0.0

    drop: Annotated[tuple[str, ...], _COLUMN_LIST, _TRAINING_SET] = ()
    keep: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    drop_features: Annotated[tuple[str, ...], _FEATURE_LIST, _MEMBER, _TRAINING_SET] = ()
    order: dict[str, tuple[str, ...]] = field(default_factory=dict)
    missing: dict[str, tuple[str, ...]] = field(default_factory=dict)
    one_hot: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    means: ColumnGroups = ()
    entity: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    history: Annotated[HistoryMode, _MEMBER, _TRAINING_SET] = "none"

    log_target: Annotated[bool, _TRAINING_SET] = False
    trend: Annotated[TrendKind, _MEMBER, _TRAINING_SET] = "none"
    trend_by: Annotated[str | None, _COLUMN, _MEMBER, _TRAINING_SET] = None
    window_days: Annotated[PositiveDays | None, _MEMBER, _TRAINING_SET] = None
    half_life_days: Annotated[PositiveDays | None, _MEMBER, _TRAINING_SET] = None

    model: Annotated[Literal["forest", "boosting", "blend"], _MEMBER] = "forest"
    forest_share: PositiveFraction = 0.4
    trees: Annotated[PositiveCount, _MEMBER] = 100
    feature_share: Annotated[PositiveFraction, _MEMBER] = 0.3
    leaf: Annotated[PositiveCount, _MEMBER] = 3
    rows_per_tree: Annotated[PositiveCount, _MEMBER] = 150_000
    boosting_rate: Annotated[PositiveFraction, _MEMBER] = 0.05
    boosting_leaves: Annotated[int, Meta(ge=2, le=4096), _MEMBER] = 31
    most_rounds: Annotated[PositiveCount, _MEMBER] = 1000

    calibration: Literal["none", "sharpness", "recent"] = "none"
    positive: str | None = None
    threshold: Annotated[float, Meta(ge=0, le=1)] | None = None

    _: dataclasses.KW_ONLY
    inputs: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    known_at: Annotated[str | None, _COLUMN] = None
    features: dict[str, ColumnGroups] = field(default_factory=dict)
    derived: Annotated[bool, _MEMBER, _TRAINING_SET] = True
    elapsed: Annotated[bool, _MEMBER, _TRAINING_SET] = True
    linear_start: Annotated[bool, _MEMBER, _TRAINING_SET] = False
    loss: Annotated[LossName | None, _MEMBER] = None
    boosting_leaf: Annotated[PositiveCount, _MEMBER] = 20
    boosting_share: Annotated[PositiveFraction, _MEMBER] = 0.5
    random_cuts: Annotated[bool, _MEMBER] = False
    members: tuple[MemberPlan, ...] = ()
    tables: tuple[Join, ...] = ()
    context: bool = False
    weight: Annotated[str | None, _COLUMN] = None
    quantiles: tuple[Annotated[float, Meta(gt=0, lt=1)], ...] = ()
    increasing: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    decreasing: Annotated[tuple[str, ...], _COLUMN_LIST] = ()
    cost_miss: Annotated[float, Meta(gt=0)] | None = None
    cost_false_alarm: Annotated[float, Meta(gt=0)] | None = None
    holidays: str | None = None
    portable: bool = False
    id: Annotated[tuple[str, ...], _COLUMN_LIST] = field(default=(), metadata=SINCE_FORMAT_3)
    absent: AbsentPeriodPolicy | None = field(default=None, metadata=SINCE_FORMAT_3)

    def __post_init__(self) -> None:
        if callable(self.metric):
            object.__setattr__(self, "metric", use_metric(self.metric))

    @property
    def loss_quantile(self) -> float:
        """The level of the quantile loss and the pinball metric: the only one of `quantiles`, or else 0.5."""
        return self.quantiles[0] if len(self.quantiles) == 1 else 0.5

    @property
    def reserved_columns(self) -> frozenset[str]:
        """The columns that `target`, `time`, `known_at` and `weight` name. None of them is an ordinary input."""
        return frozenset(name for name in (self.target, *self.time, self.known_at, self.weight) if name is not None)

    def but(self, **changes: Any) -> "Plan":
        """Return a validated copy with the fields in `changes` replaced.

        A change applies to every member, except that `model` selects among the members. New costs reset `threshold`
        unless it is passed too, and `forest_share` reweights the members.

        Raises:
            LatewoodError: If a name or a value is invalid.
        """
        overridden_names = changes.keys() - {"model"}
        members = []
        for member in self.members:
            settings = {name: value for name, value in member.settings.items() if name not in overridden_names}
            members.append(replace(member, settings=settings))
        if changes.keys() & COST_SETTINGS:
            changes.setdefault("threshold", None)
        if "forest_share" in changes:
            members = _reweight_members(members, changes["forest_share"])
        return parse_plan({**vars(self), "members": members, **changes})

    def resolve_members(self) -> tuple[MemberPlan, ...]:
        """Return the members that `model` selects, or default ones if there are none, with weights that sum to 1."""
        members = [member for member in self.members if self.model in (member.learner_name, "blend")]
        if not members and self.model == "blend":
            weights = {"forest": self.forest_share, "boosting": 1 - self.forest_share}
            # A weight must be positive, even for the booster when `forest_share` is 1.
            members = [MemberPlan(name, weight or 1e-9, {"model": name}) for name, weight in weights.items()]
        elif not members:
            members = [MemberPlan(self.model, 1.0, {"model": self.model})]
        total_weight = sum(member.weight for member in members)
        return tuple(replace(member, weight=member.weight / total_weight) for member in members)

    def apply_member_settings(self, member: MemberPlan) -> "Plan":
        """Return the plan of `member` alone: this plan with the member's overrides and no `members`."""
        settings: dict[str, Any] = {**member.settings, "model": member.learner_name}
        return replace(self, members=(), **settings)

    def get_source_name(self, column: str) -> str:
        """Return the name of the related column that `column` aggregates, or `column` if no join added it."""
        for join in self.tables:
            for aggregate in join.aggregates:
                if aggregate.name == column:
                    return join.get_source_name(aggregate)
        return column

    def compute_fingerprint(self) -> str:
        """Return a hash of the settings. They are validated first, so that 1 and 1.0 give the same hash."""
        return compute_fingerprint(self.but())

    def to_json(self, score: "RecordedScore | None" = None) -> str:
        """Return the text of plan.json. A `score` is stored with the fingerprint, so that later edits invalidate it."""
        fingerprint = None if score is None else self.compute_fingerprint()
        document = {**vars(self), "score": score, "scored_plan": fingerprint}
        return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def _list_settings(role: SettingRole) -> tuple[str, ...]:
    return tuple(
        setting.name for setting in dataclasses.fields(Plan) if role in getattr(setting.type, "__metadata__", ())
    )


COLUMN_SETTINGS = _list_settings(_COLUMN)
COLUMN_LIST_SETTINGS = _list_settings(_COLUMN_LIST)
NAME_LIST_SETTINGS = COLUMN_LIST_SETTINGS + _list_settings(_FEATURE_LIST)
MEMBER_SETTINGS = frozenset(_list_settings(_MEMBER))
TRAINING_SET_SETTINGS = _list_settings(_TRAINING_SET)


def _reweight_members(members: list[MemberPlan], forest_weight: float) -> list[MemberPlan]:
    """Give each forest `forest_weight`, scale the others to sum to the remainder, and drop members with no weight."""
    non_forest_weight = sum(member.weight for member in members if member.learner_name != "forest")
    reweighted_members = []
    for member in members:
        is_forest = member.learner_name == "forest"
        weight = forest_weight if is_forest else (1 - forest_weight) * member.weight / non_forest_weight
        if weight > 0:
            reweighted_members.append(replace(member, weight=weight))
    return reweighted_members


@dataclass(frozen=True)
class RecordedScore:
    """The score that is stored with a plan or a model.

    Attributes:
        metric: The metric's name.
        value: The metric's value.
        source: The set that was scored. A validation score is optimistic, since the search selected on it.
        looks: The number of evaluations on the test set, including this one.
        earlier_run: Whether the score was carried over from an earlier run of the same plan.
    """

    metric: MetricName
    value: float
    source: Literal["validation", "test"]
    looks: int = 0
    earlier_run: bool = False

    def __str__(self) -> str:
        source = f"test score, evaluation {self.looks}" if self.source == "test" else "validation score, optimistic"
        if self.earlier_run:
            source += ", carried over from an earlier run"
        return f"{self.metric} {self.value:.5g} ({source})"


def parse_plan(settings: dict[str, Any]) -> Plan:
    """Build a validated plan from `settings`, which maps field names to values.

    Raises:
        LatewoodError: If a name or a value is invalid, in the plan or in one of its members.
    """
    plan = _convert_to_plan(settings)
    builtin_metrics = REGRESSION_METRICS + CLASSIFICATION_METRICS
    if plan.metric not in (None, *builtin_metrics) and not is_custom_metric(plan.metric):
        raise make_unknown_name_error("metric", str(plan.metric), builtin_metrics)
    for member in plan.members:
        for name in member.settings.keys() - MEMBER_SETTINGS:
            raise make_unknown_name_error("member setting", name, sorted(MEMBER_SETTINGS))
        if member.learner_name == "blend":
            raise LatewoodError(f'the member "{member.name}" is itself an ensemble.', "List its members instead.")
        _convert_to_plan({"target": plan.target, **member.settings})  # Validates the member's values.
    return plan


def _convert_to_plan(settings: dict[str, Any]) -> Plan:
    """Build a plan with msgspec, which enforces the types and bounds in the annotations of its fields."""
    _check_setting_names(settings)
    try:
        builtin_settings = msgspec.to_builtins(normalize_name_lists(settings), enc_hook=_to_builtin)
        return msgspec.convert(builtin_settings, Plan)
    except msgspec.ValidationError as error:
        raise LatewoodError(
            f"a setting is not valid: {error}.", "docs/reference.md lists the values that each takes."
        ) from None


def _to_builtin(value: Any) -> Any:
    """Convert a metric function to its registered name, and an array or a NumPy scalar to Python values."""
    if callable(value):
        return use_metric(value)
    if not hasattr(value, "tolist"):
        raise LatewoodError(f"a {type(value).__name__} is not a setting.", "Give text, numbers, or lists of them.")
    return value.tolist()


def read_plan(path: Path) -> tuple[Plan, RecordedScore | None]:
    """Read the plan.json file at `path`.

    Returns:
        The plan and its score. The score is None if there is none, or if the plan was edited after it was scored.

    Raises:
        LatewoodError: If the file cannot be read or is not a valid plan.
    """
    try:
        settings = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        score = msgspec.convert(settings.pop("score", None), RecordedScore | None)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise LatewoodError(f'"{path}" is not a plan ({error}).', "Give the plan.json of a run directory.") from None
    scored_fingerprint = settings.pop("scored_plan", None)
    plan = parse_plan(settings)
    is_unedited = scored_fingerprint == plan.compute_fingerprint()
    return plan, score if is_unedited else None
