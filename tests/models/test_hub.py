import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from segcli import hub
from segcli.config.model import ModelConfig
from segcli.errors import UserError

REPOSITORY, CONTENT = "facebook/dinov2-small", bytes(2_000_000)
DINOV2 = ModelConfig("dinov2")


class Hub(BaseHTTPRequestHandler):
    """Serves one file, at its pinned revision only."""

    delay = 0.0

    def do_HEAD(self):
        time.sleep(self.delay)
        known = self.path == f"/{REPOSITORY}/resolve/{hub.REVISIONS[REPOSITORY]}/{hub.WEIGHTS}"
        self.send_response(200 if known else 404)
        self.send_header("X-Repo-Commit", hub.REVISIONS[REPOSITORY])
        self.send_header("ETag", '"abc"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def local_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert huggingface_hub.hf_hub_url(REPOSITORY, hub.WEIGHTS).startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


def test_the_pinned_weights_are_announced_and_downloaded_once(monkeypatch):
    notes = []
    monkeypatch.setattr(hub.console, "note", notes.append)
    assert hub.available(DINOV2) and not hub.at_hand(DINOV2)
    assert Path(hub.fetch(REPOSITORY)).read_bytes() == CONTENT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.available(DINOV2) and hub.at_hand(DINOV2) and Path(hub.fetch(REPOSITORY)).is_file()
    assert notes == [f"Downloading the weights of {REPOSITORY}, once: 2 MB."]


def test_weights_that_the_hub_lacks_are_not_available():
    assert not hub.available(ModelConfig("resnet18"))
    assert hub.at_hand(ModelConfig("mini")) and hub.at_hand(ModelConfig("resnet18", pretrained=False))


def test_a_slow_hub_is_waited_for_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(Hub, "delay", 3.5)
    assert hub.available(DINOV2)
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UserError, match="does not answer"):
        hub.check_early(DINOV2)


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (ssl.SSLError(1, "[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed"), "SSL_CERT_FILE"),
        (ImportError("Using SOCKS proxy, but the 'socksio' package is not installed."), "ALL_PROXY"),
    ],
)
def test_a_fault_of_the_connection_is_named(monkeypatch, error, cure):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail)
    with pytest.raises(UserError, match=cure):
        hub.check_early(DINOV2)
