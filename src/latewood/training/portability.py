"""Which feature transformers a plan may use. A *portable* plan uses only those that an ONNX export supports."""

from dataclasses import replace

from latewood.core.config.plan import Plan
from latewood.export.capabilities import list_onnx_transformers
from latewood.features.registry import TRANSFORMER_TYPES


def list_allowed_transformers(plan: Plan) -> list[str]:
    """Return the tags of the transformers that `plan` may use, in fitting order."""
    return list_onnx_transformers() if plan.portable else list(TRANSFORMER_TYPES)


def drop_disallowed_transformers(plan: Plan) -> Plan:
    """Return `plan` without the `features` that it may not use. An unknown tag stays, so that fitting reports it."""
    disallowed_tags = TRANSFORMER_TYPES.keys() - list_allowed_transformers(plan)
    return replace(plan, features={tag: groups for tag, groups in plan.features.items() if tag not in disallowed_tags})
