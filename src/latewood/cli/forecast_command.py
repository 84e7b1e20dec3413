"""The `forecast` command: generate the future rows of each time series, and predict them."""

from pathlib import Path
from typing import Annotated, Any

from latewood.cli import options as shared
from latewood.cli.options import make_option
from latewood.cli.output import print_findings, print_json, print_test_set_notice, print_to_stderr


@shared.add_read_options()
def forecast(
    run: shared.RunArgument,
    horizon: Annotated[
        str | None, make_option("A duration such as 8w, or a number of periods. Default: the training horizon.", "SIZE")
    ] = None,
    future: Annotated[
        str | None, make_option("Inputs known in advance, such as prices, by series and time.", "FILE")
    ] = None,
    out: Annotated[
        list[Path] | None, make_option("A .csv or .parquet table, or a .png, .svg or .html chart. Repeatable.", "FILE")
    ] = None,
    interval: shared.IntervalOption = None,
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    threads: shared.ThreadsOption = None,
    json: shared.JsonOption = False,
    **read_overrides: Any,
) -> None:
    """Predict the next periods of every active series."""
    from latewood.api.model import load
    from latewood.core.executor import Executor
    from latewood.io.options import ReadOptions
    from latewood.io.write import write_table
    from latewood.model.forecast.future_rows import build_future_rows
    from latewood.model.predict import PredictionRequest

    output_paths = out or []
    input_files = [future] if future else []
    suffixes = shared.TABLE_SUFFIXES + shared.CHART_SUFFIXES
    for path in output_paths:
        shared.check_command_output(
            path, run, input_files, suffixes, tables=tables, join=join, read_overrides=read_overrides
        )
    model = load(run).with_side_rows(tables, join=join or ())
    future_rows = build_future_rows(model, horizon, future, ReadOptions(**read_overrides))
    coverage: Any = interval or None
    if interval and len(interval) == 1:
        coverage = interval[0]
    predictions = future_rows.predict_frame(PredictionRequest(interval=coverage), Executor(threads).thread_count)
    for path in output_paths:
        if path.suffix.casefold() in shared.CHART_SUFFIXES:
            future_rows.plot_largest_series(coverage).save_if_requested(path)
        else:
            write_table([predictions], path)

    period_count = len(future_rows.timestamps)
    if json:
        print_json({"periods": period_count, "forecast": predictions.to_dicts(), "findings": future_rows.findings})
    elif not any(path.suffix.casefold() in shared.TABLE_SUFFIXES for path in output_paths):
        write_table([predictions], None)
    print_findings(future_rows.findings)
    if output_paths:
        series_count = predictions.height // period_count
        output_names = " and ".join(map(str, output_paths))
        print_to_stderr(f"Wrote {period_count:,} periods of {series_count:,} series to {output_names}.")
    if model.test_row_count:
        print_to_stderr("This forecast starts where the training rows end.")
    print_test_set_notice(model.test_row_count, run, is_temporal=True)
