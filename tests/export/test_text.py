"""Tests of `export/onnx/text.py`: normalization of string inputs in the graph.

A label is a string after `normalize_label`, which ignores case, spacing and a final period. ONNX cannot apply Unicode
case folding or NFKC, so the graph looks up variants of known labels, and fails an assertion on any other string that
needs them. The caller must then normalize that string first.
"""

import unicodedata

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latewood as lw
from latewood.data.normalize import extract_words, normalize_label
from latewood.export.onnx.text import compute_label_length, compute_word_indicator, normalize_strings
from tests.export.helpers import (
    TINY_FOREST,
    GraphAssertionError,
    assert_labels_match_predict,
    build_single_input_session,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.

KNOWN_LABELS = ("ab", "é b", "7", "1.5")
TEXT_FRAGMENTS = [*"  ..0017-+?\tÉéeİßＡ\u0301\u00a0", "Ab", " B", "1.5", "n/a", "x" * 300]
# Labels with special case folding, compatibility characters, unusual whitespace or trailing zeros and periods.
IRREGULAR_LABELS = [
    *("Großhandel", "Maßkonfession", "οδός", "İstanbul", "m²", "Ｔｏｋｙｏ", "Acme™", "a\u00a0b", "c\td", "1.500"),
    *("Bu\u0308ro", "ÖPNV Süd-Übergang", "und so weiter...", "\u00a0", "ﬁle"),
]


@pytest.fixture(scope="module")
def normalization_session():
    def build_outputs(strings):
        label = normalize_strings({"x": strings}, KNOWN_LABELS, ())["x"].label
        return [label, compute_label_length(label), compute_word_indicator(label, "ab")]

    return build_single_input_session("string", build_outputs)


@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=6))
def test_normalize_strings_matches_normalize_label_or_requires_normalized_input(normalization_session, fragments):
    text = "".join(fragments)
    expected = normalize_label(text) or ""
    try:
        outputs = normalization_session.run(None, {"x": np.array([text], object)})
    except GraphAssertionError as error:
        assert "is not normalized" in str(error)
        is_nfkc = unicodedata.is_normalized("NFKC", expected)  # Case folding can undo NFKC: ß with an accent.
        combining_mark_count = sum(unicodedata.combining(character) > 0 for character in expected)
        if not is_nfkc or combining_mark_count > 1:
            return
        outputs = normalization_session.run(None, {"x": np.array([expected], object)})
    # The last output is that of the assertion. An unseen label may keep a final period.
    [label], [length], [has_word], _ = outputs
    assert label == expected or (label == f"{expected}." and expected not in ("", *KNOWN_LABELS))
    assert length == len(expected)
    assert has_word == ("ab" in extract_words(expected))


def test_irregular_training_labels_are_accepted_after_save_and_load(tmp_path):
    targets = [index + 0.5 for index in range(len(IRREGULAR_LABELS))]
    frame = pl.DataFrame({"label": IRREGULAR_LABELS * 20, "y": targets * 20})
    # `keep` stops the checks of the fit from excluding "label", which determines the target.
    lw.fit(frame, lw.Plan("y", keep=("label",), **TINY_FOREST), threads=1).save(tmp_path / "model.lw")
    assert_labels_match_predict(lw.load(tmp_path / "model.lw"), IRREGULAR_LABELS, tmp_path)
