"""Tests of `CumulativeTable`, which holds cumulative sums by key and time.

A sum as of a time covers the records strictly before that time.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latewood.features.cumulative_table import CumulativeTable

# Lists of (key, time, value), with times below 5.
RECORDS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 4), st.integers(-9, 9)), min_size=1)


@given(RECORDS, RECORDS)
def test_sums_after_append_records_cover_all_earlier_records(initial_records, appended_records):
    records = np.array([*initial_records, *((key, time + 5, value) for key, time, value in appended_records)], float)
    keys = records[:, 0].astype(np.uint64)
    times = records[:, 1]
    values = records[:, 2:]
    split_index = len(initial_records)
    table = CumulativeTable.from_records(keys[:split_index], times[:split_index], values[:split_index])
    table = table.append_records(keys[split_index:], times[split_index:], values[split_index:])
    query_keys = np.tile(np.arange(7, dtype=np.uint64), (11, 1))  # Key 6 has no records.
    expected = [[values[(keys == key) & (times < as_of)].sum() for key in range(7)] for as_of in range(11)]
    assert table.get_sums_as_of(query_keys, np.arange(11.0))[..., 0].tolist() == expected
