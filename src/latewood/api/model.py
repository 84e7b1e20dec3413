"""`Model`, the public class of a fitted model, and `load`.

`Model` adds methods to `FittedModel` and no state. Each method checks its arguments and calls the layers below.
"""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import msgspec
import polars as pl

from latewood.core.decorators import check_type, public_api
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.fork_safety import can_use_polars, require_polars
from latewood.core.frames import is_from_pandas
from latewood.core.output_checks import check_replaceable
from latewood.core.signatures import expand_options
from latewood.data.options import ReadOverrides, build_read_options
from latewood.data.read_counts import ReadCounts
from latewood.data.sizes import SizeSpec
from latewood.display.progress import ignore_progress, show_progress
from latewood.display.tables import Displayable, TextTable
from latewood.explain.partial_dependence import compute_ice_curve, compute_partial_dependence
from latewood.explain.predictions import explain_inputs, get_explainer, resolve_class_index
from latewood.explain.results import Explanations, PartialDependence, TreeSummary
from latewood.explain.tree_summary import summarize_first_tree
from latewood.features.pipeline import ModelInputs
from latewood.io.column_names import resolve_column_name
from latewood.io.dataframe import build_series, copy_buffers, is_single_record, normalize_dtype
from latewood.io.options import ReadOptions
from latewood.model.id_columns import prepend_ids, select_pandas_ids
from latewood.model.persistence.archive import save_archive
from latewood.model.predict import PredictionRequest, predict_frame, try_predict_records
from latewood.model.state import FittedModel, add_related_rows
from latewood.runs.load_model import load_saved_model
from latewood.targets.base import ClassLabel

if TYPE_CHECKING:
    from latewood.export.onnx.convert import ExportResult


