"""Fixtures for the tests of incremental updates."""

import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    FAST_OPTIONS,
    PANEL_PLAN,
    STORED_COUNT,
    get_weeks,
    make_timestamped_orders,
)


@pytest.fixture(scope="module")
def panel_model():
    """A model that was fitted on the first 60 weeks of `PANEL`."""
    return lw.fit(get_weeks(0, 60), PANEL_PLAN, threads=1)


@pytest.fixture
def run_directory(tmp_path):
    """A saved run that was trained on the first `STORED_COUNT` timestamped orders, with an inferred row key."""
    lw.train(make_timestamped_orders()[:STORED_COUNT], "price", time="placed", out=tmp_path / "run", **FAST_OPTIONS)
    return tmp_path / "run"
