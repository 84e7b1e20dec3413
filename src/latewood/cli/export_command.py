"""The `export` command: write a model as an ONNX graph, for use from other languages."""

from pathlib import Path
from typing import Annotated

from latewood.cli import options as shared
from latewood.cli.output import print_result, print_test_set_notice


def export(
    run: shared.RunArgument,
    out: Annotated[Path, shared.make_option("The .onnx file to write.", "FILE")],
    join: shared.JoinOption = None,
    tables: shared.TablesOption = None,
    json: shared.JsonOption = False,
) -> None:
    """Write a model, with its preprocessing, as one ONNX graph."""
    from latewood.api.model import load

    shared.check_command_output(out, run, [], (".onnx",), tables=tables, join=join)
    model = load(run).with_side_rows(tables, join=join or ())
    print_result(model.export(out), json)
    print_test_set_notice(model.test_row_count, run, is_temporal=bool(model.plan.time or model.plan.time_order))
