"""Tests that the examples in the manual run, and that it documents every finding code and `Plan` field.

A finding is a diagnostic about the data or the model, and a `Plan` is a model's configuration.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import typing
from dataclasses import fields
from pathlib import Path

import pytest

import latewood as lw
from latewood.core.findings import FindingCode
from tests.paths import PROJECT_DIRECTORY

TIMEOUT_SECONDS = 400  # For all the examples of one page in one language.


def extract_code_blocks(page, language):
    """Return the contents of the fenced code blocks in `language` in the Markdown file `page`."""
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT_DIRECTORY / page).read_text(), re.DOTALL)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_script(command, working_directory):
    """Run `command` with this environment's executables on `PATH`, assert that it succeeds, and return its output."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.skipif(not shutil.which("curl"), reason="the tutorial needs curl")
@pytest.mark.parametrize(
    "pages", [["README.md", "docs/scikit-learn.md"], ["docs/tutorial.md"], ["docs/guides.md", "docs/forecasting.md"]]
)
def test_documented_examples_run(pages, tmp_path):
    shutil.copytree(PROJECT_DIRECTORY / "examples", tmp_path / "examples")
    port = find_free_port()  # Replaces the port of the server examples, 8000, which may be in use.
    output = ""
    for page in pages:
        # Blocks that install or build the package are skipped.
        shell_blocks = [block for block in extract_code_blocks(page, "sh") if not block.startswith(("make ", "pip "))]
        shell_script = "".join(shell_blocks).replace("8000", str(port))
        python_script = "".join(extract_code_blocks(page, "python"))
        output += run_script(["bash", "-e", "-c", shell_script], tmp_path)
        output += run_script([sys.executable, "-c", python_script], tmp_path)
    assert "Test evaluations so far: 1" in output
    queries_server = "README.md" not in pages
    assert ('{"predictions":[{"prediction":' in output) == queries_server


@pytest.mark.parametrize(
    ("page", "names"),
    [("findings.md", typing.get_args(FindingCode)), ("reference.md", [field.name for field in fields(lw.Plan)])],
)
def test_finding_codes_and_plan_fields_are_documented(page, names):
    text = (PROJECT_DIRECTORY / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
