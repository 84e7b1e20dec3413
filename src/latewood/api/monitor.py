"""`monitor`: check a model against new rows for drift and for growth of its error."""

import os
from typing import Any, Unpack

from latewood.api.model import Model, load
from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.data.options import ReadOverrides, build_read_options
from latewood.monitoring.driver import build_monitoring_report
from latewood.monitoring.results import MonitoringReport


@public_api
def monitor(
    model: Model | str | os.PathLike[str],
    rows: Any,
    *,
    tables: Any = None,
    join: Any = (),
    threads: int | None = None,
    **read_overrides: Unpack[ReadOverrides],
) -> MonitoringReport:
    """Compare new rows with the training rows and, if they have the target, the error with the recorded score.

    Args:
        model: A model, its file, or a run directory.
        rows: A path, a list of paths or a frame.
        tables: Newer rows of related tables, by name.
        join: Newer rows of related tables, as a list.
        threads: Number of threads. By default, all cores.

    Returns:
        A report whose `retrain` says whether the model should be retrained, and whose `findings` say why.
    """
    if not isinstance(model, Model):
        model = load(model)
    model = model.with_side_rows(tables, join=join)
    return build_monitoring_report(model, rows, build_read_options(read_overrides), Executor(threads).thread_count)
