"""`ColumnEncoder` on columns that are large enough for its vectorized paths.

The encoder normalizes a value to a label, so "C1" is "c1", and outputs its `base_parts`: an ordinal code ("value"), the
bounds and unit of a quantity such as "2 to 3 kg" ("amount", "upper bound", "kind"), its "length", and a hash ("key").
`labels` have a code, `missing_labels` count as missing, and `post_fit_labels` were seen only outside the fitted rows.
"""

import hashlib

import numpy as np
import polars as pl

from latewood.preprocessing.column_encoder import ColumnEncoder

# Values that normalization treats specially: missing values, number formats, spacing and non-ASCII letters.
EDGE_CASES = ["NA", "n.a.", "007", "-0", "+5", "1.50", "0", "a.", "A  b", " a", "ß", "Ａ", "\u212a", "a\n", "", None]
# Over 50,000 distinct values, so that they are encoded in more than one batch.
VALUES = [*(f"C{index}" for index in range(51_000)), "2 to 3 KG", *EDGE_CASES]
ENCODER = ColumnEncoder(
    "c",
    "category",
    base_parts=("value", "amount", "upper bound", "kind", "length", "key"),
    labels=("c1", "2 to 3 kg"),
    missing_labels=("c7",),
    indicator_words=("kg",),
)


def test_encode_column_matches_encode_value():
    features = ENCODER.encode_column(pl.Series(VALUES))
    row_indices = [*range(10), *range(50_900, len(VALUES))]
    np.testing.assert_array_equal(features[row_indices], [ENCODER.encode_value(VALUES[index]) for index in row_indices])


def test_key_feature_is_top_53_bits_of_blake2b():
    # A float64 holds 53 bits exactly.
    key = ENCODER.encode_value("C9")[ENCODER.feature_parts.index("key")]
    assert key == int(hashlib.blake2b(b"c9", digest_size=8).hexdigest(), 16) >> 11


def test_count_unparsed_or_unseen_counts_rows_with_unseen_labels():
    # Of the first 2,000 labels, only "c1" and "c7" were seen.
    assert ENCODER.count_unparsed_or_unseen(pl.Series(VALUES[:2000] * 2)) == 2 * 1998


def test_extend_labels_marks_new_labels_as_seen():
    extended = ENCODER.extend_labels(pl.Series(VALUES[:1500]))
    assert extended.post_fit_labels == tuple(sorted(f"c{index}" for index in range(1500) if index not in (1, 7)))
    assert extended.count_unparsed_or_unseen(pl.Series(VALUES[:2000])) == 500
