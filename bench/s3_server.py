"""Serves a directory as an S3 bucket on loopback, with a fixed latency.

It shares the cores with the loader, so it implements only HEAD and ranged GET, and sends files with `sendfile`.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

LATENCY_SECONDS = 0.03
_BUCKET = "bench"


@dataclass(frozen=True)
class Bucket:
    directory: Path
    storage_options: dict[str, str]
    sent_bytes: Any
    """A shared counter of the response bodies."""

    def get_urls(self, paths: list[str]) -> list[str]:
        return [f"s3://{_BUCKET}/{Path(path).relative_to(self.directory)}" for path in paths]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    bucket: Bucket


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may exit while it reads ahead.
            super().handle()

    def do_GET(self) -> None:
        time.sleep(LATENCY_SECONDS)
        bucket = self.server.bucket
        path = bucket.directory / self.path.removeprefix(f"/{_BUCKET}/")
        if not path.resolve().is_relative_to(bucket.directory.resolve()) or not path.is_file():
            self._send_headers(HTTPStatus.NOT_FOUND, 0, {})
            return
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": self.date_time_string(status.st_mtime)}
        start, size = 0, status.st_size
        if byte_range := self.headers["Range"]:
            start, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            size, headers["Content-Range"] = last + 1 - start, f"bytes {start}-{last}/{status.st_size}"
        self._send_headers(HTTPStatus.PARTIAL_CONTENT if byte_range else HTTPStatus.OK, size, headers)
        if self.command == "GET":
            with bucket.sent_bytes.get_lock():
                bucket.sent_bytes.value += size
            with path.open("rb", buffering=0) as file:
                self.connection.sendfile(file, start, size)

    do_HEAD = do_GET

    def _send_headers(self, status: HTTPStatus, size: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def serve_directory(directory: Path) -> Iterator[Bucket]:
    """The server runs in its own process, so that it does not compete for the loader's GIL."""
    context = multiprocessing.get_context("fork")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        credentials = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "us-east-1", **credentials}
        server.bucket = Bucket(directory, options, context.Value("q"))
        process = context.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield server.bucket
        finally:
            process.terminate()
            process.join()
