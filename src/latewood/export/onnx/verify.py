"""Verification of an ONNX graph against the model's own predictions, on synthetic rows.

The rows mix values that the model knows with unseen and missing ones, at times before, during and after its training
period. Importing this module needs the `onnxruntime` package.
"""

from collections.abc import Mapping
from datetime import UTC
from typing import Any

import numpy as np
import onnxruntime
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.data.read_counts import ReadCounts
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.export.onnx.inputs import get_input_types
from latewood.export.onnx.timestamps import MISSING_TIMESTAMP
from latewood.io.options import ReadOptions
from latewood.io.parsing.dates import to_naive_datetime
from latewood.model.predict import PredictionRequest, predict_frame
from latewood.model.state import FittedModel
from latewood.preprocessing.calendar import CALENDAR_PARTS, compute_calendar_parts

VERIFICATION_ROW_COUNT = 500
RELATIVE_TOLERANCE = 1e-6
_MISSING_FRACTION = 0.05  # Of each column's values.
_UNSEEN_FRACTION = 0.05
_UNSEEN_LABELS = ("Never  Seen 12", " 0987654321 ", "unheard of ltd.")  # They also need normalization.
_UNSEEN_NUMBERS = (-3.0, 987_654_321.0)
_MAX_THRESHOLD_COUNT = 10  # Of one feature's split thresholds, which are included to test exact comparisons.
_CALENDAR_PART_BY_ROLE = {role: role for role in ("year", "month", "day", "hour", "minute")} | {"step": "elapsed"}
_LOG_FATAL_ONLY = 4  # ONNX Runtime's severity level.


def create_inference_session(content: bytes) -> Any:
    """Return a quiet, single-threaded ONNX Runtime session for the serialized model `content`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def verify_onnx_model(model: FittedModel, content: bytes) -> float:
    """Compare the serialized graph `content` with `model`, and return the largest relative difference.

    Raises:
        LatewoodError: If that difference is above `RELATIVE_TOLERANCE`, or is NaN.
    """
    inputs = _generate_inputs(model)
    session = create_inference_session(content)
    actual = dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
    frame = _convert_inputs_to_frame(model, inputs)
    expected = predict_frame(model, frame, PredictionRequest(), ReadOptions(), Executor(1), ReadCounts())
    max_difference = compute_max_relative_difference(actual, expected)
    if not max_difference <= RELATIVE_TOLERANCE:
        raise LatewoodError(
            f"the ONNX graph's predictions differ from the model's (relative difference {max_difference:.2g}), "
            "so nothing was written.",
            "Please report this. Until it is fixed, latewood serve gives predictions to any language.",
        )
    return max_difference


def compute_max_relative_difference(actual: Mapping[str, np.ndarray], expected: pl.DataFrame) -> float:
    """Return the largest relative difference between columns, or infinity if their names or any labels differ.

    The divisor is at least a millionth of the column's mean magnitude, since a sum that cancels to almost zero has no
    significant digits.

    Args:
        actual: The graph's outputs by name, in order, each of shape (row_count,).
        expected: The model's own predictions for the same rows.
    """
    differences = [0.0 if list(actual) == expected.columns else np.inf]
    for name in actual.keys() & set(expected.columns):
        expected_values = expected[name].to_numpy()
        if expected_values.dtype.kind == "f":
            magnitudes = np.abs(expected_values)
            divisors = np.maximum(magnitudes, RELATIVE_TOLERANCE * magnitudes.mean() or 1.0)
            differences.append(np.max(np.abs(actual[name] - expected_values) / divisors))
        elif (actual[name] != expected_values).any():
            differences.append(np.inf)
    return float(np.max(differences))


def _generate_inputs(model: FittedModel) -> dict[str, np.ndarray]:
    """Return a reproducible array of `VERIFICATION_ROW_COUNT` values for each input of the graph."""
    rng = np.random.default_rng(0)
    training_seconds = model.profile.last_timestamp - model.profile.first_timestamp
    relative_offsets = rng.uniform(-1.05, 1, VERIFICATION_ROW_COUNT)
    timestamps = np.round(model.profile.last_timestamp + training_seconds * relative_offsets)
    time_roles = model.schema.time_spec.roles_by_column if model.schema.time_spec else {}
    inputs = {}
    for name, onnx_type in get_input_types(model.encoder).items():
        if name not in model.columns:  # The UTC offsets of a time column.
            inputs[name] = np.zeros(VERIFICATION_ROW_COUNT, np.int64)
            continue
        if name in time_roles:
            values = _generate_time_part(time_roles[name], timestamps, rng)
            if onnx_type == "string":
                values = values.astype(int).astype(str)
        else:
            seen_values = _list_seen_values(model, name, onnx_type) or [timestamps[0] if onnx_type == "int64" else 1]
            values = _sample_values(seen_values, onnx_type, rng)
        is_missing = rng.random(VERIFICATION_ROW_COUNT) < _MISSING_FRACTION
        inputs[name] = _encode_input(values, is_missing, onnx_type)
    return inputs


def _generate_time_part(role: str, timestamps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the values of a time column that has this `role`."""
    small_integers = rng.integers(1, 5, len(timestamps))  # Valid for the other roles, such as quarter or weekday.
    if role in _CALENDAR_PART_BY_ROLE:
        return np.floor(compute_calendar_parts(timestamps)[CALENDAR_PARTS.index(_CALENDAR_PART_BY_ROLE[role])])
    return {"date": timestamps, "clock": timestamps % SECONDS_PER_DAY}.get(role, small_integers)


