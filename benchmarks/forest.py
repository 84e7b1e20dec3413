"""Compare random forest libraries: python benchmarks/forest.py [--data DATA] [--peer NAME] [SHAPE ...]

Every library gets the same matrix, tree count, feature fraction (0.3), leaf size (1) and thread count. latewood's time
includes ranking the columns and excludes JIT compilation. Error is RMSE (of the probabilities, for classification) on a
random 15% of the rows, divided by that of scikit-learn or else of the first peer.
"""

import argparse
import math
import pickle
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fastforest
import numpy as np
import sklearn.ensemble
import sklearnex.ensemble
import ydf
from markdown_table import print_header, print_row
from matrices import Problem, load_problem, make_continuous_problem, make_sparse_problem
from timing import time_call

import latewood as lw
from latewood.core.executor import get_cpu_count

FEATURE_FRACTION = 0.3
# Fit seconds per three seeds, after which no further seed starts. Two libraries get more, as their errors are compared.
TIME_BUDGETS = {"latewood": 20, "scikit-learn": 35}
DEFAULT_TIME_BUDGET = 6
TREE_COUNT_DIVISOR = 20  # Applies to peers on problems with over 100 trees, which would take minutes.
PEERS = ("scikit-learn", "Intel", "YDF", "fastforest")
RATIO_FORMATS = {"Error": "{:.3f}", "Size": "{:.2f}"}
TREE_COUNTS = {
    "bulldozers": 100,
    "hdb": 30,
    "walmart": 30,
    "flights": 20,
    "king_county": 100,
    "elec": 100,
    "green_taxi": 100,
    "shelter": 100,
}
# The (max_features, min_samples_leaf, row fraction) settings that are tried against fastforest.
FAST_SETTINGS = ((0.9, 5, 0.15), (0.5, 3, 0.5), (0.9, 2, 0.6), (0.3, 2, 0.9), (0.5, 1, 0.8))


class Measurement(NamedTuple):
    fit_seconds: float
    predict_seconds: float
    error: float
    pickle_bytes: int | None = None


class YdfForest:
    """A scikit-learn interface to the random forest of Yggdrasil Decision Forests."""

    def __init__(self, is_classification: bool, tree_count: int, seed: int) -> None:
        self.is_classification = is_classification
        self.tree_count = tree_count
        self.seed = seed

    def fit(self, X: np.ndarray, y: np.ndarray) -> "YdfForest":
        self.model = ydf.RandomForestLearner(
            label="y",
            task=ydf.Task.CLASSIFICATION if self.is_classification else ydf.Task.REGRESSION,
            num_trees=self.tree_count,
            num_candidate_attributes=int(FEATURE_FRACTION * X.shape[1]),
            min_examples=1,
            max_depth=-1,
            winner_take_all=False,
            compute_oob_performances=False,
            num_threads=get_cpu_count(),
            random_seed=self.seed + 1,
        ).train({"x": X, "y": y}, verbose=0)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.model.predict({"x": X})

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        probabilities = self.predict(X)
        if probabilities.ndim == 1:  # For two classes, YDF returns only the probability of the second.
            probabilities = np.column_stack([1 - probabilities, probabilities])
        return probabilities[:, np.argsort([int(label) for label in self.model.label_classes()])]


def create_estimator(library: str, is_classification: bool, tree_count: int, seed: int) -> Any:
    """Return an unfitted forest of `library` with the common settings."""
    if library == "YDF":
        return YdfForest(is_classification, tree_count, seed)
    regressor, classifier = {
        "latewood": (lw.ForestRegressor, lw.ForestClassifier),
        "scikit-learn": (sklearn.ensemble.RandomForestRegressor, sklearn.ensemble.RandomForestClassifier),
        "Intel": (sklearnex.ensemble.RandomForestRegressor, sklearnex.ensemble.RandomForestClassifier),
    }[library]
    estimator_class = classifier if is_classification else regressor
    return estimator_class(
        n_estimators=tree_count, max_features=FEATURE_FRACTION, n_jobs=get_cpu_count(), random_state=seed
    )


