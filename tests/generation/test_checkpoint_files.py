"""Damaged folders, and a hub that is a server on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ipusim
from support.decoders import FOLDER, PROMPTS, copied, session


def assert_refused(folder, cause):
    with pytest.raises(ipusim.Error, match=cause):
        session(folder).generate(PROMPTS)


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    shard = max(copied("qwen2", tmp_path).glob("*.safetensors"))
    whole = shard.read_bytes()
    for kept in (len(whole) - 1, 20):
        shard.write_bytes(whole[:kept])
        assert_refused(tmp_path, f"{shard.name} is truncated or damaged")
    shard.unlink()
    assert_refused(tmp_path, f"the shard {shard.name} of .* is missing")


def test_a_wrong_shape_or_type_or_a_missing_tensor_is_named(tmp_path):
    assert_refused(copied("llama", tmp_path, intermediate_size=20), r"gate_proj.* is F32\[24, 16\].* of \[20, 16\]")
    weights = load_file(file := copied("llama", tmp_path) / "model.safetensors")
    save_file(weights | {"model.norm.weight": np.ones(16, np.int8)}, file)
    assert_refused(tmp_path, r"model\.norm\.weight .* is I8\[16\]")
    del weights["model.norm.weight"]
    save_file(weights, file)
    assert_refused(tmp_path, r"lack model\.norm\.weight")


def test_pickled_weights_are_not_read(tmp_path):
    (copied("llama", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "Pickled weights are never read")


@pytest.mark.parametrize(
    ("config", "cause"), [(None, "has no config.json"), (b"{", "not valid JSON"), (b"[1]", "must hold a JSON object")]
)
def test_a_folder_without_a_sound_config(config, cause, tmp_path):
    if config:
        (tmp_path / "config.json").write_bytes(config)
    assert_refused(tmp_path, cause)
    assert_refused(tmp_path / "elsewhere", "does not exist")


class Hub(BaseHTTPRequestHandler):
    """It serves the owner `tiny`, and asks for a login for the rest. While it is down, it hangs up on every request."""

    def do_HEAD(self):
        _, owner, name, *_, file = self.path.split("/")
        path, body, headers = FOLDER / "qwen2" / file, b"", {"X-Repo-Commit": "a" * 40}
        if name == "switch":
            self.server.is_down, status = True, 200
        elif self.server.is_down:
            return b""
        elif owner != "tiny":
            status, headers = 401, {"X-Error-Code": "GatedRepo" if owner == "gated" else "RepoNotFound"}
        elif path.is_file():
            status, body = 200, path.read_bytes()
            headers["ETag"] = sha1(body).hexdigest()
        else:
            status, headers = 404, {} if name == "mirrored" else headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


# In a process of its own, since huggingface_hub reads its settings when it is imported.
USER = """
import json, os, time, urllib.request
import ipusim

def outcome(model):
    try:
        return ipusim.GenerationSession(model, context=8, tiles=1, precision="float32").generate([[8]], 1)[0].tokens
    except ipusim.Error as error:
        return str(error)

time.sleep = lambda _: None  # The hub's client waits between its tries.
found = [outcome(model) for model in ("tiny/qwen2", "tiny/mirrored", "gated/model", "private/model")]
urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/tiny/switch/off")
print(json.dumps(found + [outcome(model) for model in ("tiny/qwen2", "tiny/other")]))
"""


def test_the_hub_serves_asks_for_a_login_and_goes_down(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.is_down = False
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # Neither the user's token nor a proxy takes part.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(Path(ipusim.__file__).parents[1])}
        try:
            printed = subprocess.check_output([sys.executable, "-c", USER], env=env, cwd=tmp_path)
        finally:
            hub.shutdown()
    served, mirrored, gated, private, cached, unreachable = json.loads(printed)
    assert served == mirrored == cached == [np.load(FOLDER / "qwen2" / "logits.npy")[1, 0].argmax()]
    assert "gated/model needs a login" in gated
    assert "no such model or needs a login" in private
    assert "config.json of tiny/other: the hub is out of reach" in unreachable
