"""`FeatureCache`: one set of training rows, and the memoized results that plans and ensemble members share on it.

The cache fits the preprocessor, the feature screening and the feature pipelines on demand. Other packages store their
own results in it, each under a `CacheKey` that they declare.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.deadline import get_timer_seconds
from latewood.core.errors import format_quoted_names
from latewood.core.executor import Executor, map_parallel
from latewood.core.metrics.scores import compute_rank_correlation
from latewood.data.dataset import Dataset
from latewood.data.sharding.entities import sample_latest_or_by_entity
from latewood.data.timeseries.panel import Panel, PanelProblem, inspect_panel
from latewood.data.weights import parse_sample_weight
from latewood.features.base import FeatureTransformer, compute_training_as_of
from latewood.features.holidays import HolidayCalendar, HolidayTransformer
from latewood.features.labeled_rows import LabeledRows
from latewood.features.linear import RidgeTransformer
from latewood.features.pipeline import (
    FeaturePipeline,
    ModelInputs,
    TransformerSpecs,
    add_ridge_predictions,
    fit_transformer,
    get_required_columns,
)
from latewood.features.row_encoder import RowEncoder
from latewood.features.screening import FeatureScreening
from latewood.features.series_index import SeriesIndex
from latewood.features.weighting import compute_negligible_mask, compute_weight_unit, normalize_weights
from latewood.preprocessing.preprocessor import PreprocessedRows, Preprocessor, finalize_for_training, fit_preprocessor
from latewood.targets.base import Target
from latewood.targets.outliers import winsorize_target
from latewood.trees.ranks import Cuts

CachedValue = TypeVar("CachedValue")

TIME_CORRELATION_THRESHOLD = 0.8  # A feature whose absolute rank correlation with time exceeds this is a proxy for it.
_MAX_CORRELATION_ROW_COUNT = 2000
_MAX_SCREENING_ROW_COUNT = 60_000


@dataclass(frozen=True, eq=False)
class CacheKey(Generic[CachedValue]):
    """Identifies one kind of cached result, and its type. Declare it as a constant beside the code that computes it.

    Keys compare by identity, so two modules cannot collide, and a reader must import the key that the writer uses.

    Attributes:
        name: A label for debugging.
    """

    name: str


PREPROCESSOR_KEY = CacheKey[Preprocessor]("preprocessor")
PIPELINE_KEY = CacheKey[FeaturePipeline]("pipeline")
MODEL_INPUTS_KEY = CacheKey[ModelInputs]("model inputs")
TIME_CORRELATIONS_KEY = CacheKey[np.ndarray]("time correlations")
_SAMPLE_WEIGHT_KEY = CacheKey[np.ndarray | None]("sample weight")
_PREPROCESSED_SAMPLE_KEY = CacheKey[PreprocessedRows]("preprocessed sample")
_SCREENING_KEY = CacheKey[FeatureScreening]("screening")
_HOLIDAY_CALENDAR_KEY = CacheKey[HolidayCalendar]("holiday calendar")
_SERIES_INDEX_KEY = CacheKey[SeriesIndex]("series index")


class FeatureCache:
    """Training rows with a thread-safe cache of what is computed from them.

    The preprocessor and the feature transformers are fitted on all rows. Learners are fitted on a sample of at most
    `max_sample_row_count` rows.

    Attributes:
        dataset: All training rows, with target outliers winsorized.
        target: The fitted target type.
        plan: The settings that all users of the cache share.
        executor: Supplies the threads.
        sample_indices: The rows of `dataset` that are in the sample.
        sample_dataset: Those rows.
        y_true: The encoded target of the sample.
        bin_edges: The bin edges that boosters must use, or None to compute them from the sample.
    """

    bin_edges: Cuts | None = None

    def __init__(
        self, dataset: Dataset, target: Target, plan: Plan, executor: Executor, max_sample_row_count: int
    ) -> None:
        self._original_dataset = dataset  # `inspect_panel` caches its result for this object.
        self.dataset = winsorize_target(dataset, plan)
        self.target = target
        self.plan = plan
        self.executor = executor
        self.sample_indices = self.dataset.sample_indices(max_sample_row_count)
        self.sample_dataset = self.dataset[self.sample_indices]
        self.y_true = target.encode(self.sample_dataset.frame)
        self._reset_storage()

    def _reset_storage(self) -> None:
        self._entries_by_key: dict[CacheKey[Any], dict[Hashable, Any]] = {}
        self._seconds_by_key: dict[CacheKey[Any], float] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        transient_names = ("_entries_by_key", "_seconds_by_key", "_lock")
        return {name: value for name, value in vars(self).items() if name not in transient_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_storage()

    def get_or_compute(
        self, key: CacheKey[CachedValue], arguments: Hashable, compute: Callable[[], CachedValue], max_entries: int = 2
    ) -> CachedValue:
        """Return the result that is cached for `key` and `arguments`, computing and timing it if there is none.

        Args:
            key: The kind of result.
            arguments: Whatever the result depends on besides the training rows, or `()`.
            compute: Computes the result. It runs under the cache's lock, and may use the cache.
            max_entries: How many results of this kind to keep. The least recently used is evicted. The default suits
                a search, which alternates between its best plan and one candidate.
        """
        with self._lock:
            entries = self._entries_by_key.setdefault(key, {})
            if arguments in entries:
                result = entries.pop(arguments)  # Reinserted below, as the most recently used.
            else:
                start_seconds = get_timer_seconds()
                result = compute()
                self._seconds_by_key[key] = get_timer_seconds() - start_seconds
            entries[arguments] = result
            for evicted_arguments in list(entries)[:-max_entries]:
                del entries[evicted_arguments]
            return result

    def get_compute_seconds(self, *keys: CacheKey[Any]) -> float:
        """Return the total duration of the latest computation for each of `keys`. One that never ran counts as 0."""
        return sum(self._seconds_by_key.get(key, 0.0) for key in keys)

    @property
    def preprocessor(self) -> Preprocessor:
        """The encoders that use no target, fitted on all rows."""
        return self.get_or_compute(PREPROCESSOR_KEY, (), self._fit_preprocessor)

    def _fit_preprocessor(self) -> Preprocessor:
        preprocessor = fit_preprocessor(self.dataset, self.plan, self.executor.thread_count)
        weights = self._parse_weights(self.dataset)
        if weights is not None:
            preprocessor = msgspec.structs.replace(preprocessor, weight_unit=compute_weight_unit(weights))
        return finalize_for_training(preprocessor, self.dataset, self.plan)

    @property
    def sample_weight(self) -> np.ndarray:
        """The sample's normalized row weights, which are all 1 if there is no weight column."""
        weights = self.sample_weight_or_none
        return np.ones(len(self.sample_dataset)) if weights is None else weights

    @property
    def sample_weight_or_none(self) -> np.ndarray | None:
        """The sample's normalized row weights, or None if they are all 1."""
        return self.get_or_compute(_SAMPLE_WEIGHT_KEY, (), self._compute_sample_weight)

    def _compute_sample_weight(self) -> np.ndarray | None:
        weights = self._parse_weights(self.sample_dataset)
        if weights is None:
            return None
        weights = normalize_weights(weights, self.preprocessor.weight_unit)
        return None if (weights == 1).all() else weights

    def _parse_weights(self, dataset: Dataset) -> np.ndarray | None:
        return parse_sample_weight(dataset.frame, self.target.weight_column) if self.target.weight_column else None

    @property
    def class_fractions(self) -> np.ndarray:
        """The fraction of the sample that is in each class."""
        return np.array([(self.y_true == class_index).mean() for class_index in range(self.target.class_count)])

    @property
    def preprocessed_sample(self) -> PreprocessedRows:
        """The preprocessor's output for the sample."""
        return self.get_or_compute(_PREPROCESSED_SAMPLE_KEY, (), lambda: self.preprocess_dataset(self.sample_dataset))

    @property
    def time_correlations(self) -> np.ndarray:
        """Each preprocessed feature's rank correlation with time, or zeros if the rows have no time order."""
        if not self.dataset.is_temporal:
            return np.zeros(len(self.preprocessor.features))
        return self.get_or_compute(TIME_CORRELATIONS_KEY, (), self._compute_time_correlations)

    def _compute_time_correlations(self) -> np.ndarray:
        stride = len(self.sample_dataset) // _MAX_CORRELATION_ROW_COUNT + 1
        timestamps = self.sample_dataset.times[::stride]
        feature_matrix = self.preprocessed_sample.feature_matrix[::stride]
        return np.array([compute_rank_correlation(column, timestamps) for column in feature_matrix.T])

    @property
    def time_proxy_mask(self) -> np.ndarray:
        """Which preprocessed features move with time, so that their future values lie outside the training range."""
        is_elapsed_time = np.array([feature.role == "elapsed" for feature in self.preprocessor.features])
        return is_elapsed_time | (np.abs(self.time_correlations) > TIME_CORRELATION_THRESHOLD)

    @property
    def as_of(self) -> np.ndarray:
        """The as-of time of each sample row: its features may use only labels from before it."""
        return compute_training_as_of(self.sample_dataset.times, self.plan)

    @property
    def panel(self) -> Panel | None:
        """The structure of the rows as time series at a regular frequency, or None if they have none."""
        result = self._inspect_panel()
        return result if isinstance(result, Panel) else None

    def _inspect_panel(self) -> Panel | PanelProblem:
        result = inspect_panel(self._original_dataset, self.plan)
        if isinstance(result, PanelProblem):
            return result
        unusable_columns = sorted(set(result.entity_columns) - self.preprocessor.key_index_by_name.keys())
        if unusable_columns:
            return PanelProblem(
                f"too few values of {format_quoted_names(unusable_columns)} recur for it to identify series",
                "Give more periods of each series.",
            )
        return result

    def get_screening(self, plan: Plan) -> FeatureScreening:
        """Return the statistics from which transformers propose their columns, on the target scale of `plan`."""
        return self.get_or_compute(_SCREENING_KEY, plan.log_target, lambda: self._screen_features(plan))

    def _screen_features(self, plan: Plan) -> FeatureScreening:
        if self.panel:
            subset = self.dataset[-_MAX_SCREENING_ROW_COUNT:]
        else:
            subset = sample_latest_or_by_entity(self.dataset, plan, _MAX_SCREENING_ROW_COUNT)
        weights = self._parse_weights(subset)
        if weights is not None:
            subset = subset[np.flatnonzero(~compute_negligible_mask(normalize_weights(weights)))]
        has_all_rows = len(subset) == len(self.sample_dataset) == len(self.dataset)
        preprocessed = self.preprocessed_sample if has_all_rows else self.preprocess_dataset(subset)
        labeled_rows = self.build_labeled_rows(subset, preprocessed, plan)
        screening = FeatureScreening.from_labeled_rows(
            labeled_rows, len(self.dataset), self.time_proxy_mask, self.executor, plan.seed
        )
        ridge = fit_transformer("linear", RidgeTransformer.propose_column_groups(screening), labeled_rows)
        return replace(screening, labeled_rows=add_ridge_predictions(labeled_rows, ridge), panel=self.panel)

    def get_pipeline_and_inputs(
        self, transformer_specs: TransformerSpecs, plan: Plan
    ) -> tuple[FeaturePipeline, ModelInputs]:
        """Return the pipeline of `transformer_specs`, fitted on the target scale of `plan`, and the sample's inputs."""
        arguments = (transformer_specs, plan.log_target and bool(transformer_specs))
        preprocessor = self.preprocessor  # Fitted first, so that it is not timed as part of the pipeline.
        pipeline = self.get_or_compute(
            PIPELINE_KEY, arguments, lambda: self._fit_pipeline(preprocessor, transformer_specs, plan)
        )
        inputs = self.get_or_compute(
            MODEL_INPUTS_KEY,
            arguments,
            lambda: pipeline.transform(self.preprocessed_sample, self.as_of, self.executor.thread_count),
        )
        return pipeline, inputs

    def _fit_pipeline(
        self, preprocessor: Preprocessor, transformer_specs: TransformerSpecs, plan: Plan
    ) -> FeaturePipeline:
        fitted_transformers = self._fit_transformers(transformer_specs, plan) if transformer_specs else []
        transformers = self._add_holidays(fitted_transformers)
        panel = self._inspect_panel()
        if isinstance(panel, PanelProblem):
            return FeaturePipeline(preprocessor, tuple(transformers), panel_problem=panel)
        series_index = self.get_or_compute(_SERIES_INDEX_KEY, (), lambda: self._build_series_index(panel))
        return FeaturePipeline(preprocessor, (*transformers, series_index))

    def _fit_transformers(self, transformer_specs: TransformerSpecs, plan: Plan) -> list[FeatureTransformer]:
        """Fit the first transformer, whose residuals the others may use, and then the others in parallel."""
        if len(self.sample_dataset) == len(self.dataset):
            preprocessed = self.preprocessed_sample
        else:
            required_columns = get_required_columns(transformer_specs, self.preprocessor)
            preprocessed = self.preprocess_dataset(self.dataset, required_columns)
        labeled_rows = self.build_labeled_rows(self.dataset, preprocessed, plan)
        first_transformer = fit_transformer(*transformer_specs[0], labeled_rows)
        fit = partial(fit_transformer, labeled_rows=add_ridge_predictions(labeled_rows, first_transformer))
        other_transformers = map_parallel(lambda spec: fit(*spec), transformer_specs[1:], self.executor.thread_count)
        return [transformer for transformer in (first_transformer, *other_transformers) if transformer]

    def _add_holidays(self, transformers: list[Any]) -> list[Any]:
        """If the plan names a holiday calendar, align `transformers` to it and append the holiday features."""
        country_code = self.plan.holidays
        if not country_code:
            return transformers
        calendar = self.get_or_compute(
            _HOLIDAY_CALENDAR_KEY, (), lambda: HolidayCalendar.from_country_code(country_code, self.dataset)
        )
        aligned_transformers = [
            transformer.align_to_holidays(calendar.start_timestamps, calendar.holiday_ids)
            for transformer in transformers
        ]
        return [*aligned_transformers, HolidayTransformer.from_calendar(calendar, self.preprocessor.time_columns)]

    def _build_series_index(self, panel: Panel) -> SeriesIndex:
        preprocessed = self.preprocess_dataset(self.dataset, set(panel.entity_columns))
        return SeriesIndex.from_panel(panel, self.dataset, self.preprocessor, preprocessed)

    def build_row_encoder(self, pipeline: FeaturePipeline, required_columns: tuple[str, ...] = ()) -> RowEncoder:
        """Return an encoder of new rows for `pipeline`. The rows must have `required_columns`."""
        last_timestamp = float(self.dataset.times[-1])
        return RowEncoder(
            self.dataset.schema, pipeline, self.target.name, required_columns, last_timestamp, self.plan.gap_days
        )

    def preprocess_dataset(self, dataset: Dataset, column_names: set[str] | None = None) -> PreprocessedRows:
        """Apply the preprocessor to `dataset`. If `column_names` is given, only those columns need to be encoded."""
        return self.preprocessor.transform(
            dataset.frame, dataset.times, dataset.local_times, self.executor.thread_count, column_names
        )

    def build_labeled_rows(self, dataset: Dataset, preprocessed: PreprocessedRows, plan: Plan) -> LabeledRows:
        """Combine the features of `dataset` with its targets, label timestamps and weights.

        Args:
            dataset: The training rows or a subset of them, in time order.
            preprocessed: The preprocessor's output for `dataset`, row for row.
            plan: Supplies the target scale, and `gap_days` for the label timestamps.
        """
        target_matrix = self.target.build_target_matrix(self.target.encode(dataset.frame), plan, self.class_fractions)
        label_timestamps = np.minimum(dataset.get_delay_adjusted_times(plan.gap_days), dataset.times[-1])
        return LabeledRows.from_preprocessed(
            self.preprocessor,
            preprocessed,
            target_matrix,
            label_timestamps,
            dataset.is_temporal,
            self._parse_weights(dataset),
        )
