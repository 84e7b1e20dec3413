"""Ordered parallel maps, on local threads or on a Dask cluster with the same task code."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, make_missing_extra_error
from latewood.core.resources import get_cpu_count

TaskT = TypeVar("TaskT")
ResultT = TypeVar("ResultT")

_MAX_UPLOADS = 6  # Shared arguments that stay on a cluster. The least recently used is evicted.
_CONNECT_TIMEOUT_SECONDS = 10
# Tasks submitted ahead of the consumer. The limit keeps memory use independent of the number of tasks.
_PENDING_TASKS_PER_LOCAL_THREAD = 8
_PENDING_TASKS_PER_CLUSTER_THREAD = 2


class _Upload(NamedTuple):
    """A shared argument, and the Dask future of its copy on the cluster."""

    value: object
    future: Any


class Executor:
    """Runs tasks on local threads, or on a Dask cluster if there is one.

    Args:
        threads: The number of local threads. By default, one for each available core.
        cluster: A Dask client, the address of a Dask scheduler, or None.

    Raises:
        LatewoodError: If an argument is invalid, or the scheduler does not answer.
    """

    def __init__(self, threads: int | None = None, cluster: Any = None) -> None:
        if threads is not None and threads < 1:
            raise LatewoodError(f"threads must be at least 1, got {threads}.", "Omit it to use all cores.")
        if not (cluster is None or isinstance(cluster, str) or hasattr(cluster, "submit")):
            raise LatewoodError(
                f"cluster is of type {type(cluster).__name__}.", "Give a Dask client, or a scheduler's address."
            )
        self.thread_count = threads or get_cpu_count()
        self.dask_client = _connect_to_scheduler(cluster) if isinstance(cluster, str) else cluster
        self._uploads: list[_Upload] = []  # The most recently used is last.

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Executor, (1,)  # Inside a cluster's task, nested work stays on that task's thread.

    def map_tasks(
        self,
        function: Callable[..., ResultT],
        shared_arguments: tuple[object, ...],
        tasks: Iterable[Any],
        on_abort: Callable[[], None] | None = None,
        thread_count: int | None = None,
    ) -> Generator[ResultT, None, None]:
        """Yield `function(*shared_arguments, task)` for each of `tasks`, in order.

        Args:
            function: The function to run.
            shared_arguments: The arguments common to all tasks. A cluster caches them by identity.
            tasks: The last argument of each call. They are consumed lazily.
            on_abort: As in `iter_parallel`. Ignored on a cluster.
            thread_count: Overrides the number of local threads. Ignored on a cluster.
        """
        if self.dask_client is None:
            bound_function = partial(function, *shared_arguments)
            yield from iter_parallel(bound_function, tasks, thread_count or self.thread_count, on_abort)
            return
        shared_futures = [self._upload_argument(argument) for argument in shared_arguments]
        # Assign tasks round-robin. Dask would run them all on the one worker that holds the shared arguments.
        thread_counts = self.dask_client.nthreads()
        slots = sorted((index, worker) for worker, count in thread_counts.items() for index in range(count))
        workers = [worker for _, worker in slots] or [None]
        futures = (
            self._submit_task(_call_unboxed, function, *shared_futures, _Box(task), worker=worker)
            for task, worker in zip(tasks, cycle(workers))
        )
        yield from _iter_results(futures, _PENDING_TASKS_PER_CLUSTER_THREAD * len(workers))

    @property
    def max_concurrent_tasks(self) -> int:
        """The number of local threads, or of threads in the whole cluster."""
        if self.dask_client is None:
            return self.thread_count
        return max(1, sum(self.dask_client.nthreads().values()))

    def run_on_workers(self, function: Callable[[], ResultT]) -> list[ResultT]:
        """Call `function` once on each Dask worker and return the results. Without a cluster, there are none."""
        return [] if self.dask_client is None else list(self.dask_client.run(function).values())

    def _upload_argument(self, value: object) -> Any:
        """Return the future of a boxed copy of `value` on the cluster, and upload it unless it is cached.

        It is uploaded as a task, which the scheduler can rerun. Scattered data would be lost with its worker.
        """
        future = next((upload.future for upload in self._uploads if upload.value is value), None)
        if future is None:
            future = self._submit_task(_return_box, _Box(value))
        other_uploads = [upload for upload in self._uploads if upload.value is not value]
        self._uploads = [*other_uploads, _Upload(value, future)][-_MAX_UPLOADS:]
        return future

    def _submit_task(self, function: Callable[..., Any], *arguments: object, worker: str | None = None) -> Any:
        import dask

        # Large arguments are deliberate (see `_upload_argument`), so Dask's warning about them is disabled.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            return self.dask_client.submit(
                function, *arguments, pure=False, workers=worker, allow_other_workers=bool(worker)
            )


class _Box:
    """An opaque wrapper, which stops Dask from interpreting a tuple or a list as part of its task graph."""

    def __init__(self, content: object) -> None:
        self.content = content


def _return_box(box: _Box) -> _Box:
    return box


def _call_unboxed(function: Callable[..., ResultT], *boxes: _Box) -> ResultT:
    return function(*(box.content for box in boxes))


def _iter_results(futures: Iterator[Any], max_pending: int) -> Iterator[Any]:
    """Yield the results of the lazily submitted `futures` in order, with at most `max_pending` submitted ahead."""
    pending = deque[Any]()
    for future in futures:
        pending.append(future)
        if len(pending) > max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _connect_to_scheduler(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise make_missing_extra_error("cluster") from None
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LatewoodError(
            f"no Dask scheduler answers at {address}.", f"Check the address, or leave out {format_argument('cluster')}."
        ) from error


def make_batch_slices(item_count: int, batch_size: int) -> list[slice]:
    """Split `range(item_count)` into consecutive slices of `batch_size` items. The last may be shorter."""
    return [slice(start, min(start + batch_size, item_count)) for start in range(0, item_count, max(batch_size, 1))]


def map_parallel(function: Callable[[TaskT], ResultT], tasks: Iterable[TaskT], thread_count: int) -> list[ResultT]:
    """Return `function(task)` for each of `tasks`, in order, computed on `thread_count` local threads.

    Args:
        function: The function to run. It runs in parallel only while it releases the GIL.
        tasks: The argument of each call.
        thread_count: The maximum number of concurrent calls. With 1, they run on the calling thread.
    """
    return list(iter_parallel(function, tasks, thread_count))


def iter_parallel(
    function: Callable[[TaskT], ResultT],
    tasks: Iterable[TaskT],
    thread_count: int,
    on_abort: Callable[[], None] | None = None,
) -> Generator[ResultT, None, None]:
    """Yield `function(task)` for each of `tasks`, in order, computed on local threads.

    Each call has its own thread pool, so no pool is shared between threads or inherited through a fork.

    Args:
        function: The function to run.
        tasks: The argument of each call. They are consumed lazily.
        thread_count: The maximum number of concurrent calls.
        on_abort: Tells running tasks to stop. Called after an error or Ctrl-C, or if the generator is closed early,
            unless the tasks run on the calling thread.
    """
    # The main thread handles Ctrl-C only outside compiled code, so abortable tasks never run on it.
    must_free_main_thread = on_abort is not None and threading.current_thread() is threading.main_thread()
    is_serial = thread_count == 1 or (isinstance(tasks, Sized) and len(tasks) < 2)
    if is_serial and not must_free_main_thread:
        yield from map(function, tasks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            futures = (pool.submit(function, task) for task in tasks)
            yield from _iter_results(futures, _PENDING_TASKS_PER_LOCAL_THREAD * thread_count)
        except BaseException:
            if on_abort:
                on_abort()
            pool.shutdown(cancel_futures=True)
            raise
