"""Persistent worker processes that evaluate a snapshot, and return their arrays in shared memory.

The workers are new interpreters. A fork would inherit the locks of other threads and a broken CUDA context, and
`multiprocessing` would run the main script again.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from feedframe.ops.runtime.module_globals import get_module_namespaces
from feedframe.ops.runtime.process_pickling import SerializedError, serialize_value
from feedframe.ops.runtime.process_worker import Callback, Release, Request, Response, SessionSetup, run_worker
from feedframe.ops.runtime.shared_memory import ArenaReader, FileRegion, release_fork_holds
from feedframe.ops.runtime.snapshot import Snapshot, SnapshotPickler, create_snapshot
from feedframe.ops.runtime.thread_pool import ThreadPool

_REQUESTS_PER_PROCESS = 2
"""One runs while the next is queued, so that a worker never waits for the parent's GIL."""
_IDLE_TIMEOUT_SECONDS = 300.0
_CANCELLATION_TIMEOUT_SECONDS = 5.0
_TERMINATION_TIMEOUT_SECONDS = 2.0
_POLL_SECONDS = 0.5
_ADDRESS_SPACE_BYTES = 1 << 47
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_pools: dict[tuple[int, int], ProcessPool] = {}
"""The current pool, by the process id of its creator and its size."""
_running_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()
_locks: dict[int, threading.Lock] = {}
"""Keyed by process id, because a fork may copy a lock while it is held."""
_session_ids = count()

type _Channel = tuple[_WorkerProcess, Connection]


def _get_pools_lock() -> threading.Lock:
    return _locks.setdefault(os.getpid(), threading.Lock())


def _get_module_specs() -> dict[str, Any]:
    """`importlib.reload` replaces a module's spec."""
    return {name: namespace.get("__spec__") for name, namespace in get_module_namespaces().items()}


def _get_arena_size(process_count: int) -> int:
    """An arena reserves only address space, but the parent maps all arenas into its own."""
    import resource  # Windows lacks this module.

    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    address_space = _ADDRESS_SPACE_BYTES if limit == resource.RLIM_INFINITY else limit
    return min(size, address_space // (4 * process_count))


class _WorkerProcess:
    def __init__(self, arena_size: int) -> None:
        self.arena = ArenaReader(arena_size)
        connections, worker_ends = zip(*(Pipe() for _ in range(1 + _REQUESTS_PER_PROCESS)), strict=True)
        self.control, *self.idle_channels = connections
        self.control.send(self.arena.file.region)
        descriptors = [connection.fileno() for connection in worker_ends]
        program = (
            f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {run_worker.__module__} as worker; "
            f"worker.run_worker({os.getpid()}, *{descriptors})"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", program, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
            process_group=0,  # Ctrl-C in a terminal signals the foreground group.
        )

    def create_exit_error(self) -> BrokenProcessPool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_TERMINATION_TIMEOUT_SECONDS)
        code = self.process.returncode
        if code == -signal.SIGKILL:
            cause = "was killed by SIGKILL. If the system ran out of memory, reduce processes= or prefetch="
        elif code is not None and -code in signal.Signals:
            cause = f"was killed by {signal.Signals(-code).name}. To debug the crash, pass options(processes=0)"
        else:
            cause = f"exited with code {code}. To debug it, pass options(processes=0)"
        return BrokenProcessPool(f"worker process {self.process.pid} {cause}")


