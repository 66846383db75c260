"""Decides whether a URL that comes from data may be fetched."""

import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

from feedframe.ops.errors import InputError
from feedframe.ops.io.urls import is_http_url, is_url, redact_url

# A host with any other character could be parsed differently by the client. Some servers treat `..;` as `..`.
_ORIGIN_AND_PATH = re.compile(r"(\w+://)(?:[^/\\?#]*@)?([\w.:\[\]-]+)(/.*)?", re.DOTALL)
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.($|[/\\;])")


class UrlAllowlist:
    """URL prefixes, each of which is a host or a bucket, optionally followed by whole path segments."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        paths_by_origin = defaultdict(list)
        for prefix in prefixes:
            if not is_url(prefix) or not (parts := _split_url(prefix)):
                raise InputError(
                    "each prefix in allow_urls must name a host or a bucket, as 'https://example.com/images' and "
                    f"'s3://bucket' do, but one is {redact_url(str(prefix))!r}"
                )
            paths_by_origin[parts[0]].append(f"{parts[1].rstrip('/')}/")
        self._paths_by_origin = {origin: tuple(paths) for origin, paths in paths_by_origin.items()}

    def contains(self, url: str) -> bool:
        parts = _split_url(url)
        return parts is not None and f"{parts[1]}/".startswith(self._paths_by_origin.get(parts[0], ()))


def _split_url(url: str) -> tuple[str, str] | None:
    """Return the origin and the path, or None if the URL is malformed or has a `..` segment."""
    if is_http := is_http_url(url):
        url = url.partition("?")[0].partition("#")[0]
    if not (match := _ORIGIN_AND_PATH.fullmatch(url)):
        return None
    scheme, host, path = match.groups("")
    return None if _PARENT_SEGMENT.search(unquote(path)) else (scheme + (host.lower() if is_http else host), path)
