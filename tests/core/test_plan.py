"""Tests of how a `Plan` resolves its members.

A `Plan` is a model's configuration. Its members are the learners of its ensemble, each with a name, a weight and the
settings that it overrides. `forest_share` is the forest's weight when `model` is "blend".
"""

from dataclasses import replace

import pytest

from latewood.core.config.plan import MemberPlan, Plan


@pytest.mark.parametrize("learner_name", ["forest", "boosting", "new learner"])
def test_resolve_members_gives_one_member_of_the_named_learner(learner_name):
    # `replace` skips validation, so `model` can name a learner that is not built in.
    plan = replace(Plan("y", forest_share=1.0), model=learner_name)
    assert plan.resolve_members() == (MemberPlan(learner_name, 1.0, {"model": learner_name}),)
