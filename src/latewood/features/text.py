"""A feature for free text and lists of tags: a ridge regression on hashed unigrams and bigrams with IDF weights.

The regression is refitted at a few checkpoints in time, and a row uses the last fit before its as-of time, so that no
row's feature depends on its own label.
"""

import re
import zlib
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups
from latewood.data.normalize import normalize_label
from latewood.features.base import FeatureTransformer
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.features.weighting import compute_negligible_mask
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows

_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+|[^\w\s]")  # A word, a run of digits, or a punctuation mark.
_MAX_TEXT_LENGTH = 1500  # Characters. The rest is ignored.
_MAX_COLUMN_COUNT = 6
_MAX_ROWS_PER_CHECKPOINT = 100_000  # The latest are used.
_MIN_DOCUMENT_FREQUENCY = 2  # Rows.
_L2_PENALTY = 2.0
_LSQR_ITERATION_COUNT = 12


class TextRidgeTransformer(FeatureTransformer, frozen=True, tag="words"):
    """Predicts the centered target from each text column separately.

    Attributes:
        text_columns: The names of the columns.
        ngram_hashes: For each column, its vocabulary as sorted hashes.
        coefficients: For each column, shape (1 + checkpoint_count, vocabulary_size + 1, output_count), with the IDF
            weights multiplied in. The zeros at the start of axis 0 serve rows before any checkpoint, and those at the
            end of axis 1 serve unknown n-grams.
        checkpoint_timestamps: Each fit uses the labels up to one of these times.
    """

    text_columns: tuple[str, ...] = msgspec.field(name="columns")
    ngram_hashes: tuple[np.ndarray, ...] = msgspec.field(name="terms")
    coefficients: tuple[np.ndarray, ...] = msgspec.field(name="weights")
    checkpoint_timestamps: np.ndarray = msgspec.field(name="checkpoints")

    needs_raw_columns: ClassVar[bool] = True

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        encoders = screening.labeled_rows.preprocessor.column_encoders
        return tuple((encoder.name,) for encoder in encoders if encoder.is_text)[:_MAX_COLUMN_COUNT]

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        text_columns = tuple(name for (name,) in column_groups)
        fits = [_fit_column(labeled_rows.preprocessed.get_source_values(name), labeled_rows) for name in text_columns]
        vocabularies, coefficients = zip(*fits, strict=True)
        output_count = labeled_rows.target_matrix.shape[1]
        parts = ["words"] if output_count == 1 else [f"words {index + 1}" for index in range(output_count)]
        features = tuple(FeatureInfo((name,), part) for name in text_columns for part in parts)
        return cls(features, text_columns, vocabularies, coefficients, labeled_rows.checkpoint_timestamps)

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        checkpoint_counts = self.checkpoint_timestamps.searchsorted(as_of)
        outputs = []
        for name, vocabulary, coefficients in zip(self.text_columns, self.ngram_hashes, self.coefficients, strict=True):
            ngrams = _extract_ngrams(rows.get_source_values(name))
            positions = np.minimum(vocabulary.searchsorted(ngrams.hashes), len(vocabulary) - 1)
            vocabulary_indices = np.where(vocabulary[positions] == ngrams.hashes, positions, -1)
            for terms in coefficients[checkpoint_counts[ngrams.row_indices], vocabulary_indices].T:
                outputs.append(np.bincount(ngrams.row_indices, terms, len(as_of)) / ngrams.row_norms)
        return np.column_stack(outputs)


class _NGrams(NamedTuple):
    """A binary document-term matrix in coordinate form.

    Attributes:
        hashes: The distinct n-grams of each row, concatenated.
        row_indices: The row of each.
        row_norms: For each row, the square root of its n-gram count plus 1.
    """

    hashes: np.ndarray
    row_indices: np.ndarray
    row_norms: np.ndarray


