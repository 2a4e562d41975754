"""Where a model came from, and which names are the hub's."""

from pathlib import Path

import pytest

import cflow
from cflow.formats.loading import is_downloaded, is_hub_id


def test_a_model_remembers_its_source_until_its_weights_change(tmp_path, monkeypatch, story):
    monkeypatch.chdir(tmp_path)
    model = cflow.load("standard", top_k=3)
    assert model.source == model.replace(quant="q8_0", dense_delay=1).source == "standard"
    cflow.save(model, "mine.cflow")
    for name in ("mine.cflow", Path("mine.cflow")):
        assert cflow.load(name).source == str(tmp_path / "mine.cflow")
    assert cflow.random_model(model.spec).source == ""
    assert cflow.calibrate(model.replace(quant="f32"), [story], max_tokens=8).source == ""
    assert cflow.prune(model, [story], budget_bytes=350_000, method="magnitude").source == ""


def test_what_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my" / "folder").mkdir(parents=True)
    assert all(map(is_hub_id, ["HuggingFaceTB/SmolLM2-135M-Instruct", "a/b", "Qwen/Qwen2.5-0.5B"]))
    local = ["standard", "my/folder", "runs/a.safetensors", "/a/b", "./a", "a/b/c"]
    invalid = ["", "a b/c", '"a/b"', "a/b\n", "a/b\0", "a/b--c", "a/b.", "a/b.git", None, 3]
    for source in [*local, *invalid, "a/" + "b" * 97, "a" * 5000 + "/b"]:
        assert is_hub_id(source) is False, source
    assert is_downloaded("standard")


@pytest.mark.parametrize(
    "lacking",
    [
        None,
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "generation_config.json",
        "chat_template.jinja",
    ],
)
def test_a_model_is_downloaded_once_all_its_parts_are_cached(tmp_path, run_python, lacking):
    cached, commit = tmp_path / "models--a--b", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    parts = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    for name in (parts | {"generation_config.json", "chat_template.jinja"}) - {lacking}:
        (cached / "snapshots" / commit / name).touch()
    program = """
        import sys
        from cflow.formats.loading import is_downloaded, is_hub_id
        assert is_hub_id("a/b") and "huggingface_hub" not in sys.modules
        print(is_downloaded("a/b"))
    """
    printed = run_python(program, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert printed == f"{lacking is None}\n"
