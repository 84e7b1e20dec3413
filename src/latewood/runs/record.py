"""The record of a training run, which is stored as run.json, and the test, backtest and update scores in it.

A plan is a model's configuration, and a finding is a diagnostic with a code and a severity. Attribute names are stored
keys, unless `msgspec.field` gives another name.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from latewood.core.config.plan import Plan, RecordedScore
from latewood.core.findings import Finding, sort_by_severity
from latewood.core.metrics.scores import compute_pinball_losses
from latewood.data.schema import Schema
from latewood.data.sharding.store import ShardStoreRecord
from latewood.display.formatting import format_value
from latewood.display.html_charts import ChartBar, render_bar_chart
from latewood.display.tables import Displayable, TextTable
from latewood.explain.error_analysis import ErrorAnalysis
from latewood.explain.permutation_importance import PermutationImportance
from latewood.explain.predictions import get_explainer
from latewood.explain.tree_summary import summarize_first_tree
from latewood.model.state import FittedModel
from latewood.model_selection.baselines import select_best_baseline
from latewood.model_selection.cross_validation import FoldPredictions
from latewood.model_selection.holdout import SetSummary, build_set_summary_table
from latewood.runs.recorded_inputs import RecordedInput
from latewood.runs.report_data import ReportData, list_column_usages
from latewood.search.results import Study
from latewood.training.evaluate import ValidationScores


@dataclass(frozen=True)
class QuantileScore:
    """The accuracy of one predicted quantile.

    Attributes:
        quantile: The quantile level, between 0 and 1.
        pinball: The weighted mean pinball loss, in the target's units.
        share_below: The weighted fraction of true values at or below the prediction. Ideally it equals `quantile`.
    """

    quantile: float
    pinball: float
    share_below: float


def compute_quantile_scores(folds: Sequence[FoldPredictions]) -> tuple[QuantileScore, ...]:
    """Score each predicted quantile on the pooled rows of `folds`, which must not be empty."""
    fold_weights = [fold.scoring.sample_weight for fold in folds if fold.scoring.sample_weight is not None]
    sample_weight = np.concatenate(fold_weights) if fold_weights else None
    scores = []
    for column_name in folds[0].quantile_predictions:
        quantile = float(column_name.removeprefix("q_"))
        residuals = np.concatenate([fold.y_true - fold.quantile_predictions[column_name] for fold in folds])
        pinball_loss = np.average(compute_pinball_losses(residuals, quantile), weights=sample_weight)
        fraction_below = np.average(residuals <= 0, weights=sample_weight)
        scores.append(QuantileScore(quantile, float(pinball_loss), float(fraction_below)))
    return tuple(scores)


def _build_quantile_table(scores: tuple[QuantileScore, ...]) -> TextTable:
    rows = [(str(score.quantile), score.pinball, f"{score.share_below:.1%}") for score in scores]
    return TextTable("Quantiles", ("quantile", "pinball loss", "rows at or below it"), rows)


@dataclass(frozen=True, repr=False)
class TestScore(Displayable):
    """The scores of a model on the held-out test set.

    Attributes:
        metric: The name of the primary metric.
        score: The model's score by `metric`.
        interval: The 95% confidence interval of `score`, from a block bootstrap over time.
        looks: The number of evaluations on this test set, including this one.
        rows: The number of test rows.
        scores: The model's score by each applicable metric.
        baselines: The score of each baseline by `metric`.
        coverage: The fraction of true values inside the 90% prediction intervals, or None if there are none.
        findings: Diagnostics from the test and the refit.
        quantiles: The score of each predicted quantile.
    """

    __test__ = False  # Stops pytest from collecting the class because of its name.

    metric: str
    score: float
    interval: tuple[float, float]
    looks: int
    rows: int
    scores: dict[str, float]
    baselines: dict[str, float]
    coverage: float | None
    findings: tuple[Finding, ...]
    quantiles: tuple[QuantileScore, ...] = ()

    def build_tables(self) -> list[TextTable]:
        """Return the headline, and the tables of secondary scores, quantiles and findings, in that order."""
        rows: list[tuple[str, object]] = [
            (f"{self.metric} of the {name}", score) for name, score in self.baselines.items()
        ]
        for name, score in self.scores.items():
            if name == self.metric:
                continue
            rows.append(("bias in totals", f"{score:+.1%}") if name == "bias" else (name.replace("_", " "), score))
        if self.coverage is not None:
            rows.append(("covered by 90% prediction intervals", f"{self.coverage:.1%}"))
        lower, upper = self.interval
        headline = (
            f"Test {self.metric}: {self.score:.5g} (95% confidence interval {lower:.4g} to {upper:.4g}) "
            f"on {self.rows:,} rows. Test evaluations so far: {self.looks}."
        )
        return [
            TextTable.from_lines([headline]),
            TextTable("Also on the test set", ("metric", "value"), rows),
            _build_quantile_table(self.quantiles),
            TextTable.from_lines(self.findings, "Findings"),
        ]


@dataclass(frozen=True)
class SliceScore:
    """The scores on one slice of a backtest's rows: a fold, a range of lead times or a segment.

    Attributes:
        name: The slice's display name.
        rows: The number of rows in the slice.
        score: The model's score by the backtest's metric.
        baselines: The score of each baseline.
        coverage: The fraction of true values inside the 90% prediction intervals, or None if there are none.
    """

    name: str
    rows: int
    score: float
    baselines: dict[str, float]
    coverage: float | None

    def get_best_baseline_score(self, metric: str) -> float:
        """Return the best score of any baseline on this slice. `metric` determines whether higher is better."""
        return self.baselines[select_best_baseline(metric, self.baselines)]


@dataclass(frozen=True, repr=False)
class BacktestRecord(Displayable):
    """The scores of a backtest, in which the plan is refitted and evaluated on each of several folds.

    Attributes:
        metric: The name of the metric.
        score: The model's score over all folds.
        coverage: The fraction of true values inside the 90% prediction intervals, or None if there are none.
        baselines: The score of each baseline over all folds.
        best_baseline: The key of the best score in `baselines`.
        windows: The scores of each fold, earliest first.
        by_lead: The scores by lead time, which is how far ahead a row was predicted.
        segment_column: The column whose values define `by_segment`, or None.
        by_segment: The scores by value of `segment_column`.
        quantiles: The score of each predicted quantile.
        findings: Diagnostics from the backtest.
    """

    metric: str
    score: float
    coverage: float | None
    baselines: dict[str, float]
    best_baseline: str
    windows: tuple[SliceScore, ...]
    by_lead: tuple[SliceScore, ...]
    segment_column: str | None
    by_segment: tuple[SliceScore, ...]
    quantiles: tuple[QuantileScore, ...] = ()
    findings: tuple[Finding, ...] = ()

    def build_tables(self) -> list[TextTable]:
        """Return the headline, and the tables of baselines, slices, quantiles and findings."""
        fold_count = len(self.windows)
        headline = f"Backtest {self.metric}: {self.score:.5g} over {fold_count} fold{'s' if fold_count > 1 else ''}."
        if self.coverage is not None:
            headline += f" The 90% prediction intervals covered {self.coverage:.1%} of the rows."
        caveat = "The plan was chosen on some of these rows, so this is a little optimistic."
        return [
            TextTable.from_lines([headline, caveat]),
            TextTable("Baselines", ("baseline", self.metric), list(self.baselines.items())),
            self._build_slice_table("fold", self.windows),
            self._build_slice_table("lead time", self.by_lead),
            self._build_slice_table(str(self.segment_column), self.by_segment),
            _build_quantile_table(self.quantiles),
            TextTable.from_lines(self.findings, "Findings"),
        ]

    def _build_slice_table(self, dimension: str, slices: tuple[SliceScore, ...]) -> TextTable:
        header = [dimension, "rows", self.metric, "best baseline"]
        if self.coverage is not None:
            header.append("coverage")
        rows = []
        for slice_score in slices:
            baseline_score = slice_score.get_best_baseline_score(self.metric)
            coverage_text = f"{slice_score.coverage or 0:.0%}"
            row = (slice_score.name, slice_score.rows, slice_score.score, baseline_score, coverage_text)
            rows.append(row[: len(header)])
        return TextTable(f"By {dimension}", tuple(header), rows)

    def render_charts(self) -> list[str]:
        """Return HTML bar charts of the model against the best baseline, by fold and by lead time."""
        charts = []
        for dimension, slices in (("fold", self.windows), ("lead time", self.by_lead)):
            bars = []
            for slice_score in slices:
                baseline_score = slice_score.get_best_baseline_score(self.metric)
                bars.append(ChartBar(slice_score.name, slice_score.score, format_value(slice_score.score)))
                bars.append(ChartBar("", baseline_score, format_value(baseline_score), color="grey"))
            charts.append(render_bar_chart(f"{self.metric} by {dimension}", bars, "Gray is the best baseline on each"))
        return charts


@dataclass(frozen=True)
class UpdateScore:
    """One update of a model, with the model's score on the new rows before it learned them (prequential evaluation).

    Attributes:
        rows: The number of new rows.
        corrected: The number of stored rows that the update corrected.
        refit: Whether the model was refitted, rather than updated incrementally.
        dates: The date range of the new rows as text, or empty.
        score: The score by the plan's metric, or None if no rows were scored.
        coverage: The fraction of true values inside the 90% prediction intervals, or None if there are none.
        quantiles: The score of each predicted quantile.
    """

    rows: int
    corrected: int
    refit: bool
    dates: str = ""
    score: float | None = None
    coverage: float | None = None
    quantiles: tuple[QuantileScore, ...] = ()


def build_updates_table(updates: Sequence[UpdateScore], metric: str) -> TextTable:
    """Return a table of `updates`, with the score column headed `metric`. Columns with no value are omitted."""
    header = ("update", "when", "new rows", metric, "90% interval coverage", "corrected rows", "trees")
    rows = [
        (
            update_number,
            update.dates,
            update.rows,
            "" if update.score is None else update.score,
            "" if update.coverage is None else f"{update.coverage:.1%}",
            update.corrected,
            "refitted" if update.refit else "kept",
        )
        for update_number, update in enumerate(updates, 1)
    ]
    column_indices = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    return TextTable(
        "Scores on new rows, each taken before learning them",
        tuple(header[index] for index in column_indices),
        [tuple(row[index] for index in column_indices) for row in rows],
    )


class RunRecord(msgspec.Struct, frozen=True):
    """The results and provenance of a run. The HTML report is rendered from this alone.

    Attributes:
        source_name: The display name of the training data.
        command: The command that reproduces the run.
        plan: The model's configuration.
        schema: The columns of the training data, and how each is parsed.
        set_summaries: The size and date range of the training, validation and test sets.
        findings: Diagnostics other than those in `search_result` and `test_score`.
        score: The score that is saved with the plan.
        search_result: The result of the model search, or None if the plan was fitted without one.
        report_data: The data behind the report's charts, computed without the test set.
        test_score: The test scores, or None until the run is tested.
        test_errors: The error analysis on the test set, or None until the run is tested.
        backtest: The scores of the latest backtest.
        rows_digest: The SHA-256 digest of rows.parquet.
        update_scores: One entry per update, oldest first.
        shards: The on-disk shards of a large table.
        inputs: The sources that the run was trained or updated from.
        pending_digest: The SHA-256 digest of pending.parquet, which holds rows whose labels are not final yet.
    """

    source_name: str = msgspec.field(name="source")
    command: str
    plan: Plan
    schema: Schema
    set_summaries: tuple[SetSummary, ...] = msgspec.field(name="sets")
    findings: tuple[Finding, ...]
    score: RecordedScore | None
    search_result: Study | None = msgspec.field(default=None, name="study")
    report_data: ReportData | None = msgspec.field(default=None, name="evidence")
    test_score: TestScore | None = msgspec.field(default=None, name="tested")
    test_errors: ErrorAnalysis | None = None
    backtest: BacktestRecord | None = None
    rows_digest: str | None = None
    update_scores: tuple[UpdateScore, ...] = msgspec.field(default=(), name="updates")
    shards: ShardStoreRecord | None = None
    inputs: tuple[RecordedInput, ...] = ()
    pending_digest: str | None = None

    @property
    def validation(self) -> ValidationScores | None:
        """The validation scores, from the search if there was one."""
        result = self.search_result or self.report_data
        return result.validation if result else None

    @property
    def importance(self) -> PermutationImportance | None:
        """The permutation feature importance, from the search if there was one."""
        result = self.search_result or self.report_data
        return result.importance if result else None

    @property
    def model_description(self) -> str:
        """The type of model as a phrase, such as "a random forest"."""
        members = self.plan.resolve_members()
        if len(members) > 1:
            return f"an ensemble of {len(members)} models"
        learner_name = members[0].learner_name
        return {"forest": "a random forest", "boosting": "boosted trees"}.get(learner_name, f"a {learner_name} model")

    def update_from_model(self, model: FittedModel) -> "RunRecord":
        """Return a copy with the plan, column usages and example tree of `model`, the model to be saved."""
        if self.report_data is None:
            return msgspec.structs.replace(self, plan=model.plan)
        report_data = msgspec.structs.replace(
            self.report_data,
            column_usages=list_column_usages(model),
            example_tree=summarize_first_tree(get_explainer(model)),
        )
        return msgspec.structs.replace(self, plan=model.plan, report_data=report_data)

    def merge_inputs(self, inputs: Sequence[RecordedInput]) -> "RunRecord":
        """Return a copy with `inputs` appended, without duplicates."""
        return msgspec.structs.replace(self, inputs=tuple(dict.fromkeys([*self.inputs, *inputs])))

    def collect_findings(self) -> list[Finding]:
        """Return the distinct findings of the test, the run and the search, most severe first."""
        findings = [
            *(self.test_score.findings if self.test_score else ()),
            *self.findings,
            *(self.search_result.findings if self.search_result else ()),
        ]
        return sort_by_severity(list(dict.fromkeys(findings)))

    def build_tables(self) -> list[TextTable]:
        """Return the run's summary: the task, the sets, the search or the recorded score, and the findings."""
        task_line = (
            f'Predicting "{self.plan.target}": {self.plan.task}, scored by {self.plan.metric}, '
            f"with {self.model_description}."
        )
        if self.search_result:
            score_tables = self.search_result.build_tables()[:-1]  # Its last table repeats findings listed below.
        else:
            score_tables = [TextTable.from_lines([f"Score: {self.score}."] if self.score else [])]
        return [
            TextTable.from_lines([task_line, self._describe_positive_class()]),
            build_set_summary_table(self.set_summaries),
            *score_tables,
            TextTable.from_lines(self.collect_findings(), "Findings"),
        ]

    def _describe_positive_class(self) -> str:
        if not (self.search_result and self.plan.positive):
            return ""
        threshold = self.plan.threshold
        threshold_text = "" if threshold is None else f", with a probability threshold of {threshold:g}"
        lift = self.search_result.validation.scores["top_decile_lift"]
        return f'The positive class is "{self.plan.positive}"{threshold_text}. Its top-decile lift is {lift:.2g}.'
