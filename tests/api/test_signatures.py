"""Tests that `help()` and `inspect.signature` show and describe every argument of the public functions.

`PlanOverrides` and `ReadOverrides` declare the keyword options that several functions share: those of a `Plan`, which
is a model's configuration, and those for reading a table.
"""

import dataclasses
import inspect
import re

import pytest

import latewood as lw
from latewood.data.options import PlanOverrides, ReadOverrides

# Results implement these for display. Users do not call them.
DISPLAY_METHOD_NAMES = {"build_tables", "render_charts"}


def list_public_functions():
    functions = [getattr(lw, name) for name in lw.__all__]
    for public_class in (lw.Model, lw.Run):
        functions += [
            member
            for name, member in vars(public_class).items()
            if not name.startswith("_") and name not in DISPLAY_METHOD_NAMES
        ]
    return list(filter(inspect.isfunction, functions))


def list_documented_arguments(function):
    section = re.search(r"^Args:(\n +.+)+", inspect.getdoc(function), re.MULTILINE)
    return re.findall(r"^    (\w+): \S", section[0], re.MULTILINE) if section else []


@pytest.mark.parametrize("function", list_public_functions(), ids=lambda function: function.__qualname__)
def test_docstring_describes_each_parameter_in_order(function):
    parameters = inspect.signature(function).parameters
    assert not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    assert list_documented_arguments(function) == [name for name in parameters if name != "self"]


@pytest.mark.parametrize(
    ("function", "option_types"),
    [
        (lw.train, [PlanOverrides, ReadOverrides]),
        (lw.split, [PlanOverrides, ReadOverrides]),
        (lw.tune, [PlanOverrides]),
        (lw.fit, [ReadOverrides]),
        (lw.update, [ReadOverrides]),
        (lw.Model.predict, [ReadOverrides]),
        (lw.Model.forecast, [ReadOverrides]),
    ],
)
def test_signature_lists_each_option(function, option_types):
    option_names = {name for option_type in option_types for name in option_type.__annotations__}
    assert option_names <= inspect.signature(function).parameters.keys()


def test_predict_is_not_wrapped():
    # A wrapper would add to the latency of predicting one record.
    assert not hasattr(lw.Model.predict, "__wrapped__")


def test_plan_overrides_cover_plan_fields():
    # Editors need the `TypedDict` written out, so it cannot be generated from `Plan`.
    field_names = {field.name for field in dataclasses.fields(lw.Plan)}
    option_names = set(PlanOverrides.__annotations__)
    assert option_names - field_names == {"horizon", "gap", "quantile"}  # `split_options` converts these.
    assert field_names - option_names == {"target", "tables", "members", "quantiles"}