def _sample_values(seen_values: list[Any], onnx_type: str, rng: np.random.Generator) -> np.ndarray:
    """Draw from `seen_values`, and replace a few of the draws with unseen values."""
    values = rng.choice(np.array(seen_values, object), VERIFICATION_ROW_COUNT)
    is_unseen = rng.random(VERIFICATION_ROW_COUNT) < _UNSEEN_FRACTION
    unseen_values = np.array(_UNSEEN_LABELS if onnx_type == "string" else _UNSEEN_NUMBERS, object)
    return np.where(is_unseen, rng.choice(unseen_values, VERIFICATION_ROW_COUNT), values)


def _encode_input(values: np.ndarray, is_missing: np.ndarray, onnx_type: str) -> np.ndarray:
    """Cast `values` to an input's type, with that type's marker for missing values."""
    if onnx_type == "string":
        return np.where(is_missing, "", values.astype(str)).astype(object)
    if onnx_type == "double":
        return np.where(is_missing, np.nan, values.astype(float))
    return np.where(is_missing, MISSING_TIMESTAMP, values.astype(float).astype(np.int64))


def _list_seen_values(model: FittedModel, name: str, onnx_type: str) -> list[Any]:
    """Return values of column `name` that the model stores: join keys, labels, sentinels, bin edges and thresholds."""
    values: list[Any] = []
    for table in model.related_tables.directly_joined_tables:
        if name in table.join.main_key:
            part_index = table.join.main_key.index(name)
            values += [key.split("\t")[part_index] for key in table.distinct_keys[:VERIFICATION_ROW_COUNT]]
    if onnx_type != "string":
        values = [key for key in values if key.isdecimal()]
    preprocessor = model.pipeline.preprocessor
    encoder = preprocessor.get_column_encoder(name)
    if encoder and encoder.logical_type == "category":
        values += [*encoder.labels, *encoder.indicator_words]
    elif encoder and not values:
        values += [*encoder.sentinels, *model.profile.numeric_categories.get(name, ())]
        if name in model.profile.histograms:
            values += model.profile.histograms[name].bin_edges
        forests = [member.predictor.forest for member in model.members if isinstance(member.predictor, TreePredictor)]
        if forests:
            thresholds = forests[0].thresholds.get_feature_thresholds(preprocessor.feature_index_by_name[name])
            values += thresholds[:: len(thresholds) // _MAX_THRESHOLD_COUNT + 1].tolist()
    return [value for value in values if value == value]  # Drops NaN from a list that may also hold strings.


def _convert_inputs_to_frame(model: FittedModel, inputs: Mapping[str, np.ndarray]) -> pl.DataFrame:
    """Return the graph's `inputs` as a frame for `predict`, in which times are datetimes or times of day."""
    time_roles = model.schema.time_spec.roles_by_column if model.schema.time_spec else {}
    columns = []
    for name in model.columns:
        values = inputs[name].tolist()
        if inputs[name].dtype == np.int64:
            values = [None if seconds == MISSING_TIMESTAMP else to_naive_datetime(seconds) for seconds in values]
            if time_roles.get(name) == "clock":
                values = [value.time().isoformat() if value else None for value in values]
            elif model.schema.formats[name].time_zone:
                values = [value.replace(tzinfo=UTC) if value else None for value in values]
        columns.append(pl.Series(name, values))
    return pl.DataFrame(columns)
