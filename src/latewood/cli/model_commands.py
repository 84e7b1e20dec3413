"""The commands that use a fitted model: `predict`, `explain`, `monitor`, `update` and `serve`.

A *run directory* is the output of `train`: a model, its plan (the model configuration), its rows and a report.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from latewood.cli import options as shared
from latewood.cli.options import make_flag, make_option
from latewood.cli.output import print_findings, print_result, print_test_set_notice, print_to_stderr
from latewood.core.errors import LatewoodError

if TYPE_CHECKING:
    from latewood.explain.results import Explanations
    from latewood.relational.row_reader import RawBatch


@shared.add_read_options()
def predict(
    run: shared.RunArgument,
    files: shared.FilesArgument,
    out: Annotated[
        str | None, make_option("A .csv or .parquet file, or a database. Default: standard output.", "FILE")
    ] = None,
    out_table: Annotated[
        str | None, make_option("The table to write, in the database that --out names.", "NAME")
    ] = None,
    replace: Annotated[bool, make_flag("--replace", "Replace that table if it exists.")] = False,
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    ids: shared.IdsOption = None,
    interval: shared.IntervalOption = None,
    threshold: Annotated[
        float | None, make_option("Predict the positive class at or above this probability.", "P")
    ] = None,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    **read_overrides: Any,
) -> None:
    """Predict each row of a file, in input order."""
    from latewood.api.model import load
    from latewood.core.executor import Executor
    from latewood.data.read_counts import ReadCounts
    from latewood.display.progress import iter_with_progress
    from latewood.io.options import ReadOptions
    from latewood.model.predict import PredictionRequest, predict_batches

    writer = shared.build_table_writer(
        out, out_table, replace, run, files, tables=tables, join=join, read_overrides=read_overrides
    )
    model = load(run).with_side_rows(tables, join=join or ())
    read_counts = ReadCounts()
    request = PredictionRequest(ids or (), interval, threshold)
    batches = predict_batches(
        model, files, request, ReadOptions(**read_overrides), Executor(threads, cluster), read_counts
    )
    row_count = writer.write_frames(iter_with_progress(batches))
    print_findings(read_counts.to_findings())
    if out:
        print_to_stderr(f"Wrote {row_count:,} predictions to {writer.output_name}.")
    print_test_set_notice(model.test_row_count, run, is_temporal=bool(model.plan.time or model.plan.time_order))


@shared.add_read_options()
def explain(
    run: shared.RunArgument,
    files: shared.FilesArgument,
    row: Annotated[int | None, make_option("The row to explain, from 0. Default: every row, as a table.", "N")] = None,
    out: Annotated[
        Path | None, make_option("A .png, .svg or .html chart; for every row, a .csv or .parquet file.", "FILE")
    ] = None,
    shap: Annotated[
        bool, make_flag("--shap", "Exact SHAP values instead of decision path contributions. Slower.")
    ] = False,
    of_class: Annotated[
        str | None, Option("--class", help="The class whose probability is explained.", metavar="CLASS")
    ] = None,
    dependence: Annotated[
        str | None, make_option("Show this column's partial dependence, or its ICE curve for --row.", "COL")
    ] = None,
    tree: Annotated[bool, make_flag("--tree", "Show the top levels of one tree.")] = False,
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    ids: shared.IdsOption = None,
    threads: shared.ThreadsOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Show each column's contribution to one or all predictions."""
    from latewood.api.model import load
    from latewood.core.executor import Executor
    from latewood.data.read_counts import ReadCounts
    from latewood.display.progress import iter_with_progress, show_progress
    from latewood.explain.predictions import explain_inputs
    from latewood.io.options import ReadOptions
    from latewood.io.write import write_table

    explains_all_rows = row is None and not dependence and not tree
    if explains_all_rows and (json or (out and out.suffix.casefold() in shared.CHART_SUFFIXES)):
        raise LatewoodError("a chart or --json explains one row.", "Pass --row N, counting from 0.")
    suffixes = shared.TABLE_SUFFIXES if explains_all_rows else shared.CHART_SUFFIXES
    shared.check_command_output(out, run, files, suffixes, tables=tables, join=join, read_overrides=read_overrides)
    model = load(run).with_side_rows(tables, join=join or ())
    read_options = ReadOptions(**read_overrides)
    read_counts = ReadCounts()
    thread_count = Executor(threads).thread_count

    def explain_batch(batch: "RawBatch", **kwargs: Any) -> "Explanations":
        parsed_frame = model.encoder.parse_batch(batch, read_counts, thread_count)
        inputs = model.encoder.encode_frame(parsed_frame, thread_count)
        return explain_inputs(
            model, batch.raw_frame, inputs, uses_shap=shap, class_label=of_class, thread_count=thread_count, **kwargs
        )

    if explains_all_rows:
        id_columns = ids or ()
        batches = model.encoder.reader.iter_batches(files, read_options, read_counts, id_columns=id_columns)
        with show_progress("Explaining") as report_progress:
            frames = (
                explain_batch(batch, report_progress=report_progress)
                .with_ids(batch.select_id_columns(id_columns))
                .to_frame()
                for batch in batches
            )
            row_count = write_table(iter_with_progress(frames), out)
        print_findings(read_counts.to_findings())
        if out:
            print_to_stderr(f"Wrote the contributions of {row_count:,} rows to {out}.")
        return
    if dependence or tree:
        result = (
            model.partial_dependence(files, dependence, row=row, of_class=of_class, **read_overrides)
            if dependence
            else model.small_tree()
        )
        print_result(result, json)
        save_chart = result.plot
    else:
        explanation = explain_batch(model.encoder.reader.read_row(files, read_options, row or 0))[0]
        print_result(explanation, json)
        print_findings(read_counts.to_findings())
        save_chart = explanation.waterfall
    if out:
        save_chart(out)
        print_to_stderr(f"Wrote {out}.")


