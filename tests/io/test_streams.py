"""Tests for detecting and overriding the encoding of a text file.

`read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed values.
"""

import pytest

import latewood as lw


@pytest.mark.parametrize("character", "ü€😀")
@pytest.mark.parametrize("bytes_before_boundary", [1, 2, 3])
def test_detect_encoding_handles_character_across_block_boundary(read_raw_content, character, bytes_before_boundary):
    # Encoding detection reads blocks of 2**17 bytes.
    prefix = ("id,city\n" + "1,Bern\n" * 18_000 + "2,").ljust(2**17 - bytes_before_boundary, "Z")
    assert read_raw_content(f"{prefix}{character}\n3,Köln\n")["city"][-1] == "Köln"


def test_detect_encoding_finds_late_non_ascii_character(read_raw_content):
    content = "a,b\n" + "1,x\n" * 100_000 + "2,café\n"
    assert {read_raw_content(content.encode(encoding))["b"][-1] for encoding in ("utf-8", "cp1252")} == {"café"}


def test_encoding_error_suggests_option_that_works(read_raw_content):
    content = "a,b\n1,Łódź\n".encode("cp1250")
    for wrong_encoding in ("utf-8", "no-such", "hex"):
        with pytest.raises(lw.LatewoodError, match='encoding="cp1250"'):
            read_raw_content(content, encoding=wrong_encoding)
    assert read_raw_content(content, encoding="cp1250")["b"][0] == "Łódź"
