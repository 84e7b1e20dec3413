"""Normalization of string inputs in an ONNX graph, to match `normalize_label` and `normalize_key`.

Standard operators can lowercase ASCII, collapse whitespace and reformat integers. They cannot apply Unicode case
folding or NFKC. So common variants of the labels that the model knows are looked up in a table, and any other string
that would need more normalization fails an assertion.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from latewood.data.normalize import ASCII_LOWERCASE_TABLE, normalize_label
from latewood.export.onnx.graph import GraphTensor, concat_tensors, where
from latewood.io.parsing.numbers import NA_STRINGS
from latewood.relational.columns import normalize_key

UNNORMALIZED_TEXT_MESSAGE = "latewood: a text input is not normalized (see docs/export.md)"
MAX_LABEL_BYTES = 3000  # For an unseen label whose length or words are features. Below the product of the moduli.
_LENGTH_MODULI = (13, 15, 16)  # Pairwise coprime.
_REMAINDER_BITS = 4
_JOIN_ROUNDS = 4  # Whitespace is collapsed between the first 2⁴ words of a string.
_CODE_POINT_LIMIT = 0x30000  # Normalization changes no character at or above this.

_INTEGER_PATTERN = r"[-+]?0*[0-9]{1,15}(\.0+)?"  # 15 digits are exact in float64.
_NUMBER_PATTERN = r"[-+]?[0-9]+(\.[0-9]+)?\.?"
_NORMALIZED_NUMBER_PATTERN = r"0|-?[1-9][0-9]*|-?([1-9][0-9]*\.|0\.0{0,3})[0-9]*[1-9]"
_NON_LETTER_PATTERN = r"[^\pL\p{Nl}\p{No}]"
# Hangul jamo that compose into a syllable, and pairs of combining marks, which NFKC may reorder.
_COMPOSING_PATTERNS = ("[\u1100-\u1112][\u1161-\u1175]", "[\uac00-\ud7a3][\u11a8-\u11c2]", "[\u0300-\u036f]{2}")


class NormalizedText(NamedTuple):
    """One input column in its two normalized forms, as string tensors of shape (row_count, 1).

    Attributes:
        join_key: The form in which related tables match it.
        label: The result of `normalize_label`, with "" for a missing value. An unseen label may keep a final period.
    """

    join_key: GraphTensor
    label: GraphTensor


def normalize_strings(
    inputs: Mapping[str, GraphTensor],
    labels: Collection[str],
    join_keys: Collection[str],
    irregular_labels: Sequence[str] = (),
) -> dict[str, NormalizedText]:
    """Normalize string inputs. The columns are concatenated, so that they share one set of nodes.

    Args:
        inputs: The string tensor of each column, of shape (row_count, 1).
        labels: All normalized labels that the model knows.
        join_keys: All normalized key values of the related tables.
        irregular_labels: Distinct raw training values that the graph cannot normalize, and so matches verbatim.

    Returns:
        The normalized forms of each column, by name.
    """
    raw_text = concat_tensors(list(inputs.values()))
    # The C locale lowercases only ASCII letters, but other locales are missing from many machines.
    lowercase_text = raw_text.reshape(-1).apply_op("StringNormalizer", case_change_action="LOWER", locale="C")
    text = _reformat_integers(_collapse_whitespace(lowercase_text).reshape(-1, len(inputs)))

    label_by_variant = _map_variants_to_labels([*labels, *(key for key in join_keys if not key.isascii())])
    label_by_variant |= {key: normalize_label(key) or "" for key in join_keys}
    variant_indices = text.find_key_indices(list(label_by_variant))
    if irregular_labels:
        irregular_indices = raw_text.find_key_indices(irregular_labels)
        variant_indices = where(irregular_indices >= 0, irregular_indices + len(label_by_variant), variant_indices)
    is_seen = variant_indices >= 0
    _assert_normalized(where(is_seen, "", text))

    label_table = [*label_by_variant.values(), *(normalize_label(value) or "" for value in irregular_labels)]
    label_text = where(is_seen, variant_indices.gather_from(np.array(label_table, object)), text)
    key_text = text
    if join_keys:
        key_table = [normalize_key(value) for value in (*label_by_variant, *irregular_labels)]
        key_text = where(is_seen, variant_indices.gather_from(np.array(key_table, object)), text)
    key_columns, label_columns = (
        text.graph.add_node("Split", [tensor], [object] * len(inputs), axis=1, num_outputs=len(inputs))
        for tensor in (key_text, label_text)
    )
    return dict(zip(inputs, map(NormalizedText, key_columns, label_columns), strict=True))


def _collapse_whitespace(text: GraphTensor) -> GraphTensor:
    """Split each string of a 1-D tensor into words, and rejoin them pairwise with single spaces."""
    max_word_count = 2**_JOIN_ROUNDS
    words, word_counts = text.graph.add_node("StringSplit", [text], [object, np.int64], maxsplit=max_word_count - 1)
    word_counts = word_counts.reshape(-1, 1)
    word_indices = np.arange(max_word_count)
    # StringSplit's width depends on the batch. Pad it to a fixed width by reading "" past each string's last word.
    empty_column = where(word_counts < 0, "", "")
    words = concat_tensors([words, empty_column]).apply_op("GatherElements", word_counts.clip_max(word_indices), axis=1)
    words = words.concat_strings(where(word_counts > word_indices + 1, " ", ""))
    for remaining_rounds in range(_JOIN_ROUNDS, 0, -1):
        indices = word_indices[: 2**remaining_rounds]
        words = words.take(indices[::2]).concat_strings(words.take(indices[1::2]))
    return words


def _reformat_integers(text: GraphTensor) -> GraphTensor:
    """Rewrite integers such as "+007" and "7.0" as "7"."""
    is_integer = text.matches_regex(_INTEGER_PATTERN)
    integers = where(is_integer, text, "0").cast(np.float64).cast(np.int64)
    return where(is_integer, integers.cast(object), text)


def _assert_normalized(text: GraphTensor) -> None:
    """Make inference fail on a string that `normalize_label` may change, other than by removing a final period."""
    has_unnormalized_part = text.matches_regex(rf".*({_build_unnormalized_pattern()}|  |[ .]\.$| $).*")
    is_unnormalized_number = text.matches_regex(_NUMBER_PATTERN) & ~text.matches_regex(_NORMALIZED_NUMBER_PATTERN)
    text.graph.add_assertion(~(has_unnormalized_part | is_unnormalized_number), UNNORMALIZED_TEXT_MESSAGE)


def _map_variants_to_labels(labels: Collection[str]) -> dict[str, str]:
    """Map common variants of `labels` and of missing-value markers, with ASCII lowercased, to their normal form."""
    label_by_variant: dict[str, str] = {}
    for label in sorted({*labels, *NA_STRINGS}):
        variants = [label] if label.isascii() else [label, label.upper(), label.title(), label.capitalize()]
        # Case folding turns ß into ss, and a final sigma into the medial one.
        variants += [label.upper().lower(), *(variant.replace("ss", "ß") for variant in variants)]
        variants += [f"{variant}." for variant in variants]
        if "." in label:  # A decimal number may have trailing zeros.
            variants += [f"{label}0", f"{label}00"]
        normalized = normalize_label(label)
        for variant in variants:
            if normalize_label(variant) == normalized:
                label_by_variant[variant.translate(ASCII_LOWERCASE_TABLE)] = normalized or ""
    return label_by_variant


@cache
def _build_unnormalized_pattern() -> str:
    """Return a regex for the characters that normalization changes, and the pairs of characters that it composes."""

    def is_unnormalized(text: str) -> bool:
        return unicodedata.normalize("NFKC", text).casefold() != text or (text.isspace() and text != " ")

    characters = list(map(chr, range(_CODE_POINT_LIMIT)))
    runs = [list(run) for is_changed, run in groupby(characters, is_unnormalized) if is_changed]
    character_ranges = "".join(rf"\x{{{ord(run[0]):x}}}-\x{{{ord(run[-1]):x}}}" for run in runs)
    # A canonical decomposition is a list of hexadecimal code points. A compatibility one starts with a <tag>.
    decomposed_pairs = (
        "".join(chr(int(code_point, 16)) for code_point in decomposition.split())
        for decomposition in map(unicodedata.decomposition, characters)
        if " " in decomposition and "<" not in decomposition
    )
    return "|".join([f"[{character_ranges}]", *_COMPOSING_PATTERNS, *filter(is_unnormalized, decomposed_pairs)])


def compute_label_length(label: GraphTensor) -> GraphTensor:
    """Return each label's length in characters, without a final period. It must be at most `MAX_LABEL_BYTES`.

    ONNX has no operator for the length of a string. Short regexes test each bit of the length modulo each of
    `_LENGTH_MODULI`, and by the Chinese remainder theorem those bits determine the length.
    """
    patterns = []
    for modulus, bit in product(_LENGTH_MODULI, range(_REMAINDER_BITS)):
        remainders = "|".join("." * remainder for remainder in range(modulus) if remainder >> bit & 1)
        patterns.append(f"(.{{{modulus}}})*({remainders})")
    lengths = np.arange(MAX_LABEL_BYTES + 1)
    codes = sum((lengths % modulus) << (_REMAINDER_BITS * index) for index, modulus in enumerate(_LENGTH_MODULI))
    length_by_code = np.zeros(2 ** len(patterns))
    length_by_code[codes] = lengths
    bits = concat_tensors([label.matches_regex(pattern) for pattern in patterns]).cast(np.int64)
    full_length = (bits * 2 ** np.arange(len(patterns))).sum().gather_from(length_by_code)
    return full_length - label.matches_regex(r".*\.").cast(np.float64)


def compute_word_indicator(label: GraphTensor, word: str) -> GraphTensor:
    """Return 1.0 for each label that contains `word` with no letter on either side, and 0.0 for the others."""
    pattern = f"(.*{_NON_LETTER_PATTERN})?{re.escape(word)}({_NON_LETTER_PATTERN}.*)?"
    return label.matches_regex(pattern).cast(np.float64)
