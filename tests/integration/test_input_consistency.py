"""Tests that results do not depend on the kind of source, the order of its columns or the case of its labels."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from latewood.data.read_counts import ReadCounts
from latewood.io.options import ReadOptions

FUEL_PRICES = np.random.default_rng(0).uniform(1.2, 2.2, 300).round(3).tolist()
TRAINING_FRAME = pl.DataFrame(
    {
        "fuel": [f"{price:.3f}" for price in FUEL_PRICES],
        "due": [f"{date(2024, 1, 1) + timedelta(index):%m/%d/%Y}" for index in range(300)],
        "y": [100 * price + index for index, price in enumerate(FUEL_PRICES)],
    }
)


@pytest.mark.parametrize("is_trained_from_file", [False, True])
def test_duration_predictions_match_across_record_frame_and_file(is_trained_from_file, tmp_path):
    frame = pd.DataFrame({"wait": pd.to_timedelta(np.arange(100) * 37, "m"), "y": np.arange(100.0)})
    frame.to_csv(tmp_path / "waits.csv", index=False)
    # `wait` determines the target, so `keep` exempts it from the leakage check.
    model = lw.fit(tmp_path / "waits.csv" if is_trained_from_file else frame, lw.Plan("y", keep=("wait",), trees=5))
    expected = model.predict(frame)["prediction"].tolist()
    assert np.corrcoef(expected, frame["y"])[0, 1] > 0.99
    assert model.predict(tmp_path / "waits.csv")["prediction"].to_list() == expected
    assert [model.predict(record)["prediction"] for record in frame.to_dict("records")] == expected


def test_reader_preserves_id_dtypes_and_skips_unused_columns(tmp_path):
    model = lw.fit(TRAINING_FRAME, lw.Plan("y", trees=5))
    ids = {
        "big": [Decimal(10**30 + 1)] * 2,
        "day": [date(2024, 1, 1)] * 2,
        "raw": [b"\xff", b"a"],
        "flag": [True, None],
    }
    # The unused values exceed the maximum length of a value, so reading them would raise an error.
    frame = TRAINING_FRAME[:2].hstack(pl.DataFrame(ids | {"unused": ["x" * 200_000] * 2}))
    frame.write_parquet(tmp_path / "ids.parquet")
    for source in (frame, tmp_path / "ids.parquet"):
        (batch,) = model.encoder.reader.iter_batches(source, ReadOptions(), ReadCounts(), id_columns=[*ids, "FUEL"])
        assert batch.select_id_columns([*ids, "FUEL"]).equals(frame.select(*ids, "fuel"))
        assert batch.parse_columns()["fuel"].to_list() == FUEL_PRICES[:2]
    with pytest.raises(lw.LatewoodError, match='Did you mean "big"'):
        next(model.encoder.reader.iter_batches(frame, ReadOptions(), ReadCounts(), id_columns=["bigg"]))


def test_split_without_time_is_independent_of_column_order():
    frame = pl.concat([TRAINING_FRAME, TRAINING_FRAME[:50]])  # Includes duplicate rows.
    expected = lw.split(frame, "y", no_time=True).fold.valid
    actual = lw.split(frame[frame.columns[::-1]], "y", no_time=True).fold.valid
    assert actual.frame["y"].equals(expected.frame["y"])


def test_inspect_counts_distinct_normalized_labels():
    # The three spellings of Ohio are one label, and "NA" is a missing value.
    assert lw.inspect({"state": ["Ohio", "OHIO ", "Ohio.", "Utah", "NA"]}).columns[0].distinct == 2
