"""Tests that passwords in URLs and connection strings are redacted."""

from pathlib import Path

import pytest

import latewood as lw
from latewood.api.train_command import build_train_command
from latewood.core.output_checks import check_output_path
from latewood.core.passwords import redact_message, redact_passwords
from latewood.io.sql.urls import parse_database_url

# Each password contains the markers AAA and BBB, to detect partial redaction. No connection is ever opened.
CONNECTION_STRINGS = [
    "xy://ann:AAA@BBB/word@host/db",
    "xy://ann:AAA:BBB@host",
    "xy://ann:AAA BBB@host",
    'xy://ann:AAA"BBB@host',
    "xy://:AAA#BBB@host",
    "xy://ann@corp:AAA?BBB@host",
    "xy://host/db?user=ann&password=AAA@BBB",
    "xy://host/db?sslpassword=AAA;BBB&user=ann",
    "xy://host/?odbc_connect=UID%3Dann%3BPWD%3DAAA%20BBB",
    "jdbc:xy://host:1/shop?user=ann&password=AAA-BBB",
    "jdbc:sqlserver://host;user=ann;password={AAA;BBB};encrypt=true",
    "jdbc:oracle:thin:ann/AAABBB@host:1521:shop",
    "host=db user=ann password=AAA.BBB dbname=shop",
    "host=db password = 'AAA \\' x=BBB' dbname=shop",
    "Server=host;User Id=ann;Password=AAA BBB;",
    'Server=host;Password="AAA;BBB";',
    "Driver={PostgreSQL};Server=host;PWD=AAA/BBB",
    "ann:AAA-BBB@tcp(host:3306)/shop",
    "ann:AAA-BBB@host:5432/shop",
]


@pytest.mark.parametrize("text", CONNECTION_STRINGS)
def test_password_is_absent_from_errors_and_recorded_command(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = [redact_passwords(text), build_train_command(text, {"join": [text]})]
    for call in (lw.inspect, lw.load, lambda value: check_output_path(Path(value), (".csv",))):
        with pytest.raises(lw.LatewoodError) as error_info:
            call(text)
        outputs.append(repr(error_info.value))
    assert not [output for output in outputs if "AAA" in output or "BBB" in output]


def test_parse_database_url_rejects_unescaped_at_sign_in_password():
    pytest.importorskip("sqlalchemy")
    with pytest.raises(lw.LatewoodError, match="%40"):
        parse_database_url("postgresql://127.0.0.1:1/shop?password=AAA@BBB")


def test_train_command_redacts_password_in_query():
    query = "select * from dblink('host=db password=AAA', 'select 1') as t(a int)"
    assert "AAA" not in build_train_command("shop.sqlite", {"query": query})


@pytest.mark.parametrize(
    "message",
    [
        'there is no file "C:/data/a@b.csv".',
        '"postgresql://ann@db:5432/shop" answered: password authentication failed for user "ann@corp"',
        "Pass --kind forgot_password=text.",
        'the column "password" holds "10:30 a@b.org".',
    ],
)
def test_redact_message_preserves_text_without_password(message):
    assert redact_message(message) == message


def test_cli_usage_error_redacts_password(run_cli):
    # The extra argument causes a usage error (exit status 2), whose message repeats it.
    result = run_cli("test", "run", "xy://ann:AAA@host/db", "host=db password=BBB", status=2)
    assert "xy://ann:***@host/db" in result.stderr
    assert "BBB" not in result.stderr
