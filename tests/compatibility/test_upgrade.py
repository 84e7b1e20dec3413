"""Tests that the upgrade steps from format 2 tag the target with its task, and report a malformed file as corrupt.

`load` upgrades a model file of an older format version. The file is a ZIP archive, whose model.json holds the fitted
target and the plan, which is the model's configuration.
"""

import json
import zipfile

import pytest

import latewood as lw
from tests.paths import FIXTURES_DIRECTORY

MODEL_PATHS = sorted(FIXTURES_DIRECTORY.glob("format-2/models/*.lw"))


def test_upgraded_target_has_the_task_of_its_plan():
    models = [lw.load(path) for path in MODEL_PATHS]
    assert [model.target.task for model in models] == [model.plan.task for model in models]
    assert {model.target.task for model in models} == {"regression", "classification"}


@pytest.mark.parametrize("fields", [{"target": None}, {"target": []}, {"members": [{}]}, {"members": 3}], ids=str)
def test_load_rejects_field_that_cannot_be_upgraded(fields, tmp_path):
    with zipfile.ZipFile(MODEL_PATHS[0]) as source, zipfile.ZipFile(tmp_path / "model.lw", "w") as destination:
        document = json.loads(source.read("model.json"))
        document["model"] |= fields
        for name in source.namelist():
            destination.writestr(name, json.dumps(document) if name == "model.json" else source.read(name))
    with pytest.raises(lw.LatewoodError, match="unexpected shape"):
        lw.load(tmp_path / "model.lw")
