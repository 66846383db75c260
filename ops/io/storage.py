"""One interface to local files, objects in buckets and HTTP resources."""

import glob
import os
import re
import stat
import tempfile
import threading
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from braceexpand import braceexpand

from feedframe.ops.errors import InputError
from feedframe.ops.io.bucket_client import BucketClient
from feedframe.ops.io.bucket_relay import create_bucket_client
from feedframe.ops.io.files import StrPath, get_cache_directory, read_bytes, write_atomically
from feedframe.ops.io.object_requests import ObjectInfo, ObjectNotFoundError, create_changed_error, retry_request
from feedframe.ops.io.url_allowlist import UrlAllowlist
from feedframe.ops.io.urls import is_http_url, is_url, redact_url
from feedframe.ops.runtime.thread_pool import ThreadPool

type StorageOptions = Mapping[str, Any]

MAX_PATTERN_EXPANSIONS = 1_000_000
_DEFAULT_MAX_CONCURRENCY = 64
_DEFAULT_MAX_RETRIES = 10
_MAX_SEPARATE_LISTINGS = 1024
_WILDCARD = re.compile(r"[*?[]")
_client_locks: dict[int, threading.Lock] = {}
"""Keyed by process id, because a fork may copy a lock while it is held."""


class Storage:
    """Reads, lists and writes by path or URL, with retries. It is thread-safe, and may be pickled or forked.

    A missing or oversized object raises `InputError`, and any other failure raises `StorageError`.
    """

    def __init__(self, storage_options: StorageOptions | None = None, allowlist: UrlAllowlist | None = None) -> None:
        """With `allowlist`, an HTTP request is redirected only to URLs that it contains."""
        if not isinstance(storage_options, Mapping | None):
            raise InputError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self.max_concurrency = self._pop_integer("max_concurrency", _DEFAULT_MAX_CONCURRENCY, minimum=1)
        self._max_retries = self._pop_integer("max_retries", _DEFAULT_MAX_RETRIES, minimum=0)
        self._headers, self._allowlist = self._options.pop("headers", {}), allowlist
        self._clients: dict[tuple[int, bool], Any] = {}

    def _pop_integer(self, key: str, default: int, minimum: int) -> int:
        if type(value := self._options.pop(key, default)) is not int or value < minimum:
            raise InputError(f"storage_options[{key!r}] must be an integer of at least {minimum}, not {value!r}")
        return value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    def __repr__(self) -> str:
        return "Storage()"

    @property
    def thread_pool(self) -> ThreadPool:
        """This process's I/O threads, which are separate from the CPU workers. Do not keep it across a fork."""
        return self.get_thread_pool(self.max_concurrency)

    def get_thread_pool(self, max_thread_count: int) -> ThreadPool:
        """Like `thread_pool`, for requests that must run on fewer threads."""
        return _get_io_thread_pool(os.getpid(), min(max_thread_count, self.max_concurrency))

    def is_allowed(self, url: str) -> bool:
        return self._allowlist is None or self._allowlist.contains(url)

    def get_info(self, location: StrPath) -> ObjectInfo:
        if is_url(location := os.fspath(location)):
            return self._send(location, lambda client: client.get_info(location))
        with _translate_local_errors(location):
            status = Path(location).stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{location}: this is a directory; pass a file, or a pattern such as {location}/*")
        return _create_local_info(location, status)

    def exists(self, location: StrPath) -> bool:
        try:
            self.get_info(location)
        except ObjectNotFoundError:
            return False
        return True

    def list_objects(self, directory: StrPath, *, is_recursive: bool = True) -> list[ObjectInfo]:
        """Return the objects under `directory`, sorted by location. A missing directory has none."""
        if not is_url(directory := os.fspath(directory)):
            return self._match_glob(f"{glob.escape(directory or '.')}/{'**' if is_recursive else '*'}")
        objects, subdirectories = self.list_children(directory)
        if is_recursive:
            # The pages of one listing arrive in sequence, so the subdirectories are listed concurrently.
            if len(subdirectories) > _MAX_SEPARATE_LISTINGS:
                objects, subdirectories = [], [directory]
            objects += chain.from_iterable(self.thread_pool.map(self._list_recursively, subdirectories))
        return sorted(objects, key=lambda info: info.location)

    def list_children(self, url: str) -> tuple[list[ObjectInfo], list[str]]:
        """Return the objects and the URLs of the subdirectories that are directly under a bucket's `url`."""
        _reject_http_url(url, "listed")
        return self._send(url, lambda client: client.list_children(url))

    def _list_recursively(self, url: str) -> list[ObjectInfo]:
        return self._send(url, lambda client: client.list_recursively(url))

    def expand_patterns(self, patterns: StrPath | Iterable[StrPath]) -> list[ObjectInfo]:
        """Return the objects that paths, URLs, globs and brace patterns name, in order. A glob's matches are sorted."""
        patterns = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
        locations = [location for pattern in patterns for location in _expand_braces(os.fspath(pattern))]
        if not locations:
            raise InputError("the list of paths is empty")
        is_remote = any(map(is_url, locations))
        matches = (self.thread_pool.map if is_remote else map)(self._find_matches, locations)
        return [info for objects in matches for info in objects]

    def _find_matches(self, pattern: str) -> list[ObjectInfo]:
        if is_http_url(pattern) or not _WILDCARD.search(pattern) or _is_local_file(pattern):
            return [self.get_info(pattern)]
        if matches := self._match_glob(pattern):
            return matches
        raise ObjectNotFoundError(f"{redact_url(pattern)}: no file matches this pattern")

    def _match_glob(self, pattern: str) -> list[ObjectInfo]:
        if not is_url(pattern):
            paths = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
            return [self.get_info(path) for path in paths if not Path(path).is_dir()]
        directory = _WILDCARD.split(pattern)[0].rpartition("/")[0]
        if not is_url(directory):
            raise InputError(f"{redact_url(pattern)}: a bucket name cannot contain a wildcard")
        relative_pattern = pattern[len(directory) + 1 :]
        is_match = re.compile(glob.translate(relative_pattern, recursive=True, seps="/")).match
        objects = self.list_objects(directory, is_recursive="/" in relative_pattern or "**" in relative_pattern)
        return [info for info in objects if is_match(info.location[len(directory) + 1 :])]

    def read_object(self, location: StrPath, max_bytes: int) -> tuple[ObjectInfo, bytes]:
        """Return a whole object and its version, in one request."""
        if is_url(location := os.fspath(location)):
            return self._send(location, lambda client: client.read_object(location, max_bytes))
        return self.get_info(location), read_bytes(location, max_bytes)

    def read_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop` or the end. Raise `ObjectChangedError` if `info` is out of date."""
        return bytes(self.read_buffer(info, start, stop))

    def read_buffer(self, info: ObjectInfo, start: int, stop: int) -> Buffer:
        """Like `read_range`, but the response is not copied."""
        if start >= (stop := min(stop, info.size)):
            return b""
        with suppress(ObjectNotFoundError):
            if is_url(location := info.location):
                current_info, content = self._send(location, lambda client: client.read_range(location, start, stop))
            else:
                current_info, content = _read_local_range(location, start, stop)
            if current_info == info and len(memoryview(content)) == stop - start:
                return content
        raise create_changed_error(info.name)

    @contextmanager
    def write_atomically(self, location: StrPath) -> Iterator[BinaryIO]:
        """Open a temporary file that becomes the object at `location` when the block succeeds."""
        if not is_url(location := os.fspath(location)):
            with write_atomically(location) as file:
                yield file
            return
        _reject_http_url(location, "written")
        # A failed upload is repeated from the file. The system's temporary directory is often backed by memory.
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="upload-", dir=get_cache_directory()) as directory:
            with write_atomically(path := Path(directory, "upload")) as file:
                yield file
            self._send(location, lambda client: client.upload_file(location, path))

    def create_marker(self, location: str) -> bool:
        """Create an empty object, or return False if it exists. Of several concurrent calls, only one succeeds."""
        with suppress(FileExistsError):
            if is_url(location):
                _reject_http_url(location, "written")
                self._send(location, lambda client: client.create_marker(location))
            else:
                Path(location).parent.mkdir(parents=True, exist_ok=True)
                Path(location).touch(exist_ok=False)
            return True
        return False

    def delete_object(self, location: StrPath) -> None:
        """A missing object is not an error."""
        with suppress(ObjectNotFoundError, FileNotFoundError):
            if is_url(location := os.fspath(location)):
                self._send(location, lambda client: client.delete_object(location))
            else:
                Path(location).unlink()

    def _send[Result](self, url: str, request: Callable[[BucketClient], Result]) -> Result:
        """An `HttpClient` has the reading methods of a `BucketClient`."""
        process_id, is_http = key = os.getpid(), is_http_url(url)
        with _client_locks.setdefault(process_id, threading.Lock()):
            if (client := self._clients.get(key)) is None:
                client = self._clients[key] = self._create_client(is_http)
        return retry_request(lambda: request(client), url, self._max_retries)

    def _create_client(self, is_http: bool) -> Any:
        if not is_http:
            return create_bucket_client(self._options)
        from feedframe.ops.io.http_client import HttpClient  # Importing urllib3 would slow every start.

        return HttpClient(self._headers, self.max_concurrency, self._allowlist)


@cache
def _get_io_thread_pool(process_id: int, thread_count: int) -> ThreadPool:
    return ThreadPool(thread_count)


def _reject_http_url(url: str, action: str) -> None:
    if is_http_url(url):
        raise InputError(f"{redact_url(url)}: an HTTP URL cannot be {action}; use a path, s3://, gs:// or az://")


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or _is_local_file(pattern):
        return [pattern]
    try:
        locations = list(islice(braceexpand(pattern, escape=False), MAX_PATTERN_EXPANSIONS + 1))
    except ValueError:  # The braces are unbalanced.
        return [pattern]
    if len(locations) > MAX_PATTERN_EXPANSIONS:
        raise InputError(f"{redact_url(pattern)}: the pattern names more than {MAX_PATTERN_EXPANSIONS:,} files")
    return locations


def _is_local_file(pattern: str) -> bool:
    """A file whose name contains special characters takes precedence over the pattern."""
    return not is_url(pattern) and Path(pattern).is_file()


def _read_local_range(path: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
    with _translate_local_errors(path), Path(path).open("rb") as file:
        file.seek(start)
        content = file.read(stop - start)
        return _create_local_info(path, os.fstat(file.fileno())), content


def _create_local_info(path: str, status: os.stat_result) -> ObjectInfo:
    return ObjectInfo(path, status.st_size, str(status.st_mtime_ns))


@contextmanager
def _translate_local_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error_type = ObjectNotFoundError if isinstance(error, FileNotFoundError) else InputError
        raise error_type(f"{path}: {error.strerror}") from None
