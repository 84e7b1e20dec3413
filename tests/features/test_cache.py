"""`FeatureCache` stores and times results by `CacheKey`.

`get_or_compute(key, arguments, compute)` calls `compute` only if it has no result for `key` and `arguments`. Keys
compare by identity, not by name.
"""

import itertools
import pickle

import pytest

from latewood.features import cache as cache_module
from latewood.features.cache import MODEL_INPUTS_KEY, PIPELINE_KEY, PREPROCESSOR_KEY, CacheKey
from tests.datasets import make_listings
from tests.features.helpers import build_feature_cache


@pytest.fixture
def cache(monkeypatch):
    """A cache whose timer advances by one second at each reading."""
    monkeypatch.setattr(cache_module, "get_timer_seconds", itertools.count().__next__)
    return build_feature_cache(make_listings(100))


def test_get_or_compute_separates_keys_with_same_name(cache):
    first_key = CacheKey("weights")
    second_key = CacheKey("weights")
    assert cache.get_or_compute(first_key, (), lambda: 1) == 1
    assert cache.get_compute_seconds(second_key) == 0
    assert cache.get_or_compute(second_key, (), lambda: 2) == 2
    assert cache.get_or_compute(first_key, (), lambda: 3) == 1
    assert cache.get_compute_seconds(first_key, second_key) == 2


def test_get_or_compute_evicts_least_recently_used(cache):
    key = CacheKey("call index")
    compute = itertools.count().__next__
    results = [cache.get_or_compute(key, argument, compute, max_entries=2) for argument in "abacab"]
    assert results == [0, 1, 0, 2, 0, 3]  # "c" evicts "b", which is then computed again.


@pytest.mark.parametrize("key", [PREPROCESSOR_KEY, PIPELINE_KEY, MODEL_INPUTS_KEY], ids=lambda key: key.name)
def test_get_pipeline_and_inputs_times_stages_that_budget_reads(cache, key):
    # The time budget of training relies on these timings, so each stage must be recorded under its key.
    assert cache.get_compute_seconds(key) == 0
    cache.get_pipeline_and_inputs((), cache.plan)
    assert cache.get_compute_seconds(key) > 0


def test_pickle_drops_cached_results(cache):
    key = CacheKey("value")
    cache.get_or_compute(key, (), lambda: 1)
    assert pickle.loads(pickle.dumps(cache)).get_or_compute(key, (), lambda: 2) == 2
