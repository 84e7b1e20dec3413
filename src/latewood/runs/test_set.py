"""Access to the held-out test set: scoring a model on it, refitting with it, and storing it in a run directory.

No other module reads the test set from a `Split`, so that every evaluation on it is counted in the evaluation log.
The development set is the training and validation rows. A plan is a model's configuration.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan, RecordedScore
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.fork_safety import require_polars
from latewood.core.metrics.bootstrap import compute_confidence_interval
from latewood.core.metrics.scores import compute_all_scores
from latewood.core.output_checks import PENDING_ROWS, ROWS_FILENAME
from latewood.data.dataset import Dataset, concat_datasets
from latewood.data.read_counts import ReadCounts
from latewood.data.sharding.store import SORT_KEY_COLUMN, ShardStore
from latewood.data.sharding.view import ShardedPartitions
from latewood.display.progress import ProgressCallback
from latewood.explain.error_analysis import ErrorAnalysis, compute_error_analysis
from latewood.io.write import write_parquet
from latewood.model.persistence.archive import make_corrupt_file_error
from latewood.model.state import FittedModel
from latewood.model_selection.baselines import check_against_baselines, select_baseline_group_columns
from latewood.model_selection.holdout import Split
from latewood.relational.joined_dataset import attach_related_tables, get_source_partitions
from latewood.relational.table import RelatedTables
from latewood.runs.evaluation_log import RepeatedEvaluationError, register_test_evaluation
from latewood.runs.load_model import load_saved_model
from latewood.runs.record import RunRecord, TestScore, compute_quantile_scores
from latewood.training.fit import fit_model
from latewood.training.holdout_scoring import evaluate_with_baselines, predict_holdout
from latewood.training.prepare import prepare_training_data

# Extra columns of rows.parquet: each row's set (0 development, 1 test, 2 unassigned) and label arrival time.
_SET_INDEX_COLUMN = "latewood: set"
_LABEL_ARRIVAL_COLUMN = "latewood: known at"


class HoldoutEvaluation(NamedTuple):
    """The result of a test evaluation.

    Attributes:
        refitted_model: The tested plan, refitted on all rows including the test set.
        test_score: The scores of the model that was fitted without the test set.
        error_analysis: The breakdown of that model's errors on the test set.
    """

    refitted_model: FittedModel
    test_score: TestScore
    error_analysis: ErrorAnalysis


@dataclass(frozen=True)
class HoldoutDatasets:
    """All rows of a run, of which only the development set is freely accessible.

    Attributes:
        development_set: The training and validation rows.
        _test_set: The held-out rows. It is empty if the run has no test set.
        _unassigned_rows: Rows in neither set: those in a gap, or after a test set that ends early.
    """

    development_set: Dataset
    _test_set: Dataset
    _unassigned_rows: Dataset

    @classmethod
    def from_split(cls, split: Split) -> "HoldoutDatasets":
        """Return the datasets of `split`."""
        return cls(split.development_set, split._test_set, split._unassigned_rows)

    @classmethod
    def from_development_set(cls, dataset: Dataset) -> "HoldoutDatasets":
        """Return datasets with all of `dataset` as the development set, and an empty test set."""
        return cls(dataset, dataset[:0], dataset[:0])

    @classmethod
    def from_run_directory(cls, run_directory: Path, record: RunRecord) -> "HoldoutDatasets":
        """Read the datasets that `write_rows` stored in `run_directory`.

        Raises:
            LatewoodError: If a file is unreadable, or does not match its digest in `record`.
        """
        require_polars()
        frame = _read_verified_frame(run_directory / ROWS_FILENAME, record.rows_digest)
        is_temporal = bool(record.plan.time or record.plan.time_order)
        label_arrival_times = frame[_LABEL_ARRIVAL_COLUMN].to_numpy() if record.plan.known_at else None
        data_frame = frame.drop(SORT_KEY_COLUMN, _SET_INDEX_COLUMN, _LABEL_ARRIVAL_COLUMN, strict=False)
        times = frame[SORT_KEY_COLUMN].to_numpy()
        dataset = Dataset(data_frame, times, is_temporal, record.schema, label_arrival_times)
        if record.pending_digest:
            pending_frame = _read_verified_frame(run_directory / PENDING_ROWS, record.pending_digest)
            immature_rows = Dataset(
                pending_frame.drop(SORT_KEY_COLUMN),
                pending_frame[SORT_KEY_COLUMN].to_numpy(),
                is_temporal,
                record.schema.drop_joined_columns(),
            )
            dataset = replace(dataset, immature_rows=immature_rows)
        if record.shards:
            # Shards store no columns of related tables. Those are joined as each shard is read.
            related_tables = load_saved_model(run_directory).related_tables if record.plan.tables else RelatedTables()
            partitions = ShardedPartitions(ShardStore.from_record(run_directory, record.shards))
            dataset = attach_related_tables(replace(dataset, partitions=partitions), related_tables)
        test_start, test_end = np.searchsorted(frame[_SET_INDEX_COLUMN].to_numpy(), [1, 2]).tolist()
        return cls(dataset[:test_start], dataset[test_start:test_end], dataset[test_end:])

    def write_rows(self, staging_directory: Path, record: RunRecord) -> RunRecord:
        """Write all rows to `staging_directory`, and make a large table's shards persistent.

        Returns:
            A copy of `record` with the digests of the written files and the description of the shards.
        """
        frames = []
        for set_index, dataset in enumerate((self.development_set, self._test_set, self._unassigned_rows)):
            columns = [pl.Series(SORT_KEY_COLUMN, dataset.times), pl.lit(set_index, pl.Int8).alias(_SET_INDEX_COLUMN)]
            if dataset.label_arrival_times is not None:
                columns.append(pl.Series(_LABEL_ARRIVAL_COLUMN, dataset.label_arrival_times))
            frames.append(dataset.frame.lazy().with_columns(columns))
        rows_path = staging_directory / ROWS_FILENAME
        write_parquet(frames, rows_path)
        partitions = get_source_partitions(self.development_set)
        shards = partitions.store.make_persistent() if isinstance(partitions, ShardedPartitions) else None
        record = msgspec.structs.replace(record, rows_digest=_compute_file_digest(rows_path), shards=shards)

        immature_rows = self.development_set.immature_rows
        if not immature_rows:
            return msgspec.structs.replace(record, pending_digest=None)
        # The model also stores the rows whose labels are not final yet, but only the columns that it reads.
        pending_path = staging_directory / PENDING_ROWS
        pending_frame = immature_rows.frame.lazy().with_columns(pl.Series(SORT_KEY_COLUMN, immature_rows.times))
        write_parquet([pending_frame], pending_path)
        return msgspec.structs.replace(record, pending_digest=_compute_file_digest(pending_path))

    def get_available_rows(self, record: RunRecord) -> Dataset:
        """Return all rows if `record` has a test score, and otherwise the development set."""
        return self._concat_all_rows() if record.test_score else self.development_set

    def get_test_set(self) -> Dataset:
        """Return the test set. A caller that scores it must call `register_test_evaluation`."""
        return self._test_set

    def _concat_all_rows(self) -> Dataset:
        return concat_datasets([self.development_set, self._test_set, self._unassigned_rows])

    def check_test_evaluation(self, plan: Plan, allow_repeat: bool) -> None:
        """Check that `plan` may be evaluated on the test set, without logging an evaluation.

        Raises:
            LatewoodError: If the test set is empty.
            RepeatedEvaluationError: If a different evaluation scored the test set and `allow_repeat` is false.
        """
        if not len(self._test_set):
            raise LatewoodError(
                "no rows were held out, so there is nothing to test on.",
                f"Train with a test set, such as {format_argument('test', 0.15)}.",
            )
        register_test_evaluation(self._test_set, self.development_set, plan, allow_repeat, should_persist=False)

    def requires_again(self, plan: Plan) -> bool:
        """Return whether testing `plan` needs the `again` option, because the test set was scored before."""
        try:
            self.check_test_evaluation(plan, allow_repeat=False)
        except RepeatedEvaluationError:
            return True
        return False

    def evaluate_and_refit(
        self,
        model: FittedModel,
        ranked_columns: list[str],
        allow_repeat: bool,
        executor: Executor,
        report_progress: ProgressCallback,
    ) -> HoldoutEvaluation:
        """Score `model` on the test set, log the evaluation, and refit the model's plan on all rows.

        Args:
            model: A model that was fitted on the development set only.
            ranked_columns: Input columns by decreasing feature importance, for the error analysis.
            allow_repeat: Whether to accept a test set that a different evaluation has scored.
            executor: Runs the prediction and the refit.
            report_progress: Called at the start of each of the two stages.

        Raises:
            LatewoodError: If `check_test_evaluation` fails, or the rows cannot be prepared for the refit.
        """
        self.check_test_evaluation(model.plan, allow_repeat)
        # Preparing the refit first means that any error it raises costs no test evaluation.
        dataset = self._concat_all_rows()
        immature_rows = model.fitted_rows.get_immature_rows(dataset) if model.fitted_rows else None
        refit_data = prepare_training_data(
            replace(dataset, immature_rows=immature_rows),
            model.plan,
            executor,
            related_tables=model.related_tables,
            is_refit=True,
        )

        report_progress("Scoring the test set", 0.1)
        # The test set already has its joined columns, each as of its row's time.
        scored_model = msgspec.structs.replace(model, related_tables=RelatedTables())
        test_score, error_analysis = self._score_test_set(scored_model, ranked_columns, allow_repeat, executor)

        report_progress("Refitting on every row", 0.2)
        refit = fit_model(refit_data, executor)
        refit_warnings = [finding for finding in refit.findings if finding.severity == "warning"]
        test_score = replace(test_score, findings=(*refit_data.label_findings, *test_score.findings, *refit_warnings))
        recorded_score = RecordedScore(refit_data.plan.metric or "rmse", test_score.score, "test", test_score.looks)
        refitted_model = msgspec.structs.replace(refit.model, recorded_score=recorded_score)
        return HoldoutEvaluation(refitted_model, test_score, error_analysis)

    def _score_test_set(
        self, model: FittedModel, ranked_columns: list[str], allow_repeat: bool, executor: Executor
    ) -> tuple[TestScore, ErrorAnalysis]:
        """Score `model` and the baselines on the test set, as a backtest of one fold, and log the evaluation."""
        test_set = self._test_set
        metric = str(model.plan.metric)
        group_columns = select_baseline_group_columns(self.development_set, model.target, model.plan, executor)
        backtest, baselines = evaluate_with_baselines(model, self.development_set, test_set, group_columns, executor)
        [fold] = backtest.folds
        # A large table's errors are analyzed on its in-memory sample, which has the input columns.
        analyzed_fold = predict_holdout(model, test_set, executor.thread_count) if test_set.is_sample else fold
        findings = (
            *_check_unparsed_values(model, test_set),
            *check_against_baselines(backtest, baselines, "test"),
            *_check_unseen_classes(model, test_set, analyzed_fold.y_true),
        )
        error_analysis = compute_error_analysis(model, [analyzed_fold], ranked_columns)
        test_score = TestScore(
            metric=metric,
            score=backtest.score,
            interval=compute_confidence_interval(metric, fold.y_true, fold.y_pred, fold.dataset.times, fold.scoring),
            rows=len(fold.dataset),
            scores=compute_all_scores(fold.y_true, fold.y_pred, model.target.positive_index, fold.scoring),
            baselines={name: baseline.score for name, baseline in baselines.items()},
            coverage=backtest.coverage,
            findings=findings,
            quantiles=compute_quantile_scores([fold]),
            looks=register_test_evaluation(
                test_set, self.development_set, model.plan, allow_repeat, should_persist=True
            ),
        )
        return test_score, error_analysis


def _check_unparsed_values(model: FittedModel, test_set: Dataset) -> list[Finding]:
    counts = ReadCounts()
    model.encoder.count_unparsed_and_unseen(test_set.frame, counts)
    counts.unseen_category_counts.clear()  # Unseen categories are part of what the test score measures.
    return counts.to_findings()


def _check_unseen_classes(model: FittedModel, test_set: Dataset, y_true: np.ndarray) -> list[Finding]:
    unseen_mask = model.target.compute_unknown_mask(y_true)
    if not unseen_mask.any():
        return []
    unseen_labels = test_set.frame[model.plan.target].filter(unseen_mask).unique().sort()
    message = (
        f"The test set has {format_quoted_names(unseen_labels)}, which the tested model never saw. "
        "The refit has learned it."
    )
    return [Finding("missing-class", "warning", message, (model.plan.target,))]


def _read_verified_frame(path: Path, expected_digest: str | None) -> pl.DataFrame:
    """Read the Parquet file at `path`, after checking its SHA-256 digest unless `expected_digest` is None."""
    try:
        if expected_digest and _compute_file_digest(path) != expected_digest:
            raise make_corrupt_file_error(path, "it has changed since it was saved")
        with path.open("rb") as file:
            return pl.read_parquet(file)
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise make_corrupt_file_error(path, error) from None


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
