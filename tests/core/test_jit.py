"""Tests of the kernel decorators and their on-disk cache.

A kernel is a function that Numba compiles. Its cache has an index file (".nbi"), and a file of machine code (".nbc")
for each signature.
"""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.extending import is_jitted

from latewood.core import jit


def double_value(value):
    return 2 * value


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_CACHE_DIRECTORY", str(tmp_path))


def is_cache_hit(value):
    """Run a new kernel on `value`, check the result, and return whether its code was loaded from the cache."""
    kernel = jit.jit_kernel(double_value)
    assert kernel(value) == 2 * value
    return bool(kernel.stats.cache_hits)


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("corrupt", [lambda content: b"", lambda content: content[:100], flip_middle_bit])
def test_cache_recompiles_corrupt_file_once(tmp_path, pattern, corrupt):
    assert not is_cache_hit(3)
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    assert not is_cache_hit(3)
    assert is_cache_hit(3)


def test_cache_rejects_code_for_other_signature(tmp_path):
    assert not is_cache_hit(3) and not is_cache_hit(0.25)
    integer_path, float_path = sorted(tmp_path.rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert not is_cache_hit(0.25)


def test_cache_ignores_write_error(tmp_path):
    assert not is_cache_hit(3)
    [path] = tmp_path.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert not is_cache_hit(3)


def test_cache_does_not_affect_user_kernels():
    # A function from `eval` has no source file, so it would fail if caching were enabled globally.
    assert numba.njit(eval("lambda number: number + 1", {}))(1) == 2


def collect_inlined_functions(function, visited):
    """Add `function` to `visited`, with every latewood function that it reaches through its globals."""
    visited.add(function)
    for name in function.__code__.co_names:
        callee = inspect.unwrap(function.__globals__.get(name))
        if inspect.isfunction(callee) and callee.__module__.startswith("latewood.") and callee not in visited:
            collect_inlined_functions(callee, visited)


def test_cache_hash_covers_every_inlined_function():
    # Compiled code includes its callees, so an edit to a callee outside the hashed files would leave stale code.
    hashed_paths = jit._read_kernel_sources().keys()
    source_root = Path(jit.__file__).parents[2]
    functions = set()
    for path in hashed_paths:
        module_name = ".".join(path.relative_to(source_root).with_suffix("").parts).removesuffix(".__init__")
        for value in vars(importlib.import_module(module_name)).values():
            if is_jitted(value):
                collect_inlined_functions(value.py_func, functions)
    # Known callees, to show that the traversal is not empty.
    assert {"mix_bits", "pack_node", "load_vector"} <= {function.__name__ for function in functions}
    assert {Path(function.__code__.co_filename) for function in functions} <= hashed_paths


def test_import_with_jit_disabled_raises_named_error():
    command = [sys.executable, "-c", "import latewood; latewood.ForestRegressor"]
    result = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert "LatewoodError: NUMBA_DISABLE_JIT is set" in result.stderr
