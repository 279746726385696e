"""Tests the weights download against a mock of the Hugging Face Hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from neophobe.errors import NeophobeError
from neophobe.inference.weights import PINNED_REVISIONS, read_weights

REPOSITORY = "facebook/dinov2-small"
CONTENT = b"mock weights"
# huggingface_hub reads its endpoint and cache directory at import, so each download needs a new process.
DOWNLOAD_SCRIPT = f"""
from neophobe.errors import NeophobeError
from neophobe.inference import weights
try:
    print(weights.download_weights({REPOSITORY!r}, "set NEOPHOBE_WEIGHTS"))
except NeophobeError as error:
    raise SystemExit(str(error))
"""


class MockHubHandler(BaseHTTPRequestHandler):
    def send_file_response(self):
        self.server.requests.append((self.path, self.headers))
        is_weights = self.path.endswith("/model.safetensors")
        statuses = self.server.error_statuses if is_weights else [404]
        self.send_response(statuses.pop(0) if statuses else 200)
        self.send_header("X-Repo-Commit", PINNED_REVISIONS[REPOSITORY][0])
        self.send_header("ETag", hashlib.sha256(CONTENT).hexdigest())
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(CONTENT)

    do_HEAD = do_GET = send_file_response


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests, server.error_statuses = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_download(hub, cache_directory, **variables):
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("HF_", "HUGGING")) and not key.lower().endswith("_proxy")
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(cache_directory),
        "HF_TOKEN": "mock-token",
        **variables,
    }
    command = [sys.executable, "-c", DOWNLOAD_SCRIPT]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_download_sends_no_token_and_cached_copy_needs_no_request(hub, tmp_path):
    path = run_download(hub, tmp_path).stdout.strip()
    assert Path(path).read_bytes() == CONTENT
    assert hub.requests and not any("Authorization" in headers for _, headers in hub.requests)
    hub.requests.clear()
    assert run_download(hub, tmp_path).stdout.strip() == path
    assert hub.requests == []


def test_download_is_retried_after_a_rate_limit_response(hub, tmp_path):
    hub.error_statuses.append(429)
    assert Path(run_download(hub, tmp_path).stdout.strip()).read_bytes() == CONTENT


def test_download_accepts_a_huge_timeout_in_the_environment(hub, tmp_path):
    result = run_download(hub, tmp_path, HF_HUB_ETAG_TIMEOUT="1500000000")
    assert Path(result.stdout.strip()).read_bytes() == CONTENT


def test_error_names_the_http_status_and_the_workaround(hub, tmp_path):
    hub.error_statuses += [403] * 10
    message = run_download(hub, tmp_path).stderr
    assert "403" in message and "set NEOPHOBE_WEIGHTS" in message and "Traceback" not in message


def test_error_names_an_unwritable_cache(hub, tmp_path):
    (tmp_path / "file").touch()
    message = run_download(hub, tmp_path / "file").stderr
    assert "Cannot download" in message and f"Not a directory: '{tmp_path / 'file'}" in message


def test_pinned_weights_with_another_checksum_are_rejected(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(CONTENT)
    assert read_weights(str(path), "unpinned/repository") == CONTENT
    with pytest.raises(NeophobeError, match=REPOSITORY):
        read_weights(str(path), REPOSITORY)
