"""Predictions of a fitted model together with each input column's contribution to them."""

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.display.progress import ProgressCallback, ignore_progress
from latewood.explain.contributions import Explainer
from latewood.explain.results import Explanations
from latewood.features.pipeline import ModelInputs
from latewood.model.predict import predict_class_indices
from latewood.model.state import FittedModel
from latewood.targets.base import ClassLabel
from latewood.targets.classification import ClassificationTarget

_EXPLAINER_CACHE_KEY = "_explainer"


def get_explainer(model: FittedModel) -> Explainer:
    """Return the explainer of `model`, cached in the model's `__dict__` because it holds every tree's node means."""
    cache = vars(model)
    if _EXPLAINER_CACHE_KEY not in cache:
        cache[_EXPLAINER_CACHE_KEY] = Explainer(
            model.encoder, model.target, model.used_feature_indices, model.members, model.output_transform
        )
    explainer: Explainer = cache[_EXPLAINER_CACHE_KEY]
    return explainer


def resolve_class_index(model: FittedModel, class_label: ClassLabel | None) -> int:
    """Return the index of `class_label`, or of the positive class if it is None.

    Raises:
        LatewoodError: If `class_label` is not one of the model's classes.
    """
    if class_label is None:
        return model.target.positive_index
    if not isinstance(model.target, ClassificationTarget):
        raise LatewoodError("this model predicts numbers, not classes.", f"Leave out {format_argument('of_class')}.")
    return model.target.get_class_index(class_label)


def explain_frame(model: FittedModel, parsed_frame: pl.DataFrame) -> Explanations:
    """Return the path contributions of `model` for the rows of `parsed_frame`, computed on one thread."""
    return explain_inputs(model, parsed_frame, model.encoder.encode_frame(parsed_frame, 1))


def explain_inputs(
    model: FittedModel,
    raw_frame: pl.DataFrame,
    inputs: ModelInputs,
    *,
    uses_shap: bool = False,
    class_label: ClassLabel | None = None,
    thread_count: int = 1,
    report_progress: ProgressCallback = ignore_progress,
) -> Explanations:
    """Predict encoded rows and attribute each prediction to the input columns.

    Args:
        model: The model to explain.
        raw_frame: The rows as the user passed them, which the result displays.
        inputs: The same rows, encoded.
        uses_shap: Compute exact Shapley values (TreeSHAP) instead of path contributions.
        class_label: The class whose probability is explained. By default the positive class of a binary target,
            and each row's predicted class otherwise.
        thread_count: Number of threads.
        report_progress: Called as rows are completed.

    Raises:
        LatewoodError: If `class_label` is passed for a regression model or is not one of the classes.
    """
    class_index = resolve_class_index(model, class_label)
    member_scores = [member.predict_scores(inputs, thread_count) for member in model.members]
    raw_predictions = model.output_transform.compute_raw_predictions(model.members, member_scores)
    predictions = model.output_transform.inverse_transform_target(raw_predictions)
    explained_indices = np.full(len(predictions), class_index)
    if isinstance(model.target, ClassificationTarget):
        predicted_indices = predict_class_indices(model, predictions)
        predictions = model.target.decode(predicted_indices)
        if class_label is None and model.target.class_count > 2:
            explained_indices = predicted_indices
    return get_explainer(model).compute_explanations(
        inputs,
        member_scores,
        raw_frame,
        predictions,
        explained_indices,
        uses_shap=uses_shap,
        thread_count=thread_count,
        report_progress=report_progress,
    )
