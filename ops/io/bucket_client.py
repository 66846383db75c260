"""Single requests to S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import mmap
import re
import threading
from collections.abc import Buffer, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from feedframe.ops.io.object_requests import CredentialError, ObjectInfo, RequestError

_STATUS = re.compile(r"status code: (\d{3})")
_ERROR_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_CREDENTIAL_FAILURE = re.compile(r"latest/(api/token|meta-data)|performing token request|External \w+ credential")
_MIN_PART_BYTES = 16 << 20
_MAX_PART_COUNT = 10_000
_UPLOAD_CONCURRENCY = 4
_STREAM_CHUNK_BYTES = 1 << 20
# The default limits a whole request to 30 s, which a large range on a slow connection exceeds.
_DEFAULT_CLIENT_OPTIONS = {"timeout": "1h", "read_timeout": "30s"}


class BucketClient:
    """Each method makes one attempt, and raises `RequestError` if it fails."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._stores: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._has_succeeded = False

    def get_info(self, url: str) -> ObjectInfo:
        with self._open_store(url) as (store, key):
            return _create_info(url, store.head(key))

    def list_recursively(self, directory: str) -> list[ObjectInfo]:
        with self._open_store(directory) as (store, key):
            root, pages = directory.removesuffix(key).rstrip("/"), store.list(key, chunk_size=1000)
            return [_create_info(f"{root}/{entry['path']}", entry) for page in pages for entry in page]

    def list_children(self, directory: str) -> tuple[list[ObjectInfo], list[str]]:
        """Return the objects and the URLs of the subdirectories that are directly in `directory`."""
        with self._open_store(directory) as (store, key):
            root, listing = directory.removesuffix(key).rstrip("/"), store.list_with_delimiter(key)
            objects = [_create_info(f"{root}/{entry['path']}", entry) for entry in listing["objects"]]
            return objects, [f"{root}/{prefix}" for prefix in listing["common_prefixes"]]

    def read_object(self, url: str, max_bytes: int) -> tuple[ObjectInfo, bytes]:
        with self._open_store(url) as (store, key):
            response = store.get(key)
            if (info := _create_info(url, response.meta)).size > max_bytes:
                raise RequestError.from_size(info.size, max_bytes)
            return info, bytes(response.bytes())

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, Buffer]:
        with self._open_store(url) as (store, key):
            response = store.get(key, options={"range": (start, stop)})
            info = _create_info(url, response.meta)
            return info, response.bytes() if stop - start < _STREAM_CHUNK_BYTES else _read_body(response, stop - start)

    def upload_file(self, url: str, path: Path) -> None:
        with self._open_store(url) as (store, key):
            part_bytes = max(_MIN_PART_BYTES, path.stat().st_size // _MAX_PART_COUNT + 1)
            store.put(key, path, chunk_size=part_bytes, max_concurrency=_UPLOAD_CONCURRENCY)

    def create_marker(self, url: str) -> None:
        with self._open_store(url) as (store, key):
            store.put(key, b"", mode="create")

    def delete_object(self, url: str) -> None:
        with self._open_store(url) as (store, key):
            store.delete(key)

    @contextmanager
    def _open_store(self, url: str) -> Iterator[tuple[Any, str]]:
        """Yield the store of the bucket in `url`, and the key. Translate the errors of the block."""
        scheme, _, path = url.partition("://")
        bucket, _, key = path.partition("/")
        with self._lock:
            if (store := self._stores.get(bucket_url := f"{scheme}://{bucket}")) is None:
                store = self._stores[bucket_url] = self._create_store(bucket_url)
        from obstore.exceptions import BaseError

        try:
            yield store, key
            self._has_succeeded = True
        except ValueError:
            raise RequestError("a key cannot contain '//', '.' or '..' segments", is_input_error=True) from None
        except (BaseError, FileNotFoundError) as error:
            raise _parse_error(str(error), self._has_succeeded) from None

    def _create_store(self, bucket_url: str) -> Any:
        if "@" in bucket_url:
            raise RequestError("pass credentials in storage_options=, not in the URL", is_input_error=True)
        try:
            from obstore.exceptions import BaseError, UnknownConfigurationKeyError
            from obstore.store import from_url
        except ImportError:
            cause = 'buckets require the storage extra: run pip install ".[storage]" in a clone of Feedframe'
            raise RequestError(cause, is_input_error=True) from None
        config = dict(self._options)
        client_options = _DEFAULT_CLIENT_OPTIONS | config.pop("client_options", {})
        if any(str(value).startswith("http://") for value in config.values()):  # The caller chose a plain endpoint.
            client_options = {"allow_http": True} | client_options
        arguments: dict[str, Any] = {
            "config": config,
            "credential_provider": config.pop("credential_provider", None),
            "client_options": client_options,
            "retry_config": {"max_retries": 0},  # `retry_request` also covers a response that is cut short.
        }
        try:
            return from_url(bucket_url, **arguments)
        except UnknownConfigurationKeyError as error:
            cause = str(error).partition("\n")[0]
        except BaseError, ValueError, TypeError:  # The message may quote a value.
            cause = f"obstore rejected the bucket name or the configuration, whose keys are {list(self._options)}"
        raise RequestError(f"invalid storage_options: {cause}", is_input_error=True)


def _read_body(response: Any, max_bytes: int) -> memoryview:
    """Copy a body into mapped memory. In obstore's many threads, malloc would retain a body's size for each."""
    target, size = np.frombuffer(mmap.mmap(-1, max_bytes, access=mmap.ACCESS_COPY), np.uint8), 0
    for chunk in response.stream(min_chunk_size=_STREAM_CHUNK_BYTES):
        part = np.frombuffer(chunk, np.uint8)[: max_bytes - size]
        target[size : size + len(part)] = part
        size += len(part)
    return target[:size].data


def _create_info(url: str, metadata: Mapping[str, Any]) -> ObjectInfo:
    # Azure quotes an ETag in a header, but not in a listing.
    return ObjectInfo(url, metadata["size"], (metadata["e_tag"] or str(metadata["last_modified"])).strip('"'))


def _parse_error(message: str, has_succeeded: bool) -> RequestError:
    """Keep only the status and the error code, because a server's response may repeat the request's credentials."""
    if _CREDENTIAL_FAILURE.search(message):  # Its status is not that of the object.
        error_type = RequestError if has_succeeded else CredentialError  # A failed renewal is likely to be transient.
        return error_type("no credentials could be obtained from storage_options=, the environment or the machine")
    if status := _STATUS.search(message):
        code = _ERROR_CODE.search(message)
        return RequestError.from_status(int(status[1]), code[1] if code else None)
    if "redirect without LOCATION" in message:  # S3's response to a request in the wrong region.
        return RequestError.from_status(301)
    return RequestError("the connection failed or timed out")
