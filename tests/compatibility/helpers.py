"""Assertions that the tests of stored formats share."""

import polars as pl
from polars.testing import assert_frame_equal


def assert_frame_matches_csv(frame, expected_path):
    assert_frame_equal(frame, pl.read_csv(expected_path), rel_tol=1e-9, abs_tol=1e-9)
