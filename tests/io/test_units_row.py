"""Tests for detecting a row of measurement units below the header.

`read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed values.
"""

import pytest


@pytest.mark.parametrize("data_row_count", [1, 2, 9])
@pytest.mark.parametrize(
    ("first_row", "data_row", "is_units"),
    [
        (",kW", "Bern,12", True),
        ("-,[mm]", "Bern,12", True),
        ("text,m/s", "Bern,12", True),
        ("yyyy-mm-dd,°C", "2024-01-01,12", True),
        ("EUR,%", "1.5,12", True),
        ("town name,kg,m²", "Bern,1,2", True),
        ("Basel,pending", "Bern,12", False),
        ("Basel,M", "Bern,12", False),
        ("Basel,g", "Bern,12", False),
        ("Basel,ask Bob,ask Ann", "Bern,1,2", False),
        ("pending,tbd", "1,2", False),
        ("kg,NA", "m,2", False),
        ("kg,3", "1,2", False),
    ],
)
def test_units_row_is_dropped_and_data_row_is_kept(read_raw_content, first_row, data_row, is_units, data_row_count):
    header = ",".join("abc"[: data_row.count(",") + 1])
    frame = read_raw_content("\n".join([header, first_row, *[data_row] * data_row_count]))
    assert frame.columns == header.split(",")
    assert frame.height == data_row_count + (not is_units)
