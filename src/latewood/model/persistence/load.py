"""Loads a model file of any supported format, and validates the model before it is used."""

from pathlib import Path

import msgspec

from latewood.model.persistence import format_v1, format_v2, upgrade
from latewood.model.persistence.archive import ModelArchive, make_corrupt_file_error
from latewood.model.state import FittedModel
from latewood.trees.forest import find_validation_error


def load_model(path: Path) -> FittedModel:
    """Return the model in the file at `path`, upgraded to the current format.

    Raises:
        LatewoodError: If the file is corrupt, was modified, or has a newer format.
    """
    archive = ModelArchive(path)
    try:
        if archive.format_version == 1:
            model = upgrade.upgrade_v1_model(archive.decode_record(format_v1.Model))
        elif archive.format_version == 2:
            model = archive.decode_record(FittedModel, format_v2.UPGRADE_STEPS)
        else:
            model = archive.decode_record(FittedModel)
    except msgspec.ValidationError as error:
        raise make_corrupt_file_error(path, error) from None
    if validation_error := _find_model_error(model):
        raise make_corrupt_file_error(path, validation_error)
    if not archive.has_valid_checksum:
        raise make_corrupt_file_error(path, "it was changed after it was saved")
    return model


def _find_model_error(model: FittedModel) -> str | None:
    """Return the first inconsistency in `model`, or None. Compiled kernels check no bounds, so they rely on this."""
    feature_count = len(model.pipeline.features)
    predictors = [member.predictor for member in model.members]
    transformers = list(model.pipeline.transformers)
    if model.update_buffer:
        predictors += model.update_buffer.base_predictors.values()
        transformers += model.update_buffer.base_transformers
    for predictor in predictors:
        if error := predictor.find_validation_error(feature_count):
            return error

    forests = []
    if model.intervals:  # Its scale model also reads the prediction.
        forests.append((model.intervals.scale_model, feature_count + 1))
    for transformer in transformers:
        forests += transformer.list_forests()
    for forest, expected_count in forests:
        if error := find_validation_error(forest):
            return error
        if forest.feature_count != expected_count:
            return f"a forest has {forest.feature_count} features instead of {expected_count}"

    if not model.members:
        return "its ensemble has no members"
    prior_count = len(model.output_transform.class_priors)
    if prior_count != model.target.class_count:
        return f"it has {prior_count} class priors for {model.target.class_count} classes"
    if not set(model.used_feature_indices) <= set(range(feature_count)):
        return f"a feature index is out of range for {feature_count} features"
    return None
