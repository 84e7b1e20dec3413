"""`train` and `test`, and the `Run` that connects them.

`train` searches for a plan (a model configuration) and fits it on the development set: all rows but the test set.
`test` scores that model once on the test set, then refits the plan on every row. Both can keep their state in a run
directory. The search compares plans by proxy fits, which are cheaper, low-fidelity fits.
"""

import html
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import msgspec

from latewood.api.final_test import Result
from latewood.api.model import Model, load, wrap_model
from latewood.api.train_command import build_train_command
from latewood.core.config.plan import Plan, RecordedScore
from latewood.core.decorators import public_api
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.metrics.custom import is_unregistered_metric
from latewood.data.options import TrainOptions
from latewood.data.schema import Schema
from latewood.data.sharding.shuffle import ShardingContext
from latewood.data.sizes import SizeSpec
from latewood.display.progress import ProgressCallback, show_progress
from latewood.display.tables import Displayable, TextTable
from latewood.io.sources import is_path_source, list_source_paths
from latewood.model.state import FittedModel
from latewood.model_selection.holdout import DEFAULT_HOLDOUT_FRACTION, SetSummary, Split, build_holdout_split
from latewood.relational.joined_dataset import get_related_tables
from latewood.relational.table import RelatedTables
from latewood.runs import directory
from latewood.runs.inputs import collect_inputs
from latewood.runs.record import RunRecord
from latewood.runs.recorded_inputs import RecordedInput, record_inputs
from latewood.runs.report_data import build_report_data, build_report_data_for_plan
from latewood.runs.storage import (
    find_plan_run,
    load_verified_model,
    read_record,
    read_saved_plan,
    render_report,
    write_run,
)
from latewood.runs.test_set import HoldoutDatasets
from latewood.search.driver import parse_budget_deadline, run_search
from latewood.search.results import Study
from latewood.training.fit import fit_model
from latewood.training.prepare import TrainingData, prepare_training_data, resolve_plan

StrPath = str | os.PathLike[str]

# The part of a time budget that is reserved for writing the run directory and its report.
_REPORT_SECONDS = 0.5


