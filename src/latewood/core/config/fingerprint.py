"""A stable hash of a model's configuration (`Plan`).

Fields that a later storage format added are hashed only if they differ from their defaults, so the hashes in older
files remain valid.
"""

import hashlib
from dataclasses import fields, is_dataclass
from types import MappingProxyType
from typing import Any

import msgspec

# Metadata for a dataclass field that format 2 lacked. Saved scores and test evaluations are keyed by the fingerprint.
SINCE_FORMAT_3 = MappingProxyType({"since_format": 3})


def compute_fingerprint(settings: Any) -> str:
    """Return 16 hexadecimal digits that identify the dataclass `settings`, nested dataclasses included."""
    encoded = msgspec.json.encode(_omit_new_default_fields(settings), order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:16]


def _omit_new_default_fields(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_omit_new_default_fields(item) for item in value]
    if not is_dataclass(value):
        return value
    return {
        field.name: _omit_new_default_fields(getattr(value, field.name))
        for field in fields(value)
        if "since_format" not in field.metadata or getattr(value, field.name) != field.default
    }
