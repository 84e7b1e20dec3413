"""`final_test`: score a plan (a model configuration) once on a split's test set, then refit it on every row."""

from dataclasses import dataclass, replace
from typing import Any

from latewood.api.finding_warnings import emit_warnings
from latewood.api.model import Model, wrap_model
from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.display.progress import show_progress
from latewood.display.tables import Displayable, TextTable
from latewood.model_selection.holdout import Split
from latewood.runs.record import TestScore
from latewood.runs.test_set import HoldoutDatasets
from latewood.training.fit import fit_model
from latewood.training.prepare import inherit_split_settings, prepare_training_data


@dataclass(frozen=True, repr=False)
class Result(Displayable):
    """The outcome of a test evaluation.

    Attributes:
        model: The plan refitted on every row, the test set included. This is the model to deploy.
        tested: The test score, with its confidence interval, the baselines' scores and any findings.
    """

    model: Model
    tested: TestScore

    @property
    def score(self) -> float:
        """The plan's metric on the test set."""
        return self.tested.score

    @property
    def looks(self) -> int:
        """The number of evaluations on this test set so far, this one included."""
        return self.tested.looks

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print(result)` shows."""
        return self.tested.build_tables()


@public_api
def final_test(
    split: Split, plan: Plan, *, again: bool = False, threads: int | None = None, cluster: Any = None
) -> Result:
    """Fit a plan to the training and validation sets, score it once on the test set, then refit it on every row.

    Args:
        split: The result of `latewood.split`.
        plan: The model configuration, such as the `plan` that `tune` returns.
        again: Allow a test set that was already used to evaluate another plan. Each evaluation is counted.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    datasets = HoldoutDatasets.from_split(split)
    executor = Executor(threads, cluster)
    # The stored rows have label arrival times only under the split's `known_at`.
    plan = replace(inherit_split_settings(plan, split.fold.plan), known_at=split.fold.plan.known_at)
    data = prepare_training_data(datasets.development_set, plan, executor)
    datasets.check_test_evaluation(data.plan, again)
    emit_warnings(data.leakage_findings)
    with show_progress("Fitting the plan") as report_progress:
        model = fit_model(data, executor).model
        evaluation = datasets.evaluate_and_refit(model, [], again, executor, report_progress)
    return Result(wrap_model(evaluation.refitted_model), evaluation.test_score)
