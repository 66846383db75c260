"""Runs the bucket clients of a forked process in a new interpreter.

obstore's runtime has no threads in a forked child, where a request would block forever.
"""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from functools import cache
from multiprocessing.managers import BaseManager
from typing import Any

import cloudpickle

from feedframe.ops.io.bucket_client import BucketClient

_has_inherited_obstore = False


class _RelayManager(BaseManager):
    """Its proxies open one connection per calling thread, so requests remain concurrent."""


_RelayManager.register("load_client", lambda options: BucketClient(pickle.loads(options)))


def _record_fork() -> None:
    global _has_inherited_obstore
    _has_inherited_obstore = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def create_bucket_client(options: Mapping[str, Any]) -> Any:
    """Return a `BucketClient`, or a proxy for one if this process cannot use obstore."""
    if not _has_inherited_obstore:
        return BucketClient(options)
    manager, _ = _start_relay(os.getpid())
    return manager.load_client(cloudpickle.dumps(options))


@cache
def _start_relay(process_id: int) -> tuple[Any, subprocess.Popen[bytes]]:
    """Use subprocess, because multiprocessing forbids children of daemonic processes such as DataLoader workers."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert process.stdout is not None
    manager = _RelayManager(*pickle.load(process.stdout))
    manager.connect()
    return manager, process


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides whether an interrupt ends it.
    authentication_key = secrets.token_bytes(32)
    server = _RelayManager(authkey=authentication_key).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.write(sys.stdout.fileno(), pickle.dumps((server.address, authentication_key)))
    sys.stdin.buffer.read()  # The pipe closes when the parent exits.


if __name__ == "__main__":
    _serve_requests()
