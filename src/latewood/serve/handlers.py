"""Validating and answering the JSON bodies of /predict and /explain, independently of the HTTP framework.

A response may count "unseen" rows, which have a category that did not occur in training, and "stale" rows, which are
later than the end of a related table.
"""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from latewood.api.model import Model
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.core.fork_safety import require_polars
from latewood.data.read_counts import ReadCounts
from latewood.io.column_names import match_column_names
from latewood.io.options import ReadOptions
from latewood.model.predict import PredictionRequest, predict_frame, try_predict_records
from latewood.serve.prediction_log import PredictionLog, normalize_rows

# Limits for one request, which bound its time and memory.
MAX_PREDICT_ROWS = 50_000
MAX_EXPLAIN_ROWS = 5000
MAX_SHAP_ROWS = 100
MAX_ID_COLUMNS = 1000
MAX_COVERAGE_LEVELS = 20

# JSON types whose values may be invalid: containers always are, and an integer can overflow a float.
_TYPES_TO_VALIDATE = frozenset([list, dict, int])

_Row = dict[str, Any]


class RequestBody(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request to /predict or /explain.

    Attributes:
        rows: Raw rows, each a mapping from column name to value.
        id: Columns that /predict copies from each row to its prediction.
        interval: The coverage of each prediction interval that /predict returns, between 0 and 1.
        threshold: The probability from which /predict chooses the positive class.
        shap: Whether /explain computes SHAP values.
        explained_class: The class whose probability /explain explains.
    """

    rows: list[_Row]
    id: list[str] | str = []
    interval: float | Annotated[list[float], msgspec.Meta(max_length=MAX_COVERAGE_LEVELS)] | None = None
    threshold: float | None = None
    shap: bool = False
    explained_class: str | float | bool | None = msgspec.field(default=None, name="class")


class RequestTooLargeError(LatewoodError):
    """A request exceeds a size limit. The server responds with status 413."""


def decode_body(content: bytearray) -> RequestBody:
    """Decode the JSON in `content`, or raise `LatewoodError` if it is not a valid `RequestBody`."""
    try:
        return msgspec.json.decode(content, type=RequestBody)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LatewoodError(
            f"the body is not valid: {error}.", 'Send JSON like {"rows": [{"column": "value"}]}.'
        ) from None


def handle_predict(model: Model, log: PredictionLog | None, body: RequestBody) -> dict[str, Any]:
    """Predict the rows of a request.

    Args:
        model: The served model.
        log: Receives each row with its prediction, or None for no logging.
        body: The rows, with the `id`, `interval` and `threshold` options.

    Returns:
        The response: "predictions" with one entry per row, and any "unseen" and "stale" row counts.

    Raises:
        RequestTooLargeError: If `body` has too many rows or id columns.
        LatewoodError: If a row lacks a column or has an invalid value, or an option is invalid.
    """
    _check_row_count(body, MAX_PREDICT_ROWS)
    id_columns = [body.id] if isinstance(body.id, str) else body.id
    if len(id_columns) > MAX_ID_COLUMNS:
        raise RequestTooLargeError(f'"id" names more than {MAX_ID_COLUMNS:,} columns.', "Name fewer.")
    if id_columns and body.rows:  # The response names the id columns exactly as the first row does.
        row_keys = match_column_names(id_columns, list(body.rows[0]))
        id_columns = [row_keys.get(name, name) for name in id_columns]
    rows = _select_columns(body.rows, model.columns, id_columns)
    counts = ReadCounts()
    request = PredictionRequest(id_columns, body.interval, body.threshold)
    return {"predictions": _predict_rows(model, rows, request, counts, log)} | _build_warning_counts(counts)


def handle_explain(model: Model, body: RequestBody) -> dict[str, Any]:
    """Compute the feature contributions to the prediction of `model` for each of `body.rows`.

    Returns:
        The response: "explanations" with one entry per row, and any "unseen" and "stale" row counts.

    Raises:
        RequestTooLargeError: If `body` has too many rows.
        LatewoodError: If a row lacks a column or has an invalid value, or an option is invalid.
    """
    _check_row_count(body, MAX_SHAP_ROWS if body.shap else MAX_EXPLAIN_ROWS)
    rows = _select_columns(body.rows, model.columns)
    counts = ReadCounts()
    # Predicting first rejects the same rows as /predict does, and fills `counts`.
    if not _predict_rows(model, rows, PredictionRequest(), counts):
        return {"explanations": []}
    require_polars()
    explanations = model.explain(rows[0] if len(rows) == 1 else rows, shap=body.shap, of_class=body.explained_class)
    return {"explanations": list(explanations)} | _build_warning_counts(counts)


def _check_row_count(body: RequestBody, max_row_count: int) -> None:
    if len(body.rows) > max_row_count:
        raise RequestTooLargeError(
            f'"rows" has {len(body.rows):,} rows, and the limit for this request is {max_row_count:,}.',
            "Send the rows in several requests.",
        )


def _select_columns(rows: list[_Row], input_columns: Sequence[str], id_columns: Sequence[str] = ()) -> list[_Row]:
    """Return `rows` with only the named columns, since every other key would become a full column of a frame.

    A file may have a few invalid values, but a request may have none, because its sender can correct it.
    """
    column_names = (*input_columns, *id_columns)
    selected_rows = []
    for row_index, row in enumerate(rows):
        try:
            values = {name: row[name] for name in column_names}
        except KeyError:  # Fall back to the slower, case-insensitive match.
            values = {
                name: row[key]
                for columns in (input_columns, id_columns)
                for name, key in match_column_names(columns, list(row)).items()
            }
            if missing_columns := [name for name in column_names if name not in values]:
                remedy = "Send null where the value is unknown."
                raise LatewoodError(f"row {row_index} lacks {format_quoted_names(missing_columns)}.", remedy) from None
        for name, value in values.items():
            if type(value) in _TYPES_TO_VALIDATE:
                _validate_value(value, name, row_index)
        selected_rows.append(values)
    return selected_rows


def _validate_value(value: Any, column_name: str, row_index: int) -> None:
    """Raise unless `value`, whose type is in `_TYPES_TO_VALIDATE`, is an integer that fits in a float."""
    if not isinstance(value, int):
        raise LatewoodError(
            f'row {row_index} has a list or an object in "{column_name}".', "Send one value for each column."
        )
    if abs(value) > sys.float_info.max:
        raise LatewoodError(
            f'row {row_index} has too large a number in "{column_name}".', "Send it as text if it is a label, or null."
        )


def _predict_rows(
    model: Model, rows: list[_Row], request: PredictionRequest, counts: ReadCounts, log: PredictionLog | None = None
) -> list[_Row]:
    """Predict `rows` one at a time if that fast path applies, and otherwise as one frame."""
    record_predictions = try_predict_records(model, rows, request, counts)
    predictions = _predict_as_frame(model, rows, request, counts) if record_predictions is None else record_predictions
    if log:
        normalized_rows = normalize_rows(model.encoder.reader, rows, is_batched=record_predictions is None)
        log.append_predictions(normalized_rows, predictions)
    return predictions


def _predict_as_frame(model: Model, rows: list[_Row], request: PredictionRequest, counts: ReadCounts) -> list[_Row]:
    if not rows:
        return []
    require_polars()
    frame = predict_frame(model, rows, request, ReadOptions(), Executor(), counts)
    if invalid_counts := +counts.invalid_value_counts:  # Unary plus drops the zero counts of a Counter.
        raise LatewoodError(
            f"{format_quoted_names(invalid_counts)} holds text that is not a number or a date.",
            "Send a value of the column's type, or null.",
        )
    return frame.to_dicts()


def _build_warning_counts(counts: ReadCounts) -> dict[str, Any]:
    """Return the nonzero counts of rows with an unseen category, by column, and past the end of each related table."""
    return {
        key: dict(+row_counts)
        for key, row_counts in (("unseen", counts.unseen_category_counts), ("stale", counts.stale_row_counts))
        if any(row_counts.values())
    }
