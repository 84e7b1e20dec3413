"""The results of a search for a plan (a model configuration), as they are displayed and stored."""

import msgspec

from latewood.core.config.plan import Plan
from latewood.core.findings import Finding
from latewood.display.formatting import truncate_text
from latewood.display.html_charts import ChartSeries, render_xy_chart
from latewood.display.tables import Displayable, TextTable
from latewood.explain.permutation_importance import PermutationImportance
from latewood.search.adversarial_validation import AdversarialValidationResult
from latewood.search.cv_diagnostics import CVStrategyComparison
from latewood.search.feature_elimination import FEATURE_ELIMINATION_STAGE
from latewood.search.state import SearchDecision, SearchTrial
from latewood.training.evaluate import ValidationScores

_MAX_DESCRIPTION_LENGTH = 64
_MAX_LISTED_COLUMNS = 6


class SearchLog(Displayable, msgspec.Struct, frozen=True, dict=True):
    """A plan, and the trials that led to it.

    Attributes:
        plan: The best plan.
        decisions: The outcome of each search stage.
        trials: Every candidate that was scored. Scores are those of proxy models: small, fast versions of the members.
    """

    plan: Plan
    decisions: tuple[SearchDecision, ...]
    trials: tuple[SearchTrial, ...]

    def build_tables(self) -> list[TextTable]:
        rows = [
            (
                decision.step,
                truncate_text(decision.choice, _MAX_DESCRIPTION_LENGTH),
                decision.before,
                decision.after,
                "accepted" if decision.kept else "rejected",
            )
            for decision in self.decisions
        ]
        title = f"Decisions (validation {self.plan.metric} of proxy models)"
        return [TextTable(title, ("step", "choice", "before", "after", ""), rows)]

    def render_charts(self) -> list[str]:
        return self.render_validation_curves()

    def render_validation_curves(self) -> list[str]:
        """Return an HTML chart of score against value for each hyperparameter that was tried at several values."""
        curves: dict[str, dict[float, float]] = {}
        for trial in self.trials:
            if trial.parameter_value is not None:
                label = "features kept" if trial.stage == FEATURE_ELIMINATION_STAGE else trial.stage
                curves.setdefault(label, {})[trial.parameter_value] = trial.score
        return [
            render_xy_chart(f"{self.plan.metric} by {label}", [ChartSeries("", sorted(points.items()))], x_label=label)
            for label, points in curves.items()
            if len(points) > 1
        ]


class Study(SearchLog, frozen=True):
    """The result of a whole search: a `SearchLog`, with the validation and diagnostics of its plan.

    Attributes:
        validation: The plan's scores and those of the baselines.
        findings: Notes and warnings, the most severe first.
        importance: Permutation feature importance on the validation rows.
        drift: The result of adversarial validation.
        scheme: The comparison of validation strategies.
        fold_count: The number of folds on which plans were compared.
        baseline_group_columns: The columns by which the baselines group rows.
    """

    validation: ValidationScores
    findings: tuple[Finding, ...]
    importance: PermutationImportance
    drift: AdversarialValidationResult
    scheme: CVStrategyComparison
    fold_count: int = msgspec.field(name="windows")
    baseline_group_columns: tuple[str, ...] = msgspec.field(name="baseline_group")

    @property
    def valid_score(self) -> float:
        """The plan's metric on the validation rows."""
        return self.validation.score

    def list_important_columns(self) -> list[str]:
        """Return the names of the few most important columns."""
        return list(self.importance.select_important_columns(self.valid_score))[:_MAX_LISTED_COLUMNS]

    def build_tables(self) -> list[TextTable]:
        importance_note = ""
        if names := ", ".join(self.list_important_columns()):
            importance_note = f"The model relies most on {names}. These must be known at prediction time."
        return [
            *super().build_tables(),
            *self.validation.build_tables(),
            TextTable.from_lines([importance_note]),
            TextTable.from_lines(self.findings, "Findings"),
        ]

    def render_charts(self) -> list[str]:
        return [*self.render_validation_curves(), *self.importance.render_charts(), *self.scheme.render_charts()]
