"""Formatting of argument names for messages, in the syntax of the interface in use: CLI, HTTP or Python."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# The Python keywords whose command-line flag and JSON key have another name.
_FLAG_BY_KEYWORD = {"kinds": "kind", "of_class": "class", "quantiles": "quantile"}

_uses_cli_flags = False
_uses_json_keys = ContextVar("uses_json_keys", default=False)


def use_cli_flags() -> None:
    """Format arguments as command-line flags for the rest of this process."""
    global _uses_cli_flags
    _uses_cli_flags = True


@contextmanager
def use_json_keys() -> Iterator[None]:
    """Format arguments as the keys of an HTTP request's body within this context."""
    token = _uses_json_keys.set(True)
    try:
        yield
    finally:
        _uses_json_keys.reset(token)


def format_argument(name: str, value: Any = None) -> str:
    """Format an argument as the user would write it: `--drop tax`, `"drop": "tax"` or `drop="tax"`.

    Args:
        name: The Python keyword.
        value: The Python value. With None, only the name is shown: `--drop`, `"drop"` or `drop=`.
    """
    if _uses_json_keys.get():
        key = json.dumps(_FLAG_BY_KEYWORD.get(name, name))
        return key if value is None else f"{key}: {_to_json(value)}"
    if _uses_cli_flags:
        return shlex.join(to_cli_arguments(name, value))
    if value is None:
        return f"{name}="
    return f"{name}={value if isinstance(value, bool) else _to_json(value)}"


def to_cli_arguments(name: str, value: Any) -> list[str]:
    """Convert the Python keyword argument `name=value` to unquoted command-line tokens.

    None and True give the flag alone. A list repeats the flag for each item, and a mapping for each `KEY=A,B` entry.
    """
    flag = "--" + _FLAG_BY_KEYWORD.get(name, name).replace("_", "-")
    if value is None or value is True:
        return [flag]
    if isinstance(value, Mapping):
        value = [f"{column}={','.join(map(str, _to_list(items)))}" for column, items in value.items()]
    return [token for item in _to_list(value) for token in (flag, str(item))]


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
