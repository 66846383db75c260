"""The types, errors and retry policy that the bucket and HTTP clients share."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB
from feedframe.ops.io.urls import redact_url
from feedframe.ops.runtime.thread_pool import CancellationToken

_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 15
_MAX_CREDENTIAL_RETRIES = 2
_exit_token = CancellationToken()  # The interpreter waits for the I/O threads when it exits.
_jitter = random.SystemRandom()  # The global generator must not advance.


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    """One version of a local file or a remote object."""

    location: str
    """The path or URL. It may contain credentials, so show and store `name` instead."""
    size: int
    version: str
    """The ETag, or else the modification time."""

    @property
    def name(self) -> str:
        return redact_url(self.location)

    def __repr__(self) -> str:
        return f"ObjectInfo({self.name!r}, size={self.size}, version={self.version!r})"


class StorageError(OSError):
    """A request failed or was denied, or an object changed. `on_error="skip"` never replaces a row for it."""


class ObjectNotFoundError(InputError):
    pass


class ObjectChangedError(StorageError):
    pass


class RequestError(Exception):
    """A failed attempt. Unlike the client library's error, which may quote the request, it holds no credentials."""

    def __init__(self, cause: str, status: int | None = None, *, is_input_error: bool = False) -> None:
        super().__init__(cause, status)
        self.cause, self.status, self.is_input_error = cause, status, is_input_error

    @classmethod
    def from_status(cls, status: int, code: str | None = None) -> RequestError:
        return cls(f"HTTP {status} {code}" if code else f"HTTP {status}", status)

    @classmethod
    def from_size(cls, size: int, max_bytes: int) -> RequestError:
        return cls(f"the size of {size:,} bytes exceeds the limit of {max_bytes // MIB:,} MiB", is_input_error=True)

    @property
    def is_transient(self) -> bool:
        return not self.is_input_error and (self.status is None or self.status >= 500 or self.status in (408, 429))


class CredentialError(RequestError):
    """The credential provider failed before any request had succeeded, which suggests that there are no credentials."""


def retry_request[Result](request: Callable[[], Result], location: str, max_retries: int) -> Result:
    """Call `request` until it succeeds, with exponential backoff. The error that is raised has no context."""
    for retry_count in range(max_retries + 1):
        if retry_count:
            backoff_seconds = _INITIAL_BACKOFF_SECONDS * 2 ** min(retry_count - 1, 16)
            time.sleep(min(backoff_seconds, _MAX_BACKOFF_SECONDS) * _jitter.uniform(0.5, 1))
            _exit_token.raise_if_cancelled()
        try:
            return request()
        except RequestError as error:
            final_error = _translate_error(error, redact_url(location), retry_count)
            has_no_credentials = isinstance(error, CredentialError) and retry_count == _MAX_CREDENTIAL_RETRIES
            if has_no_credentials or not error.is_transient:
                break
    raise final_error


def create_changed_error(name: str) -> ObjectChangedError:
    return ObjectChangedError(f"{name}: the object was changed or deleted after it was opened; create the frame again")


def _translate_error(error: RequestError, name: str, retry_count: int) -> Exception:
    if error.is_input_error:
        return InputError(f"{name}: {error.cause}")
    if isinstance(error, CredentialError):
        return StorageError(
            f'{name}: {error.cause}. For a public bucket, pass storage_options={{"skip_signature": True}}'
        )
    match error.status:
        case HTTPStatus.NOT_FOUND | HTTPStatus.GONE:
            return ObjectNotFoundError(f"{name}: no such object ({error.cause})")
        case HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN:
            return StorageError(f"{name}: access denied ({error.cause}); check the credentials in storage_options=")
        case HTTPStatus.PRECONDITION_FAILED | HTTPStatus.CONFLICT:
            return FileExistsError(f"{name}: the object exists ({error.cause})")
        case HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return create_changed_error(name)
    if error.is_transient:
        return StorageError(
            f"{name}: the request failed after {retry_count} retries ({error.cause}). "
            "To retry for longer, raise max_retries in storage_options="
        )
    return StorageError(f"{name}: the request failed ({error.cause}); check storage_options=, such as the region")
