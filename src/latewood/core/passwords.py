"""Redaction of passwords in URLs and connection strings."""

import re
from pathlib import Path

_PASSWORD_KEY = r"(?:password|passwd|pwd|passphrase)\d?"
_QUOTED_VALUE = r"""'(?:\\.|''|[^'\\])*'|"(?:""|[^"])*"|\{(?:\}\}|[^}])*\}"""
_URL_PARAMETER = re.compile(
    rf"(?i)([?&](?:[\w.-]*{_PASSWORD_KEY}|pass|odbc_connect|\w*(?:token|secret))(?:=|%3D))[^&\n]*"
)
# libpq separates its pairs with spaces; ODBC and ADO.NET do so with semicolons, and allow spaces in a value.
_KEY_VALUE_PAIR = re.compile(
    rf"(?i)((?<![\w?&])(?:(?:ssl|pg|db|mysql|key|trust|store)_?)*{_PASSWORD_KEY}\s*=\s*)"
    rf"(?:{_QUOTED_VALUE}|[^;\n]*?(?=[;\n]|\s\w+\s*=|$))"
)
# `scheme://user:password@`, also after pathlib has turned :// into :/.
_USER_INFO = re.compile(r"(?s)(\w\w:(?://[^:]*|/[^\s:/]*)):.*@")
# `user:password@` without a scheme, and Oracle's `user/password@`.
_BARE_USER_INFO = re.compile(r"(?i)(jdbc:oracle:\w+:[^/@]*/|^[a-z][\w.-]+:(?![/\\\s]|oracle:)).*@")
# A URL, also after pathlib has turned :// into :/, or a libpq, ODBC or ADO.NET connection string.
_CONNECTION_STRING = re.compile(
    r"(?is)[a-z][\w+]+:/|jdbc:|[a-z][\w.-]+:[^/\\]*@|(?:\w[\w ]*=.*[\s;])?(?:password|pwd)\s*="
)


def is_connection_string(path: Path) -> bool:
    """Return whether `path` is a URL, or a connection string with a password, that was taken for a path."""
    return _CONNECTION_STRING.match(path.as_posix()) is not None


def redact_passwords(value: object) -> str:
    """Return `value`, which may be a URL, a connection string or a query, as text with `***` for each password."""
    text = _URL_PARAMETER.sub(r"\1***", str(value))
    text = _KEY_VALUE_PAIR.sub(r"\1***", text)
    head, at_sign, tail = text.rpartition("@")  # A password may contain an @, so the host follows the last one.
    head = _USER_INFO.sub(r"\1:***@", head + at_sign)
    return _BARE_USER_INFO.sub(r"\1***@", head) + tail


def redact_message(message: str) -> str:
    """Redact the passwords in `message`. Quoted values are redacted separately, to preserve the text after them."""
    parts = re.split(r'((?<!\S)"|"(?=[.,:)?]*(?:\s|$)))', message)
    return "".join(map(redact_passwords, parts))
