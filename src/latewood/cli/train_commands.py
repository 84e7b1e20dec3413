"""The commands that build and evaluate a model: `inspect`, `train`, `backtest`, `compare` and `test`.

A *run directory* is the output of `train`: a model, its plan (the model configuration), its rows and a report.
"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from latewood.cli import options as shared
from latewood.cli.options import make_flag, make_option
from latewood.cli.output import print_json, print_result, print_test_set_notice, print_to_stderr

if TYPE_CHECKING:
    from latewood.api.train import Run

_METRIC_HELP = "rmse, rmsle, mae, r2, wape, mape, mase, pinball; logloss, auc, accuracy, average_precision, brier."
# The parameters of `train` that the Python API takes with the same name and value.
_FORWARDED_OPTIONS = (
    *("time_order", "no_time", "metric", "task", "valid", "test", "horizon", "gap", "known_at", "group", "entity"),
    *("drop", "keep", "one_hot", "positive", "model", "seed", "plan", "budget", "out"),
    *("join", "tables", "context", "holidays", "portable", "absent"),
    *("loss", "threshold", "cost_miss", "cost_false_alarm", "weight", "quantile", "increasing", "decreasing"),
)


@shared.add_read_options(include_kind_option=True)
def inspect(
    files: shared.FilesArgument,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Show how a file is parsed, and the train command to run next."""
    from latewood.api.inspect import inspect as run_inspect

    print_result(run_inspect(files, **read_overrides), json)


