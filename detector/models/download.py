"""Downloads a file and verifies its SHA-256."""

import hashlib
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urljoin

import urllib3
from tqdm import tqdm

from feedframe.ops.io.files import write_atomically
from feedframe.ops.io.http_client import create_pool_manager
from feedframe.ops.log import logger

_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 1 << 18
_RETRIES = urllib3.Retry(
    total=None,
    connect=1,
    read=3,
    status=3,
    other=1,
    redirect=10,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    backoff_factor=0.5,
    retry_after_max=_TIMEOUT_SECONDS,
)


class DownloadError(OSError):
    """No URL returned a file with the expected SHA-256."""


def download_file(urls: Sequence[str], sha256: str, output_path: Path) -> None:
    """Download to `output_path` from the first of `urls` that succeeds, unless it already has the digest `sha256`."""
    if output_path.is_file() and hashlib.sha256(output_path.read_bytes()).hexdigest() == sha256:
        return
    logger.info("Downloading %s to %s", output_path.name, output_path.parent)
    failures = []
    for url in urls:
        try:
            _download(url, sha256, output_path)
            return
        except (OSError, urllib3.exceptions.HTTPError) as error:
            failures.append(f"{url}: {error}")
    advice = "Pass a local copy with -m FILE, or to Detector.load(FILE)"
    raise DownloadError(f"could not download {output_path.name} ({'; '.join(failures)}). {advice}")


def _download(url: str, sha256: str, output_path: Path) -> None:
    """Follow redirects manually, because each URL may need a different proxy."""
    retries = _RETRIES
    while True:
        with (
            create_pool_manager(url) as pool,
            pool.request(
                "GET", url, retries=retries, timeout=_TIMEOUT_SECONDS, redirect=False, preload_content=False
            ) as response,
        ):
            retries = response.retries or retries
            if location := response.get_redirect_location():
                retries, url = retries.increment("GET", url, response), urljoin(url, location)
                continue
            if response.status != HTTPStatus.OK:
                raise DownloadError(f"HTTP status {response.status}")
            try:
                _write_verified_body(response, sha256, output_path)
                return
            except urllib3.exceptions.HTTPError as error:  # Urllib3 does not retry a streamed body.
                retries = retries.increment("GET", url, error=error)
        retries.sleep()


def _write_verified_body(response: urllib3.BaseHTTPResponse, sha256: str, output_path: Path) -> None:
    digest = hashlib.sha256()
    with (
        write_atomically(output_path, sync=True) as file,
        tqdm(total=response.length_remaining, unit="B", unit_scale=True, leave=False, disable=None) as progress,
    ):
        for chunk in response.stream(_CHUNK_BYTES):
            digest.update(chunk)
            progress.update(file.write(chunk))
        if digest.hexdigest() != sha256:
            raise DownloadError(f"the {file.tell():,} bytes received have the wrong SHA-256")
