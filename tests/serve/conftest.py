"""A small regression model, servers for it, and rows to send.

The model is a forest that predicts "price" from the date "sold", the categories "model", "size" and "state", and the
numbers "hours" and "power".
"""

import json

import pytest

import latewood as lw
from tests.datasets import make_auctions
from tests.serve.helpers import start_server

# None in `sys.modules` makes the import fail, so the server falls back to asyncio's event loop.
MAIN_WITHOUT_UVLOOP = "import sys; sys.modules['uvloop'] = None; from latewood.cli.app import main; main()"


@pytest.fixture(scope="package")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "model.lw"
    lw.fit(make_auctions(600), lw.Plan("price", time=("sold",), model="forest", trees=5)).save(path)
    return path


@pytest.fixture(scope="package")
def log_path(model_path):
    return model_path.with_name("predictions.jsonl")


@pytest.fixture(scope="package", params=[["-m", "latewood"], ["-c", MAIN_WITHOUT_UVLOOP]], ids=["uvloop", "asyncio"])
def server(request, model_path, log_path):
    with start_server(model_path, "--log", log_path, python_arguments=request.param) as client:
        yield client


@pytest.fixture(scope="package")
def rows():
    return json.loads(make_auctions(300).write_json())