class ProcessPool:
    """The workers exit when the pool has had no session for `_IDLE_TIMEOUT_SECONDS`, or when this process exits."""

    def __init__(self, process_count: int) -> None:
        self.pid, self._process_count = os.getpid(), process_count
        self.session_ids: set[int] = set()
        self.snapshots: weakref.WeakKeyDictionary[Any, Snapshot] = weakref.WeakKeyDictionary()
        self.releases: SimpleQueue[int | FileRegion] = SimpleQueue()
        """Closed sessions and unreferenced snapshots. Unlike a lock, this queue is safe in a finalizer."""
        self._module_specs = _get_module_specs()
        self._workers: list[_WorkerProcess] = []
        self._channel_waiters: deque[Future[_Channel]] = deque()
        self._channel_lock = threading.Lock()
        startup: Future[None] = Future()
        threading.Thread(target=self._supervise_workers, args=(startup,), name="process_pool", daemon=True).start()
        _running_pools.add(self)
        startup.result()

    def check_reusable(self) -> bool:
        """Return False if a worker has exited, or if it may hold an old version of a module."""
        old_specs, self._module_specs = self._module_specs, self._module_specs | _get_module_specs()
        is_reloaded = any(self._module_specs[name] is not spec for name, spec in old_specs.items())
        return not is_reloaded and all(worker.process.poll() is None for worker in self._workers)

    def run_request(self, session: Session, argument: Any, callback: Callable[[Any], Any]) -> Any:
        """Run a request on the least busy worker. Return its result, or its `SerializedError`."""
        worker, channel = self._acquire_channel()
        try:
            request = Request(session.session_id, session.setup, argument, worker.arena.pop_ended_lease_ids())
            result = _exchange_messages(worker, channel, pickle.dumps(request))
            while isinstance(result, Callback):
                try:
                    reply = serialize_value(callback(result.argument))
                except BaseException as error:
                    reply = serialize_value(SerializedError.from_exception(error))
                result = _exchange_messages(worker, channel, reply)
            return result
        finally:
            self._release_channel(worker, channel)

    def stop_workers(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        deadline = monotonic() + _TERMINATION_TIMEOUT_SECONDS
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(deadline - monotonic())
            worker.process.kill()
            worker.process.wait()

    def _acquire_channel(self) -> _Channel:
        with self._channel_lock:
            worker = max(self._workers, key=lambda worker: len(worker.idle_channels))
            if worker.idle_channels:
                return worker, worker.idle_channels.pop()
            self._channel_waiters.append(waiter := Future[_Channel]())
        return waiter.result()

    def _release_channel(self, worker: _WorkerProcess, channel: Connection) -> None:
        """The longest waiter gets the channel. Otherwise newer requests could starve the one that is needed first."""
        with self._channel_lock:
            if self._channel_waiters:
                self._channel_waiters.popleft().set_result((worker, channel))
            else:
                worker.idle_channels.append(channel)

    def _supervise_workers(self, startup: Future[None]) -> None:
        """Linux kills a worker when the thread that started it exits, so this thread outlives the workers."""
        try:
            arena_size = _get_arena_size(self._process_count)
            self._workers.extend(_WorkerProcess(arena_size) for _ in range(self._process_count))
        except Exception as error:
            self.stop_workers()
            startup.set_exception(error)
            return
        startup.set_result(None)
        last_use_time = monotonic()
        while True:
            if self._send_releases() or self.session_ids:
                last_use_time = monotonic()
            if self._try_unregister(monotonic() - last_use_time):
                break
        self.stop_workers()
        self.snapshots.clear()
        while self._is_busy:  # A thread may still be reading a response.
            sleep(_POLL_SECONDS)
        _drain_arenas([worker.arena for worker in self._workers])

    @property
    def _is_busy(self) -> bool:
        return any(len(worker.idle_channels) < _REQUESTS_PER_PROCESS for worker in self._workers)

    def _send_releases(self) -> bool:
        """Wait briefly for a session or a snapshot to be released, and return whether a session was."""
        resources = []
        with suppress(Empty):
            resources.append(self.releases.get(timeout=_POLL_SECONDS))
        session_ids = [resource for resource in resources if isinstance(resource, int)]
        snapshots = [resource for resource in resources if isinstance(resource, FileRegion)]
        self.session_ids.difference_update(session_ids)
        release_fork_holds()
        for worker in self._workers:
            if any(release := Release(session_ids, snapshots, worker.arena.pop_ended_lease_ids())):
                with suppress(ConnectionError):
                    worker.control.send(release)
        return bool(session_ids)

    def _try_unregister(self, idle_seconds: float) -> bool:
        """Succeeds if the pool has no session, and is replaced, idle, or blocked by a canceled request."""
        key = self.pid, self._process_count
        timeout = _CANCELLATION_TIMEOUT_SECONDS if self._is_busy else _IDLE_TIMEOUT_SECONDS
        with _get_pools_lock():
            if not self.session_ids and _pools.get(key) is self and idle_seconds > timeout:
                del _pools[key]
            return not self.session_ids and _pools.get(key) is not self


def _exchange_messages(worker: _WorkerProcess, channel: Connection, message: bytes) -> Any:
    try:
        channel.send_bytes(message)
        response: Response = channel.recv()
    except EOFError, OSError:
        raise worker.create_exit_error() from None
    payload = response.payload if isinstance(response.payload, bytes) else worker.arena.borrow_buffer(response.payload)
    return pickle.loads(payload, buffers=list(map(worker.arena.borrow_buffer, response.buffers)))


def _drain_arenas(arenas: list[ArenaReader]) -> None:
    """Free the memory of exited workers, as the arrays that refer to it are dropped."""
    for arena in arenas:
        arena.free_unleased_pages()
    while any(arena.leases for arena in arenas):
        sleep(_POLL_SECONDS)
        release_fork_holds()
        for arena in arenas:
            if arena.pop_ended_lease_ids():
                arena.free_unleased_pages()


@atexit.register
def _stop_pools() -> None:
    """Runs before `thread_pool` joins its threads, which may be waiting for a worker."""
    for pool in list(_running_pools):
        if pool.pid == os.getpid():
            pool.stop_workers()


class Session:
    """Calls the handler that the object in `pickler` creates in each worker. See `SessionSetup`.

    The workers retain the unpickled object while one of `owners` exists, or until a later session replaces it. A
    session reuses it if its first owner is the same and its pickle is unchanged.
    """

    def __init__(self, process_count: int, pickler: SnapshotPickler, arguments: Any, owners: tuple[Any, ...]) -> None:
        self.session_id = next(_session_ids)
        key = os.getpid(), process_count
        with _get_pools_lock():
            if key not in _pools or not _pools[key].check_reusable():
                _pools.pop(key, None)
                _pools[key] = ProcessPool(process_count)
            pool = self._pool = _pools[key]
            pool.session_ids.add(self.session_id)
            self.close = weakref.finalize(self, pool.releases.put, self.session_id)
            """Cancel the running requests."""
        previous = pool.snapshots.get(owners[0])
        self._snapshot = snapshot = create_snapshot(pickler, previous)
        if snapshot is not previous:
            weakref.finalize(snapshot, pool.releases.put, snapshot.region)
        pool.snapshots.update(dict.fromkeys(owners, snapshot))
        environment = os.environ | _SINGLE_THREAD_ENVIRONMENT
        self.setup = pickle.dumps(SessionSetup(snapshot.region, arguments, sys.path, str(Path.cwd()), environment))

    def call_handler(self, argument: Any, callback: Callable[[Any], Any]) -> Any:
        """Return the handler's result for `argument` in some worker. `callback` answers its `call_parent` calls."""

        def run_request(_: None) -> Any:
            return self._pool.run_request(self, argument, callback)

        if threading.current_thread() is threading.main_thread():
            # A KeyboardInterrupt would leave half a message on the channel.
            result = ThreadPool(1).submit(run_request, None).result()
        else:
            result = run_request(None)
        if isinstance(result, SerializedError):
            raise result.to_exception()
        return result
