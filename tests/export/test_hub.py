"""The real client, against a stand-in for the hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from tutelage import Model
from tutelage.cli import main
from tutelage.errors import InputError, RunError


class StandIn(BaseHTTPRequestHandler):
    """It has one repository, me/tuned."""

    def do_GET(self):
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
        self.reply(listing if "/tree/" in self.path else {"id": "me/tuned", "private": self.server.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer hf_writes":
            self.reply({"error": "no"}, 403)
        elif self.path.endswith("/create"):
            exists = hub.private is not None
            hub.private = hub.private if exists else json.loads(body)["visibility"] == "private"
            self.reply({"url": f"{hub.url}/me/tuned"}, 409 if exists else 200)
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [each | modes for each in json.loads(body)["files"]]})
        elif "/commit/" in self.path and hub.is_broken:
            self.reply({"error": "broken"}, 500)
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{hub.url}/me/tuned/commit/1", "commitOid": "1"})
        else:
            self.reply({})

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    def only_the_stand_in(request):
        assert str(request.url).startswith(f"{server.url}/")

    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        server.private, server.is_broken = None, False
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        set_client_factory(lambda: httpx2.Client(trust_env=False, event_hooks={"request": [only_the_stand_in]}))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
        set_client_factory(default_client_factory)


def test_what_is_pushed_is_private_and_answers_alike(hub, tiny):
    hub.files = {"adapter_config.json": b"{}", "LICENSE": b"mine"}
    assert tiny().push_to_hub("me/tuned") == f"{hub.url}/me/tuned"
    assert hub.private is True and {"README.md", "LICENSE"} <= hub.files.keys()
    Path("fetched").mkdir()
    for name, content in hub.files.items():
        assert b"hf_writes" not in content
        Path("fetched", name).write_bytes(content)
    assert Model("fetched", precision="fp32").logprobs("a", "b") == tiny().logprobs("a", "b")
    assert list(Path("output").glob(".upload-*")) == []


def test_a_public_repository_must_be_asked_for(hub, tiny_folder, capsys):
    command = ["push-to-hub", str(tiny_folder("gpt2")), "me/tuned"]
    assert (main([*command, "--no-private"]), hub.private) == (0, False)
    hub.files.clear()
    assert (main(command), hub.files) == (2, {})
    assert "is public" in capsys.readouterr().err


def test_refusals_name_the_cure(hub, tiny, monkeypatch):
    hub.is_broken = True
    with pytest.raises(RunError, match="Run the same command again"):
        tiny().push_to_hub("me/tuned")
    with pytest.raises(InputError, match="Nothing can be uploaded"):
        tiny().push_to_hub("a/b/c")
    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    with pytest.raises(InputError, match="token that may write"):
        tiny().push_to_hub("me/tuned")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="needs a token"):
        tiny().push_to_hub("me/tuned")
