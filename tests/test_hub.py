"""Downloads, by the real client from a small server of the test's own."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants, errors
from safetensors.torch import save

import x2hdr
from x2hdr_lib.models import checkpoint, hub, model_parts

FLUX = "black-forest-labs/FLUX.1-dev"


@pytest.fixture
def server(monkeypatch, tmp_path):
    state = SimpleNamespace(files={}, commit="a" * 40, refusal=None, fetched=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, revision, name = [*re.findall(r"/(.*)/resolve/(\w+)/(.*)", self.path), ("", "", "")][0]
            body = state.files.get((repository, name))
            status, code = state.refusal or ((404, "EntryNotFound") if body is None else (200, ""))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", state.commit if revision == "main" else revision)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body) if status == 200 else 0))
            self.end_headers()
            if self.command == "GET" and status == 200:
                state.fetched.append(name)
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{http.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield state
        http.shutdown()


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        ((403, "GatedRepo"), "accept its licence"),
        ((403, ""), "let your token read gated"),
        ((401, "RepoNotFound"), "check the name"),
        ((404, "EntryNotFound"), "has no file"),
        ((404, "RevisionNotFound"), "no longer has the revision"),
    ],
)
def test_a_refusal_names_its_cause(server, refusal, advice):
    server.refusal = refusal
    with pytest.raises(OSError, match=advice):
        hub.download("a/b", "file")


def test_the_default_flux_fetches_only_what_it_needs_at_one_revision_and_then_works_offline(server, monkeypatch, flux):
    def generate():
        return x2hdr.text_to_hdr(x2hdr.load("text", device="cpu"), "a lamp", width=30, height=17, steps=1)

    monkeypatch.delitem(model_parts.PUBLISHED_CONFIGS, FLUX)  # a miniature stands in for it
    needed = {(FLUX, path.relative_to(flux).as_posix()): path.read_bytes() for path in flux.glob("*/*")}
    update = {"lora_A": torch.ones(1, 24), "lora_B": torch.ones(48, 1)}
    needed["x2hdr/HDR", "text2hdr_lora.safetensors"] = save({f"x_embedder.{k}.weight": v for k, v in update.items()})
    server.files = needed | {(FLUX, "README.md"): b"", (FLUX, "flux1-dev.safetensors"): b"the same again"}
    online = generate()
    assert sorted(server.fetched) == sorted(name for _, name in needed)

    server.commit = "b" * 40
    assert "a" * 40 in hub.download(FLUX, "README.md").parts
    hub.cached_revision.cache_clear()  # as in a new process
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(generate(), online)
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        hub.download(FLUX, "flux1-dev.safetensors")


def test_deleting_the_damaged_file_that_the_error_names_fetches_it_anew(server):
    server.files["a/b", "model.safetensors"] = save({"x": torch.ones(9)})
    hub.download("a/b", "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="cut off") as error:
        checkpoint.Source("a/b").tensors("", "model")
    Path(re.findall("delete (.*) and", str(error.value))[0]).unlink()
    assert checkpoint.Source("a/b").tensors("", "model")["x"].sum() == 9


@pytest.mark.parametrize(
    ("error", "advice"), [(errors.LocalEntryNotFoundError(""), "check the network"), (RuntimeError(), "its beginning")]
)
def test_a_broken_connection_says_what_to_do(monkeypatch, error, advice):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(OSError, match=advice):
        hub.download("a/b", "file")
