"""Models on a hub, which is a server of this test's own."""

import hashlib
import http.server
import json
import os
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support import run_python, tiny_model
from tests.weights.gguf_files import write_gguf
from tokenrail import LLM, ConfigError, TokenizerError, load_tokenizer
from tokenrail.checkpoint.checkpoint import Checkpoint

COMMIT = "1" * 40
LOAD = """
import sys, tokenrail
for name in sys.argv[1:]:
    try:
        llm = tokenrail.LLM(name, backend="cpu")
        print(name, llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1) and "answers")
    except tokenrail.ConfigError as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = self.path.split("?")[0].strip("/").split("/")
        files = self.server.repos.get("/".join(parts[2:4] if parts[0] == "api" else parts[:2]), {})
        if parts[0] == "api":
            listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            body = json.dumps(listed).encode() if len(parts) == 6 else None
        else:
            body = files.get("/".join(parts[4:]))
        if "gated" in parts and self.headers.get("Authorization") != "Bearer made-up":
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if parts[-1] in self.server.failing:
            self.send_error(self.server.failing[parts[-1]])
            return
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.repos, server.failing = [], {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_quants_are_found_and_a_cached_model_needs_no_network(hub, tiny_folder, tmp_path):
    data = Path(write_gguf(tiny_model(vocab_size=300), tmp_path / "m.gguf", "Q8_0")).read_bytes()
    hub.repos["me/quants"] = {"m-Q4_K_M.gguf": data, "m-BF16.gguf": b"", "mmproj-Q4_K_M.gguf": b""}
    hub.repos["me/plain"] = {path.name: path.read_bytes() for path in Path(tiny_folder).iterdir()}
    address = f"http://127.0.0.1:{hub.server_port}"
    environment = os.environ | {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
    environment["HF_HOME"] = str(tmp_path / "home")
    environment.pop("HF_HUB_OFFLINE", None)
    names = ["me/quants:q4_k_m", "me/plain"]
    first = run_python("-c", LOAD, *names, "me/quants:F16", "me/plain:Q8_0", env=environment)
    assert first.splitlines() == [
        *(f"{name} answers" for name in names),
        "me/quants has no GGUF file of F16. After the colon, give one of: m-BF16.gguf, "
        "m-Q4_K_M.gguf.",
        "me/plain has no GGUF file. Leave out ':Q8_0', or give a repo that has.",
    ]
    hub.asked.clear()
    assert run_python("-c", LOAD, *names, env=environment).count("answers") == 2
    assert hub.asked == []


@pytest.fixture
def local_hub(hub, tmp_path, monkeypatch):
    """The hub of this process, with an empty cache."""
    address = f"http://127.0.0.1:{hub.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.repos["me/model"] = {"config.json": b"{}", "chat_template.jinja": b"Hi"}
    return hub


def test_a_missing_file_is_asked_for_once(local_hub):
    checkpoint = Checkpoint("me/model")
    assert checkpoint.find("absent.json") is None and local_hub.asked
    local_hub.asked.clear()
    assert Checkpoint.configured(checkpoint, {}).find("absent.json") is None and not local_hub.asked


def test_a_token_and_a_cache_reach_the_tokenizer_too(local_hub, tiny_folder, tmp_path):
    local_hub.repos["me/gated"] = {p.name: p.read_bytes() for p in Path(tiny_folder).iterdir()}
    with pytest.raises(ConfigError, match="me/gated is gated.*token in model_kwargs"):
        LLM("me/gated")
    llm = LLM("me/gated", model_kwargs={"token": "made-up", "cache_dir": tmp_path / "own"})
    assert type(llm._engine.runner).__name__ == "FusedRunner"
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("tokenizer.json")] == [
        "own"
    ]


def test_a_mirrors_bare_404_is_a_missing_file(local_hub, caplog):
    local_hub.failing["absent.json"] = 404
    assert Checkpoint("me/model").find("absent.json") is None
    assert Checkpoint("me/model").find("config.json")
    assert Checkpoint("me/model").find("absent.json") is None and not caplog.text


def test_a_failed_download_is_not_taken_for_a_missing_file(local_hub):
    local_hub.failing["config.json"] = 403
    with pytest.raises(ConfigError, match="me/model.*config.json.*403"):
        Checkpoint("me/model").find("config.json")
    with pytest.raises(TokenizerError, match="me/model.*config.json.*403"):
        load_tokenizer("me/model")


def test_a_cached_model_is_used_with_a_warning_when_the_hub_fails(local_hub, caplog):
    assert Checkpoint("me/model").find("config.json").read_text() == "{}"
    local_hub.failing["chat_template.jinja"] = 403
    assert Checkpoint("me/model").find("chat_template.jinja") is None
    assert "whether me/model has a chat_template.jinja" in caplog.text


def test_a_bug_is_not_taken_for_a_missing_file(local_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda: None)
    with pytest.raises(TypeError):
        Checkpoint("me/model").find("config.json")
