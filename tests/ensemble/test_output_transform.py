"""The gradients of an ensemble's probabilities with respect to its members' scores.

`OutputTransform` combines the scores of an ensemble's member models into class probabilities, which it smooths toward
the class priors and optionally calibrates. Each row's gradient is that of the class in `class_indices`.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from latewood.ensemble.calibration import TemperatureCalibration
from latewood.ensemble.output_transform import OutputTransform


@pytest.mark.parametrize(("class_count", "class_biases"), [(2, ()), (2, (0.1, -0.3)), (3, (0.1, 0, -0.3))])
def test_compute_score_gradients_matches_finite_differences(class_count, class_biases):
    transform = OutputTransform(
        class_priors=(1 / class_count,) * class_count,
        prior_smoothing=0.01,
        calibration=TemperatureCalibration(0.8, class_biases) if class_biases else None,
    )
    # The first member outputs probabilities, as a forest does, and the second logits, as a booster does.
    members = [SimpleNamespace(weight=0.4, link="shares"), SimpleNamespace(weight=0.6, link="logit")]
    generator = np.random.default_rng(0)
    output_count = class_count if class_count > 2 else 1
    class_indices = np.arange(6) % class_count
    scores = [generator.dirichlet(np.ones(3), 6)[:, :output_count], generator.normal(size=(6, output_count))]
    probabilities = transform.compute_raw_predictions(members, scores)
    for member_index, gradients in enumerate(transform.compute_score_gradients(members, scores, class_indices)):
        perturbation = generator.normal(size=(6, output_count)) * 1e-7
        perturbed_scores = list(scores)
        perturbed_scores[member_index] = scores[member_index] + perturbation
        differences = transform.compute_raw_predictions(members, perturbed_scores) - probabilities
        expected = differences[np.arange(6), class_indices]
        np.testing.assert_allclose((gradients * perturbation).sum(axis=1), expected, rtol=1e-4)
