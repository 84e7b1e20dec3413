"""Parse the target column: decide which values are missing, and whether the rest are numbers or class names.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

import re
from collections import Counter

import msgspec
import polars as pl

from latewood.core.config.plan import Plan, TaskName
from latewood.core.errors import LatewoodError
from latewood.core.metrics.custom import is_custom_metric
from latewood.core.metrics.scores import CLASSIFICATION_METRICS
from latewood.io.column_names import find_column_name
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import PARSER_VERSION, ColumnFormat, ReadOptions
from latewood.io.parsing.format_inference import AmbiguousFormatError, infer_column_format
from latewood.io.parsing.format_votes import count_format_votes
from latewood.io.parsing.numbers import NA_STRINGS, parse_number
from latewood.io.parsing.type_inference import is_digit_code_column
from latewood.io.read import ParsedTable, parse_column_with_format

MIN_DOMINANT_FRACTION = 0.9  # Of a column's non-null values, which must parse for it to be numeric or a date.
MAX_CLASS_COUNT = 200
MAX_NUMERIC_CLASSES = 12  # More distinct numbers are treated as measurements.
MIN_CLASS_ROWS = 3  # A value in fewer rows may be a typing error.
CARDINALITY_SAMPLE_SIZE = 10_000  # The number of leading rows that suffices to show that a target has many values.

_MAX_INTEGER_CLASSES = 10  # For integers to be treated as classes when no task is requested.
_UPPERCASE_CODE_PATTERN = re.compile(r"[A-Z]{2,5}")
_BOOLEAN_WORDS = {"YES", "NO", "TRUE", "FALSE"}


def get_requested_task(plan: Plan) -> TaskName | None:
    """Return the task that `plan` states or implies by its metric or loss, or None if it must be inferred."""
    if plan.task:
        return plan.task
    if not plan.metric or is_custom_metric(plan.metric):
        return "regression" if plan.loss else None
    return "classification" if plan.metric in CLASSIFICATION_METRICS else "regression"


def is_class_like(labels: pl.Series) -> bool:
    """Return whether `labels` are text, two values, or a few integers that are all frequent, unlike counts."""
    if labels.dtype == pl.String:
        return True
    distinct_count = labels.n_unique()
    if distinct_count == 2:
        return True
    if not 0 < distinct_count <= _MAX_INTEGER_CLASSES or not (labels.cast(pl.Float64) % 1 == 0).all():
        return False
    min_row_count = max(MIN_CLASS_ROWS, labels.len() / 50)
    return bool(labels.unique_counts().to_numpy().min() >= min_row_count)


def parse_labels(column: pl.Series, plan: Plan, column_format: ColumnFormat | None = None) -> pl.Series:
    """Return the target with null for missing values, and for unparseable text among many numbers.

    Args:
        column: The target as the reader parsed it.
        plan: Supplies the requested task, and the user's sentinel values in `missing`.
        column_format: Supplies `na_class_labels`: words such as "NA" that are classes in this target.

    Raises:
        LatewoodError: If the target holds dates.
    """
    if column.dtype == DATETIME_DTYPE:
        raise LatewoodError(
            f'the target "{column.name}" holds dates.', "Predict a number instead, such as the days until that date."
        )
    sentinel_texts = plan.missing.get(plan.target, ())
    if column.dtype == pl.String:
        column = column.str.strip_chars()
        lowercase_texts = column.str.to_lowercase()
        na_class_labels = list(column_format.na_class_labels) if column_format else []
        is_missing = lowercase_texts.is_in(list(NA_STRINGS)) & ~column.is_in(na_class_labels)
        is_missing |= lowercase_texts.is_in([text.casefold() for text in sentinel_texts])
        column = column.set(is_missing.fill_null(True), None)
        numbers = column.cast(pl.Float64, strict=False)
        numbers = numbers.set(~numbers.is_finite().fill_null(False), None)
        if not _is_numeric_target(column, numbers, get_requested_task(plan)):
            return column
        column = numbers
    sentinels = [number for number in map(parse_number, sentinel_texts) if number is not None]
    if not sentinels:
        return column
    return column.set(column.cast(pl.Float64).is_in(sentinels).fill_null(True), None)


def _is_numeric_target(texts: pl.Series, numbers: pl.Series, task: TaskName | None) -> bool:
    """Return whether `texts` should be replaced by `numbers`, their cast that has null for unparseable values."""
    if task:
        return task == "regression" and numbers.count() > 0
    if numbers.n_unique() <= MAX_NUMERIC_CLASSES or is_digit_code_column(texts):
        return False
    distinct_word_count = texts.filter(numbers.is_null()).drop_nulls().n_unique()
    return numbers.count() >= MIN_DOMINANT_FRACTION * texts.count() or 10 * distinct_word_count < numbers.n_unique()


def parse_target_column(table: ParsedTable, plan: Plan, options: ReadOptions) -> ParsedTable:
    """Parse the target again, if the generic type inference does not suit a target.

    A regression target is parsed as numbers even if most of its values are words. Classes are parsed as text if
    parsing them as numbers would merge two of them, and "NA" remains a class where it is plausibly one.

    Args:
        table: The training table, with its raw values.
        plan: Supplies the target, the requested task and the positive class.
        options: Supplies the user's `decimal` and `kinds`.

    Returns:
        `table`, or a copy with the target and its format replaced.

    Raises:
        AmbiguousFormatError: If the number format of a regression target is ambiguous.
    """
    name = plan.target
    task = get_requested_task(plan)
    raw_column = table.get_raw_column(name)
    column_format = table.formats[name]
    if raw_column.dtype != pl.String:
        return table
    if task == "regression":
        return _parse_as_numbers(table, name, options) if column_format.logical_type == "text" else table
    # The margin allows for several raw forms of each class.
    if raw_column.head(CARDINALITY_SAMPLE_SIZE).n_unique() > 5 * MAX_CLASS_COUNT:
        return table

    row_counts = Counter(dict(raw_column.str.strip_chars().drop_nulls().alias("text").value_counts().iter_rows()))
    if column_format.logical_type == "number":
        labels = parse_labels(table.frame[name], plan).drop_nulls()
        has_text_classes = table.is_typed and (task or plan.positive or is_class_like(labels))
        if not (has_text_classes or _has_numerically_equal_classes(row_counts, column_format, task)):
            return table
        column_format = ColumnFormat("text", parser_version=PARSER_VERSION)
    if column_format.logical_type != "text":
        return table

    na_class_labels = {*_find_na_classes(row_counts, name, options), *column_format.na_class_labels}
    column_format = msgspec.structs.replace(column_format, na_class_labels=tuple(sorted(na_class_labels)))
    return table.with_column(raw_column, column_format)


def _parse_as_numbers(table: ParsedTable, name: str, options: ReadOptions) -> ParsedTable:
    number_format = infer_column_format(name, count_format_votes(table.get_raw_column(name), "number"), options)
    if isinstance(number_format, AmbiguousFormatError):
        raise number_format
    return parse_column_with_format(table, name, number_format)


def _has_numerically_equal_classes(
    row_counts: Counter[str], column_format: ColumnFormat, task: TaskName | None
) -> bool:
    """Return whether texts that are equal as numbers, such as "01" and "1", are different classes.

    "3.1" and "3.10" are different versions if 3.9 has only one form. If every number has two forms, it is more likely
    that files with different formats were concatenated.
    """
    if len(row_counts) > (MAX_CLASS_COUNT if task else 2 * _MAX_INTEGER_CLASSES):
        return False
    decimal_mark = "," if column_format.notation == "," else "."
    numbers = [parse_number(text, decimal_mark) for text, count in row_counts.items() if count >= MIN_CLASS_ROWS]
    form_counts = Counter(number for number in numbers if number is not None)
    zero_padded_integers = [float(text) for text in row_counts if text.startswith("0") and text.isdecimal()]
    if any(integer != 0 and form_counts[integer] > 1 for integer in zero_padded_integers):
        return True
    fractional_form_counts = [form_count for number, form_count in form_counts.items() if number % 1]
    has_several_forms = any(form_count > 1 for form_count in fractional_form_counts)
    return has_several_forms and (1 in fractional_form_counts or len(form_counts) == 1 or task is not None)


def _find_na_classes(row_counts: Counter[str], name: str, options: ReadOptions) -> list[str]:
    """Return the forms of "NA" that are classes: all in a column declared as text, or "NA" among codes such as "EU"."""
    if any(find_column_name(str(key), [name]) and kind == "text" for key, kind in options.kinds.items()):
        return [text for text in row_counts if text.casefold() in ("na", "n/a")]
    other_texts = [text for text in row_counts if text.casefold() not in NA_STRINGS]
    are_codes = all(_UPPERCASE_CODE_PATTERN.fullmatch(text) and text not in _BOOLEAN_WORDS for text in other_texts)
    return ["NA"] if other_texts and are_codes and row_counts["NA"] >= MIN_CLASS_ROWS else []
