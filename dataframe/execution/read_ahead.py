"""Fetches one object per row on the I/O threads, ahead of the loop that reads them."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import pairwise

from feedframe.dataframe.execution.context import LoopCursor
from feedframe.ops.io.files import MIB

MAX_READ_AHEAD_BYTES = 128 * MIB
_MAX_REMEMBERED_READS = 1 << 14
_SCAN_ROW_COUNT = 256


class ObjectReadAhead:
    """The fetches of one loop. It is thread-safe.

    A fetched object that the loop never reads, as after a cache hit, keeps its slot. So wrong predictions end the
    read-ahead, and never exceed the number of objects that were read.
    """

    def __init__(self, submit: Callable[[str], Future[bytes]], max_pending_count: int) -> None:
        self._submit, self._max_pending_count = submit, max_pending_count
        self._lock, self._scan_lock = threading.Lock(), threading.Lock()
        self._pending: dict[str, Future[bytes]] = {}
        self._unpredicted: OrderedDict[str, None] = OrderedDict()
        """The URLs that were read before the scan reached them."""
        self._upcoming: deque[str] = deque()
        self._previous_url = ""
        self._scan_start = self._read_count = self._read_bytes = 0
        self._scan_length = 1  # A position may be a batch of any size.

    def claim_fetches(self, urls: Sequence[str]) -> list[Future[bytes]]:
        """Return the fetch of each URL, and start those that were not started ahead."""
        futures = []
        with self._lock:
            for url in urls:
                if (future := self._pending.pop(url, None)) is None:
                    future, self._unpredicted[url] = self._submit(url), None
                futures.append(future)
            while len(self._unpredicted) > _MAX_REMEMBERED_READS:
                self._unpredicted.popitem(last=False)
        return futures

    def record_reads(self, contents: Sequence[bytes]) -> None:
        with self._lock:
            self._read_count += len(contents)
            self._read_bytes += sum(map(len, contents))

    def fetch_upcoming(self, cursor: LoopCursor, find_urls: Callable[[range], list[str]]) -> None:
        """Fill the free slots. `find_urls` returns the URLs that some positions of the loop read."""
        if not self._scan_lock.acquire(blocking=False):
            return
        try:
            fitting_count = MAX_READ_AHEAD_BYTES * self._read_count // max(self._read_bytes, 1)
            while len(self._pending) < min(self._max_pending_count, self._read_count, fitting_count):
                if self._upcoming:
                    self._start_fetch(self._upcoming.popleft())
                    continue
                remaining = cursor.positions
                positions = range(max(self._scan_start, remaining.start), remaining.stop, remaining.step)
                if not (positions := positions[: self._scan_length]):
                    return
                self._scan_start = positions[-1] + positions.step
                if not (urls := find_urls(positions)):  # They belong to another source. The next read scans on.
                    self._scan_length = min(2 * self._scan_length, _SCAN_ROW_COUNT)
                    return
                # Adjacent repeats of a row claim one fetch, so a second one would occupy its slot forever.
                self._upcoming.extend(url for previous, url in pairwise([self._previous_url, *urls]) if url != previous)
                self._previous_url = urls[-1]
                self._scan_length = max(1, min(_SCAN_ROW_COUNT * len(positions) // len(urls), _SCAN_ROW_COUNT))
        finally:
            self._scan_lock.release()

    def _start_fetch(self, url: str) -> None:
        with self._lock:
            if url in self._unpredicted:
                del self._unpredicted[url]
            elif url not in self._pending:
                self._pending[url] = self._submit(url)
