"""A real S3 server (moto) on loopback, behind a proxy that injects faults and records requests."""

import http.client
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, NamedTuple

ACCESS_KEY_ID = "dummy-access-key-id"
SECRET_ACCESS_KEY = "dummy-secret-access-key"
REGION = "us-east-1"

type FaultKind = Literal["unavailable", "drop", "truncate", "deny", "redirect"]
"""Respond with 503, close the connection before or halfway through the response, or respond with 403 or 302."""

_bucket_indices = itertools.count()


class Request(NamedTuple):
    method: str
    path: str
    """The path and query, such as `/bucket/key?uploads`."""
    headers: dict[str, str]
    """Names are in lower case."""
    response_bytes: int


@dataclass
class _Fault:
    kind: FaultKind
    remaining_count: float
    path_substring: str
    method: str | None
    location: str


class S3Server(ThreadingHTTPServer):
    """The proxy. `client` is a boto3 client that bypasses it, for arranging and checking objects."""

    request_queue_size = 256

    def __init__(self, moto_port: int) -> None:
        import boto3

        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.moto_port = moto_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{moto_port}",
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY_ID,
            aws_secret_access_key=SECRET_ACCESS_KEY,
        )
        self.lock = threading.Lock()
        self.active_request_count = 0
        self.reset()

    def reset(self) -> None:
        """Remove the faults and the latency, and clear the statistics."""
        self.latency_seconds = 0.0
        self.requests: list[Request] = []
        self.max_active_request_count = 0
        self._faults: list[_Fault] = []

    @property
    def storage_options(self) -> dict[str, Any]:
        return {
            "endpoint": self.endpoint,
            "region": REGION,
            "access_key_id": ACCESS_KEY_ID,
            "secret_access_key": SECRET_ACCESS_KEY,
        }

    @property
    def downloaded_bytes(self) -> int:
        """The total size of the response bodies since `reset`."""
        return sum(request.response_bytes for request in self.requests)

    def create_bucket(self) -> str:
        """Create an empty bucket, and return its URL, such as `s3://bucket0`."""
        name = f"bucket{next(_bucket_indices)}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put_object(self, url: str, content: bytes) -> None:
        """Store a public object, which `get_http_url(url)` also serves."""
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=content, ACL="public-read")

    def get_object(self, url: str) -> bytes:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return bytes(self.client.get_object(Bucket=bucket, Key=key)["Body"].read())

    def list_keys(self, bucket_url: str) -> list[str]:
        response = self.client.list_objects_v2(Bucket=bucket_url.removeprefix("s3://"))
        return [entry["Key"] for entry in response.get("Contents", [])]

    def get_http_url(self, url: str) -> str:
        return f"{self.endpoint}/{url.removeprefix('s3://')}"

    def inject_fault(
        self, kind: FaultKind, count: float = float("inf"), *, path: str = "", method: str | None = None, to: str = ""
    ) -> None:
        """Apply `kind` to the next `count` requests whose path contains `path`. `to` is the target of a redirect."""
        self._faults.append(_Fault(kind, count, path, method, to))

    def take_fault(self, method: str, path: str) -> _Fault | None:
        with self.lock:
            for fault in self._faults:
                if fault.remaining_count > 0 and fault.path_substring in path and fault.method in (None, method):
                    fault.remaining_count -= 1
                    return fault
        return None


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: S3Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may abandon a response.
            super().handle()

    def _proxy_request(self) -> None:
        server, requests = self.server, self.server.requests
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = server.take_fault(self.command, self.path)
        with server.lock:
            server.active_request_count += 1
            server.max_active_request_count = max(server.max_active_request_count, server.active_request_count)
        time.sleep(server.latency_seconds)
        status, headers, body = self._build_response(request_body, fault)
        if fault and fault.kind in ("drop", "truncate"):
            body, self.close_connection = body[: len(body) // 2], True
        request_headers = {name.lower(): value for name, value in self.headers.items()}
        with server.lock:
            server.active_request_count -= 1
            requests.append(Request(self.command, self.path, request_headers, len(body)))
        if fault and fault.kind == "drop":
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _proxy_request

    def _build_response(self, request_body: bytes, fault: _Fault | None) -> tuple[int, list[tuple[str, str]], bytes]:
        if fault is None or fault.kind == "truncate":
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.moto_port)) as connection:
                connection.request(self.command, self.path, request_body, dict(self.headers))
                response = connection.getresponse()
                headers = [(name, value) for name, value in response.getheaders() if name.lower() != "connection"]
                return response.status, headers, response.read()
        if fault.kind == "redirect":
            return 302, [("Location", fault.location), ("Content-Length", "0")], b""
        status, code = (403, "AccessDenied") if fault.kind == "deny" else (503, "SlowDown")
        # Like S3's, the error repeats the request, including its credentials.
        error = f"<Error><Code>{code}</Code><Request>{self.path} {self.headers}</Request></Error>".encode()
        body = b"" if self.command == "HEAD" or fault.kind == "drop" else error
        return status, [("Content-Length", str(len(body)))], body

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def run_s3_server() -> Iterator[S3Server]:
    """Run moto and the proxy on threads of this process."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # It logs every request.
    moto_server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    moto_server.start()
    try:
        with S3Server(moto_server.get_host_and_port()[1]) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield server
            finally:
                server.shutdown()
    finally:
        moto_server.stop()