class Model(Displayable, FittedModel, frozen=True):
    """A fitted model, which predicts and explains raw rows.

    Get one from `latewood.load`, `latewood.fit` or the `model` attribute of a run. It is immutable: `update` and
    `with_side_rows` return a new model.
    """

    @expand_options
    def predict(
        self,
        rows: Any,
        *,
        id: str | Sequence[str] = (),
        interval: float | Sequence[float] | None = None,
        threshold: float | None = None,
        tables: Any = None,
        join: Any = (),
        threads: int | None = None,
        cluster: Any = None,
        **read_overrides: Unpack[ReadOverrides],
    ) -> Any:
        """Predict each row, in input order.

        Args:
            rows: A path, a list of paths, a frame, one dict or a list of dicts.
            id: Input columns to copy to the output.
            interval: The coverage of a prediction interval to add, such as 0.9, or a list of coverages.
            threshold: The probability from which the positive class is predicted. By default, the plan's.
            tables: Newer rows of related tables, by name.
            join: Newer rows of related tables, as a list.
            threads: Number of threads. By default, all cores.
            cluster: A Dask client or scheduler address.

        Returns:
            A dict for one dict, a pandas frame for a pandas frame, and otherwise a Polars frame. It has `prediction`,
            then any class probabilities, interval bounds and quantiles.
        """
        # `public_api` and these checks are too slow for one record, so a call with default options skips them.
        if threshold is not None or not isinstance(id, tuple):
            check_type("id", id, str | Sequence[str] | None)
            check_type("threshold", threshold, float | None)
        request = PredictionRequest(_to_name_list(id), interval, threshold)
        has_no_related_rows = tables is None and isinstance(join, tuple) and not join
        model = self if has_no_related_rows else add_related_rows(self, tables, join)
        read_counts = ReadCounts()
        is_one_record = is_single_record(rows)
        # Polars can deadlock in a forked process, so there a list of dicts also takes the path without frames.
        is_forked_record_list = isinstance(rows, list) and not can_use_polars() and all(map(is_single_record, rows))
        if (is_one_record or is_forked_record_list) and not read_overrides:
            predictions = try_predict_records(model, [rows] if is_one_record else rows, request, read_counts)
            if predictions:
                _warn_about_read_counts(read_counts)
                return predictions[0] if is_one_record else pl.DataFrame(predictions)

        read_options = build_read_options(read_overrides)
        frame = predict_frame(model, rows, request, read_options, Executor(threads, cluster), read_counts)
        _warn_about_read_counts(read_counts)
        if is_from_pandas(rows):
            ids = select_pandas_ids(rows, request.id_columns)
            id_count = ids.shape[1]
            return prepend_ids(ids, frame.columns[:id_count], pl.DataFrame(frame.get_columns()[id_count:]))
        return frame.row(0, named=True) if is_one_record else frame

    @public_api
    def forecast(
        self,
        horizon: SizeSpec | None = None,
        *,
        future: Any = None,
        interval: Any = None,
        out: str | os.PathLike[str] | None = None,
        tables: Any = None,
        join: Any = (),
        threads: int | None = None,
        **read_overrides: Unpack[ReadOverrides],
    ) -> pl.DataFrame:
        """Predict every active series for each period after the last training row.

        Args:
            horizon: How far ahead to predict: a duration such as "8w", or a number of periods. By default, the plan's.
            future: A file or frame of the inputs that are known in advance, such as prices.
            interval: The coverage of a prediction interval to add, such as 0.9, or a list of coverages.
            out: A .png, .svg or .html file in which to plot the largest series.
            tables: Newer rows of related tables, by name.
            join: Newer rows of related tables, as a list.
            threads: Number of threads. By default, all cores.

        Returns:
            One row for each series and period: the entity columns, the time columns and the outputs of `predict`.
        """
        # Imported here because `predict` does not need it.
        from latewood.model.forecast.future_rows import build_future_rows

        model = add_related_rows(self, tables, join)
        future_rows = build_future_rows(model, horizon, future, build_read_options(read_overrides))
        _warn_about_findings(future_rows.findings)
        if model.test_row_count:
            warnings.warn(
                f"This forecast starts where the training rows end. The newest {model.test_row_count:,} rows are "
                "in the test set, and this model has not learned from them. To refit on every row, call run.test().",
                stacklevel=3,
            )
        if out is not None:
            future_rows.plot_largest_series(interval).save_if_requested(out)
        return future_rows.predict_frame(PredictionRequest(interval=interval), Executor(threads).thread_count)

    @public_api
    def explain(
        self,
        rows: Any,
        *,
        id: str | Sequence[str] | None = (),
        shap: bool = False,
        of_class: ClassLabel | None = None,
        threads: int | None = None,
        **read_overrides: Unpack[ReadOverrides],
    ) -> Explanations:
        """Compute each input column's contribution to each row's prediction.

        Args:
            rows: A path, a list of paths, a frame, one dict or a list of dicts.
            id: Input columns to copy to the result's `to_frame()`, which also keeps a pandas frame's index.
            shap: Compute exact Shapley values, which is slower than the default of decision path contributions.
            of_class: The class whose probability is explained. By default the positive class of a binary target, and
                each row's predicted class otherwise.
            threads: Number of threads. By default, all cores.

        Returns:
            A sequence with one `Explanation` for each row.
        """
        thread_count = Executor(threads).thread_count
        id_columns = _to_name_list(id)
        encoded = None
        if is_single_record(rows) and not (read_overrides or self.related_tables or id_columns):
            encoded = _try_encode_record(self, rows)
        if encoded is None:
            encoded = _read_and_encode_rows(self, rows, build_read_options(read_overrides), id_columns, thread_count)
        with show_progress("Computing SHAP values") if shap else nullcontext(ignore_progress) as report_progress:
            explanations = explain_inputs(
                self,
                encoded.raw_frame,
                encoded.inputs,
                uses_shap=shap,
                class_label=of_class,
                thread_count=thread_count,
                report_progress=report_progress,
            )
        return explanations.with_ids(encoded.ids)

    @public_api
    def partial_dependence(
        self,
        rows: Any,
        column: str,
        *,
        row: int | None = None,
        of_class: ClassLabel | None = None,
        **read_overrides: Unpack[ReadOverrides],
    ) -> PartialDependence:
        """Compute how the predictions for a sample of `rows` change as one column varies.

        Args:
            rows: A path, a list of paths or a frame.
            column: The input column to vary.
            row: The index of one row, from 0, to get its individual conditional expectation (ICE) curve instead.
            of_class: The class whose probability is shown. By default, the positive class.
        """
        read_options = build_read_options(read_overrides)
        class_index = resolve_class_index(self, of_class)
        explainer = get_explainer(self)
        if row is not None:
            return compute_ice_curve(
                explainer, self.profile, rows, read_options, row_index=row, column=column, class_index=class_index
            )
        first_batch = next(self.encoder.reader.iter_batches(rows, read_options, ReadCounts(), id_columns=()))
        parsed_frame = first_batch.parse_columns()
        column = resolve_column_name(column, self.columns)
        is_categorical = column in self.profile.numeric_categories
        return compute_partial_dependence(explainer, parsed_frame, column, class_index, is_categorical)

    @public_api
    def small_tree(self, depth: int = 3) -> TreeSummary:
        """Return the top levels of the model's first tree.

        Args:
            depth: Number of levels of splits.
        """
        return summarize_first_tree(get_explainer(self), depth)

    @public_api
    def update(
        self,
        rows: Any,
        *,
        id: str | Sequence[str] = (),
        mode: str | None = None,
        keep: str | Sequence[str] = (),
        tables: Any = None,
        join: Any = (),
        threads: int | None = None,
        **read_overrides: Unpack[ReadOverrides],
    ) -> "Model":
        """Return a new model that is incrementally updated with labeled rows. The trees stay the same.

        Args:
            rows: A path, a list of paths or a frame, with the input columns and the target.
            id: The columns that identify a row. By default, the key that training declared or inferred.
            mode: For rows with no key that overlap the stored ones: "append" adds them all, and "replace" replaces
                the stored rows of their time span.
            keep: The target, to override a check on the labels.
            tables: Newer rows of related tables, by name.
            join: Newer rows of related tables, as a list.
            threads: Number of threads. By default, all cores.
        """
        # Slow to import, and `predict` does not need it.
        from latewood.training.incremental.driver import update_model
        from latewood.training.incremental.update import UpdateRequest

        request = UpdateRequest(rows, build_read_options(read_overrides), id, mode, keep, tables, join)
        model_update = update_model(self, request, Executor(threads))
        _warn_about_findings(model_update.findings)
        return wrap_model(model_update.model)

    def with_side_rows(self, tables: Any = None, *, join: Any = ()) -> "Model":
        """Return a copy with newer rows in its related tables. They replace any rows with the same key and time.

        Args:
            tables: Newer rows of related tables, by name.
            join: Newer rows of related tables, as a list.
        """
        return add_related_rows(self, tables, join)

    @public_api
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `latewood.load` reads.

        Args:
            path: The file to write, usually with the suffix .lw.
        """
        output_path = Path(path).expanduser()
        check_replaceable(output_path, (".lw",))
        save_archive(self, output_path)

    def export(self, path: str | os.PathLike[str]) -> "ExportResult":
        """Write one ONNX graph that takes the raw columns, after verifying that it agrees with `predict`.

        Args:
            path: The file to write, usually with the suffix .onnx.
        """
        from latewood.export.onnx.convert import export_onnx_model  # Needs the optional `export` extra.

        output_path = Path(path).expanduser()
        check_replaceable(output_path, (".onnx",))
        return export_onnx_model(self, output_path)

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print(model)` shows: a summary and the ensemble's members."""
        update_note = ""
        if self.update_buffer:
            update_note = f", and updated with {len(self.update_buffer.buffered_rows):,} more"
        summary_lines = [
            f"Fitted on {self.profile.row_count:,} rows{update_note}.",
            self.recorded_score,
            f"Required columns: {', '.join(self.columns)}.",
        ]
        member_rows = [
            (member.name, f"{member.weight:.0%}", member.predictor.describe_size()) for member in self.members
        ]
        return [
            TextTable.from_lines(summary_lines, f"Model of {self.target.name}"),
            TextTable("Members", ("member", "weight", "size"), member_rows),
        ]


