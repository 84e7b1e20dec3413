"""Tests for reading delimited text: quoting, separator detection and line numbers in errors.

`read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed values. `header=1` is the
line number of the header. The tokenizer uses Numba only for input above `_JIT_THRESHOLD_BYTES`.
"""

import csv
import io
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import latewood as lw
from latewood.io import csv as csv_module
from latewood.io import csv_tokenizer

HYPOTHESIS_SETTINGS = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], derandomize=True, deadline=None
)


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


@HYPOTHESIS_SETTINGS
@given(
    rows=st.lists(st.lists(st.text('aé ,;|\t"\n\x1f', max_size=6), min_size=2, max_size=2), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    chunk_length=st.sampled_from([1, 3, 1000]),
    use_numba=st.booleans(),
)
def test_read_chunks_round_trips_csv_writer_output(read_raw_content, rows, separator, quoting, chunk_length, use_numba):
    # The added fields keep a row from being empty, since the reader drops empty rows.
    rows = [[str(index % 2), *row, "1"] for index, row in enumerate(rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_module, "_CHUNK_LENGTH", chunk_length)
        patch.setattr(csv_tokenizer, "_JIT_THRESHOLD_BYTES", 0 if use_numba else 2**30)
        frame = read_raw_content(format_csv([list("nxyz"), *rows], delimiter=separator, quoting=quoting), header=1)
    assert frame.rows() == [tuple(cell or None for cell in row) for row in rows]


@HYPOTHESIS_SETTINGS
@given(st.lists(st.sampled_from(['10"', ' "Bern"', ' "Bern, CH"', '"a ""b"""', '"Big" Joe', 'a"b"c', "x"]), min_size=1))
def test_irregular_quotes_match_csv_reader(read_raw_content, fields):
    lines = [f"{index % 2},{field},1\n" for index, field in enumerate(fields)]
    assert read_raw_content("n,x,y\n" + "".join(lines)).rows() == [
        tuple(row) for row in csv.reader(lines, skipinitialspace=True)
    ]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("row_count", [1, 70])
@pytest.mark.parametrize(
    "field", ["a; b; c\n" * 40, "a, b\n" * 90, "one, two; three " * 300, "A|B|C|D", "1,5"], ids=lambda field: field[:7]
)
def test_separator_detection_ignores_separators_inside_fields(read_raw_content, separator, row_count, field):
    frame = read_raw_content(format_csv([["text", "y"], *[[field, 7]] * row_count], delimiter=separator))
    assert frame.to_dict(as_series=False) == {"text": [field] * row_count, "y": ["7"] * row_count}


@pytest.mark.parametrize(
    ("content", "expected_last_row"),
    [
        ("1,5;2,5\n3,5;4,5\n", ("3,5", "4,5")),
        ("Price, EUR;Name\n1,5;x\n2,5;y\n", ("2,5", "y")),
        ("Sales, 2024\nAnn, Bern\na;b;c\n1,5;x;y\n2,5;y;z\n", ("2,5", "y", "z")),
        ("tags\na|b\nc\nd\n", ("d",)),
        ("a;b\nx;1,5;\ny;2,5;\n", ("y", "2,5", None)),
    ],
)
def test_separator_detection_handles_unquoted_punctuation(read_raw_content, content, expected_last_row):
    assert read_raw_content(content).row(-1) == expected_last_row


@pytest.mark.parametrize("chunk_length", [2, 2**18])
@pytest.mark.parametrize(
    ("malformed_record", "message"),
    [("1,2,3\n", "has 3 fields"), ('1,"x\n2,y\n', "opens a quote"), ('1,"x\n2,"y"\n', "opens a quote")],
)
def test_error_line_number_counts_multiline_fields(
    read_raw_content, monkeypatch, chunk_length, malformed_record, message
):
    monkeypatch.setattr(csv_module, "_CHUNK_LENGTH", chunk_length)
    # The header and 100 records of two lines precede the malformed record.
    with pytest.raises(lw.LatewoodError, match=f"line 202 {message}"):
        read_raw_content("a,b\n" + '1,"two\nlines"\n' * 100 + malformed_record)


def test_single_nul_is_dropped_and_binary_data_is_rejected(read_raw_content):
    assert read_raw_content("a,b\n1,Be\0rn\n2,Basel\n")["b"].to_list() == ["Bern", "Basel"]
    with pytest.raises(lw.LatewoodError, match="not a text table"):
        read_raw_content("a,b\n1,2\n".encode("utf-16-le"), encoding="utf-8")


def test_reading_small_file_does_not_import_numba(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    script = (
        "import sys; from latewood.io.read import read_table; read_table(sys.argv[1]); print('numba' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "table.csv"], capture_output=True, check=True)
    assert process.stdout.strip() == b"False"
