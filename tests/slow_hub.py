"""A stand-in for the Hugging Face hub on this computer, whose large files stall halfway.

    with slow_hub(tmp_path) as hub:
        ...                   # start a download of hub.repository, or of the corpus "tinystories"
        hub.stalled.wait(60)  # half of the weights or of the corpus is sent, and the rest waits
        hub.release()         # let this download finish, and every later one

Inside the block, this process and those that it starts use the stand-in, with empty caches under
the given folder. A test may put other files into `hub.files`. Any other repository is unknown.
"""

import hashlib
import http.server
import json
import os
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import numpy as np
from huggingface_hub import constants
from safetensors.numpy import save

import cflow
from cflow.host.files import bundled_folder, cache_folder

REPOSITORY = "stand-in/slow-llama"
COMMIT = "1" * 40
_CORPUS = "/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4-train.txt"
_CHAT = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"


def _model_files():
    """A one-layer Llama of 0.7 MB, with random weights and the shipped tokenizer."""
    width, vocab, dice = 64, 2048, np.random.default_rng(0)
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": vocab,
        "tie_word_embeddings": True,
    }
    shapes = {"embed_tokens": (vocab, width), "norm": (width,)}
    shapes |= {f"layers.0.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    weights = {
        f"model.{name}.weight": dice.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": cflow.load("standard").tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"chat_template": _CHAT}).encode(),
        "model.safetensors": save(weights),
    }


class SlowHub(http.server.ThreadingHTTPServer):
    repository = REPOSITORY

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = _model_files()
        self.corpus = 20 * (bundled_folder("data") / "stories.txt").read_bytes()
        self.requests = []  # the paths that were asked for
        self.sent_bytes = Counter()  # by path
        self.takes_ranges = True
        self.refusals = {}  # a part of a path -> (status, headers)
        self.busy = []  # the statuses with which the next requests for a range are turned away
        self.stalled = threading.Event()
        self.released = threading.Event()

    def release(self):
        self.released.set()

    def content(self, path):
        if path == _CORPUS:
            return self.corpus
        if path.startswith(f"/{REPOSITORY}/resolve/"):
            return self.files.get(path.split("/", 5)[5])
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in self.files.items()
            ]
            return json.dumps(entries).encode()
        if path.partition("/revision/")[0] == f"/api/models/{REPOSITORY}":
            siblings = [{"rfilename": name} for name in self.files]
            return json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        return None


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, self.path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(self.path)
        status, headers, data = 404, {"X-Error-Code": "RepoNotFound"}, b""
        if refusals := [how for part, how in hub.refusals.items() if part in self.path]:
            status, headers = refusals[0]
        elif hub.busy and "Range" in self.headers:
            status, headers = hub.busy.pop(), {}
        elif (content := hub.content(self.path)) is not None:
            status, data = 200, content
            headers = {"ETag": f'"{_etag(data)}"', "X-Repo-Commit": COMMIT}
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and hub.takes_ranges:
                status, data = 206, data[int(span[1]) : int(span[2]) + 1]
        elif self.path.startswith(f"/{REPOSITORY}/resolve/"):
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        with suppress(ConnectionError):  # the download was cancelled
            data = self.do_HEAD()
            self.server.sent_bytes[self.path] += len(data)
            self.wfile.write(data[: len(data) // 2])
            is_weights = self.path.endswith((".safetensors", ".gguf"))
            if self.path == _CORPUS or (is_weights and "Range" not in self.headers):
                self.server.stalled.set()
                self.server.released.wait()
            self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextmanager
def slow_hub(folder):
    with SlowHub() as hub:
        endpoint, cache = f"http://127.0.0.1:{hub.server_port}", str(Path(folder, "hub"))
        variables = {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DOWNLOAD_TIMEOUT": "600",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "CFLOW_CACHE": str(Path(folder, "cflow")),
            # Kernels that are compiled already stay in use.
            "NUMBA_CACHE_DIR": os.environ.get("NUMBA_CACHE_DIR") or str(cache_folder() / "kernels"),
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        # The hub's client read the environment when this process imported it.
        imported = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
        }
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, variables), mock.patch.multiple(constants, **imported):
                yield hub
        finally:
            hub.release()
            hub.shutdown()
