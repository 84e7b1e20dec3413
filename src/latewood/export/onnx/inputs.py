"""The inputs of an ONNX graph, and the preprocessed features that are computed from them.

The graph has one input for each raw column that the model needs. This module is the ONNX version of
`RowEncoder.preprocess_frame`. A categorical column's features are precomputed for every label that the model knows.
A *label* is a categorical value after normalization, and a *part* is one of the features of a column. A row's *as-of
time* is the time before which it may read target values.
"""

import json
from bisect import bisect_right
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.normalize import normalize_label
from latewood.export.onnx import text, timestamps
from latewood.export.onnx.graph import GraphRows, GraphTensor, OnnxGraph, make_unsupported_export_error, where
from latewood.export.onnx.relational import RelatedFeatureBuilder
from latewood.features.row_encoder import EPSILON_SECONDS, RowEncoder
from latewood.io.parsing.numbers import NUMERIC_NA_STRINGS, parse_number
from latewood.preprocessing.calendar import CALENDAR_PARTS, compute_calendar_parts
from latewood.preprocessing.column_encoder import ColumnEncoder

_DTYPE_BY_ONNX_TYPE = {"double": np.float64, "string": object, "int64": np.int64}
_UNSEEN_LABEL_KEY = -1.0  # The "key" feature of an unseen label. No known label has this value.
_MAX_EXACT_DIGITS = 15  # Of an integer in a float64.
_QUANTITY_PARTS = ("amount", "upper bound", "kind")  # Features that are parsed from a label such as "10-20 kg".
# A number with separators, a currency symbol or an exponent. `predict` parses these, and the graph cannot.
_FORMATTED_NUMBER_PATTERN = r"[-0-9., ]*[,$%()€£¥'][-0-9.,$%()€£¥' ]*|[-+]?[0-9.]+e[-+]?[0-9]+"


class _LabelLookup(NamedTuple):
    unseen_labels: GraphTensor  # Each row's label, or "" if the model knows it.
    label_indices: GraphTensor  # Each row's index into `feature_table`, or -1 for an unseen label.
    feature_table: np.ndarray  # The features of each known label, then a last row for unseen labels.


def get_input_types(encoder: RowEncoder) -> dict[str, str]:
    """Return the ONNX type of each input that `encoder` needs, by name.

    It is "int64" for times and UTC offsets, and otherwise "double" or "string".
    """
    time_spec = encoder.schema.time_spec
    time_roles = time_spec.roles_by_column if time_spec else {}
    input_types = {}
    for name, logical_type in encoder.logical_types.items():
        column_format = encoder.schema.formats[name]
        column_encoder = encoder.pipeline.preprocessor.get_column_encoder(name)
        # A column with no encoder is only a join key or a part of the time, and keeps its type from the training file.
        is_date_key = column_format.logical_type == "date" and not column_encoder
        is_numeric_code = column_format.logical_type == "number" and (
            not column_encoder or _are_all_integers(column_encoder.labels)
        )
        if logical_type == "date" or time_roles.get(name) == "clock" or is_date_key:
            input_types[name] = "int64"
            if column_format.time_zone and column_format.time_zone.offset_tolerance:
                input_types[timestamps.get_offset_input_name(name)] = "int64"
        elif logical_type == "number" or is_numeric_code:
            input_types[name] = "double"
        else:
            input_types[name] = "string"
    return input_types


def _are_all_integers(labels: tuple[str, ...]) -> bool:
    return bool(labels) and all(
        len(label) <= _MAX_EXACT_DIGITS and label.removeprefix("-").isdecimal() for label in labels
    )