@dataclass(repr=False)
class Run(Displayable):
    """The result of `train`.

    Attributes:
        model: The plan fitted on all rows but the test set or, after `test`, on every row.
        record: The plan, scores, findings and report data.
        folder: The run directory, or None for a run that is only in memory.
        datasets: The development set and the test set.
    """

    model: Model
    record: RunRecord
    folder: Path | None
    datasets: HoldoutDatasets

    @property
    def plan(self) -> Plan:
        """The model configuration."""
        return self.record.plan

    @property
    def study(self) -> Study | None:
        """The result of the search, or None if `train` was passed a plan."""
        return self.record.search_result

    @property
    def valid_score(self) -> float | None:
        """The validation score of the best plan, or None if there was no search."""
        return self.study.valid_score if self.study else None

    @property
    def findings(self) -> list[Finding]:
        """All of the run's diagnostics."""
        return self.record.collect_findings()

    @public_api
    def test(self, *, again: bool = False, threads: int | None = None, cluster: Any = None) -> Result:
        """Score once on the test set, then refit on every row. This run, and any run directory, get the new model.

        Args:
            again: Allow a test set that was already used to evaluate another plan. Each evaluation is counted.
            threads: Number of threads. By default, all cores.
            cluster: A Dask client or scheduler address.
        """
        executor = Executor(threads, cluster)
        with show_progress("Testing") as report_progress:
            if self.folder:
                result, self.record = run_test_evaluation(self.folder, again, executor, report_progress, self.record)
            elif self.record.test_score:
                result = Result(self.model, self.record.test_score)
            else:
                result, self.record = _evaluate_and_refit(
                    self.model, self.record, self.datasets, again, executor, report_progress
                )
        self.model = result.model
        return result

    def report(self) -> str:
        """Return the run's report as an HTML page."""
        return render_report(self.record)

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print(run)` shows."""
        return self.record.build_tables()

    def _repr_html_(self) -> str:
        page = html.escape(self.report())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'


@public_api
def train(
    source: Any,
    target: str | None = None,
    *,
    no_time: bool = False,
    valid: SizeSpec | None = None,
    test: Any = None,
    out: StrPath | None = None,
    plan: Plan | StrPath | None = None,
    budget: SizeSpec | None = None,
    tables: Any = None,
    join: Any = None,
    threads: int | None = None,
    cluster: Any = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Search for the best plan for a table and fit it, holding out a test set for `Run.test`.

    A table with dates needs `time`, `time_order` or `no_time`.

    Args:
        source: A path, a list of paths, a database URL or a frame.
        target: The column to predict. Required unless `plan` is passed.
        no_time: Split at random, even though the table has dates.
        valid: The validation set: a fraction, a row count, a duration, a start date or "START..END".
        test: The test set, in any form that `valid` takes, or as a file or frame of its own. By default 0.15, or 0
            (none) with `plan`.
        out: The run directory to write, with the model, the plan and a report.
        plan: A plan, its file or its run directory, to fit without a search.
        budget: A time limit, such as "30s" or "5m". By default, none.
        tables: Related tables by name, each with any keys and time column to join it by.
        join: Related tables as a list. Their keys and time columns are inferred.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    # The order of the keys is the order of the options in the recorded command.
    arguments = {
        "target": target,
        **options,
        "no_time": no_time or None,
        "valid": valid,
        "test": test,
        "tables": tables,
        "join": join,
        "plan": plan,
        "budget": budget,
        "out": out,
    }
    with show_progress("Reading") as report_progress:
        return run_training(source, arguments, Executor(threads, cluster), report_progress)


def run_training(
    source: Any,
    arguments: Mapping[str, Any],
    executor: Executor,
    report_progress: ProgressCallback,
    elapsed_seconds: float = 0.0,
) -> Run:
    """Implement `train` for both the Python API and the command line.

    Args:
        source: As for `train`.
        arguments: The other arguments of `train`, by name. None means that one was not passed.
        executor: Runs the fits.
        report_progress: Receives each stage's description and its fraction of the work.
        elapsed_seconds: The part of any time budget that is already spent.
    """
    options = {name: value for name, value in arguments.items() if value is not None}
    command = build_train_command(source, options)
    out = options.pop("out", None)
    plan_argument = options.pop("plan", None)
    run_directory = None if out is None else Path(out).expanduser()
    reserved_seconds = elapsed_seconds + (_REPORT_SECONDS if run_directory else 0)
    deadline = parse_budget_deadline(options.pop("budget", None))
    deadline = deadline.allocate_fraction(1.0, reserved_seconds=reserved_seconds)
    source_name = _describe_source(source)
    recorded_inputs: tuple[RecordedInput, ...] = ()
    if run_directory:
        sources = directory.list_training_sources(source, options, plan_argument)
        directory.check_destination(run_directory, collect_inputs(sources).paths)
        recorded_inputs = record_inputs(sources, run_directory)
    inherited = _load_inherited_state(plan_argument)

    report_progress("Reading", 0.0)
    options = {"test": 0 if inherited.plan else DEFAULT_HOLDOUT_FRACTION, **options}
    sharding_context = ShardingContext(executor, run_directory)
    split = build_holdout_split(
        source, inherited.plan, options, sharding_context, inherited.related_tables, inherited.schema
    )
    development_set = split.development_set
    report_progress(None, 0.05)

    record = RunRecord(
        source_name, command, split.fold.plan, development_set.schema, split.sets, split.findings, score=None
    )
    if inherited.plan:
        record = _record_fixed_plan(record, split, inherited, executor)
        report_progress("Scoring the plan on the latest rows", 0.1)
        report_data, findings, proxy_evaluator = build_report_data_for_plan(
            development_set, record.plan, executor, deadline.allocate_fraction(0.5)
        )
        record = msgspec.structs.replace(record, report_data=report_data, findings=(*record.findings, *findings))
    else:
        search = run_search(split.fold, {}, executor, deadline, report_progress, has_final_fit=True)
        summary = search.summary
        proxy_evaluator = search.proxy_evaluator
        ranked_columns = list(summary.importance.error_increases)
        report_data = build_report_data(
            search.evaluation.fit_result.model, development_set, search.evaluation.backtest, ranked_columns
        )
        score = RecordedScore(summary.plan.metric or "rmse", summary.valid_score, "validation")
        record = msgspec.structs.replace(
            record, plan=summary.plan, search_result=summary, report_data=report_data, score=score
        )
        del search  # Its features take as much memory as the final fit's.

    report_progress("Fitting the final model", 0.1)
    training_data = TrainingData(development_set, record.plan, get_related_tables(development_set))
    fit_result = fit_model(training_data, executor, proxy_evaluator, deadline.allocate_fraction(0.9))
    model = msgspec.structs.replace(fit_result.model, recorded_score=record.score, test_row_count=split.sets[-1].rows)
    record = msgspec.structs.replace(record, findings=(*record.findings, *fit_result.findings)).update_from_model(model)
    datasets = HoldoutDatasets.from_split(split)
    if run_directory:
        report_progress("Writing the report", 0.2)
        directory.check_destination(run_directory, [])
        record = record.merge_inputs(recorded_inputs + inherited.recorded_inputs)
        with (
            directory.lock_directory(run_directory),
            directory.open_staging_directory(run_directory) as staging_directory,
        ):
            record = datasets.write_rows(staging_directory, record)
            write_run(staging_directory, record, model)
    return Run(wrap_model(model), record, run_directory, datasets)


def _describe_source(source: Any) -> str:
    """Return the name of `source` for the report: up to three file names, "a database" or "a frame"."""
    if not is_path_source(source):
        return "a frame"
    return ", ".join(path.name for path in list_source_paths(source)[:3]) or "a database"


@dataclass(frozen=True)
class _InheritedState:
    """What a new run takes from the `plan` argument of `train`.

    Attributes:
        plan: The plan to fit, or None to search for one.
        score: The score that was saved with the plan.
        schema: The column formats of the run that saved the plan.
        related_tables: That run's related tables, if the plan joins any.
        recorded_inputs: That run's sources, if the plan joins related tables, since their rows came from them.
    """

    plan: Plan | None
    score: RecordedScore | None = None
    schema: Schema | None = None
    related_tables: RelatedTables = field(default_factory=RelatedTables)
    recorded_inputs: tuple[RecordedInput, ...] = ()


def _load_inherited_state(plan_argument: Plan | StrPath | None) -> _InheritedState:
    if plan_argument is None or isinstance(plan_argument, Plan):
        return _InheritedState(plan_argument)
    plan, score = read_saved_plan(plan_argument)
    previous_directory = find_plan_run(plan_argument)
    if not previous_directory:
        return _InheritedState(plan, score)
    previous_record = read_record(previous_directory)
    if not plan.tables:
        return _InheritedState(plan, score, previous_record.schema)
    related_tables = load(previous_directory).related_tables
    return _InheritedState(plan, score, previous_record.schema, related_tables, previous_record.inputs)


def _record_fixed_plan(record: RunRecord, split: Split, inherited: _InheritedState, executor: Executor) -> RunRecord:
    """Resolve and check a plan that needs no search, and return `record` with it.

    The saved score is kept only if no option changed the plan, and each input still has the same logical type.
    """
    assert inherited.plan is not None
    dataset = split.development_set
    training_data = prepare_training_data(dataset, split.fold.plan, executor)
    plan = training_data.plan
    # Another seed, or a dropped column that the table no longer has, does not invalidate the score.
    dropped_columns = tuple(name for name in inherited.plan.drop if name in plan.drop)
    saved_plan = replace(inherited.plan, seed=plan.seed, drop=dropped_columns)
    # A plan with an unregistered metric cannot be resolved, so an option must have replaced that metric.
    is_same_plan = not is_unregistered_metric(saved_plan.metric) and plan == resolve_plan(saved_plan, dataset)
    has_changed_types = inherited.schema and _has_changed_input_types(inherited.plan, inherited.schema, record.schema)
    score = None
    if inherited.score and is_same_plan and not has_changed_types:
        score = replace(inherited.score, earlier_run=True)

    [row_count] = dataset.partitions.count_rows([dataset], plan, executor)
    test_summary = split.sets[-1]
    training_summary = SetSummary.from_dataset("training", dataset, row_count, row_count + test_summary.rows)
    return msgspec.structs.replace(
        record,
        plan=plan,
        set_summaries=(training_summary, test_summary),
        findings=(*record.findings, *training_data.leakage_findings),
        score=score,
    )


def _has_changed_input_types(plan: Plan, previous_schema: Schema, current_schema: Schema) -> bool:
    previous_formats = previous_schema.drop_joined_columns().formats
    current_formats = current_schema.formats
    names = set(plan.inputs) & previous_formats.keys() & current_formats.keys()
    return any(previous_formats[name].logical_type != current_formats[name].logical_type for name in names)


@public_api
def test(run: StrPath, *, again: bool = False, threads: int | None = None, cluster: Any = None) -> Result:
    """Score a run directory's model once on its test set, then replace it with the plan refitted on every row.

    Args:
        run: The run directory that `train` wrote.
        again: Allow a test set that was already used to evaluate another plan. Each evaluation is counted.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    with show_progress("Testing") as report_progress:
        return run_test_evaluation(Path(run).expanduser(), again, Executor(threads, cluster), report_progress).result


class TestedRun(NamedTuple):
    """The result of a test evaluation, and the run's record with that result in it."""

    result: Result
    record: RunRecord


def run_test_evaluation(
    run_directory: Path,
    again: bool,
    executor: Executor,
    report_progress: ProgressCallback,
    expected_record: RunRecord | None = None,
) -> TestedRun:
    """Implement `test`, and rewrite `run_directory` atomically. A run that was already tested is left unchanged.

    Args:
        run_directory: The directory that `train` wrote.
        again: As for `test`.
        executor: Runs the refit.
        report_progress: Receives each stage's description and its fraction of the work.
        expected_record: As for `read_verified_record`.
    """
    directory.require_run_directory(run_directory)
    with directory.lock_directory(run_directory):
        record = read_verified_record(run_directory, expected_record)
        if record.test_score:
            return TestedRun(Result(load(run_directory), record.test_score), record)
        model = load_verified_model(run_directory, record)
        datasets = HoldoutDatasets.from_run_directory(run_directory, record)
        tested_run = _evaluate_and_refit(model, record, datasets, again, executor, report_progress)
        report_progress("Updating the report", 0.5)
        with directory.open_staging_directory(run_directory) as staging_directory:
            write_run(staging_directory, tested_run.record, tested_run.result.model)
    return tested_run


def read_verified_record(run_directory: Path, expected_record: RunRecord | None) -> RunRecord:
    """Read the record in `run_directory`.

    Raises:
        LatewoodError: If its rows or plan differ from those of `expected_record`, the record of a `Run` in memory.
    """
    record = read_record(run_directory)
    if expected_record and (record.rows_digest, record.plan) != (expected_record.rows_digest, expected_record.plan):
        raise LatewoodError(
            f'"{run_directory}" now holds another run.', "Train this one again, with its own run directory or none."
        )
    return record


def _evaluate_and_refit(
    model: FittedModel,
    record: RunRecord,
    datasets: HoldoutDatasets,
    again: bool,
    executor: Executor,
    report_progress: ProgressCallback,
) -> TestedRun:
    ranked_columns = list(record.importance.error_increases) if record.importance else []
    evaluation = datasets.evaluate_and_refit(model, ranked_columns, again, executor, report_progress)
    result = Result(wrap_model(evaluation.refitted_model), evaluation.test_score)
    record = msgspec.structs.replace(
        record, score=result.model.recorded_score, test_score=result.tested, test_errors=evaluation.error_analysis
    )
    return TestedRun(result, record.update_from_model(result.model))