class Holdout:
    """A random 85/15 split of a problem. For classification, `y_test` is one-hot encoded."""

    def __init__(self, problem: Problem) -> None:
        is_test = np.random.default_rng(0).random(len(problem.y)) < 0.15
        self.is_classification = problem.is_classification
        self.X_train = problem.X[~is_test]
        self.y_train = problem.y[~is_test]
        self.X_test = problem.X[is_test]
        self.y_test = problem.y[is_test]
        if self.is_classification:
            self.y_test = np.eye(problem.y.max() + 1)[self.y_test]

    def evaluate(self, estimator: Any) -> Measurement:
        """Fit `estimator` once, and predict three times."""
        fit_seconds = time_call(estimator.fit, self.X_train, self.y_train).seconds
        predict = estimator.predict_proba if self.is_classification else estimator.predict
        calls = [time_call(predict, self.X_test) for _ in range(3)]
        error = math.sqrt(np.mean((calls[0].result - self.y_test) ** 2))
        return Measurement(fit_seconds, statistics.median(call.seconds for call in calls), error)


def measure_library(
    library: str, problem: Problem, holdout: Holdout, seed_count: int, fit_all_trees: bool
) -> Measurement:
    """Return the median times and the mean error over seeds. Times measured on fewer trees are scaled up."""
    create = partial(create_estimator, library, problem.is_classification)
    reduced_tree_count = problem.tree_count
    if problem.tree_count > 100 and not fit_all_trees:
        reduced_tree_count //= TREE_COUNT_DIVISOR
    tree_count = problem.tree_count if library == "latewood" else reduced_tree_count
    time_budget = TIME_BUDGETS.get(library, DEFAULT_TIME_BUDGET) * seed_count / 3
    runs = []
    while len(runs) < seed_count and sum(run.fit_seconds for run in runs) < time_budget:
        estimator = create(tree_count, seed=len(runs))
        runs.append(holdout.evaluate(estimator))
    scale = problem.tree_count / tree_count
    fit_seconds = statistics.median(run.fit_seconds for run in runs) * scale
    predict_seconds = statistics.median(run.predict_seconds for run in runs) * scale
    if tree_count != reduced_tree_count:  # Error and size are compared at equal tree counts.
        estimators = [create(reduced_tree_count, seed) for seed in range(seed_count)]
        runs = [holdout.evaluate(reduced_estimator) for reduced_estimator in estimators]
        estimator = estimators[0]
    pickle_bytes = len(pickle.dumps(estimator)) if library in ("latewood", "scikit-learn") else None
    return Measurement(fit_seconds, predict_seconds, statistics.mean(run.error for run in runs), pickle_bytes)


def estimate_tree_count(two_tree_error: float, eight_tree_error: float, target_error: float) -> int:
    """Extrapolate the tree count that reaches `target_error`, given that squared error falls as a + b / trees."""
    if eight_tree_error <= target_error:
        return 8
    slope = (two_tree_error**2 - eight_tree_error**2) / (1 / 2 - 1 / 8)
    margin = target_error**2 - (eight_tree_error**2 - slope / 8)
    return math.ceil(1.15 * slope / margin) if margin > 0 else 10**6  # A million stands for unreachable.


def measure_speedup_over_fastforest(holdout: Holdout) -> float:
    """Return fastforest's default fit time over that of latewood's fastest setting with no more error.

    The result is NaN if no such setting is faster than fastforest.
    """
    peer_class = fastforest.FastForestClassifier if holdout.is_classification else fastforest.FastForest
    latewood_class = lw.ForestClassifier if holdout.is_classification else lw.ForestRegressor
    peer = holdout.evaluate(peer_class(seed=0))
    best_seconds = peer.fit_seconds
    for max_features, min_samples_leaf, row_fraction in FAST_SETTINGS:
        create = partial(
            latewood_class,
            bootstrap=False,
            random_state=0,
            max_features=max_features,
            min_samples_leaf=min_samples_leaf,
            max_samples=int(len(holdout.y_train) * row_fraction),
        )
        two_trees = holdout.evaluate(create(2))
        eight_trees = holdout.evaluate(create(8))
        tree_count = estimate_tree_count(two_trees.error, eight_trees.error, peer.error)
        for _ in range(3):
            if eight_trees.fit_seconds * tree_count / 8 > best_seconds:
                break
            attempt = holdout.evaluate(create(tree_count))
            if attempt.error <= peer.error:
                best_seconds = min(best_seconds, attempt.fit_seconds)
                break
            tree_count *= 2
        if best_seconds < peer.fit_seconds / 8:
            break
    return peer.fit_seconds / best_seconds if best_seconds < peer.fit_seconds else math.nan


