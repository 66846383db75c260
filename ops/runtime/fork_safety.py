"""Keeps torch's CPU kernels from blocking in a forked process."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_IMPORTING_PID = os.getpid()


def call_fork_safely[Result](function: Callable[[], Result]) -> Result:
    """Call `function`, on a new thread if this process is a fork.

    OpenMP keeps a pool for each calling thread. The thread that forked inherits one whose workers no longer
    exist, and would wait for them forever.
    """
    if os.getpid() == _IMPORTING_PID:
        return function()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()
