"""Worker thread pools. Frames and detectors share them, so that the cores are not oversubscribed."""

import atexit
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from feedframe.ops.runtime.distributed import get_local_world_size

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_thread_local = threading.local()
_pools: weakref.WeakValueDictionary[tuple[int, int], ThreadPool] = weakref.WeakValueDictionary()
_thread_queues: weakref.WeakKeyDictionary[threading.Thread, _TaskQueue] = weakref.WeakKeyDictionary()
_tokens: weakref.WeakSet[CancellationToken] = weakref.WeakSet()
_SATURATION_POLL_SECONDS = 0.05

type _TaskQueue = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


def get_default_thread_count() -> int:
    """Return the core count allowed by CPU affinity and the cgroup quota, divided among local ranks."""
    core_count = os.process_cpu_count() or 1
    return max(1, min(core_count, _read_cgroup_quota() or core_count) // get_local_world_size())


@cache
def _read_cgroup_quota() -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such cgroup version, or "max".
            quota, period = map(int, " ".join((_CGROUP_DIRECTORY / name).read_text() for name in files).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def is_worker_thread() -> bool:
    return getattr(_thread_local, "is_worker", False)


@contextmanager
def act_as_worker() -> Iterator[None]:
    """Make the calling thread count as a worker, so that its share of a `ThreadPool.map` runs single-threaded."""
    was_worker, _thread_local.is_worker = is_worker_thread(), True
    try:
        yield
    finally:
        _thread_local.is_worker = was_worker


def get_shared_thread_pool(thread_count: int) -> ThreadPool:
    """Return this process's pool with `thread_count` threads. They exit when the pool is unreferenced."""
    key = os.getpid(), thread_count
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(thread_count))


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, should_parallelize: bool
) -> list[Result]:
    """Map `function` over `items`. Runs serially on a worker thread, where other rows already occupy the cores."""
    if should_parallelize and not is_worker_thread():
        return get_shared_thread_pool(get_default_thread_count()).map(function, items)
    return list(map(function, items))


class CancellationToken:
    """Tells running tasks to stop. Every token is canceled when the interpreter exits."""

    def __init__(self) -> None:
        self._requests: list[None] = []
        self.is_cancelled: Callable[[], object] = self._requests.__len__
        """A C function, unlike `Event.is_set`, because it is called once per row."""
        _tokens.add(self)

    def cancel(self) -> None:
        self._requests.append(None)

    def raise_if_cancelled(self) -> None:
        if self._requests:
            raise CancelledError


@atexit.register
def _join_workers() -> None:
    """Runs after all non-daemon threads have ended. A worker inside native code could crash finalization."""
    for token in list(_tokens):
        token.cancel()
    _pools.clear()  # A later exit handler gets new threads.
    for thread, tasks in list(_thread_queues.items()):
        tasks.put(None)
        thread.join()


def _run_worker(tasks: _TaskQueue, running: set[Future[Any]]) -> None:
    _thread_local.is_worker = True
    while task := tasks.get():
        _run_task(*task, running)
        del task
    tasks.put(None)  # Stop the pool's next thread.


def _run_task(future: Future[Any], call: Callable[[], Any], running: set[Future[Any]]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    running.add(future)
    try:
        try:
            result = call()
        finally:
            running.discard(future)  # Before the waiter wakes, so that it sees this thread as idle.
    except BaseException as error:
        future.set_exception(error)
        del future  # The traceback refers to this frame.
    else:
        future.set_result(result)


class ThreadPool:
    """A FIFO pool of daemon threads. `ThreadPoolExecutor` rejects tasks once the main thread has ended."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._tasks: _TaskQueue = SimpleQueue()
        self._running: set[Future[Any]] = set()
        self._thread_indices = iter(range(thread_count))
        weakref.finalize(self, self._tasks.put, None).atexit = False

    def submit[Item, Result](self, function: Callable[[Item], Result], item: Item) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, partial(function, item)))
        if (index := next(self._thread_indices, None)) is not None:
            arguments = self._tasks, self._running
            thread = threading.Thread(None, _run_worker, f"feedframe_{index}", arguments, daemon=True)
            thread.start()
            _thread_queues[thread] = self._tasks
        return future

    def wait_until_started(self, future: Future[Any]) -> bool:
        """Return True once `future` has started, or False if every thread is busy with another task."""
        while True:
            is_saturated = len(self._running) >= self.thread_count
            if future.running() or future.done():
                return True
            if is_saturated:
                return False
            wait([future], _SATURATION_POLL_SECONDS)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], token: CancellationToken | None = None
    ) -> list[Result]:
        """Map `function` over `items` on the calling thread and on any idle workers.

        The caller never waits for a busy worker, so workers may call this too. If several items fail, the error of the
        lowest index is raised. KeyboardInterrupt cancels `token`.
        """
        # A canceled helper task may remain queued, but it references only containers that are emptied below.
        pending = [(index, partial(function, item)) for index, item in enumerate(items)][::-1]
        item_count = len(pending)
        results: dict[int, Result] = {}
        errors: dict[int, Exception] = {}

        def run_pending(_: None) -> None:
            while True:
                try:
                    index, call = pending.pop()
                except IndexError:
                    return
                try:
                    results[index] = call()
                except Exception as error:
                    errors[index] = error
                    pending.clear()

        helper_tasks = [self.submit(run_pending, None) for _ in range(min(self.thread_count, item_count) - 1)]
        try:
            run_pending(None)
        except BaseException:
            if token:
                token.cancel()
            raise
        finally:
            pending.clear()
            for helper_task in helper_tasks:
                if not helper_task.cancel():
                    helper_task.result()
        if errors:
            raise errors.pop(min(errors))
        return [results.pop(index) for index in range(item_count)]
