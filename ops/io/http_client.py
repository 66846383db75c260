"""Single HTTP requests. They use urllib3, because obstore follows every redirect without a way to check it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from feedframe.ops.io.object_requests import ObjectInfo, RequestError
from feedframe.ops.io.url_allowlist import UrlAllowlist
from feedframe.ops.io.urls import redact_url

_TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 10

_is_requesting = ContextVar("is_requesting", default=False)
for _logger_name in ("urllib3.connection", "urllib3.connectionpool"):  # They log URLs with their signed queries.
    logging.getLogger(_logger_name).addFilter(lambda _: not _is_requesting.get())


def create_pool_manager(url: str, **pool_options: Any) -> urllib3.PoolManager:
    """Apply the system's proxy settings, such as `https_proxy` and `no_proxy`, which urllib3 ignores."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return urllib3.PoolManager(**pool_options)
    proxy_url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=proxy_url.auth and unquote(proxy_url.auth))
    return urllib3.ProxyManager(proxy_url._replace(auth=None).url, proxy_headers=headers, **pool_options)


class HttpClient:
    """Each method makes one attempt, and raises `RequestError` if it fails.

    `headers` and a URL's user information are sent only to that URL's origin. Redirects must stay within `allowlist`.
    """

    def __init__(self, headers: Mapping[str, str], connection_count: int, allowlist: UrlAllowlist | None) -> None:
        self._headers, self._connection_count, self._allowlist = headers, connection_count, allowlist
        self._pools: dict[str, urllib3.PoolManager] = {}

    def get_info(self, url: str) -> ObjectInfo:
        """Request one byte, because a signed URL is not valid for HEAD."""
        with self._open_response(url, {"Range": "bytes=0-0"}) as response:
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                response.read(1)
            return _create_info(url, response, _parse_size(response))

    def read_object(self, url: str, max_bytes: int) -> tuple[ObjectInfo, bytes]:
        with self._open_response(url, {}) as response:
            if (size := response.length_remaining) is None or size <= max_bytes:
                content = response.read(max_bytes + 1 if size is None else None)
                size = len(content)
            if size > max_bytes:
                raise RequestError.from_size(size, max_bytes)
            return _create_info(url, response, size), content

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
        with self._open_response(url, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            info = _create_info(url, response, _parse_size(response))
            if response.status == HTTPStatus.OK and stop - start < info.size:
                raise RequestError("the server does not support range requests; download the file", is_input_error=True)
            return info, response.read() if response.length_remaining == stop - start else response.read(stop - start)

    @contextmanager
    def _open_response(self, url: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            with _is_requesting.set(True), self._follow_redirects(url, headers) as response:
                if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                    raise RequestError.from_status(response.status)
                yield response
        except ValueError:  # The message may quote the URL or a header.
            raise RequestError("the URL or a request header is malformed", is_input_error=True) from None
        except urllib3.exceptions.HTTPError as error:
            raise RequestError(f"the connection failed with {type(error).__name__}") from None

    def _follow_redirects(self, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        parts = urllib3.util.parse_url(url)
        origin = parts.scheme, parts.netloc
        credentials = urllib3.make_headers(basic_auth=parts.auth and unquote(parts.auth)) | dict(self._headers)
        for _ in range(_MAX_REDIRECTS + 1):
            url = parts._replace(auth=None).url
            if (pool := self._pools.get(root := f"{parts.scheme}://{parts.netloc}")) is None:
                pool = self._pools[root] = create_pool_manager(root, maxsize=self._connection_count)
            response = pool.request(
                "GET",
                url,
                headers=credentials | headers if (parts.scheme, parts.netloc) == origin else headers,
                timeout=_TIMEOUT_SECONDS,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if not (location := response.get_redirect_location()):
                return response
            response.close()
            previous_scheme, parts = parts.scheme, urllib3.util.parse_url(urljoin(url, location))
            if parts.scheme not in ("https", previous_scheme):
                raise RequestError(f"it redirects from {previous_scheme} to {parts.scheme}", is_input_error=True)
            if self._allowlist is not None and not self._allowlist.contains(parts.url):
                cause = f"it redirects to {redact_url(parts.url)}, which is not under any prefix in allow_urls="
                raise RequestError(cause, is_input_error=True)
        raise RequestError(f"it redirects more than {_MAX_REDIRECTS} times", is_input_error=True)


def _parse_size(response: urllib3.BaseHTTPResponse) -> int:
    """Return the size of the entire object."""
    header = "Content-Range" if response.status == HTTPStatus.PARTIAL_CONTENT else "Content-Length"
    if not (size := response.headers.get(header, "").rpartition("/")[2]).isdecimal():
        raise RequestError("the server does not report the size; download the file", is_input_error=True)
    return int(size)


def _create_info(url: str, response: urllib3.BaseHTTPResponse, size: int) -> ObjectInfo:
    return ObjectInfo(url, size, (response.headers.get("ETag") or response.headers.get("Last-Modified", "")).strip('"'))
