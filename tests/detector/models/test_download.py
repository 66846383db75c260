"""All URLs refer to a test server on the loopback interface."""

import base64
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from feedframe.detector.models import download, pretrained
from feedframe.detector.models.download import DownloadError, download_file

CONTENT = bytes(range(256)) * 2000
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.proxy_authorization = self.headers["Proxy-Authorization"]
        # The path lists the responses to successive requests. The last one repeats.
        responses = self.path.rpartition("/")[2].split(",")
        response = responses[min(self.server.requests.count(self.path), len(responses)) - 1]
        if response == "disconnect":
            return
        if response in ("redirect", "loop"):
            self.send_response(302)
            port = self.server.server_port
            self.send_header("Location", self.path if response == "loop" else f"//localhost:{port}/valid")
            self.end_headers()
            return
        body = {"valid": CONTENT, "corrupt": CONTENT[::-1], "truncated": CONTENT[:1000]}.get(response)
        if body is None:
            self.send_error(503 if response == "unavailable" else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr(download, "_RETRIES", download._RETRIES.new(backoff_factor=0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.build_urls = lambda *names: [f"http://127.0.0.1:{server.server_port}/{name}" for name in names]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_urls_are_tried_in_order_and_result_is_cached(server, tmp_path):
    output_path = tmp_path / "new" / "file"
    for _ in range(2):
        download_file(server.build_urls("missing", "corrupt", "truncated", "valid", "unused"), DIGEST, output_path)
    assert output_path.read_bytes() == CONTENT
    assert server.requests == ["/missing", "/corrupt", *["/truncated"] * 4, "/valid"]


@pytest.mark.parametrize(
    "responses",
    ["unavailable,unavailable,valid", "truncated,valid", "disconnect,valid", "unavailable,truncated,redirect"],
)
def test_transient_failures_are_retried(server, tmp_path, responses):
    download_file(server.build_urls(responses), DIGEST, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("response", "request_count", "cause"),
    [("unavailable", 4, "503"), ("disconnect", 4, "Connection aborted"), ("loop", 11, "too many redirects")],
)
def test_retries_are_limited(server, tmp_path, response, request_count, cause):
    with pytest.raises(DownloadError, match=cause):
        download_file(server.build_urls(response), DIGEST, tmp_path / "file")
    assert len(server.requests) == request_count


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_proxy_settings_apply_to_each_redirect(server, tmp_path, monkeypatch, scheme):
    port = server.server_port
    monkeypatch.setenv("http_proxy", f"{scheme}user:p%40ss@127.0.0.1:{port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    download_file(server.build_urls("redirect"), DIGEST, tmp_path / "file")
    assert server.requests == ["/redirect", f"http://localhost:{port}/valid"]  # A proxy gets the full URL.
    assert server.proxy_authorization == f"Basic {base64.b64encode(b'user:p@ss').decode()}"


def test_corrupt_cached_file_is_downloaded_again(server, tmp_path):
    output_path = tmp_path / "file"
    output_path.write_bytes(CONTENT[:-1])
    download_file(server.build_urls("valid"), DIGEST, output_path)
    assert output_path.read_bytes() == CONTENT


def test_failure_leaves_no_file_and_recommends_local_path(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDFRAME_CACHE", str(tmp_path))
    monkeypatch.setattr(pretrained, "URLS", server.build_urls("missing", "corrupt"))
    with pytest.raises(DownloadError, match=r"/missing: .*404.*/corrupt: .*wrong SHA-256.*-m FILE"):
        pretrained.get_pretrained_weights_path()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_sha256_matches_official_weights(data):
    assert hashlib.sha256((data / "models/yolov3-tiny.weights").read_bytes()).hexdigest() == pretrained.SHA256
