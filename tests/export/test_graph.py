"""Tests of `export/onnx/graph.py`: operations on symbolic tensors.

The session runs an ONNX graph whose input "x" is float64, and whose output is the bit pattern of each value.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.export.helpers import (
    build_single_input_session,
)


@pytest.fixture(scope="module")
def bits_session():
    return build_single_input_session("double", lambda values: [values.to_uint64_bits()])


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_to_uint64_bits_matches_numpy_view(bits_session, numbers):
    [actual] = bits_session.run(None, {"x": np.array(numbers)})
    expected = (np.array(numbers) + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
    assert actual.tolist() == expected.tolist()
