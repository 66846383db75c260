"""Recognizes URLs, and removes their credentials."""

import re

BUCKET_SCHEMES = ("s3", "gs", "az")
HTTP_SCHEMES = ("https", "http")
URL_PREFIXES = tuple(f"{scheme}://" for scheme in (*BUCKET_SCHEMES, *HTTP_SCHEMES))

# The user information ends at the last `@` before the path. A key in a bucket may contain `?` and `#`.
_USER_INFORMATION = re.compile(r"(?<=://)[^/]*@")
# A colon that does not start a port starts a password, which may contain an unescaped `/`, `?` or `#`.
_PASSWORD = re.compile(r"^(\w+://)[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*(?=@)")
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.startswith(URL_PREFIXES)


def is_http_url(location: str) -> bool:
    return location.startswith(("https://", "http://"))


def redact_url(location: str) -> str:
    """Return `location` without user information and, for HTTP, without its query. A local path is unchanged."""
    if not is_url(location):
        return location
    location = _PASSWORD.sub(r"\1", location)
    return _USER_INFORMATION.sub("", _QUERY.sub("", location) if is_http_url(location) else location, count=1)


def join_location(directory: str, name: str) -> str:
    return f"{directory.rstrip('/')}/{name}"