@public_api
def load(path: str | os.PathLike[str]) -> Model:
    """Load a saved model. No code from the file is run.

    Args:
        path: A .lw file or a run directory.
    """
    return wrap_model(load_saved_model(path))


def wrap_model(fitted_model: FittedModel) -> Model:
    """Return `fitted_model` as a `Model` that shares its fields and the properties that it has already cached."""
    if isinstance(fitted_model, Model):
        return fitted_model
    model = Model(*msgspec.structs.astuple(fitted_model))
    vars(model).update(vars(fitted_model))
    return model


class _EncodedRows(NamedTuple):
    """Rows to explain: as the user passed them, as model inputs, and their id columns (a frame, or None)."""

    raw_frame: pl.DataFrame
    inputs: ModelInputs
    ids: Any = None


def _try_encode_record(model: FittedModel, record: Any) -> _EncodedRows | None:
    """Encode one dict without the frame reader, or return None if it needs that reader."""
    inputs = model.encoder.try_encode_records([record], ReadCounts())
    if not inputs:
        return None
    require_polars()
    raw_columns = [normalize_dtype(build_series(name, [record[name]])) for name in model.columns]
    return _EncodedRows(pl.DataFrame(raw_columns), inputs)


def _read_and_encode_rows(
    model: FittedModel, source: Any, read_options: ReadOptions, id_columns: list[str], thread_count: int
) -> _EncodedRows:
    batches = list(model.encoder.reader.iter_batches(source, read_options, ReadCounts(), id_columns=id_columns))
    ids = None
    if is_from_pandas(source):
        ids = select_pandas_ids(source, id_columns)
    elif id_columns:
        ids = pl.concat([batch.select_id_columns(id_columns) for batch in batches], how="vertical_relaxed")
    raw_frame = copy_buffers(pl.concat([batch.raw_frame for batch in batches], how="diagonal_relaxed"))
    parsed_frame = pl.concat([batch.parse_columns() for batch in batches], how="diagonal_relaxed")
    return _EncodedRows(raw_frame, model.encoder.encode_frame(parsed_frame, thread_count), ids)


def _to_name_list(names: str | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def _warn_about_read_counts(read_counts: ReadCounts) -> None:
    """Warn the caller of `predict` about unparseable and unseen values."""
    if any(vars(read_counts).values()):  # Faster than building an empty list of findings.
        for finding in read_counts.to_findings():
            warnings.warn(finding.message, stacklevel=3)


def _warn_about_findings(findings: Sequence[Finding]) -> None:
    """Warn the caller of a `public_api` method about every finding, whatever its severity."""
    for finding in findings:
        warnings.warn(finding.message, stacklevel=4)
