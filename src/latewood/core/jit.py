"""Numba decorators for latewood's kernels, and their on-disk compilation cache.

Kernels do not allocate memory or count references: the caller passes in every array. They release the GIL and run on
Python threads, because Numba's parallel loops abort when two threads enter them at once.
"""

import hashlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable
from platformdirs import user_cache_path

from latewood.core.deadline import pause_timer
from latewood.core.errors import LatewoodError

if numba.config.DISABLE_JIT:  # The kernels call LLVM intrinsics, which have no Python implementation.
    raise LatewoodError(
        "NUMBA_DISABLE_JIT is set, and latewood's kernels cannot run without Numba's JIT compiler.",
        "Unset NUMBA_DISABLE_JIT, or set it to 0, before the process starts.",
    )

_DIGEST_BYTES = hashlib.sha256().digest_size
# Files outside `trees/` that define a function which a kernel inlines, but that must not import Numba themselves.
_EXTRA_KERNEL_SOURCES = ("data/value_hashing.py",)
_JIT_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _read_kernel_sources() -> dict[Path, bytes]:
    """Return the content, by path, of every source file whose code can be compiled into a kernel."""
    package_directory = Path(__file__).parents[1]
    extra_paths = [package_directory / name for name in _EXTRA_KERNEL_SOURCES]
    sources = {path: path.read_bytes() for path in sorted(package_directory.rglob("*.py"))}
    return {
        path: source
        for path, source in sources.items()
        if package_directory / "trees" in path.parents or path in extra_paths or b"latewood.core.jit" in source
    }


def _compute_cache_directory() -> str:
    """Return a directory named by a hash of all kernel sources, since Numba misses edits to a callee's file."""
    source_hash = hashlib.sha256(b"".join(_read_kernel_sources().values())).hexdigest()
    cache_root = Path(numba.config.CACHE_DIR or user_cache_path("latewood"))
    return str(cache_root / source_hash[:16])


_CACHE_DIRECTORY = _compute_cache_directory()


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on first use, and cache the machine code on disk."""
    dispatcher = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    dispatcher._compiler.compile = _announce_compilation()(dispatcher._compiler.compile)
    with suppress(RuntimeError):  # No cache directory is writable, so each process compiles again.
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and inline it into them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)(function)


def register_inline_jitable(function: Callable[..., Any]) -> Any:
    """Let kernels inline `function`, while calls from Python run it uncompiled."""
    return register_jitable(forceinline=True, _nrt=False)(function)


class _KernelCache(FunctionCache):
    """Numba's function cache, stored under `_CACHE_DIRECTORY` in files with checksums."""

    def __init__(self, function: Callable[..., Any]) -> None:
        original_directory = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = _CACHE_DIRECTORY
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = original_directory
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base method first imports Numba's compiler and SciPy, which takes about 0.2 seconds.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # After a failed write, such as on a full disk, the next process compiles again.
            super().save_overload(signature, compiled)


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Numba's index and data files, each followed by a SHA-256 checksum.

    A corrupt file is a cache miss. Numba itself would raise an exception, or run the corrupt machine code.
    """

    def save(self, key: Any, code: Any) -> None:
        # Two processes may assign one file name to different signatures, so the key is stored and verified.
        super().save(key, (key, code))

    def load(self, key: Any) -> Any:
        saved_key, code = super().load(key) or (None, None)
        return code if saved_key == key else None

    def _load_index(self) -> dict[Any, str]:
        return super()._load_index() if _has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_checksum(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[IO[bytes]]:
        content = io.BytesIO()
        yield content
        with super()._open_for_write(path) as file:
            file.write(content.getvalue())
            file.write(hashlib.sha256(content.getvalue()).digest())  # Unpickling ignores trailing bytes.


def _has_valid_checksum(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


@contextmanager
def _announce_compilation() -> Iterator[None]:
    """Pause the time budget during compilation, and print a notice if it takes more than a second."""
    timer = threading.Timer(1, _print_notice_once)
    timer.start()
    try:
        with pause_timer():
            yield
    finally:
        timer.cancel()


@cache
def _print_notice_once() -> None:
    print("latewood: compiling for this machine, once. It takes some seconds.", file=sys.stderr)
