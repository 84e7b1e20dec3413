"""Tests of `build_train_command`, and that passwords stay out of commands and related table names.

`build_train_command` returns the `latewood train` command that reproduces a call of `train`. A plan is a model's
configuration. A related table is joined to the main table, and `URL#name` selects it from a database.
"""

import shlex
from datetime import timedelta

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import latewood as lw
from latewood.api.train_command import PLAN_OPTIONS, build_train_command
from latewood.cli.app import app
from latewood.core.arguments import to_cli_arguments
from latewood.core.errors import LatewoodError
from latewood.relational.specs import parse_table_specs
from tests.datasets import make_readings


def test_build_train_command_converts_options_to_cli_form():
    command = build_train_command("a.csv", {"quantiles": [0.9], "horizon": timedelta(30)})
    assert command == "latewood train a.csv --quantile 0.9 --horizon 2592000s"


@pytest.mark.parametrize("source", ["host=db password=head/tail", "Server=db;Pwd=head/tail;"])
def test_related_table_name_omits_password(source):
    name = parse_table_specs(None, [source])[0].name
    assert "head" not in name
    assert "tail" not in name


def test_hash_in_password_is_not_parsed_as_table_name():
    url = "postgresql://ann@db/shop?password=head#tail"
    with pytest.raises(LatewoodError, match="password") as raised:
        parse_table_specs(None, [url])
    assert "tail" not in str(raised.value)
    [table_spec] = parse_table_specs([{"file": url, "table": "towns"}])
    assert (table_spec.name, table_spec.source) == ("towns", [url])


def test_plan_options_all_have_cli_flags():
    flags = {flag for parameter in get_command(app).commands["train"].params for flag in parameter.opts}
    assert {to_cli_arguments(name, None)[0] for name in PLAN_OPTIONS} <= flags


def test_build_train_command_keeps_boolean_label_and_redacts_only_password():
    command = build_train_command("a.csv", {"positive": False, "join": ["postgresql://ann:secret@db/shop#towns"]})
    assert shlex.split(command)[3:] == ["--positive", "False", "--join", "postgresql://ann:***@db/shop#towns"]


@pytest.mark.parametrize(
    "options",
    [
        {"target": "y", "time": "t", "model": "forest", "trees": 3, "derived": False, "budget": 1},
        {"plan": lw.Plan("y", time=("t",), trees=3), "missing": {"x": ["1,5"]}},
    ],
)
def test_recorded_command_reproduces_plan(options, tmp_path):
    """Each case has an option with no command-line form, so the command must fit the saved plan."""
    rows = make_readings(200)
    rows.write_csv(tmp_path / "rows.csv")
    run = lw.train(tmp_path / "rows.csv", out=tmp_path / "run", threads=1, **options)
    result = CliRunner().invoke(app, [*shlex.split(run.record.command)[1:], "--threads", "1"])
    assert result.exit_code == 0, result.exception
    model = lw.load(tmp_path / "run")
    assert model.plan == run.plan
    assert model.test_row_count == run.model.test_row_count