@shared.add_read_options()
def monitor(
    run: shared.RunArgument,
    files: shared.FilesArgument,
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    threads: shared.ThreadsOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Check new rows for drift and increased error. Exits 1 when retraining is due."""
    from latewood.api.monitor import monitor as monitor_model

    report = monitor_model(run, files, tables=tables, join=join or (), threads=threads, **read_overrides)
    print_result(report, json)
    raise Exit(int(report.retrain))


@shared.add_read_options()
def update(
    run: shared.RunArgument,
    files: shared.FilesArgument,
    refit: Annotated[bool, make_flag("--refit", "Also refit the trees from the plan, on all the rows.")] = False,
    ids: Annotated[list[str] | None, Option("--id", help="A column of the row key. Repeatable.", metavar="COL")] = None,
    mode: Annotated[
        str | None,
        make_option(
            "For rows with no key that overlap stored rows: add them all, or replace that time span.", "append|replace"
        ),
    ] = None,
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    keep: Annotated[
        list[str] | None, make_option("Override a check that fails on this column. Repeatable.", "COL")
    ] = None,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Score on newer labeled rows, then learn them incrementally."""
    from latewood.api.update import update as run_update

    result = run_update(
        run,
        files,
        refit=refit,
        id=ids or (),
        mode=mode,
        keep=keep or (),
        tables=tables,
        join=join or (),
        threads=threads,
        cluster=cluster,
        **read_overrides,
    )
    print_result(result.record, json)


def serve(
    run: shared.RunArgument,
    port: Annotated[int, Option(help="The port; 0 picks a free one.", metavar="N")] = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. The server has no authentication.", metavar="ADDRESS")
    ] = "127.0.0.1",
    log: Annotated[
        Path | None, make_option("Append each row and its prediction to a .jsonl file, for monitor.", "FILE")
    ] = None,
) -> None:
    """Answer POST /predict and /explain over HTTP. Serves the newest model at RUN."""
    from latewood.serve import app as server

    server.run_server(
        run,
        host,
        port,
        lambda address: print_to_stderr(f"Serving on {address}. The schema is at /openapi.json. Ctrl-C stops it."),
        log,
    )
