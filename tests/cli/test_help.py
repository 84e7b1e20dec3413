"""Tests of the text that `--help` prints."""

import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from latewood.cli.app import app

NONSTANDARD_TERMS = re.compile(r"\b(sealed|folder|side table|class of interest|blank|placeholder|study)", re.IGNORECASE)


@pytest.mark.parametrize("command_name", get_command(app).commands)
def test_help_uses_standard_terms(command_name):
    result = CliRunner().invoke(app, [command_name, "--help"])
    assert result.exit_code == 0
    assert NONSTANDARD_TERMS.findall(" ".join(result.output.split())) == []
