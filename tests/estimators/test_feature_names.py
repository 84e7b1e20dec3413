"""Tests of how the estimators name and match the columns of frames and arrays.

`lw.Preparer` is a transformer that encodes raw columns as numbers. It leaves complete numeric columns unchanged, and
adds an `_na` indicator for a column with missing values.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_checks

import latewood as lw

MATRIX = np.random.default_rng(0).normal(size=(60, 3))
# The double space checks that a name is returned exactly as given.
FRAME = pd.DataFrame(MATRIX, columns=["area", "floor  height", "age"])
TARGET = MATRIX[:, 0] + np.random.default_rng(1).normal(size=60)
# A `Plan` is a model's configuration. Passing one makes `lw.Regressor` skip its model search.
FIXED_PLAN_OPTIONS = {"plan": lw.Plan("y", model="forest", trees=3)}


@pytest.mark.parametrize("X", [MATRIX, MATRIX.tolist(), sparse.csr_array(MATRIX), pd.DataFrame(MATRIX), FRAME])
def test_preparer_matches_identity_transformer(X):
    actual = lw.Preparer().fit(FRAME).fit(X)  # The second fit must discard the names of the first.
    expected = FunctionTransformer(validate=True, accept_sparse=True, feature_names_out="one-to-one").fit(X)
    np.testing.assert_array_equal(actual.transform(X), MATRIX)
    assert actual.n_features_in_ == 3
    assert list(getattr(actual, "feature_names_in_", ())) == list(getattr(expected, "feature_names_in_", ()))
    assert list(actual.get_feature_names_out()) == list(expected.get_feature_names_out())


def test_preparer_passes_names_through_pipeline_of_arrays():
    frame_with_missing_area = FRAME.mask(FRAME.eq(MATRIX[0, 0]))
    pipeline = make_pipeline(StandardScaler(), lw.Preparer()).fit(frame_with_missing_area)
    assert list(pipeline.get_feature_names_out()) == [*FRAME, "area_na"]


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_n_features_in_after_fitting,
        estimator_checks.check_transformer_general,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_preparer_passes_sklearn_check(check):
    check("Preparer", lw.Preparer())


def test_regressor_matches_columns_by_name_or_else_by_position():
    regressor = lw.Regressor(no_time=True, threads=1, options=FIXED_PLAN_OPTIONS).fit(FRAME, TARGET)
    assert regressor.feature_names_in_.dtype == object
    assert list(regressor.feature_names_in_) == list(FRAME)
    expected = regressor.predict(FRAME)
    np.testing.assert_array_equal(regressor.predict(FRAME.iloc[:, ::-1]), expected)
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        np.testing.assert_array_equal(regressor.predict(MATRIX), expected)
    assert not hasattr(regressor.fit(MATRIX, TARGET), "feature_names_in_")
    with pytest.warns(UserWarning, match="fitted without feature names"):
        np.testing.assert_array_equal(regressor.predict(FRAME), regressor.predict(MATRIX))
