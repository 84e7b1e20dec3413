"""Tests that the JSON schemas of `model.json` and `run.json` match those pinned for the current format version.

Until that version is released, run this file with `PIN_FORMAT=1` to pin a deliberate change.
"""

import json
import os

import msgspec

import latewood as lw
from latewood.model.persistence.archive import FORMAT_VERSION
from latewood.runs.record import RunRecord
from tests.paths import FIXTURES_DIRECTORY


def is_ignored_entry(key, value):
    """Return whether a schema entry is documentation, or an empty default, which only some msgspec versions write."""
    is_documentation = key in ("title", "description") and isinstance(value, str)
    is_empty_default = key == "default" and value in ([], {})
    return is_documentation or is_empty_default


def drop_ignored_entries(node):
    return {key: value for key, value in node.items() if not is_ignored_entry(key, value)}


def build_json_schema(record_type):
    """Return the JSON schema of `record_type`, in which types that msgspec does not support are strings."""
    schema = msgspec.json.schema(record_type, schema_hook=lambda _: {"type": "string"})
    return json.loads(msgspec.json.encode(schema), object_hook=drop_ignored_entries)


def test_schemas_match_pinned_schemas():
    pinned_path = FIXTURES_DIRECTORY / f"format-{FORMAT_VERSION}" / "schema.json"
    schemas = {"model.json": build_json_schema(lw.Model), "run.json": build_json_schema(RunRecord)}
    if os.environ.get("PIN_FORMAT"):
        pinned_path.write_text(json.dumps(schemas, sort_keys=True) + "\n")
    assert schemas == json.loads(pinned_path.read_text())
