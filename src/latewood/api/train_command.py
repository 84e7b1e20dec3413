"""Building the `latewood train` command that is equivalent to a call of `train`, for reports and suggestions."""

import os
import shlex
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from latewood.core.arguments import to_cli_arguments
from latewood.core.output_checks import PLAN_FILENAME
from latewood.core.passwords import redact_passwords
from latewood.data.options import ReadOverrides
from latewood.io.sources import is_path_source
from latewood.model_selection.holdout import DEFAULT_HOLDOUT_FRACTION

_Scalar = str | int | float | os.PathLike | date | timedelta
# The settings of a plan (a model configuration) that `latewood train` has options for.
PLAN_OPTIONS = frozenset(
    (
        *("target", "time", "time_order", "id", "metric", "task", "horizon", "gap", "known_at", "group", "entity"),
        *("drop", "keep", "order", "missing", "one_hot", "positive", "model", "seed", "context", "holidays", "absent"),
        *("portable", "loss", "threshold", "cost_miss", "cost_false_alarm", "weight", "quantile", "quantiles"),
        *("increasing", "decreasing"),
    )
)
# The arguments of `train` that a saved plan does not record.
_DATA_OPTIONS = frozenset([*ReadOverrides.__annotations__, "no_time", "valid", "test", "out"])


def build_train_command(source: Any, options: Mapping[str, Any]) -> str:
    """Return the command for `train(source, **options)`, with FILE for a frame and without passwords.

    If an option has no command-line form, the command fits the run's saved plan instead.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if not all(_has_cli_option(name, value) for name, value in options.items()):
        options = _to_saved_plan_options(options)
    sources = source if isinstance(source, list | tuple) else [source]
    arguments = ["latewood", "train", *(sources if is_path_source(source) else ["FILE"])]
    for name, value in options.items():
        if name == "positive":
            value = str(value)  # A boolean here is a class label, not a flag.
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():.15g}s"
        if name == "tables" and isinstance(value, list | tuple):
            name = "join"
        if value is not False:
            arguments += to_cli_arguments(name, value if _is_expressible_as_text(value) else "FILE")
    return shlex.join(map(redact_passwords, arguments))


def _to_saved_plan_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options that fit the plan that the run saves, on the same rows."""
    # With a plan, `train` holds out no test set by default.
    test_option = {} if "plan" in options else {"test": DEFAULT_HOLDOUT_FRACTION}
    data_options = {name: value for name, value in options.items() if name in _DATA_OPTIONS}
    join_options = {name: options[name] for name in ("tables", "join") if is_path_source(options.get(name))}
    return {"plan": Path(options.get("out", ""), PLAN_FILENAME), **test_option, **data_options, **join_options}


def _has_cli_option(name: str, value: Any) -> bool:
    if name in ("tables", "join", "plan"):
        return is_path_source(value) or (isinstance(value, list | tuple) and not value)
    return name in _DATA_OPTIONS or (name in (*PLAN_OPTIONS, "budget") and _is_expressible_as_text(value))


def _is_expressible_as_text(value: Any) -> bool:
    if isinstance(value, Mapping):  # Written as COLUMN=A,B,C, so a key cannot contain "=", nor an item ",".
        items: list[Any] = []
        for entry in value.values():
            items.extend(entry if isinstance(entry, list | tuple) else [entry])
        has_delimiter = "=" in str(list(value)) or any("," in str(item) for item in items)
        return _is_expressible_as_text(items) and not has_delimiter
    if isinstance(value, list | tuple):
        return all(map(_is_expressible_as_text, value))
    return isinstance(value, _Scalar)
