"""Tests for dropping totals rows from the end of a table.

`read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed values.
"""

from latewood.io import csv as csv_module


def test_unlabeled_totals_row_is_dropped_only_if_it_sums_all_chunks(read_raw_content, monkeypatch):
    monkeypatch.setattr(csv_module, "_CHUNK_LENGTH", 200)
    content = "name,n\n" + "".join(f"x,{value}\n" for value in range(1000))
    assert read_raw_content(content + f",{sum(range(1000))}\n").height == 1000
    assert read_raw_content(content + ",400000\n").height == 1001
