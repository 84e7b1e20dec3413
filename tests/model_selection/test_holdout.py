"""Tests of splitting a table into training, validation and test sets.

Set sizes are listed in that order, and the last two are each 15% of the rows by default. `Split.fold` holds the
training and validation sets. A table with no time column is split at random.
"""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions, make_churn

DAILY_FRAME = pl.DataFrame(
    {"day": [date(2020, 1, 1) + timedelta(row) for row in range(366)], "x": np.arange(366) % 7, "y": np.arange(366.0)}
)


def get_set_sizes(split):
    return [summary.rows for summary in split.sets]


def test_split_sorts_rows_by_parsed_time():
    shuffled = DAILY_FRAME.sample(fraction=1, shuffle=True, seed=0).with_columns(pl.col("day").dt.strftime("%d/%m/%Y"))
    split = lw.split(shuffled, "y", time="day")
    assert get_set_sizes(split) == [256, 55, 55]
    assert split.fold.valid.frame["y"].to_list() == list(range(256, 311))


def test_split_keeps_equal_times_in_one_set():
    frame = pl.DataFrame(
        {"day": ["2020-01-01"] * 100 + ["2020-01-02"] * 60 + ["2020-01-03"] * 90, "y": np.arange(250.0)}
    )
    assert [summary.share for summary in lw.split(frame, "y", time="day").sets] == [0.4, 0.24, 0.36]
    with pytest.raises(lw.LatewoodError, match="2 distinct times"):
        lw.split(frame[:160], "y", time="day")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"test": 30, "valid": "10%"}, [299, 37, 30]),
        ({"test": "2w", "valid": timedelta(10)}, [342, 10, 14]),
        ({"test": "1mo", "valid": "2 months"}, [274, 61, 31]),
        ({"test": "2020-12-01", "valid": date(2020, 11, 1)}, [305, 30, 31]),
        ({"test": "2020-10-01..2020-10-31", "valid": "2020-06..2020-07"}, [152, 61, 31]),
        ({"test": 0}, [311, 55, 0]),
        # The 5 days before each of the validation and test sets are excluded.
        ({"test": 30, "valid": 30, "gap": "5d"}, [296, 30, 30]),
        # The forecast horizon is the default size of the validation set.
        ({"test": 30, "horizon": "60d"}, [276, 60, 30]),
    ],
)
def test_split_size_options_give_expected_row_counts(options, expected):
    assert get_set_sizes(lw.split(DAILY_FRAME, "y", time="day", **options)) == expected


def test_split_uses_whole_test_file_and_warns_of_overlap(tmp_path):
    DAILY_FRAME[300:].write_csv(tmp_path / "later.csv", date_format="%d.%m.%Y")
    assert get_set_sizes(lw.split(DAILY_FRAME[:300], "y", time="day", test=tmp_path / "later.csv")) == [255, 45, 66]
    assert lw.split(DAILY_FRAME, "y", time="day", test=tmp_path / "later.csv").findings[0].code == "test-not-later"


def test_split_requires_time_option_for_table_with_dates():
    with pytest.raises(lw.LatewoodError, match=r'time="day".*time_order=True.*no_time=True'):
        lw.split(DAILY_FRAME, "y")


def test_split_reports_rows_without_target_or_time():
    frame_with_nulls = DAILY_FRAME.with_columns(pl.col("y").replace([3, 4], None), pl.col("day").shift(1))
    assert (
        lw.split(frame_with_nulls, "y", time="day").findings[0].message
        == "Left out: 2 rows with no target, 1 row with no time."
    )


def test_random_split_keeps_duplicate_rows_together():
    frame = make_auctions(400).drop("sold")
    fold = lw.split(pl.concat([frame, frame]), "price", test=0).fold
    assert len(fold.train) + len(fold.valid) == 800
    assert not set(fold.train.frame["price"]) & set(fold.valid.frame["price"])
    study = lw.tune(fold, model="forest", trees=10)
    # The search validates this small, unordered table by k-fold.
    assert study.validation.folds == 5


def test_random_split_keeps_groups_together_and_stratifies_classes():
    # `rarity` makes the class "Yes" rare.
    frame = make_churn(2000, rarity=4).drop("day")
    grouped = lw.split(frame, "outcome", group="customer").fold
    stratified = lw.split(frame, "outcome").fold
    assert not set(grouped.train.frame["customer"]) & set(grouped.valid.frame["customer"])
    assert (stratified.valid.frame["outcome"] == "Yes").sum() == pytest.approx(
        0.15 * (frame["outcome"] == "Yes").sum(), abs=1
    )


@pytest.mark.parametrize(("extra_days", "row_count"), [(365, 1), (3650, 1), (3650, 20), (36_500, 200)])
def test_split_end_is_robust_to_postdated_label_times(extra_days, row_count):
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(900, size=3000))
    labels = rng.random(3000) < 0.25
    # Positive labels arrive within 10 days, and negative ones after about 100.
    arrival_days = days + np.where(labels, rng.integers(10, size=3000), rng.integers(80, 120, 3000))
    start = np.datetime64("2021-01-01")

    # `known_at` names the column of label arrival times. The table is exported on day 900, and `split` excludes the
    # rows that are too recent by then for a slow label. Arrival times after the export must not move that cutoff.
    def find_last_test_time(label_days):
        frame = pl.DataFrame({"day": start + days, "x": rng.random(3000), "y": labels, "at": start + label_days})
        return lw.split(frame.filter(arrival_days < 900), "y", time="day", known_at="at").sets[-1].last

    postdated_days = arrival_days.copy()
    postdated_days[2000 : 2000 + row_count] += extra_days
    assert find_last_test_time(postdated_days) == pytest.approx(find_last_test_time(arrival_days), abs=2 * 86_400)