@shared.add_read_options(include_kind_option=True)
def train(
    files: shared.FilesArgument,
    target: Annotated[str | None, make_option("The column to predict.", "COL")] = None,
    time_columns: Annotated[
        list[str] | None,
        Option("--time", help="The time column. Repeat it for year, month and day, or date and time.", metavar="COL"),
    ] = None,
    time_order: Annotated[bool, make_flag("--time-order", "The rows are already in time order.")] = False,
    no_time: Annotated[bool, make_flag("--no-time", "Time does not matter: split at random.")] = False,
    out: Annotated[Path, Option(help="The run directory to write.", metavar="RUN")] = Path("run"),
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    context: Annotated[
        bool, make_flag("--context", "Use earlier rows, without their target, as a related table.")
    ] = False,
    metric: Annotated[str | None, make_option(_METRIC_HELP, "NAME")] = None,
    task: Annotated[str | None, make_option("regression or classification, if it is inferred wrongly.", "NAME")] = None,
    valid: Annotated[
        str | None,
        make_option("The validation set: a fraction, row count, duration, start date or START..END.", "SIZE"),
    ] = None,
    test: Annotated[
        str | None, make_option("The test set: as --valid, or a file; 0 for none. Default: 0.15.", "SIZE")
    ] = None,
    horizon: Annotated[
        str | None, make_option("How far ahead the model will be used. Default: the validation span.", "DURATION")
    ] = None,
    gap: Annotated[str | None, make_option("The gap between sets, for labels that arrive late.", "DURATION")] = None,
    known_at: Annotated[
        str | None, make_option("When each label arrived, if later than its row's time.", "COL")
    ] = None,
    group: Annotated[
        str | None, make_option("With no time: keep each of this column's groups in one set.", "COL")
    ] = None,
    entity: Annotated[
        list[str] | None,
        make_option("A series key, for lag features. Repeatable. Default: found by the search.", "COL"),
    ] = None,
    ids: Annotated[
        list[str] | None, Option("--id", help="The row key, by which update matches rows. Repeatable.", metavar="COL")
    ] = None,
    absent: Annotated[str | None, make_option("What a period with no row means: zero or missing.", "NAME")] = None,
    drop: Annotated[list[str] | None, make_option("Exclude a column. Repeatable.", "COL")] = None,
    keep: Annotated[list[str] | None, make_option("Use a column even if it fails a check. Repeatable.", "COL")] = None,
    order: Annotated[
        list[str] | None, make_option("The order of a column's categories. Repeatable.", "COL=A,B,C")
    ] = None,
    missing: Annotated[
        list[str] | None, make_option("A sentinel value that means missing. Repeatable.", "COL=VALUE")
    ] = None,
    one_hot: Annotated[list[str] | None, make_option("One-hot encode a column. Repeatable.", "COL")] = None,
    positive: Annotated[
        str | None, make_option("The positive class. Default: yes, true or 1, else the rarest.", "CLASS")
    ] = None,
    threshold: Annotated[
        float | None, make_option("Predict the positive class at or above this probability.", "P")
    ] = None,
    cost_miss: Annotated[float | None, make_option("The cost of a false negative.", "COST")] = None,
    cost_false_alarm: Annotated[float | None, make_option("The cost of a false positive.", "COST")] = None,
    weight: Annotated[str | None, make_option("The sample weights, for fitting and scoring.", "COL")] = None,
    quantile: Annotated[list[float] | None, make_option("Also predict this quantile. Repeatable.", "Q")] = None,
    increasing: Annotated[
        list[str] | None, make_option("A monotonic constraint: predictions never fall as COL rises.", "COL")
    ] = None,
    decreasing: Annotated[
        list[str] | None, make_option("A monotonic constraint: predictions never rise as COL rises.", "COL")
    ] = None,
    holidays: Annotated[
        str | None, make_option("Use a country's public holidays, such as US or DE-BY.", "CODE")
    ] = None,
    loss: Annotated[str | None, make_option("squared, absolute, huber, quantile, poisson or tweedie.", "NAME")] = None,
    portable: Annotated[bool, make_flag("--portable", "Use only features that can be exported to ONNX.")] = False,
    model: Annotated[
        str | None, make_option("forest, boosting or blend (an ensemble). Default: blend.", "NAME")
    ] = None,
    plan: Annotated[Path | None, make_option("Skip the search, and fit this plan.json on every row.", "FILE")] = None,
    budget: Annotated[str | None, make_option("A time limit, such as 90s or 5min.", "DURATION")] = None,
    seed: Annotated[
        int | None, make_option("The random seed. The same data and seed give the same model.", "N")
    ] = None,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Search for a model, fit it and write a report. The test set is held out."""
    parameters = locals()
    start_time = time.monotonic()  # Before the imports, which count toward --budget.
    from latewood.api.train import run_training
    from latewood.core.executor import Executor
    from latewood.display.progress import show_progress

    arguments = {
        "target": target,
        "time": time_columns,
        "id": ids,
        **{name: parameters[name] for name in _FORWARDED_OPTIONS},
        "order": shared.parse_column_values(order, "--order"),
        "missing": shared.parse_column_values(missing, "--missing"),
    }
    # Keep only the options that the user passed, so that defaults do not override a saved plan.
    arguments = {name: value for name, value in arguments.items() if value not in (None, {}) and value is not False}
    with show_progress("Reading", should_log_steps=True) as report_progress:
        executor = Executor(threads, cluster)
        elapsed_seconds = time.monotonic() - start_time
        run = run_training(files, arguments | read_overrides, executor, report_progress, elapsed_seconds)
    if json:
        print_json(_build_json_summary(run) | {"run": str(out)})
    else:
        print(f"{run}\n\nReport: {out / 'report.html'}")
    print_test_set_notice(run.model.test_row_count, out, is_temporal=run.record.set_summaries[0].first is not None)


def _build_json_summary(run: "Run") -> dict[str, object]:
    score = run.record.score
    summary: dict[str, object] = {
        "valid_score": score.value if score and score.source == "validation" else None,
        "metric": run.plan.metric,
        "task": run.plan.task,
        "score": score,
        "findings": run.findings,
        "sets": run.record.set_summaries,
        "plan": run.plan,
    }
    search_result = run.study
    if search_result:
        summary |= {
            "decisions": search_result.decisions,
            "validation": search_result.validation,
            "leans_on": search_result.list_important_columns(),
        }
    return summary


def backtest(
    run: shared.RunDirectoryArgument,
    windows: Annotated[int, Option(help="The number of folds.", metavar="N")] = 4,
    horizon: Annotated[str | None, make_option("Each fold's length. Default: the run's horizon.", "DURATION")] = None,
    out: Annotated[Path | None, make_option("Write the predictions to a .csv or .parquet file.", "FILE")] = None,
    ids: shared.IdsOption = None,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    json: shared.JsonOption = False,
) -> None:
    """Run rolling-origin cross-validation. An unused test set stays held out."""
    from latewood.api.backtest import run_backtest
    from latewood.core.executor import Executor
    from latewood.display.progress import show_progress
    from latewood.io.write import write_table

    shared.check_command_output(out, run, [], shared.TABLE_SUFFIXES)
    with show_progress("Backtesting", should_log_steps=True) as report_progress:
        result = run_backtest(run, windows, horizon, ids or (), Executor(threads, cluster), report_progress)
    print_result(result.record, json)
    if out:
        row_count = write_table([result.to_frame()], out)
        print_to_stderr(f"Wrote {row_count:,} predictions to {out}.")


@shared.add_read_options()
def compare(
    run: shared.RunDirectoryArgument,
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="Another model's predictions, with row keys.")],
    ids: Annotated[
        list[str] | None, Option("--id", help="Match rows by this column. Repeatable.", metavar="COL")
    ] = None,
    column: Annotated[
        str | None, make_option("The prediction, or the probability of the positive class.", "COL")
    ] = None,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Compare another model's predictions with the run's. Test rows count as a test evaluation."""
    from latewood.api.compare import compare as run_compare

    comparison = run_compare(
        run, predictions, id=ids or (), column=column, threads=threads, cluster=cluster, **read_overrides
    )
    print_result(comparison, json)


def test(
    run: shared.RunDirectoryArgument,
    again: Annotated[
        bool, make_flag("--again", "Evaluate even though another plan was scored on this test set.")
    ] = False,
    threads: shared.ThreadsOption = None,
    cluster: shared.ClusterOption = None,
    json: shared.JsonOption = False,
) -> None:
    """Score once on the test set, then refit on every row for use."""
    from latewood.api.train import run_test_evaluation
    from latewood.core.executor import Executor
    from latewood.display.progress import show_progress

    with show_progress("Testing", should_log_steps=True) as report_progress:
        result = run_test_evaluation(run, again, Executor(threads, cluster), report_progress).result
    print_result(result.tested, json)
    print_to_stderr(f"{run / 'model.lw'} is now the plan refitted on all rows, the test rows included.")