class GraphInputs:
    """Declares a model's raw columns as the inputs of `graph`, and preprocesses them on demand.

    Attributes:
        graph: The graph that nodes are added to.
        input_types: The ONNX type of each input, by name.
        graph_rows: The preprocessed features, timestamps and as-of times.
    """

    def __init__(self, graph: OnnxGraph, encoder: RowEncoder) -> None:
        self.graph = graph
        self.input_types = get_input_types(encoder)
        self._encoder = encoder
        self._preprocessor = encoder.pipeline.preprocessor
        self._input_tensors = {
            name: GraphTensor(graph, name, np.dtype(_DTYPE_BY_ONNX_TYPE[onnx_type])).reshape(-1, 1)
            for name, onnx_type in self.input_types.items()
        }
        batch_shape = next(iter(self._input_tensors.values())).apply_op("Shape", dtype=np.int64)
        self._zeros = batch_shape.apply_op("ConstantOfShape").cast(np.float64)
        self._get_label_lookup = cache(self._build_label_lookup)
        graph.metadata["time_zones"] = json.dumps(self._describe_time_zones())
        row_timestamps, utc_offsets = self._compute_timestamps_and_offsets()
        self._related_builder = RelatedFeatureBuilder(
            encoder.related_tables, self._get_join_key, row_timestamps, row_timestamps + utc_offsets
        )
        self.graph_rows = self._build_rows(row_timestamps, utc_offsets)

    def _describe_time_zones(self) -> dict[str, str | float | None]:
        """Map each time input to its zone: an IANA name, a fixed offset in seconds, or None if it has no zone."""
        time_columns = [name for name in self._encoder.logical_types if self.input_types[name] == "int64"]
        zones = {name: self._encoder.schema.formats[name].time_zone for name in time_columns}
        return {name: (zone.name or zone.fixed_offset) if zone else None for name, zone in zones.items()}

    def _compute_timestamps_and_offsets(self) -> tuple[GraphTensor, GraphTensor]:
        """Return each row's time in epoch seconds, or NaN if it has none, and its UTC offset in seconds."""
        time_spec = self._encoder.schema.time_spec
        if time_spec is None:
            return self._zeros + np.nan, self._zeros
        if time_spec.utc_offset_column:
            instants = timestamps.decode_timestamps(self._input_tensors[time_spec.columns[0]])
            return instants, self._compute_utc_offsets(time_spec.columns[0], instants)
        parts = {}
        for name, role in time_spec.roles_by_column.items():
            if self.input_types[name] == "string":
                parts[role] = timestamps.parse_months(self._normalized_strings[name].label)
            else:
                parts[role] = self._decode_numeric_input(name)
        return timestamps.combine_time_parts(time_spec, parts), self._zeros

    def _build_rows(self, row_timestamps: GraphTensor, utc_offsets: GraphTensor) -> GraphRows:
        """Impute missing times as the end of training, and let a row from the training period read only its past."""
        encoder = self._encoder
        training_end = encoder.last_timestamp
        imputed = row_timestamps.fill_nan(training_end if encoder.schema.time_spec else training_end + SECONDS_PER_DAY)
        local_timestamps = imputed + where(row_timestamps.is_nan(), encoder.last_utc_offset, utc_offsets)
        gap_seconds = encoder.gap_days * SECONDS_PER_DAY
        as_of = where(row_timestamps <= training_end, row_timestamps - gap_seconds, training_end + EPSILON_SECONDS)
        if encoder.pipeline.min_as_of is not None:
            as_of = as_of.clip_min(encoder.pipeline.min_as_of)
        return GraphRows(cache(self._build_feature), imputed, local_timestamps, as_of)

    def _decode_numeric_input(self, name: str) -> GraphTensor:
        """Return a number input with infinities as NaN, or a time input in local seconds."""
        if self.input_types[name] == "double":
            return self._input_tensors[name].mask_infinite()
        instants = timestamps.decode_timestamps(self._input_tensors[name])
        if not self._encoder.schema.formats[name].time_zone:
            return instants
        return instants + self._compute_utc_offsets(name, instants)

    def _compute_utc_offsets(self, name: str, instants: GraphTensor) -> GraphTensor:
        zone = self._encoder.schema.formats[name].time_zone
        assert zone
        input_offsets = self._input_tensors.get(timestamps.get_offset_input_name(name))
        offsets = timestamps.compute_utc_offsets(zone, instants, input_offsets)
        return where(instants.is_nan(), zone.get_utc_offset(0.0, is_local=True), offsets)

    @cached_property
    def _normalized_strings(self) -> dict[str, text.NormalizedText]:
        """All string inputs, normalized together, by name."""
        inputs = {name: tensor for name, tensor in self._input_tensors.items() if self.input_types[name] == "string"}
        encoders = [encoder for encoder in map(self._preprocessor.get_column_encoder, inputs) if encoder]
        labels = {label for encoder in encoders for label in self._list_known_labels(encoder)}
        irregular_labels = sorted({label for encoder in encoders for label in encoder.irregular_labels})
        join_keys: set[str] = set()
        for table in self._encoder.related_tables.directly_joined_tables:
            if inputs.keys() & table.join.main_key:
                join_keys.update(key_part for key in table.distinct_keys for key_part in key.split("\t"))
        return text.normalize_strings(inputs, labels, sorted(join_keys), irregular_labels)

    def _normalize_input(self, name: str) -> text.NormalizedText:
        """Return any input as normalized text. A numeric input fails an assertion unless it holds integers."""
        if self.input_types[name] == "string":
            return self._normalized_strings[name]
        values = self._decode_numeric_input(name)
        filled_values = values.fill_nan(0)
        integers = filled_values.cast(np.int64)
        self.graph.add_assertion(integers.cast(np.float64).equals(filled_values), f'latewood: "{name}" takes integers')
        strings = where(values.is_nan(), "", integers.cast(object))
        return text.NormalizedText(strings, strings)

    def _get_join_key(self, name: str) -> GraphTensor:
        return self._normalize_input(name).join_key

    def _build_feature(self, feature_index: int) -> GraphTensor:
        """Return one column of the preprocessor's feature matrix."""
        feature_offsets = self._preprocessor.feature_offsets
        if feature_index >= feature_offsets[-1]:
            return self._build_time_feature(feature_index)
        column_index = bisect_right(feature_offsets, feature_index) - 1
        encoder = self._preprocessor.column_encoders[column_index]
        part_index = feature_index - feature_offsets[column_index]
        if encoder.name in self._encoder.related_tables.aggregate_names:
            return self._related_builder.build_feature(encoder, part_index)
        if encoder.name not in self.input_types:  # The model does not require this column.
            return self._zeros + np.nan
        if encoder.logical_type == "category":
            return self._build_label_feature(encoder, part_index)
        return self._decode_numeric_input(encoder.name).mask_sentinels(encoder.sentinels)

    def _build_time_feature(self, feature_index: int) -> GraphTensor:
        """Return a calendar part of the row's time, or a feature of a date or year column. These follow the others."""
        preprocessor = self._preprocessor
        rows = self.graph_rows
        feature = preprocessor.features[feature_index]
        if feature_index < preprocessor.feature_offsets[-1] + len(preprocessor.time_parts):
            if feature.part != "elapsed":
                return self._calendar_parts[feature.part]
            max_seconds = preprocessor.max_elapsed_seconds
            return (rows.timestamps if max_seconds is None else rows.timestamps.clip_max(max_seconds)) / SECONDS_PER_DAY
        source_values = rows.get_feature(preprocessor.feature_index_by_name[feature.source_columns[0]])
        if feature.part == "age":
            return self._calendar_parts["year"] + self._calendar_parts["day of year"] / 366 - source_values
        if feature.part == "days before":
            return (rows.local_timestamps - source_values) / SECONDS_PER_DAY
        return compute_calendar_parts(source_values)[CALENDAR_PARTS.index(feature.part)]

    @cached_property
    def _calendar_parts(self) -> dict[str, GraphTensor]:
        """The calendar parts of each row's local time, by name."""
        return dict(zip(CALENDAR_PARTS, compute_calendar_parts(self.graph_rows.local_timestamps), strict=True))

    def _build_label_feature(self, encoder: ColumnEncoder, part_index: int) -> GraphTensor:
        """Return one feature of a categorical column. Only the length and the words of an unseen label are computed."""
        part = encoder.feature_parts[part_index]
        if part_index < len(encoder.base_parts) and part in _QUANTITY_PARTS and encoder.can_parse_unseen_amounts:
            raise make_unsupported_export_error(f'parsing amounts from unseen labels in "{encoder.name}"')
        lookup = self._get_label_lookup(encoder)
        values = lookup.label_indices.gather_from(lookup.feature_table[:, part_index])
        word_index = part_index - len(encoder.base_parts) - len(encoder.one_hot_labels)
        if word_index >= 0:
            unseen_values = text.compute_word_indicator(lookup.unseen_labels, encoder.indicator_words[word_index])
        elif part == "length":
            unseen_values = text.compute_label_length(lookup.unseen_labels)
        else:
            return values
        return where(lookup.label_indices >= 0, values, unseen_values)

    def _list_known_labels(self, encoder: ColumnEncoder) -> list[str]:
        """Return the labels whose features are precomputed: the column's, and those of columns that share its keys."""
        features = self._preprocessor.features
        column_names = {encoder.name}
        for transformer in self._encoder.pipeline.transformers:
            for feature_indices in transformer.shared_key_index_groups:
                group = self._preprocessor.get_source_columns([features[index].name for index in feature_indices])
                if encoder.name in group:
                    column_names.update(group)
        encoders = [other for other in self._preprocessor.column_encoders if other.name in column_names]
        return sorted({"", *(label for other in encoders for label in other.seen_labels)})

    def _build_label_lookup(self, encoder: ColumnEncoder) -> _LabelLookup:
        """Precompute the features of a categorical column's known labels, and find each row's label among them."""
        file_type = self._encoder.schema.formats[encoder.name].logical_type
        if file_type == "date":
            raise LatewoodError(
                f'ONNX export does not support "{encoder.name}", which mixes dates with other text.',
                f"Train again with {format_argument('drop', encoder.name)}.",
            )
        value_by_label: dict[str, str | None] = {label: label for label in self._list_known_labels(encoder)}
        if file_type == "number":  # `predict` parses this column as numbers before it encodes them as labels.
            value_by_label |= dict.fromkeys(NUMERIC_NA_STRINGS)
            value_by_label = {
                label: value
                for label, value in value_by_label.items()
                if parse_number(label) is None or normalize_label(label) == label
            }
        labels = self._normalize_input(encoder.name).label
        label_indices = labels.find_key_indices(list(value_by_label))
        unseen_labels = where(label_indices >= 0, "", labels)  # Regexes are slow, and only unseen labels need them.
        if file_type == "number":
            is_formatted_number = unseen_labels.matches_regex(_FORMATTED_NUMBER_PATTERN)
            self.graph.add_assertion(~is_formatted_number, text.UNNORMALIZED_TEXT_MESSAGE)
        if encoder.indicator_words or "length" in encoder.base_parts:
            is_too_long = unseen_labels.matches_regex(r"\C" * text.MAX_LABEL_BYTES + r"\C+")  # In RE2, \C is one byte.
            message = f'latewood: an unseen label in "{encoder.name}" takes at most {text.MAX_LABEL_BYTES} bytes'
            self.graph.add_assertion(~is_too_long, message)
        unseen_features = [_UNSEEN_LABEL_KEY if part == "key" else np.nan for part in encoder.feature_parts]
        feature_table = np.array([*map(encoder.encode_value, value_by_label.values()), unseen_features])
        return _LabelLookup(unseen_labels, label_indices, feature_table)
