"""The random seeds of the property tests: one by default, and six under `make test-long`."""

import os

IS_LONG_PROFILE = os.environ.get("HYPOTHESIS_PROFILE") == "long"
SEEDS = range(6 if IS_LONG_PROFILE else 1)
