"""The upgrade of format 2's model.json to the current format.

Each step edits the decoded JSON of one field of the model in place, where an array is still the name of its file.
A field that format 3 only adds needs no step, because its default gives the behavior of format 2.
"""

from collections.abc import Callable
from typing import Any

JsonObject = dict[str, Any]


def _move_trees_into_predictors(members: list[JsonObject]) -> None:
    """In format 2 every member has trees. Those of a seasonal naive member output 0, and its base margin forecasts."""
    for member in members:
        member["predictor"] = {"type": "trees", "forest": member.pop("forest"), "is_boosted": member.pop("boosted")}


def add_target_tag(target: JsonObject) -> None:
    """Tag a `target` of format 1 or 2 with its task. Those formats have one struct, whose classes imply the task."""
    target["task"] = "classification" if target.get("classes") else "regression"


UPGRADE_STEPS: dict[str, Callable[[Any], None]] = {"target": add_target_tag, "members": _move_trees_into_predictors}
