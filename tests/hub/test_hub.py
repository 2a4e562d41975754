"""The hub's client, against a stand-in on this computer."""

import http.server
import json
import threading

import pytest

import cflow

STORIES = "".join(f"Story {n}, café.\n<|endoftext|>\n" for n in range(100_000)).encode()
ATTEMPT = """
    import cflow
    try:
        cflow.load("nobody/nothing")
    except cflow.CflowError as error:
        print(error)
"""


class StandIn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = (
            self.path
            == "/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4-train.txt"
        )
        self.send_response(302 if found else 200 if self.path == "/blob" else 404)
        self.send_header("Location", "/blob")
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.path == "/blob":
            self.wfile.write(STORIES)

    do_HEAD = do_GET


@pytest.fixture
def stand_in(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "CFLOW_CACHE": str(tmp_path),
            "NO_PROXY": "*",
        }
        server.shutdown()


def test_tinystories_is_streamed_up_to_a_limit_and_kept(run_python, stand_in, tmp_path):
    program = (
        "import json; from cflow.text.corpus import read_documents; "
        "print(json.dumps(read_documents('tinystories', 1003)))"
    )
    documents = json.loads(run_python(program, **stand_in))
    assert documents == [f"Story {n}, café." for n in range(STORIES[:1003].count(b"<|endoftext|>"))]
    assert [path.stat().st_size for path in (tmp_path / "corpora").iterdir()] == [1004]
    assert json.loads(run_python(program, **stand_in, HF_HUB_OFFLINE="1")) == documents


def test_an_unknown_hub_id(run_python, stand_in):
    assert "'nobody/nothing' is unknown" in run_python(ATTEMPT, **stand_in)


@pytest.mark.parametrize(
    "source",
    [
        "arch9",
        "missing/file.gguf",
        "/no/such/folder",
        "a b",
        "~nobody/a.cflow",
        "x" * 5000,
        "",
        None,
        3,
    ],
)
def test_an_unknown_model(source):
    with pytest.raises(cflow.CflowError, match=r"is unknown|must be a file name|name too long"):
        cflow.load(source)
