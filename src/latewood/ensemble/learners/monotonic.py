"""Monotonic constraints: translates a plan's `increasing` and `decreasing` columns into constraints on features.

A prediction is an increasing function of the members' scores, and a score is a base margin plus a sum of trees. So it
is enough that no base margin reads a constrained column, and that trees see it only through features that are monotonic
in it, each with its own constraint.
"""

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError
from latewood.data.normalize import BOOLEAN_LABELS
from latewood.features.cache import FeatureCache
from latewood.features.pipeline import FeaturePipeline, TransformerSpecs
from latewood.preprocessing.column_encoder import ColumnEncoder
from latewood.targets.classification import ClassificationTarget

# The tags of the transformers whose column groups are still meaningful with a column removed.
_SUBSET_TOLERANT_TAGS = ("linear", "neighbours")


def is_constrained(name: str, plan: Plan) -> bool:
    """Return whether `name` is a column that `plan` constrains, or the name of one of that column's features."""
    return any(name == column or name.startswith(f"{column}: ") for column in plan.increasing + plan.decreasing)


def drop_constrained_columns(transformer_specs: TransformerSpecs, plan: Plan) -> TransformerSpecs:
    """Return `transformer_specs` without the columns that `plan` constrains.

    A group of columns that cannot do without one of them is removed whole, as is a transformer with no group left.
    """
    remaining_specs = []
    for tag, column_groups in transformer_specs:
        reduced_groups = [tuple(name for name in group if not is_constrained(name, plan)) for group in column_groups]
        valid_groups = tuple(
            group for group in reduced_groups if group and (group in column_groups or tag in _SUBSET_TOLERANT_TAGS)
        )
        if valid_groups:
            remaining_specs.append((tag, valid_groups))
    return tuple(remaining_specs)


def get_monotonic_constraints(cache: FeatureCache, pipeline: FeaturePipeline) -> dict[int, int]:
    """Map the index of each feature of a constrained column to its constraint.

    Args:
        cache: Supplies the plan and the target, whose positive class sets the sign of the constraints.
        pipeline: The fitted feature transformers, whose features the indices refer to.

    Returns:
        1 for increasing, -1 for decreasing, and 0 for a feature that is not monotonic and so must not be used.

    Raises:
        LatewoodError: If a constrained column has unordered categories.
    """
    preprocessor = pipeline.preprocessor
    plan = cache.plan
    # Trees score the second class, and a constraint is on the positive class.
    score_sign = -1 if isinstance(cache.target, ClassificationTarget) and cache.target.positive_index == 0 else 1
    constraints = {}
    for column_names, direction in ((plan.increasing, score_sign), (plan.decreasing, -score_sign)):
        for name in column_names:
            encoder = preprocessor.get_column_encoder(name)
            part_directions = _get_part_directions(encoder, plan) if encoder else {}
            for index, feature in enumerate(pipeline.features):
                if name in feature.source_columns:
                    is_preprocessed = index < len(preprocessor.features)
                    constraints[index] = direction * part_directions.get(feature.part, 0) if is_preprocessed else 0
    return constraints


def get_constrained_indices(constraints: dict[int, int], direction: int) -> tuple[int, ...]:
    """Return the feature indices that `constraints` maps to `direction`: 1 for increasing or -1 for decreasing."""
    return tuple(index for index, constraint in constraints.items() if constraint == direction)


def _get_part_directions(encoder: ColumnEncoder, plan: Plan) -> dict[str, int]:
    """Map each monotonic feature part of a column to 1 if it rises with the column, and to -1 if it falls."""
    if encoder.logical_type != "category" or encoder.name in plan.order:
        return {"value": 1, "age": -1, "days before": -1}
    if "amount" in encoder.base_parts:
        return {"amount": 1}
    false_labels, true_labels = BOOLEAN_LABELS
    booleans = [label in true_labels for label in encoder.labels if label in false_labels + true_labels]
    if len(encoder.labels) == len(booleans) == len(set(booleans)) > 0:
        return {"value": 1 if booleans[-1] else -1}
    raise LatewoodError(
        f'"{encoder.name}" holds categories with no order, so it cannot have a monotonic constraint.',
        f"Give their order, as in {format_argument('order', {encoder.name: list(encoder.labels[:3])})}.",
    )
