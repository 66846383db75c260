"""The main loop of a worker process, and the messages that it exchanges with its `ProcessPool`."""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from feedframe.ops.runtime.memory import BufferPool
from feedframe.ops.runtime.process_pickling import SerializedError, serialize_value
from feedframe.ops.runtime.shared_memory import ArenaWriter, FileRegion, Lease
from feedframe.ops.runtime.snapshot import load_snapshot
from feedframe.ops.runtime.thread_pool import CancellationToken, act_as_worker

_PR_SET_PDEATHSIG = 1
_PARENT_POLL_SECONDS = 1.0
_MAX_CLOSED_SESSION_COUNT = 1024
_worker: _Worker | None = None


class SessionSetup(NamedTuple):
    snapshot: FileRegion
    """Holds a function that takes a `WorkerSession`, and returns the function that handles each request."""
    arguments: Any
    import_paths: list[str]
    working_directory: str
    environment: dict[str, str]


class Request(NamedTuple):
    session_id: int
    setup: bytes
    """The pickled `SessionSetup`. Every request has it, because any request may be the session's first to arrive."""
    argument: Any
    ended_lease_ids: list[int]


class Response(NamedTuple):
    """A pickle and its out-of-band buffers. The value is a result, a `SerializedError` or a `Callback`."""

    payload: bytes | Lease
    buffers: list[Lease]


class Callback(NamedTuple):
    """Asks the parent for a value in the middle of a request."""

    argument: Any


class Release(NamedTuple):
    """The resources that the parent no longer needs."""

    session_ids: list[int]
    snapshots: list[FileRegion]
    lease_ids: list[int]


class WorkerSession(NamedTuple):
    arguments: Any
    token: CancellationToken
    buffers: BufferPool
    """Arrays from this pool reach the parent without a copy."""


class _Termination(SystemExit):
    """Raised by SIGTERM. Unlike a SystemExit from a request, it is not sent to the parent."""


def is_worker_process() -> bool:
    return _worker is not None


def call_parent(argument: Any) -> Any:
    """Return the result of the current request's callback, which runs in the parent."""
    assert _worker is not None
    _worker.send_value(Callback(argument))
    result = pickle.loads(_worker.channel.recv_bytes())
    if isinstance(result, SerializedError):
        raise result.to_exception()
    return result


def run_worker(parent_pid: int, control_descriptor: int, *channel_descriptors: int) -> None:
    global _worker
    if sys.platform == "linux":  # Unlike `_watch_parent`, this works while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _raise_termination)
    connections: list[Connection] = list(map(Connection, (control_descriptor, *channel_descriptors)))
    for connection in connections:
        os.set_inheritable(connection.fileno(), False)
    control, *channels = connections
    if os.getppid() != parent_pid:
        return
    _worker = worker = _Worker(ArenaWriter(control.recv()))
    threading.Thread(target=_watch_parent, args=(worker, control, parent_pid), daemon=True).start()
    try:
        with suppress(EOFError, ConnectionError), act_as_worker():
            while True:
                ready_channels = wait(channels)
                # The least recently served channel holds the older request.
                worker.channel = next(channel for channel in channels if channel in ready_channels)
                channels.sort(key=lambda channel: channel is worker.channel)
                worker.serve_request(worker.channel.recv())
    finally:
        worker.arena.close()


def _raise_termination(signal_number: int, _frame: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Termination(128 + signal_number)


def _watch_parent(worker: _Worker, control: Connection, parent_pid: int) -> None:
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent_pid:
            if control.poll(_PARENT_POLL_SECONDS):
                worker.release_resources(control.recv())
    os._exit(1)


class _Worker:
    channel: Connection
    """The connection of the current request."""

    def __init__(self, arena: ArenaWriter) -> None:
        self.arena = arena
        self._snapshots: dict[FileRegion, Any] = {}
        self._tokens: dict[int, CancellationToken] = {}
        self._handlers: dict[int, Callable[[Any], Any]] = {}
        # A request and the release of its session travel on different connections, in either order.
        self._closed_session_ids: deque[int] = deque(maxlen=_MAX_CLOSED_SESSION_COUNT)
        self._lock = threading.Lock()

    def serve_request(self, request: Request) -> None:
        self.arena.end_leases(request.ended_lease_ids)
        try:
            handler = self._handlers.get(request.session_id) or self._open_session(request)
            response = self._create_response(handler(request.argument))
        except _Termination:
            raise
        except BaseException as error:
            response = self._create_response(SerializedError.from_exception(error))
        self.channel.send(response)

    def send_value(self, value: Any) -> None:
        self.channel.send(self._create_response(value))

    def release_resources(self, release: Release) -> None:
        self.arena.end_leases(release.lease_ids)
        with self._lock:
            self._closed_session_ids.extend(release.session_ids)
            for session_id in release.session_ids:
                self._handlers.pop(session_id, None)
                if token := self._tokens.pop(session_id, None):
                    token.cancel()
                    self.arena.buffers.release(only_unused=True)
            for snapshot in release.snapshots:
                self._snapshots.pop(snapshot, None)
        if release.snapshots:
            gc.collect()  # A snapshot may have reference cycles, which would retain its files.

    def _open_session(self, request: Request) -> Callable[[Any], Any]:
        with self._lock:
            if request.session_id in self._closed_session_ids:
                raise CancelledError
            token = self._tokens.setdefault(request.session_id, CancellationToken())
        setup: SessionSetup = pickle.loads(request.setup)
        sys.path[:] = setup.import_paths
        os.chdir(setup.working_directory)
        if os.environ != setup.environment:
            os.environ.clear()
            os.environ.update(setup.environment)
        if (create_handler := self._snapshots.get(setup.snapshot)) is None:
            importlib.invalidate_caches()
            create_handler = load_snapshot(setup.snapshot)
        handler: Callable[[Any], Any] = create_handler(WorkerSession(setup.arguments, token, self.arena.buffers))
        with self._lock:
            token.raise_if_cancelled()
            self._snapshots[setup.snapshot], self._handlers[request.session_id] = create_handler, handler
        return handler

    def _create_response(self, value: Any) -> Response:
        leases: list[Lease] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if lease := self.arena.lend_buffer(buffer.raw()):
                leases.append(lease)
            return lease is None

        try:
            payload = serialize_value(value, is_in_band)
        except Exception as error:
            self.arena.end_leases([lease.lease_id for lease in leases])
            raise pickle.PicklingError(f"options(processes=) requires values that can be pickled: {error}") from error
        return Response(self.arena.lend_buffer(memoryview(payload)) or payload, leases)
