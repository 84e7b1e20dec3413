"""`FeatureTransformer`, the interface of features that are learned from training rows, and helpers for its subclasses.

Each row has an as-of time, and every transformer is point-in-time correct: a row's features do not change when the rows
whose labels date from its as-of time or later are deleted. Statistics that use no target (category codes, scales, the
frequency, period boundaries) are exempt, and may be computed from all training rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows
from latewood.trees.forest import Forest

# How a base margin, the initial prediction that trees correct, is derived from a transformer's features: the first
# feature as it is, a regression on rolling means, or a regression on seasonal deviations.
BaseMarginMethod = Literal["first feature", "lags", "seasonal"]

_INVERSE_GOLDEN_RATIO = 0.6180339887498949  # Its multiples modulo 1 are a low-discrepancy sequence.


class ContributionTerms(NamedTuple):
    """How an explanation divides a feature's contribution among the user's columns.

    Features that have equal `ContributionTerms` are credited as one group.

    Attributes:
        term_columns: The source columns of each additive term of the feature. They share the term equally.
        compute_terms: Takes the feature matrix and the as-of times, and returns an array of shape
            (row_count, term_count, output_count). None if the feature has a single term.
    """

    term_columns: tuple[tuple[str, ...], ...]
    compute_terms: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


class FeatureTransformer(msgspec.Struct, frozen=True, dict=True, eq=False, tag_field="family"):
    """The base class of fitted feature transformers. A plan names one by its tag, with its groups of columns.

    A subclass implements `fit` and `transform`. The other members declare what the rest of the library needs to know
    about it, and their defaults suit a transformer that is a plain function of preprocessed features.

    Attributes:
        features: A description of each output column.
        needs_raw_columns: Whether `transform` reads the rows' raw values, and not only their preprocessed features.
        allows_partial_groups: Whether a group can be fitted without those of its columns that yield no feature.
        predicts_target: Whether the output estimates the centered target. If such a transformer is first in the
            pipeline, the others can learn from its residuals.
    """

    features: tuple[FeatureInfo, ...]

    needs_raw_columns: ClassVar[bool] = False
    allows_partial_groups: ClassVar[bool] = False
    predicts_target: ClassVar[bool] = False

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        """Propose the columns on which the search should try this transformer.

        Args:
            screening: Rankings of the training rows' features and grouping keys.

        Returns:
            Tuples of column or preprocessed feature names for `fit`. Empty if the transformer does not apply.
        """
        return ()

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        """Return a transformer that is fitted on the training rows.

        Args:
            column_groups: At least one tuple of column or preprocessed feature names. A subclass defines what a
                tuple means, such as the columns of one key or the operands of one ratio.
            labeled_rows: The preprocessed training rows, with their targets, weights and label timestamps.
        """
        raise NotImplementedError

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        """Compute the features of training rows or of new rows.

        Args:
            rows: The preprocessed rows.
            as_of: Epoch seconds of shape (row_count,). A row may read only labels from strictly before its value.

        Returns:
            An array of shape (row_count, len(self.features)).
        """
        raise NotImplementedError

    def update_state(self, new_rows: LabeledRows) -> Self:
        """Return a copy whose state includes `new_rows`, with the same output columns.

        The rows are in time order, preprocessed like the training rows, and have no raw values. Their label timestamps
        are later than any that the transformer has seen.
        """
        return self

    def with_empty_state(self) -> Self:
        """Return a copy without the state that a sharded fit recomputes from all shards."""
        return self

    def skip_cold_start(self) -> Self:
        """Return a copy for prediction whose output is also a usable base margin for the earliest rows."""
        return self

    def align_to_holidays(self, holiday_timestamps: np.ndarray, holiday_ids: np.ndarray) -> Self:
        """Return a copy whose yearly lags follow the holidays that move from year to year.

        Args:
            holiday_timestamps: The start of each holiday, in ascending epoch seconds.
            holiday_ids: For each, a number that is the same for the same holiday in every year.
        """
        return self

    def select_base_margin(self, plan: Plan) -> BaseMarginMethod | None:
        """Return how a member with this `plan` derives its base margin from these features, or None if it does not."""
        return None

    @property
    def warmup_end_timestamp(self) -> float | None:
        """The as-of time up to which the features are placeholders, or None if they start with the first label."""
        return None

    def list_contribution_terms(self, pipeline_features: Sequence[FeatureInfo]) -> list[ContributionTerms]:
        """Return the terms of each output feature. `pipeline_features` describes all columns of the feature matrix."""
        return [ContributionTerms((feature.source_columns,)) for feature in self.features]

    def list_forests(self) -> list[tuple[Forest, int]]:
        """Return each stored forest with the number of features that it is given, so that loading can validate it."""
        return []

    @property
    def shared_key_index_groups(self) -> tuple[tuple[int, ...], ...]:
        """Groups of key features in which a label of one column can match the same label of another."""
        return ()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), msgspec.structs.astuple(self)


def compute_training_as_of(timestamps: np.ndarray, plan: Plan) -> np.ndarray:
    """Return the as-of times of training rows at `timestamps`, in epoch seconds.

    In production, a model's aggregates end with its training rows, and the rows that it predicts lie up to a horizon
    later. So a training row's as-of time lags it by `plan.gap_days`, plus a lead time spread evenly over the horizon.
    """
    lead_days = np.arange(len(timestamps)) * _INVERSE_GOLDEN_RATIO % 1 * (plan.horizon_days or 0)
    return timestamps - (plan.gap_days + lead_days) * SECONDS_PER_DAY


def iter_checkpoint_rows(checkpoint_timestamps: np.ndarray, as_of: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Group rows by the last checkpoint before their as-of time. Rows that precede all checkpoints are left out.

    Args:
        checkpoint_timestamps: The times at which a transformer was refitted, in ascending epoch seconds.
        as_of: Epoch seconds of shape (row_count,).

    Yields:
        A checkpoint's index and the indices of its rows, for each checkpoint that has any.
    """
    checkpoint_by_row = checkpoint_timestamps.searchsorted(as_of) - 1
    for checkpoint_index in sorted(set(checkpoint_by_row.tolist()) - {-1}):
        yield checkpoint_index, np.flatnonzero(checkpoint_by_row == checkpoint_index)


def sum_rows_in_order(terms: np.ndarray) -> np.ndarray:
    """Sum `terms` along axis 1 sequentially. Unlike with `np.sum`, a row is rounded the same alone as in a batch.

    Args:
        terms: Floats of shape (row_count, term_count, ...), with at least one term.

    Returns:
        An array of shape (row_count, ...).
    """
    return terms.cumsum(axis=1)[:, -1]
