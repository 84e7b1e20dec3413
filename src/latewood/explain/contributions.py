"""Attributes each prediction to the input columns, as contributions that add up to it.

Each member of the ensemble attributes its score to features, by path contributions (Saabas, 2014) or TreeSHAP
(Lundberg et al., 2020). This module carries those through the member's base margin (the initial prediction that its
trees correct), its link function and the ensemble's weights. It then divides each feature's contribution among the
columns from which the feature was computed.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.executor import make_batch_slices
from latewood.display.progress import ProgressCallback
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.output_transform import OutputTransform
from latewood.explain.progress import ProgressEstimator
from latewood.explain.results import FLOOR_LABEL, TREND_LABEL, Explanations, OutputScale
from latewood.features.base import ContributionTerms
from latewood.features.pipeline import ModelInputs
from latewood.features.row_encoder import RowEncoder
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget

_MAX_BATCH_ELEMENT_COUNT = 8_000_000  # Of the members' contributions to one batch of rows: 64 MB.
_MIN_BATCH_SIZE = 64  # Rows.
_QUADRATURE_POINT_COUNT = 8
# After the source columns, a contribution matrix has two for the trend and for the clipping of predictions at zero.
_TREND_INDEX = -2
_FLOOR_INDEX = -1


class _Attribution(NamedTuple):
    """An additive decomposition of a batch of raw predictions.

    Attributes:
        base_values: The raw prediction for a typical row, as a scalar or of shape (row_count,).
        raw_predictions: The sum of the other fields, of shape (row_count,).
        group_contributions: Shape (row_count, group_count).
        trend_contributions: The contribution of the members' trends.
        floor_contributions: What clipping at zero adds.
    """

    base_values: np.ndarray | float
    raw_predictions: np.ndarray
    group_contributions: np.ndarray
    trend_contributions: np.ndarray | float = 0.0
    floor_contributions: np.ndarray | float = 0.0


@dataclass(frozen=True)
class Explainer:
    """Computes contributions for one model. The attributes are those of `FittedModel`.

    Features with equal `ContributionTerms`, such as all the calendar parts of one date, are attributed as one group.
    """

    encoder: RowEncoder
    target: Target
    used_feature_indices: tuple[int, ...]
    members: tuple[EnsembleMember, ...]
    output_transform: OutputTransform

    @cached_property
    def _terms_by_feature(self) -> list[ContributionTerms]:
        pipeline = self.encoder.pipeline
        terms = [ContributionTerms((feature.source_columns,)) for feature in pipeline.preprocessor.features]
        for transformer in pipeline.transformers:
            terms += transformer.list_contribution_terms(pipeline.features)
        return terms

    @cached_property
    def _groups(self) -> list[ContributionTerms]:
        return list(dict.fromkeys(self._terms_by_feature[index] for index in self.used_feature_indices))

    @cached_property
    def _group_indices(self) -> np.ndarray:
        """The index in `_groups` of each feature. An unused feature contributes 0, so its group does not matter."""
        index_by_group = {group: index for index, group in enumerate(self._groups)}
        return np.array([index_by_group.get(terms, 0) for terms in self._terms_by_feature])

    @cached_property
    def source_columns(self) -> list[str]:
        """The columns behind the used features, in display order.

        First are those of an entity whose lag features give a member's initial forecast. Then come the input columns
        in their order, the time, and the rest.
        """
        pipeline = self.encoder.pipeline
        forecast_indices = [member.find_forecast_feature_index(len(pipeline.features)) for member in self.members]
        entity_columns = pipeline.get_source_columns(
            [index for index in forecast_indices if index is not None and pipeline.features[index].role == "history"]
        )
        time_columns = pipeline.preprocessor.time_columns
        input_columns = [name for name in self.encoder.required_columns if name not in time_columns]
        used_columns = pipeline.get_source_columns(self.used_feature_indices)
        ordered_columns = dict.fromkeys([*entity_columns, *input_columns, *time_columns, *used_columns])
        return [name for name in ordered_columns if name in used_columns]

    @cached_property
    def _base_scores(self) -> list[np.ndarray]:
        """Each member's scores for a typical row, of shape (output_count,)."""
        base_scores = []
        for member in self.members:
            margin = member.base_margin
            default_margin = margin.linear_margin.default_margin if margin.linear_margin else 0.0
            base_scores.append(member.predictor.expected_value + (margin.intercept + default_margin))
        return base_scores

    @property
    def output_scale(self) -> OutputScale:
        """The scale on which contributions add up."""
        if isinstance(self.target, ClassificationTarget):
            return "probability"
        return "log" if self.output_transform.uses_log_target else "units"

    def format_output_name(self, class_index: int) -> str:
        """Return the display name of the explained output: the target, or the probability of class `class_index`."""
        return self.target.format_output_name(class_index)

    def compute_explanations(
        self,
        inputs: ModelInputs,
        member_scores: list[np.ndarray],
        raw_frame: pl.DataFrame,
        predictions: np.ndarray,
        class_indices: np.ndarray,
        *,
        uses_shap: bool,
        thread_count: int,
        report_progress: ProgressCallback,
    ) -> Explanations:
        """Return each column's contribution to each prediction.

        Args:
            inputs: The encoded rows.
            member_scores: Each member's scores for them, of shape (row_count, output_count).
            raw_frame: The rows as the user passed them, which the result displays.
            predictions: The predicted values or class labels, which the result displays.
            class_indices: For a classifier, the class whose probability is explained in each row.
            uses_shap: Compute TreeSHAP values instead of path contributions.
            thread_count: Number of threads.
            report_progress: Called as rows are completed.

        Raises:
            LatewoodError: If the task is neither regression nor classification.
        """
        row_count = len(predictions)
        column_names = [*self.source_columns, TREND_LABEL, FLOOR_LABEL]
        contribution_matrix = np.zeros((row_count, len(column_names)))
        base_values = np.empty(row_count)
        raw_predictions = np.empty(row_count)
        progress = ProgressEstimator(
            report_progress, row_count, [member.predictor.node_count for member in self.members]
        )
        elements_per_row = len(self._groups) * self.target.output_count * len(self.members)
        batch_size = max(_MIN_BATCH_SIZE, _MAX_BATCH_ELEMENT_COUNT // (elements_per_row or 1))
        for row_slice in make_batch_slices(row_count, batch_size):
            batch = inputs.select_rows(row_slice)
            batch_scores = [scores[row_slice] for scores in member_scores]
            member_contributions = [
                member.predictor.compute_contributions(
                    batch,
                    self._group_indices,
                    uses_shap=uses_shap,
                    thread_count=thread_count,
                    report_progress=progress.make_callback(len(batch.timestamps), member_index),
                )
                for member_index, member in enumerate(self.members)
            ]
            if isinstance(self.target, ClassificationTarget):
                attribution = self._attribute_probabilities(
                    member_contributions, batch_scores, class_indices[row_slice]
                )
            elif isinstance(self.target, RegressionTarget):
                attribution = self._attribute_regression(member_contributions, batch_scores, batch)
            else:
                raise self.target.make_unsupported_error("explain")
            base_values[row_slice] = attribution.base_values
            raw_predictions[row_slice] = attribution.raw_predictions
            contribution_matrix[row_slice, _TREND_INDEX] = attribution.trend_contributions
            contribution_matrix[row_slice, _FLOOR_INDEX] = attribution.floor_contributions
            self._distribute_to_columns(attribution.group_contributions, batch, contribution_matrix[row_slice])

        is_included = np.ones(len(column_names), bool)
        is_included[_TREND_INDEX] = any(member.base_margin.trend for member in self.members)
        is_included[_FLOOR_INDEX] = self.output_transform.is_nonnegative
        input_columns = [raw_frame[name] for name in self.encoder.required_columns if name in raw_frame.columns]
        explained_classes = None
        if isinstance(self.target, ClassificationTarget):
            explained_classes = self.target.decode(class_indices)
        return Explanations(
            target_name=self.target.name,
            scale=self.output_scale,
            columns=tuple(compress(column_names, is_included)),
            raw_frame=raw_frame.select(input_columns),
            predictions=predictions,
            explained_classes=explained_classes,
            base_values=base_values,
            raw_predictions=raw_predictions,
            contribution_matrix=contribution_matrix[:, is_included],
        )

    def _distribute_to_columns(self, group_contributions: np.ndarray, inputs: ModelInputs, out: np.ndarray) -> None:
        """Add each group's contribution to `out`, split among its terms and then equally among a term's columns."""
        column_indices = {name: index for index, name in enumerate(self.source_columns)}
        for group, contributions in zip(self._groups, group_contributions.T, strict=False):
            term_contributions = contributions[None, :]
            if group.compute_terms:
                terms = group.compute_terms(inputs.feature_matrix, inputs.as_of)
                term_contributions = _split_by_terms(contributions, terms).T
            for names, term_contribution in zip(group.term_columns, term_contributions, strict=True):
                for name in names:
                    out[:, column_indices[name]] += term_contribution / len(names)

    def _attribute_regression(
        self, member_contributions: list[np.ndarray], member_scores: list[np.ndarray], inputs: ModelInputs
    ) -> _Attribution:
        """Combine the members' contributions, each of shape (row_count, group_count, 1), with their base margins."""
        row_count = len(inputs.timestamps)
        apply_inverse_link = self.output_transform.apply_inverse_link
        group_contributions = np.zeros(member_contributions[0].shape[:2])
        trend_contributions = np.zeros(row_count)
        base_value = 0.0
        for member, predictor_contributions, scores, base_score in zip(
            self.members, member_contributions, member_scores, self._base_scores, strict=True
        ):
            member_base_value = float(apply_inverse_link(base_score, member.link))
            score_contributions, trend_score = self._apply_base_margin(member, predictor_contributions, inputs)
            start_score = base_score[0]  # The score to which the contributions are added.
            if scaling := member.base_margin.series_scaling:
                # That score is on the scale of the row's series, which is credited with its distance from the base.
                start_score = scores[:, 0] - score_contributions.sum(axis=1) - trend_score
                group_index = self._group_indices[scaling.feature_indices[0]]
                start_value = apply_inverse_link(start_score[:, None], member.link)
                group_contributions[:, group_index] += member.weight * (start_value - member_base_value)
            slopes = np.full(row_count, member.weight)
            if member.link == "log":  # Multiply by the mean slope of the exponential between the two scores.
                score_change = scores[:, 0] - start_score + 1e-300
                slopes *= np.exp(start_score) * np.expm1(score_change) / score_change
            group_contributions += slopes[:, None] * score_contributions
            trend_contributions += slopes * trend_score
            base_value += member.weight * member_base_value
        raw_predictions = self.output_transform.compute_raw_predictions(self.members, member_scores)
        unclipped_predictions = base_value + group_contributions.sum(axis=1) + trend_contributions
        floor_contributions = np.where(raw_predictions == 0, -unclipped_predictions, 0)
        return _Attribution(base_value, raw_predictions, group_contributions, trend_contributions, floor_contributions)

    def _apply_base_margin(
        self, member: EnsembleMember, predictor_contributions: np.ndarray, inputs: ModelInputs
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the contributions to a member's score of each group, shape (row_count, group_count), and its trend.

        For a member that is scaled by series (`SeriesScaling`), `credibility` is the weight of its own score in
        each row, and `unit` converts its correction to the scale of the row's series. Otherwise both are 1.
        """
        margin = member.base_margin
        scaling = margin.series_scaling
        credibility, unit, _ = scaling.compute_terms(inputs.feature_matrix) if scaling else (1.0, 1.0, 0.0)
        gain = credibility * unit if member.predictor.predicts_residuals else credibility
        contributions = (gain * predictor_contributions[..., 0].T).T
        trend_score: np.ndarray | float = 0.0
        if margin.trend:
            trend_score = credibility * unit * margin.trend.predict(inputs.timestamps, inputs.feature_matrix)
        linear_margin = margin.linear_margin
        if linear_margin and not (scaling and scaling.has_log_link):
            group_index = self._group_indices[linear_margin.feature_indices[0]]
            margin_change = linear_margin.predict(inputs.feature_matrix) - linear_margin.default_margin
            contributions[:, group_index] += credibility * margin_change
        return contributions, trend_score

    def _attribute_probabilities(
        self, member_contributions: list[np.ndarray], member_scores: list[np.ndarray], class_indices: np.ndarray
    ) -> _Attribution:
        """Convert contributions to scores into contributions to a probability, by integrated gradients.

        Link functions and calibration are nonlinear, so each contribution is multiplied by the mean gradient of the
        probability on the line from the base scores to the row's (Sundararajan et al., 2017). The mean is computed by
        Gauss-Legendre quadrature. For an uncalibrated forest, the gradient is constant.
        """
        output_transform = self.output_transform
        group_contributions = np.zeros(member_contributions[0].shape[:2])
        for point, weight in zip(*np.polynomial.legendre.leggauss(_QUADRATURE_POINT_COUNT), strict=True):
            interpolated_scores = [
                base_score + (point + 1) / 2 * (scores - base_score)
                for base_score, scores in zip(self._base_scores, member_scores, strict=True)
            ]
            member_gradients = output_transform.compute_score_gradients(
                self.members, interpolated_scores, class_indices
            )
            for contributions, gradients in zip(member_contributions, member_gradients, strict=True):
                # The axes are rows, groups and outputs.
                group_contributions += weight / 2 * np.einsum("rgo,ro->rg", contributions, gradients)
        base_values = output_transform.compute_raw_predictions(self.members, self._base_scores)[class_indices]
        probabilities = output_transform.compute_raw_predictions(self.members, member_scores)
        raw_predictions = probabilities[np.arange(len(class_indices)), class_indices]
        # The quadrature error is distributed in proportion to magnitude, so that the contributions add up.
        residuals = raw_predictions - base_values - group_contributions.sum(axis=1)
        magnitudes = np.abs(group_contributions) + 1e-300
        corrections = residuals[:, None] * magnitudes / magnitudes.sum(axis=1, keepdims=True)
        return _Attribution(base_values, raw_predictions, group_contributions + corrections)


def _split_by_terms(contributions: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Split each row's contribution in proportion to the terms of a sum, or by magnitude where they nearly cancel.

    Args:
        contributions: Shape (row_count,).
        terms: Shape (row_count, term_count, sum_count). Each row uses its sum of the largest magnitude.

    Returns:
        Shape (row_count, term_count). Each row adds up to its contribution.
    """
    largest_sum_indices = np.abs(terms.sum(axis=1)).argmax(axis=1)
    terms = terms[np.arange(len(terms)), :, largest_sum_indices]
    terms = terms / (np.abs(terms).max(axis=1, keepdims=True) + 1e-150)  # Their squares could overflow.
    sums = terms.sum(axis=1)
    magnitudes = np.abs(terms) + 1e-150
    # This is `contributions / sums`, shrunk toward 0 where the sum is small relative to its terms.
    scales = contributions * sums / (sums**2 + 0.1 * (magnitudes**2).sum(axis=1))
    remainders = contributions - scales * sums
    return scales[:, None] * terms + remainders[:, None] * magnitudes / magnitudes.sum(axis=1, keepdims=True)
