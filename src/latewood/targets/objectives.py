"""Training objectives: the loss that a learner minimizes, and the link from its raw scores to predictions.

The objective is chosen separately from the metric, which only scores predictions.
"""

from dataclasses import dataclass
from typing import Literal

from latewood.core.config.plan import LossName, Plan

# Under "shares", which only forests use, the raw scores are already class probabilities. Under "logit", they are the
# inputs of a softmax, or log-odds for two classes.
LinkName = Literal["identity", "log", "shares", "logit"]

# The default loss of each metric whose optimal prediction is a quantile, such as the median.
QUANTILE_METRIC_LOSSES: dict[str, LossName] = {
    "mae": "absolute",
    "wape": "absolute",
    "mase": "absolute",
    "mape": "absolute",
    "pinball": "quantile",
}


@dataclass(frozen=True)
class Objective:
    """A loss with its parameters.

    Attributes:
        loss: A regression loss, or "classes" for classification.
        class_count: The number of classes, or 0 for a regression loss.
        quantile: The level of the quantile loss.
    """

    loss: LossName | Literal["classes"]
    class_count: int = 0
    quantile: float = 0.5

    @property
    def link(self) -> LinkName:
        """The link function under which a booster minimizes this loss."""
        if self.class_count:
            return "logit"
        return "log" if self.loss in ("poisson", "tweedie") else "identity"


def has_quantile_metric(plan: Plan) -> bool:
    """Return whether `plan.metric` is minimized by a quantile of the target (such as the median) and not its mean."""
    return plan.metric in QUANTILE_METRIC_LOSSES
