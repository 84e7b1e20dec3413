"""Parses the user's `tables` and `join` arguments into one `RelatedTableSpec` for each related table."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latewood.core.arguments import format_argument
from latewood.core.config.joins import AvailabilityRule, PeriodLabel
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.core.passwords import redact_passwords
from latewood.data.options import ReadOverrides
from latewood.data.sizes import parse_duration_seconds
from latewood.io.dataframe import is_arrow_table, is_frame
from latewood.io.options import ReadOptions
from latewood.io.sources import is_path_source
from latewood.io.sql.urls import is_url

_COLUMN_LIST_SETTINGS = ("key", "main_key", "time", "drop", "end", "at_end", "id")
_DURATION_SETTINGS = ("period", "delay")
_CHOICES_BY_SETTING = {"known": ("before", "same_time", "always"), "dated_by": ("start", "end")}
_READ_SETTINGS = tuple(ReadOverrides.__annotations__)
_ALL_SETTINGS = (
    "file",
    "name",
    "via",
    *_CHOICES_BY_SETTING,
    *_COLUMN_LIST_SETTINGS,
    *_DURATION_SETTINGS,
    *_READ_SETTINGS,
)


@dataclass(frozen=True, repr=False)  # No repr, since `source` may hold a password.
class RelatedTableSpec:
    """A related table and the settings that the user declared for it. A setting that is None is inferred.

    Attributes:
        name: The prefix of the columns that it adds.
        source: A frame, or a list of paths or database URLs.
        read_options: How to read `source`.
        key: Its columns to join on.
        main_key: The matching columns of the main table, or of the table `via`.
        time: Its time columns. An empty tuple makes it a lookup.
        drop: Columns to exclude.
        known: Whether a main row reads strictly earlier rows, also those at its own time, or rows known in advance.
        via: The name of another related table, if this is a lookup of that one.
        end: The date columns that end a validity range or an event.
        at_end: The columns that are filled in at that end.
        id: The columns that identify a row, together with its key and time.
        period: Seconds that each row covers.
        delay: Seconds from the end of that period until the row may be read.
        dated_by: Whether a row's time is the start or the end of its period.
    """

    name: str
    source: Any
    read_options: ReadOptions = field(default_factory=ReadOptions)
    key: tuple[str, ...] | None = None
    main_key: tuple[str, ...] | None = None
    time: tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    known: AvailabilityRule | None = None
    via: str | None = None
    end: tuple[str, ...] | None = None
    at_end: tuple[str, ...] | None = None
    id: tuple[str, ...] | None = None
    period: float | None = None
    delay: float | None = None
    dated_by: PeriodLabel | None = None


def parse_table_specs(tables: Any, join: Any = ()) -> list[RelatedTableSpec]:
    """Return a spec for each entry of `tables`, then of `join`. No table is read.

    Args:
        tables: The path of a TOML file, a mapping of names to entries, a list of entries, one entry, or None. An entry
            is a mapping of settings, or just a path, database URL or frame.
        join: A list of further entries, one entry, or None.

    Raises:
        LatewoodError: If the TOML file cannot be read, or a setting is unknown or invalid.
    """
    base_directory = Path()
    if isinstance(tables, str | Path) and str(tables).casefold().endswith(".toml"):
        toml_path = Path(tables).expanduser()
        base_directory = toml_path.parent
        tables = _read_toml_entries(toml_path)
    if isinstance(tables, Mapping):
        specs = [_parse_entry(entry, name, base_directory) for name, entry in tables.items()]
    else:
        specs = [_parse_entry(entry, None, base_directory) for entry in _to_list(tables)]
    return specs + [_parse_entry(entry, None, Path()) for entry in _to_list(join)]


@contextmanager
def add_table_name_to_errors(name: str) -> Iterator[None]:
    """Re-raise a `LatewoodError` with the related table's `name`, and a remedy that says where its settings go."""
    try:
        yield
    except LatewoodError as error:
        remedy = error.remedy
        if format_argument("tables") not in remedy:
            remedy += f" A related table's own settings go in its entry in {format_argument('tables')}."
        raise LatewoodError(f'in the related table "{name}", {error.problem}', remedy) from None


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_toml_entries(path: Path) -> list[Any]:
    remedy = "Give each related table a [[side]] entry, as docs/related-tables.md shows."
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise LatewoodError(f'"{path}" cannot be read as TOML ({error}).', remedy) from None
    if not isinstance(document.get("side"), list):
        raise LatewoodError(f'"{path}" names no related table.', remedy)
    return document["side"]


def _parse_entry(entry: Any, name: str | None, base_directory: Path) -> RelatedTableSpec:
    """Parse one entry. `name` overrides its own, and its relative paths start from `base_directory`."""
    settings = dict(entry) if isinstance(entry, Mapping) else {"file": entry}
    _validate_settings(settings)
    settings = _split_table_suffix(settings, base_directory)
    source = settings["file"]
    file_stem = None
    if is_path_source(source):
        source = [path if is_url(path) else base_directory / Path(path).expanduser() for path in _to_list(source)]
        if not is_url(source[0]):
            file_stem = Path(redact_passwords(source[0])).name.split(".")[0]
    name = name or settings.get("name") or settings.get("table") or file_stem or "side"

    declared: dict[str, Any] = {setting: settings.get(setting) for setting in ("via", *_CHOICES_BY_SETTING)}
    for setting in _COLUMN_LIST_SETTINGS:
        if setting in settings:
            declared[setting] = tuple(map(str, _to_list(settings[setting])))
    for setting in _DURATION_SETTINGS:
        if settings.get(setting) is not None:
            declared[setting] = _parse_duration(settings[setting], setting)
    read_options = ReadOptions(**{setting: settings[setting] for setting in _READ_SETTINGS if setting in settings})
    return RelatedTableSpec(" ".join(str(name).split()), source, read_options, **declared)


def _validate_settings(settings: Mapping[str, Any]) -> None:
    for setting in settings:
        if setting not in _ALL_SETTINGS:
            raise make_unknown_name_error("setting of a related table", setting, _ALL_SETTINGS)
    source = settings.get("file")
    if not (is_path_source(source) or is_frame(source) or is_arrow_table(source)):
        raise LatewoodError("a related table has no file.", 'Give it "file": a path, a database or a frame.')
    for setting, choices in _CHOICES_BY_SETTING.items():
        if settings.get(setting) not in (None, *choices):
            raise make_unknown_name_error(f"value of {setting}", str(settings[setting]), choices)


def _split_table_suffix(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `settings` with a `file` of the form DATABASE#TABLE split into `file` and `table`."""
    source = settings["file"]
    match = re.fullmatch(r"(.+)#([^@/]+)", source) if isinstance(source, str) else None
    if not match:
        return settings
    database, table_name = match.groups()
    if not redact_passwords(source).endswith(f"#{table_name}"):  # The suffix may be part of a password.
        if settings.get("table") or settings.get("query"):
            return settings
        raise LatewoodError(
            f'the password in "{redact_passwords(source)}" is followed by, or contains, a "#".',
            "Put the password before the host, as in postgresql://USER:***@HOST/DATABASE#TABLE, "
            f"or give the table or query in {format_argument('tables')}.",
        )
    if is_url(source) or not (base_directory / source).exists():  # A file's name may contain a "#".
        return settings | {"file": database, "table": table_name}
    return settings


def _parse_duration(value: Any, setting: str) -> float:
    try:
        return parse_duration_seconds(value, setting)
    except LatewoodError as error:  # Its message names a command-line option, which this setting is not.
        raise LatewoodError(f'{setting} = "{value}" of a related table is not a duration.', error.remedy) from None
