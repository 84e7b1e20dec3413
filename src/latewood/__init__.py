"""Models for dated tables that hold up on future rows.

Names are imported on first use, so that `import latewood` and `latewood --help` are instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latewood.api.backtest import backtest as backtest
    from latewood.api.compare import compare as compare
    from latewood.api.final_test import Result as Result
    from latewood.api.final_test import final_test as final_test
    from latewood.api.fit import fit as fit
    from latewood.api.inspect import inspect as inspect
    from latewood.api.model import Model as Model
    from latewood.api.model import load as load
    from latewood.api.monitor import monitor as monitor
    from latewood.api.search_steps import check_scheme as check_scheme
    from latewood.api.search_steps import drift as drift
    from latewood.api.search_steps import drop_features as drop_features
    from latewood.api.search_steps import importance as importance
    from latewood.api.search_steps import validate as validate
    from latewood.api.split import split as split
    from latewood.api.train import Run as Run
    from latewood.api.train import test as test
    from latewood.api.train import train as train
    from latewood.api.tune import tune as tune
    from latewood.api.update import update as update
    from latewood.core.config.plan import Plan as Plan
    from latewood.core.errors import LatewoodError as LatewoodError
    from latewood.core.findings import Finding as Finding
    from latewood.core.metrics.custom import use_metric as use_metric
    from latewood.display.plots.waterfall import waterfall as waterfall
    from latewood.estimators.automl import Classifier as Classifier
    from latewood.estimators.automl import Regressor as Regressor
    from latewood.estimators.forest import ForestClassifier as ForestClassifier
    from latewood.estimators.forest import ForestRegressor as ForestRegressor
    from latewood.estimators.preparer import Preparer as Preparer
    from latewood.estimators.time_split import TimeSplit as TimeSplit
    from latewood.explain.results import Explanation as Explanation
    from latewood.model_selection.holdout import Split as Split
    from latewood.model_selection.splitters import Fold as Fold
    from latewood.search.results import Study as Study

_NAMES_BY_MODULE = {
    "api.backtest": ["backtest"],
    "api.compare": ["compare"],
    "api.final_test": ["Result", "final_test"],
    "api.fit": ["fit"],
    "api.inspect": ["inspect"],
    "api.model": ["Model", "load"],
    "api.monitor": ["monitor"],
    "api.search_steps": ["check_scheme", "drift", "drop_features", "importance", "validate"],
    "api.split": ["split"],
    "api.train": ["Run", "test", "train"],
    "api.tune": ["tune"],
    "api.update": ["update"],
    "core.config.plan": ["Plan"],
    "core.errors": ["LatewoodError"],
    "core.findings": ["Finding"],
    "core.metrics.custom": ["use_metric"],
    "display.plots.waterfall": ["waterfall"],
    "estimators.automl": ["Classifier", "Regressor"],
    "estimators.forest": ["ForestClassifier", "ForestRegressor"],
    "estimators.preparer": ["Preparer"],
    "estimators.time_split": ["TimeSplit"],
    "explain.results": ["Explanation"],
    "model_selection.holdout": ["Split"],
    "model_selection.splitters": ["Fold"],
    "search.results": ["Study"],
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Import the module that defines the public `name`, and return that attribute."""
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"latewood.{module_name}"), name)
    raise AttributeError(f"module 'latewood' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted(__all__)
