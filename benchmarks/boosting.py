"""Compare latewood's gradient boosting with LightGBM's: python benchmarks/boosting.py [--data DATA] [CASE ...]

Both get the same matrix and settings, and one thread. Times are CPU seconds, including binning and excluding JIT
compilation. Error is RMSE or log loss on a random 20% of the rows, averaged over the seeds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
from markdown_table import print_header, print_row
from matrices import Problem, load_problem, make_continuous_problem

from latewood.trees.boosting.binning import bin_features
from latewood.trees.boosting.booster import Booster, BoostingParams
from latewood.trees.predictor import predict_forest

DEFAULT_SETTINGS = BoostingParams(learning_rate=0.15)
RawPredictor = Callable[[np.ndarray], np.ndarray]  # Maps features to regression values or logits.


class Case(NamedTuple):
    name: str
    build_problem: Callable[[], Problem]
    settings: BoostingParams


class Measurement(NamedTuple):
    fit_seconds: float
    error: float


def iter_cases(data_directory: Path | None) -> Iterator[Case]:
    """Yield the real tables, if there is a `data_directory`, and then the synthetic problems."""
    if data_directory:
        for name, round_count, settings in (
            ("birdstrikes", 60, replace(DEFAULT_SETTINGS, max_leaf_nodes=7)),
            ("melbourne", 120, DEFAULT_SETTINGS),
            ("king_county", 120, replace(DEFAULT_SETTINGS, max_leaf_nodes=63, bagging_fraction=0.8)),
            ("beijing", 120, replace(DEFAULT_SETTINGS, max_leaf_nodes=15)),
            ("hotel", 120, replace(DEFAULT_SETTINGS, bagging_fraction=0.7)),
            ("bulldozers", 200, replace(DEFAULT_SETTINGS, max_leaf_nodes=255)),
        ):
            yield Case(name, partial(load_problem, data_directory, name, round_count, keep_missing=True), settings)
    yield Case("small", partial(make_continuous_problem, "small", 4_000, 60, 120), DEFAULT_SETTINGS)
    yield Case("wide", partial(make_continuous_problem, "wide", 50_000, 120, 120), DEFAULT_SETTINGS)
    tall_settings = replace(DEFAULT_SETTINGS, max_leaf_nodes=127, bagging_fraction=0.5)
    yield Case("tall", partial(make_continuous_problem, "tall", 500_000, 40, 100), tall_settings)


def fit_latewood(
    X: np.ndarray, y: np.ndarray, class_count: int, round_count: int, settings: BoostingParams
) -> RawPredictor:
    """Fit latewood's booster. `class_count` is 0 for regression."""
    settings = replace(settings, loss="classes" if class_count else "squared")
    booster = Booster(bin_features(X, 1), y, class_count, None, tuple(range(X.shape[1])), settings)
    forest = booster.fit_rounds(round_count)
    return lambda X_test: predict_forest(forest, X_test, 1)


def fit_lightgbm(
    X: np.ndarray, y: np.ndarray, class_count: int, round_count: int, settings: BoostingParams
) -> RawPredictor:
    """Fit LightGBM with the equivalent of `settings`."""
    parameters = {
        "objective": {0: "regression", 2: "binary"}.get(class_count, "multiclass"),
        "num_class": class_count if class_count > 2 else 1,
        "learning_rate": settings.learning_rate,
        "num_leaves": settings.max_leaf_nodes,
        "min_data_in_leaf": settings.min_samples_leaf,
        "feature_fraction": settings.feature_fraction,
        "bagging_fraction": settings.bagging_fraction,
        "bagging_freq": 1,
        "lambda_l2": settings.l2_regularization,
        "seed": settings.seed,
        "num_threads": 1,
        "verbosity": -1,
    }
    # Without keep_training_booster, LightGBM serializes the model to text and parses it again.
    model = lightgbm.train(parameters, lightgbm.Dataset(X, y), round_count, keep_training_booster=True)
    return partial(model.predict, raw_score=True, num_threads=1)


def compute_error(raw_predictions: np.ndarray, y: np.ndarray, class_count: int) -> float:
    """Return the RMSE for regression, or the log loss of logits for classification."""
    raw_predictions = raw_predictions.reshape(len(y), -1)
    if not class_count:
        return float(np.sqrt(np.mean((raw_predictions[:, 0] - y) ** 2)))
    if class_count == 2:
        raw_predictions = np.column_stack([np.zeros(len(y)), raw_predictions])
    return float(np.mean(np.logaddexp.reduce(raw_predictions, axis=1) - raw_predictions[np.arange(len(y)), y]))


def measure_booster(fit: Callable[..., RawPredictor], problem: Problem, settings: BoostingParams) -> Measurement:
    """Return the means over seeds. Small problems get more seeds, because their errors are noisier."""
    class_count = int(problem.y.max()) + 1 if problem.is_classification else 0
    measurements = []
    for seed in range(5 if problem.X.size < 1_000_000 else 1):
        is_test = np.random.default_rng(seed).random(len(problem.y)) < 0.2
        X_train = problem.X[~is_test]
        y_train = problem.y[~is_test]
        start_time = time.process_time()
        predict_raw = fit(X_train, y_train, class_count, problem.tree_count, replace(settings, seed=seed))
        seconds = time.process_time() - start_time
        error = compute_error(predict_raw(problem.X[is_test]), problem.y[is_test], class_count)
        measurements.append(Measurement(seconds, error))
    return Measurement(*np.mean(measurements, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    fit_latewood(np.eye(50), np.arange(50.0), 0, 1, DEFAULT_SETTINGS)  # Compiles the kernels.
    print_header("Table", "Rows x columns", "Rounds x leaves", "Ours, s", "LightGBM, s", "Times as fast", "Error ratio")
    for name, build_problem, settings in iter_cases(arguments.data):
        if arguments.cases and name not in arguments.cases:
            continue
        problem = build_problem()
        result = measure_booster(fit_latewood, problem, settings)
        reference = measure_booster(fit_lightgbm, problem, settings)
        row_count, feature_count = problem.X.shape
        print_row(
            name,
            f"{row_count:,} x {feature_count}",
            f"{problem.tree_count} x {settings.max_leaf_nodes}",
            f"{result.fit_seconds:.3f}",
            f"{reference.fit_seconds:.3f}",
            f"{reference.fit_seconds / result.fit_seconds:.1f}",
            f"{result.error / reference.error:.3f}",
        )


if __name__ == "__main__":
    main()
