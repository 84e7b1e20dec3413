"""Hypothesis profiles, and the fixtures that all test packages share.

A plan is a model's configuration. In it, `means` lists the column groups to target-encode, `model="blend"` is an
ensemble of a forest and boosting, and `most_rounds` is the maximum number of boosting rounds. A run directory is where
`train` saves a model with its plan, rows and report.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import latewood as lw
from tests.datasets import make_auctions, make_churn

REAL_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"

# A shell starts background jobs with SIGINT ignored. Child processes inherit that, so tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=3000, deadline=None, database=None, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def isolated_home_directory(tmp_path, monkeypatch):
    """Give each test its own `LATEWOOD_HOME`, where evaluations on test sets are recorded."""
    monkeypatch.setenv("LATEWOOD_HOME", str(tmp_path / "state"))


@pytest.fixture
def real_data_directory():
    """The directory of real datasets, outside the repository. The test is skipped if it does not exist."""
    if not REAL_DATA_DIRECTORY.is_dir():
        pytest.skip(f"the real datasets are not in {REAL_DATA_DIRECTORY}")
    return REAL_DATA_DIRECTORY


@pytest.fixture
def run_cli(tmp_path):
    """A function that runs `latewood` in `tmp_path`, asserts its exit `status`, and returns the `CompletedProcess`."""

    def run_command(*arguments, status=0):
        process = subprocess.run(
            [sys.executable, "-m", "latewood", *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ,
        )
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        return process

    return run_command


@pytest.fixture(scope="session")
def all_features_plan():
    """A plan for `make_auctions` with target encoding, lag features, a trend, recency weights and an ensemble."""
    return lw.Plan(
        "price",
        metric="rmsle",
        time=("sold",),
        means=(("model",), ("model", "state")),
        entity=("model",),
        history="baseline",
        trend="index+slope",
        trend_by="state",
        half_life_days=900,
        one_hot=("size",),
        model="blend",
        trees=20,
        feature_share=0.6,
        most_rounds=150,
    )


@pytest.fixture(scope="session")
def price_model(all_features_plan):
    """A regression model of `make_auctions`, fitted with `all_features_plan`."""
    return lw.fit(make_auctions(3000, inflation=0.15), all_features_plan)


@pytest.fixture(scope="session")
def class_model():
    """A calibrated three-class ensemble, fitted on `make_churn`."""
    plan = lw.Plan(
        "outcome", time=("day",), means=(("customer",),), model="blend", calibration="recent", trees=20, most_rounds=40
    )
    return lw.fit(make_churn(2000, classes=3), plan)


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory):
    """A run directory trained on `make_auctions`. It is shared, so a test must copy it before modifying it."""
    directory = tmp_path_factory.mktemp("trained")
    make_auctions(1500, inflation=0.15, running_id=True).write_csv(directory / "sales.csv")
    lw.train(directory / "sales.csv", "price", time="sold", metric="rmsle", out=directory / "run")
    return directory / "run"
