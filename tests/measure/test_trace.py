"""`cflow.trace` against the torch module, and against the engine's own logits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cflow
from cflow.text.corpus import read_documents
from cflow.training.module import GraphModule

IDS = np.random.default_rng(0).integers(2048, size=40).tolist()  # more than one step


def torch_module(model):
    module = GraphModule(model.spec.graph)
    source, tensors = model.weights.source, model.spec.graph.tensors
    module.load_weights({name: source.floats(tensor) for name, tensor in tensors.items()})
    return module


@pytest.mark.parametrize("name", ["arch2_4_combined", "arch1", "ssm_ternary_moe"])
def test_every_node_and_every_route_match_torch(name):
    model = cflow.load(name).replace(quant="f32")
    trace, module = cflow.trace(model, IDS), torch_module(model)
    with torch.no_grad():
        values = {name: y[0] for name, y in module.values(torch.tensor([IDS]))[0].items()}
    assert list(trace.nodes.name) == list(values)
    for node, expected in values.items():
        assert_allclose(trace.hidden(node), expected, atol=1e-3 * float(expected.abs().max()))
    log_p = values[model.spec.graph.nodes[-1].name].log_softmax(-1)[range(39), IDS[1:]]
    assert_allclose(trace.tokens.log_probability, [np.nan, *log_p], atol=1e-2)

    routed = [node for node in model.spec.graph.nodes if node.kind == "experts"]
    assert len(trace.routing) == sum(40 * node.top_k for node in routed)
    for node in routed:
        weights = {r: module.named_weights()[t.name].detach() for r, t in node.tensors().items()}
        x = torch.rms_norm(values[node.inputs[0]], [node.width], weights["norm"], node.norm_eps)
        shares, experts = (x @ weights["router"].T).softmax(-1).topk(node.top_k)
        if node.renormalise:
            shares = shares / shares.sum(-1, keepdim=True)
        ours = trace.routing[trace.routing.layer == node.layer].pivot(
            index="position", columns="rank"
        )
        assert_array_equal(ours.expert, experts)
        assert_allclose(ours.weight, shares, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"storage": "disk"}])
def test_a_text_is_traced_with_the_bits_of_the_engine(shipped, options):
    trace = cflow.trace(shipped, "Once upon a time", **options)
    with cflow.Engine(shipped) as engine:
        assert_array_equal(trace.hidden("head"), engine.logits("Once upon a time"))
    assert "".join(trace.tokens.text) == "Once upon a time"
    assert trace.hidden("h[3]").shape == (len(trace.tokens), shipped.spec.width)
    bits = {"q4_0": 4, "q8_0": 8, "f32": 32}[shipped.quant]
    assert trace.nodes.weight_bytes.sum() == cflow.traffic(shipped.spec, bits=bits).streamed_bytes
    with pytest.raises(cflow.CflowError, match=r"Did you mean 'h\[3\]'"):
        trace.hidden("h[3")


def test_what_cannot_be_traced(shipped):
    for arguments, options, cause in [
        ((shipped.spec, [1]), {}, "Expected a Model"),
        ((shipped, []), {}, "empty"),
        ((shipped, [2048]), {}, "out of range"),
        ((shipped, [1] * 9), {"context": 8}, "too long"),
        ((shipped, [1]), {"thread": 1}, "Did you mean 'threads'"),
    ]:
        with pytest.raises(cflow.CflowError, match=cause):
            cflow.trace(*arguments, **options)


def test_the_graph_is_read_only(shipped):
    for owner, name in ((shipped.spec, "graph"), (shipped.spec.graph, "nodes")):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


def test_a_corpus_is_traced_as_perplexity_reads_it(shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents = ["Tom had a red ball, and he ran to the park with it.", "Anna saw a big dog."]
    (tmp_path / "my notes").write_text("<|endoftext|>".join(documents))
    expected = cflow.perplexity(shipped, documents, context=7)
    for text in ("my notes", tmp_path / "my notes", documents):
        trace = cflow.trace(shipped, text, context=8)
        assert "".join(trace.tokens.text) == "".join(documents)
        assert np.exp(-trace.tokens.log_probability.mean()) == pytest.approx(expected.perplexity)
        assert set(trace.routing.position) == set(range(len(trace.hidden("h[3]"))))
    tokens = cflow.trace(shipped, "mixed", max_tokens=20).tokens
    assert len(tokens) == 20
    assert read_documents("mixed")[0].startswith("".join(tokens.text))
    assert "".join(cflow.trace(shipped, ["mixed"]).tokens.text) == "mixed"
    with pytest.raises(cflow.CflowError, match="Cannot read"):
        cflow.trace(shipped, "mistyped.txt")