@lru_cache(maxsize=2**16)
def _hash_ngrams(text: str) -> bytes:
    """Return the sorted hashes of the distinct unigrams and bigrams of `text`, as packed int64."""
    tokens = _TOKEN_PATTERN.findall(normalize_label(text) or "")
    # A long run of digits, such as a phone number, is reduced to its length.
    tokens = [f"#{len(token)}" if token.isdigit() and len(token) > 4 else token for token in tokens]
    ngrams = {*tokens, *map(" ".join, pairwise(tokens))}
    return np.array(sorted(zlib.crc32(ngram.encode(errors="replace")) for ngram in ngrams), np.int64).tobytes()


def _extract_ngrams(texts: list[Any]) -> _NGrams:
    packed_rows = [b"" if text is None else _hash_ngrams(str(text)[:_MAX_TEXT_LENGTH]) for text in texts]
    ngram_counts = np.array([len(packed_row) // 8 for packed_row in packed_rows], int)
    hashes = np.frombuffer(b"".join(packed_rows), np.int64)
    return _NGrams(hashes, np.repeat(np.arange(len(texts)), ngram_counts), np.sqrt(ngram_counts + 1))


def _fit_column(texts: list[Any], labeled_rows: LabeledRows) -> tuple[np.ndarray, np.ndarray]:
    """Return one column's vocabulary and coefficients, as `TextRidgeTransformer` stores them."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import lsqr

    ngrams = _extract_ngrams(texts)
    # The placeholder hash -1 keeps the vocabulary from being empty.
    hashes, hash_indices, counts = np.unique(np.append(ngrams.hashes, -1), return_inverse=True, return_counts=True)
    entries = 1 / ngrams.row_norms[ngrams.row_indices]
    term_matrix = csr_array((entries, (ngrams.row_indices, hash_indices[:-1])), shape=(len(texts), len(hashes)))
    vocabulary_indices = np.flatnonzero((counts >= _MIN_DOCUMENT_FREQUENCY) | (hashes < 0))
    vocabulary_size = len(vocabulary_indices)
    term_matrix = term_matrix[:, vocabulary_indices]

    shape = (len(labeled_rows.checkpoint_timestamps) + 1, vocabulary_size + 1, labeled_rows.target_matrix.shape[1])
    coefficients = np.zeros(shape, np.float32)
    is_counted = ~compute_negligible_mask(labeled_rows.sample_weight)
    for fit_index, checkpoint_timestamp in enumerate(labeled_rows.checkpoint_timestamps, 1):
        row_indices = np.flatnonzero(labeled_rows.label_timestamps <= checkpoint_timestamp)[-_MAX_ROWS_PER_CHECKPOINT:]
        documents = term_matrix[row_indices]
        ngram_counts = np.diff(documents.indptr)
        frequencies = np.bincount(documents.indices, is_counted[row_indices].repeat(ngram_counts), vocabulary_size)
        term_indices = np.flatnonzero(frequencies >= _MIN_DOCUMENT_FREQUENCY)
        if not len(term_indices):
            continue
        weights = labeled_rows.sample_weight[row_indices]
        term_weights = np.bincount(documents.indices, weights.repeat(ngram_counts), vocabulary_size)[term_indices]
        total_weight = max(weights.sum(), _MIN_DOCUMENT_FREQUENCY)
        idf = np.log(total_weight / np.maximum(term_weights, _MIN_DOCUMENT_FREQUENCY)) + 1
        idf /= np.average(idf, weights=term_weights)
        sqrt_weights = np.sqrt(weights[:, None])
        design = documents[:, term_indices] * idf * sqrt_weights
        for output_index, targets in enumerate((labeled_rows.centered_target[row_indices] * sqrt_weights).T):
            solution = lsqr(design.tocsr(), targets, damp=_L2_PENALTY**0.5, iter_lim=_LSQR_ITERATION_COUNT)[0]
            coefficients[fit_index, term_indices, output_index] = solution * idf
    return hashes[vocabulary_indices], coefficients
