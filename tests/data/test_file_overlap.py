"""Tests that rows shared by overlapping files count once, and that chance duplicates all count.

A `Plan` is a model's configuration, whose first argument names the target. `profile.row_count` is the number of
training rows, and `update_buffer` holds the rows that `update` has added since. `make_auctions` returns distinct sales
with the date "sold" and the target "price".
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions


def write_csv_files(directory, frames):
    paths = [directory / f"part-{index}.csv" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.write_csv(path)
    return paths


def test_overlapping_files_fit_same_model_as_their_union(tmp_path):
    table = make_auctions(400)
    table = pl.concat([table[:251], table[250:]])  # One row occurs twice, within the overlap.
    plan = lw.Plan("price", time="sold", trees=3)
    overlapping_model = lw.fit(write_csv_files(tmp_path, [table[:300], table[200:]]), plan)
    assert overlapping_model.profile.row_count == 401
    assert overlapping_model.predict(table).equals(lw.fit(write_csv_files(tmp_path, [table]), plan).predict(table))


@pytest.mark.parametrize(("file_count", "value_count"), [(2, 3), (2, 300), (40, 3), (40, 300), (40, 3000)])
def test_chance_duplicates_between_files_are_kept(tmp_path, file_count, value_count):
    generator = np.random.default_rng(0)
    table = pl.DataFrame({"size": generator.integers(value_count, size=400), "sold": generator.choice(["a", "b"], 400)})
    paths = write_csv_files(tmp_path, list(table.iter_slices(400 // file_count)))
    assert lw.fit(paths, lw.Plan("sold", trees=3)).profile.row_count == 400


def test_fit_and_update_drop_same_overlap_among_frequent_duplicates(tmp_path):
    generator = np.random.default_rng(0)
    # Each day has 20 rows but only 4 distinct ones, so most rows also have chance duplicates.
    days = np.datetime64("2020-01-01") + np.arange(600) // 20
    table = pl.DataFrame(
        {"day": days, "size": generator.integers(2, size=600), "sold": generator.choice(["a", "b"], 600)}
    )
    plan = lw.Plan("sold", time="day", trees=3)
    # The files share 100 rows, so their union has 300.
    paths = write_csv_files(tmp_path, [table[300:500], table[400:]])
    assert lw.fit(paths, plan).profile.row_count == 300
    assert len(lw.fit(table[:300], plan).update(paths).update_buffer.buffered_rows) == 300