def measure_single_row_seconds(library: str, problem: Problem) -> float:
    """Return the median time to predict one row with a regressor of 100 trees."""
    estimator = create_estimator(library, False, 100, 0).fit(problem.X[:20_000], problem.y[:20_000])
    rows = problem.X[:: len(problem.X) // (200 if library == "latewood" else 20)]
    return statistics.median(time_call(estimator.predict, row[None]).seconds for row in rows)


def compute_ratios(measurements: dict[str, Measurement]) -> dict[str, float]:
    """Return latewood's speedups, relative error and relative size, by column heading."""
    result = measurements["latewood"]
    peers = {library: measurement for library, measurement in measurements.items() if library != "latewood"}
    ratios = {f"vs {library}": peer.fit_seconds / result.fit_seconds for library, peer in peers.items()}
    if len(peers) > 1:
        ratios["vs fastest"] = min(ratios.values())
    ratios["Predict vs fastest"] = min(peer.predict_seconds for peer in peers.values()) / result.predict_seconds
    reference = next(iter(peers.values()))
    ratios["Error"] = result.error / reference.error
    if reference.pickle_bytes:
        ratios["Size"] = result.pickle_bytes / reference.pickle_bytes
    return ratios


def format_ratio(heading: str, ratio: float) -> str:
    return "not reached" if math.isnan(ratio) else RATIO_FORMATS.get(heading, "{:.1f}x").format(ratio)


def get_problem_builders(data_directory: Path | None) -> dict[str, Callable[[], Problem]]:
    """Return a builder for each problem by name. Real tables are included if there is a `data_directory`."""
    builders = {}
    if data_directory:
        builders = {name: partial(load_problem, data_directory, name, count) for name, count in TREE_COUNTS.items()}
    return builders | {
        "small": partial(make_continuous_problem, "small", 1_000, 20, 100),
        "sparse": make_sparse_problem,
        "tall": partial(make_continuous_problem, "tall", 1_000_000, 30, 6),
        "wide": partial(make_continuous_problem, "wide", 10_000, 2_000, 10),
        "classes": partial(make_continuous_problem, "20 classes", 50_000, 30, 30, class_count=20),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="by default, all")
    parser.add_argument(
        "--data", type=Path, help="the directory with tasks.toml; without it, only synthetic shapes run"
    )
    parser.add_argument("--peer", action="append", choices=PEERS, help="repeatable; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--full", action="store_true", help="let the peers grow all 200 trees of the sparse shape")
    arguments = parser.parse_args()
    builders = get_problem_builders(arguments.data)
    peers = arguments.peer or PEERS
    if unknown_names := set(arguments.shapes) - set(builders):
        parser.error(f"no shape {', '.join(unknown_names)} among {', '.join(builders)}")
    libraries = ["latewood", *(peer for peer in PEERS if peer in peers and peer != "fastforest")]
    if len(libraries) == 1:
        parser.error("fastforest has no equivalent settings, so pass another --peer too")
    lw.ForestRegressor(2).fit(np.eye(4), np.arange(4)).predict(np.eye(4))  # Compiles the kernels.

    ratio_rows = []
    first_problem = None
    for name in arguments.shapes or builders:
        problem = builders[name]()
        holdout = Holdout(problem)
        measurements = {
            library: measure_library(library, problem, holdout, arguments.seeds, arguments.full)
            for library in libraries
        }
        ratios = compute_ratios(measurements)
        if "fastforest" in peers:
            ratios["fastforest / ours"] = measure_speedup_over_fastforest(holdout)
        if first_problem is None:
            first_problem = problem
            print_header("Shape", "Trees", *libraries, *ratios)
        ratio_rows.append(list(ratios.values()))
        print_row(
            f"{problem.name}, {len(problem.y):,} × {problem.X.shape[1]:,}",
            problem.tree_count,
            *(f"{result.fit_seconds:.3g} / {result.predict_seconds:.2g}" for result in measurements.values()),
            *map(format_ratio, ratios, ratios.values()),
        )
    mean_ratios = np.exp(np.nanmean(np.log(ratio_rows), axis=0))
    print_row("Geometric mean", *[""] * (1 + len(libraries)), *map(format_ratio, ratios, mean_ratios))
    if not arguments.shapes:
        latencies = (
            f"{library} {measure_single_row_seconds(library, first_problem) * 1e3:.3f} ms" for library in libraries
        )
        print("\nOne row, 100 trees:", ", ".join(latencies))


if __name__ == "__main__":
    main()
