"""Time path contributions (Saabas) and TreeSHAP against other libraries: python benchmarks/explanations.py

The other libraries explain a scikit-learn forest with the same settings as latewood's.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import shap
import shapiq
from markdown_table import print_header, print_row
from matrices import Problem, make_continuous_problem
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from timing import measure_median_seconds, time_call
from treeinterpreter import treeinterpreter

import latewood as lw
from latewood.core.executor import get_cpu_count
from latewood.trees.contributions import compute_path_contributions
from latewood.trees.forest import Forest, compute_node_means
from latewood.trees.tree_shap import compute_shap_values

PATH_ROW_COUNT = 2000
SHAP_ROW_COUNT = 256


class ForestPair(NamedTuple):
    latewood: Forest
    sklearn: Any


def fit_forests(problem: Problem, min_samples_leaf: int, is_classification: bool) -> ForestPair:
    """Fit both libraries' forests. For classification, the regression target is thresholded at 1."""
    settings = {"max_features": 0.3, "min_samples_leaf": min_samples_leaf, "n_jobs": get_cpu_count(), "random_state": 0}
    y = problem.y > 1 if is_classification else problem.y
    latewood_class = lw.ForestClassifier if is_classification else lw.ForestRegressor
    sklearn_class = RandomForestClassifier if is_classification else RandomForestRegressor
    return ForestPair(
        latewood_class(problem.tree_count, **settings).fit(problem.X, y).forest_,
        sklearn_class(problem.tree_count, **settings).fit(problem.X, y),
    )


def explain_by_path(forest: Forest, X: np.ndarray) -> np.ndarray:
    return compute_path_contributions(forest, compute_node_means(forest), X, np.arange(X.shape[1]), get_cpu_count())


def main() -> None:
    print_header(
        "Forest",
        "Nodes, ours / theirs",
        "Paths, ms a row",
        "vs treeinterpreter",
        "SHAP, ms a row",
        "vs shap",
        "vs shapiq",
    )
    for row_count, feature_count, tree_count, min_samples_leaf in ((2000, 10, 50, 5), (20_000, 40, 10, 2)):
        problem = make_continuous_problem("", row_count, feature_count, tree_count)

        # treeinterpreter fails on regressors. Every duration below is per row.
        forests = fit_forests(problem, min_samples_leaf, is_classification=True)
        X = problem.X[:PATH_ROW_COUNT]
        explain_by_path(forests.latewood, X[:2])  # Compiles the kernel.
        path_seconds = measure_median_seconds(partial(explain_by_path, forests.latewood, X), 5) / len(X)
        treeinterpreter_seconds = time_call(treeinterpreter.predict, forests.sklearn, X).seconds / len(X)

        forests = fit_forests(problem, min_samples_leaf, is_classification=False)
        X = problem.X[:SHAP_ROW_COUNT]
        feature_groups = np.arange(feature_count)
        compute_shap_values(forests.latewood, X[:2], feature_groups, 1)  # Compiles the kernel.
        tree_shap_seconds = time_call(
            compute_shap_values, forests.latewood, X, feature_groups, get_cpu_count()
        ).seconds / len(X)
        shap_explainer = shap.TreeExplainer(forests.sklearn)
        shap_seconds = time_call(shap_explainer.shap_values, X, check_additivity=False).seconds / len(X)
        shapiq_explainer = shapiq.TreeExplainer(forests.sklearn, max_order=1, index="SV")
        shapiq_seconds = time_call(shapiq_explainer.explain, X[0]).seconds
        sklearn_node_count = sum(tree.tree_.node_count for tree in forests.sklearn.estimators_)
        print_row(
            f"{row_count:,} × {feature_count}, {tree_count} trees",
            f"{len(forests.latewood.nodes):,} / {sklearn_node_count:,}",
            f"{1e3 * path_seconds:.4f}",
            f"{treeinterpreter_seconds / path_seconds:.0f}x",
            f"{1e3 * tree_shap_seconds:.2f}",
            f"{shap_seconds / tree_shap_seconds:.1f}x",
            f"{shapiq_seconds / tree_shap_seconds:,.0f}x",
        )


if __name__ == "__main__":
    main()
