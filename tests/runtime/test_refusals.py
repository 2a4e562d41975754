"""A wrong argument gives a CflowError with a short message, and gives it at once."""

import json
import sys

import pytest

import cflow
from cflow.formats.description import parse_tokenizer
from cflow.weights.model import Card

TINY = cflow.preset("standard", size="tiny")
MODEL = cflow.random_model(TINY)
LONG = "x" * 100_000
MISTAKES = {
    "a long choice": (lambda: MODEL.replace(quant=LONG), "quant must be one of"),
    "a long name": (lambda: cflow.load(LONG), "Check the path|is unknown"),
    "a long keyword": (lambda: TINY.replace(**{LONG: 1}), "A spec has no"),
    "a long list": (lambda: TINY.replace(layers=[1] * 100_000), "layers must be"),
    "too large for a float": (lambda: TINY.replace(norm_eps=10**400), "must be a number"),
    "too large to print": (lambda: TINY.replace(layers=10**5000), "not a huge number"),
    "saving to a long name": (lambda: cflow.save(MODEL, LONG + ".cflow"), "Cannot"),
    "sweeping to a long name": (lambda: cflow.sweep(TINY, {"top_k": 1}, out=LONG), "Cannot"),
    "a base that is a number": (lambda: cflow.sweep(3, {"top_k": 1}), "The base"),
    "an address as client": (lambda: cflow.sweep(TINY, {"top_k": 1}, client="a"), "Dask client"),
    "routing as a list": (lambda: cflow.misses(TINY, routing=[1]), "must be a dict"),
    "one expert as routing": (lambda: cflow.misses(TINY, routing={"experts.0": 1}), "a dict"),
    "endless rounds": (lambda: cflow.bench(MODEL, rounds=10**12), "rounds must be"),
    "terabytes to simulate": (lambda: cflow.matvec_misses(4_000_000, 4_000_000), "at most 2 TB"),
    "on_step": (lambda: cflow.train(TINY, "a.txt", "a.safetensors", on_step=1), "a function"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_briefly(mistake):
    call, cause = MISTAKES[mistake]
    with pytest.raises(cflow.CflowError, match=cause) as caught:
        call()
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Engine", [MODEL]),
        ("calibrate", [MODEL, ["a"]]),
        ("claims", []),
        ("compare", [MODEL, MODEL]),
        ("divergence", [MODEL, MODEL, ["a"]]),
        ("matvec_misses", [32, 32]),
        ("measure_machine", []),
        ("misses", [MODEL]),
        ("perplexity", [MODEL, ["a"]]),
        ("prune", [MODEL, ["a"]]),
        ("save", [MODEL, "a.cflow"]),
        ("sweep", [MODEL, {"top_k": 1}]),
    ],
)
def test_progress_must_be_a_function(name, arguments):
    with pytest.raises(cflow.CflowError, match="progress must be a function"):
        getattr(cflow, name)(*arguments, progress=True)


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege there")
def test_a_link_to_itself(tmp_path):
    (tmp_path / "a.cflow").symlink_to("a.cflow")
    with pytest.raises(cflow.CflowError, match="symbolic links"):
        cflow.save(MODEL, tmp_path / "a.cflow")


def test_a_tokenizer_that_makes_its_library_panic(shipped):
    description = json.loads(shipped.tokenizer.to_str())
    description["model"]["continuing_subword_prefix"] = "###"
    with pytest.raises(cflow.CflowError, match="tokenizer is not valid"):
        parse_tokenizer(json.dumps(description))


def test_a_chat_template_that_is_not_unicode(shipped):
    model = cflow.Model(
        shipped.spec, shipped.weights, shipped.tokenizer, Card(chat_template="\udc00")
    )
    with cflow.Engine(model) as engine, pytest.raises(cflow.CflowError, match="Unicode"):
        engine.generate("a", chat=True)


@pytest.mark.parametrize(
    ("quant", "advised"), [("q8_0", True), ("q4_0", False), ("ternary", False)]
)
def test_a_smaller_quant_is_advised_only_if_there_is_one(monkeypatch, quant, advised):
    monkeypatch.setattr("cflow.host.limits.available_bytes", lambda: 1_000_000_000)
    model = cflow.random_model(cflow.preset("standard", size="31b"), quant=quant)
    with pytest.raises(cflow.CflowError, match="This model needs") as caught:
        cflow.Engine(model, context=1)
    assert ("q4_0" in str(caught.value)) == advised
