"""A router that prefers its cache: what it chooses, and that nothing but the tokens decides it."""

import json

import numpy as np
import pytest
import torch

import cflow
from blocks.test_mixtures import ALL, mixture, with_tensors
from cflow.training.module import GraphModule
from cflow_lab.cli import main
from equations import decoded_logits

IDS = np.random.default_rng(1).integers(50, size=300).tolist()  # more than a router remembers
BIAS = {"cache_bias": 0.3, "cached_experts": 20}
SPLIT = {"expert_delay": 1, "on_time_experts": 2}


def transcription(scores, top_k, bias, cached_experts, priority=lambda scores: scores):
    """Each token's experts, the strongest first, straight from the equations in the docs."""
    experts, history = range(scores.shape[1]), []
    for own in scores.astype(float):
        uses = np.zeros(len(own))
        for age, chosen in enumerate(history[::-1][:256]):
            uses[chosen] += round(65536 * 0.5 ** (age / 32))
        cached = np.array([n > 0 and (uses >= n).sum() <= cached_experts for n in uses])
        true, raised = priority(own), priority(own + bias * (own.max() - own.min()) * cached)
        chosen = sorted(experts, key=lambda e: -true[e])[: min(2, top_k // 2)]
        chosen += [e for e in sorted(experts, key=lambda e: -raised[e]) if e not in chosen]
        history.append(sorted(chosen[:top_k], key=lambda e: -true[e]))
    return np.array(history)


def routed(trace, layer, column):
    rows = trace.routing[trace.routing["layer"] == layer]
    return rows[column].to_numpy().reshape(len(trace.tokens), -1)


@pytest.fixture(scope="module")
def biased():
    """A model with every variant of a mixture, and its logits."""
    model = mixture(**ALL, **SPLIT, **BIAS)
    with cflow.Engine(model, threads=1, context=len(IDS)) as engine:
        return model, engine.logits(IDS)


@pytest.mark.parametrize(("top_k", "cached"), [(5, None), (2, 3), (1, 70)])
def test_the_logits_are_those_of_a_plain_transcription(top_k, cached):
    """The model is only an embedding, one layer of experts, and a head."""

    def wiring(net):
        return net.head(net.experts(net.embedding()))

    def normalised(x, gain):
        return gain * x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)

    shape = {"wiring": wiring, "layers": 1, "dense_width": 0, "activation": "swiglu"}
    model = mixture(**shape, top_k=top_k, cache_bias=0.2, cached_experts=cached)
    w = model.weights.source.values
    x = normalised(w["embedding"][IDS], w["experts.0.norm"])
    scores = x @ w["experts.0.router"].T
    chosen = transcription(scores, top_k, 0.2, cached or 35)
    assert (chosen != np.argsort(-scores)[:, :top_k]).any()
    shares = np.exp(np.take_along_axis(scores, chosen, 1))
    gate, up = (np.einsum("tkhw,tw->tkh", w[f"experts.0.{m}"][chosen], x) for m in ("gate", "up"))
    results = np.einsum(
        "tkwh,tkh->tkw", w["experts.0.down"][chosen], up * gate / (1 + np.exp(-gate))
    )
    y = np.einsum("tk,tkw->tw", shares / shares.sum(1, keepdims=True), results)
    expected = normalised(y, w["head.norm"]) @ w["embedding"].T
    trace = cflow.trace(model, IDS)
    np.testing.assert_allclose(trace.scores(0), scores, atol=1e-4)
    np.testing.assert_allclose(trace.hidden("head"), expected, atol=1e-3)
    np.testing.assert_allclose(cflow.reference_logits(model, IDS), expected, atol=1e-3)


def test_a_sigmoid_router_in_two_nodes_with_a_bias_for_each_layer(biased):
    biases = [0.1, 0, 0.5]
    model = biased[0].replace(cache_bias=biases)
    trace = cflow.trace(model, IDS[:40], storage="disk", lookahead=1)
    for layer, bias in enumerate(biases):
        scores, own = (
            trace.scores(layer),
            model.weights.source.values[f"experts.{layer}.choice_bias"],
        )
        expected = transcription(scores, 5, bias, 20, lambda s, own=own: 1 / (1 + np.exp(-s)) + own)
        np.testing.assert_array_equal(routed(trace, layer, "expert"), expected)
        np.testing.assert_array_equal(trace.scores(f"late_experts.{layer}"), scores)
    reference = cflow.reference_logits(model, IDS[:40])
    np.testing.assert_allclose(trace.hidden("head"), reference, atol=1e-3)
    with pytest.raises(cflow.CflowError, match="No router has the layer or the name 3"):
        trace.scores(3)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2, "tile": (8, 32)},
        {"storage": "disk"},
        {"storage": "disk", "expert_cache_bytes": 1 << 20, "lookahead": 1, "threads": 2},
        {"storage": "disk", "expert_cache_bytes": 1 << 23, "lookahead": 2},
    ],
)
def test_the_engines_options_change_no_logit(biased, options):
    model, expected = biased
    with cflow.Engine(model, context=len(IDS), **options) as engine:
        np.testing.assert_array_equal(engine.logits(IDS), expected)
        np.testing.assert_array_equal(decoded_logits(engine, IDS[:10]), expected[:10])


def test_a_prompt_truncate_and_other_sequences_change_no_logit(biased):
    model, expected = biased
    with cflow.Engine(model, context=len(IDS), sequences=2, threads=1) as engine:
        ours, other = engine.sequence(), engine.sequence()
        # Only the last token needs logits, but the last layer's router has to see them all.
        np.testing.assert_array_equal(ours.append(IDS[:280]), expected[279])
        ours.truncate(10)
        ours.append(IDS[:-30:-1])
        other.append(IDS[5:60])
        ours.truncate(10)
        before = ours.computed_tokens
        np.testing.assert_array_equal(ours.append(IDS[10:13], all_logits=True), expected[10:13])
        assert ours.computed_tokens - before == 3
        alone, batch = engine.logits(IDS[40:60]), engine.batch_logits([IDS[40:60], IDS[:30]])
    np.testing.assert_array_equal(batch[0], alone)
    np.testing.assert_array_equal(batch[1], expected[:30])


def test_wrong_and_right_guesses_change_no_logit(biased, monkeypatch):
    model, prompt = biased[0], IDS[:20]
    with cflow.Engine(model, context=64, threads=1) as engine:
        plain = list(engine.generate(prompt, max_tokens=24, temperature=0))
        ids = prompt + [token.id for token in plain] + [0] * 3

        def two_right_and_a_wrong_one(lookup, most):
            right = ids[len(lookup._ids) :][:3]
            return [*right[:2], (right[2] + 1) % 50][:most]

        monkeypatch.setattr(
            "cflow.runtime.draft.prompt_lookup.Lookup.guess", two_right_and_a_wrong_one
        )
        drafted = list(engine.generate(prompt, max_tokens=24, temperature=0, draft="lookup"))
    assert sum(token.drafted for token in drafted) >= 10
    assert [t.log_probability for t in drafted] == [t.log_probability for t in plain]


def test_a_bias_saves_reads_and_lookahead_guesses_with_it():
    """The layers add nothing to the stream here, so a guess that has the bonus is always right."""
    model = with_tensors(mixture(), lambda name, v: 0 * v if name.endswith(("down", "out")) else v)

    def counts(model, **options):
        with cflow.Engine(model, context=40, storage="disk", threads=1, **options) as engine:
            decoded_logits(engine, IDS[:40])
            return engine.expert_counts

    cache = {"expert_cache_bytes": model.layout().bank_bytes * 20 // 70}
    assert counts(model.replace(**BIAS), **cache).misses < counts(model, **cache).misses / 2
    ahead = counts(model.replace(**BIAS), lookahead=1, disk_gb_per_second=1)
    assert ahead.wasted == 0


def test_a_damaged_router_gives_an_error_and_no_crash(biased):
    model = with_tensors(biased[0], lambda name, v: v * np.nan if "router" in name else v)
    with cflow.Engine(model, context=4) as engine, pytest.raises(cflow.CflowError, match="NaN"):
        engine.logits(IDS[:4])


def test_it_is_off_by_default_and_files_keep_it(shipped, tmp_path):
    assert "cache" not in json.dumps(shipped.spec.to_json())
    assert shipped.replace(cached_experts=2).spec.graph == shipped.spec.graph
    model = shipped.replace(cache_bias=[0, 0, 0.1, 0.2, 0.2, 1], cached_experts=2)
    cflow.save(model, tmp_path / "biased.cflow")
    loaded = cflow.load(tmp_path / "biased.cflow")
    assert (loaded.spec, loaded.is_rewired) == (model.spec, True)
    assert loaded.replace(cache_bias=0).spec.graph == shipped.spec.graph


def test_a_graph_that_was_stored_without_its_wiring_takes_it():
    spec = mixture(wiring=lambda net: net.head(net.experts(net.embedding()))).spec
    stored = cflow.ModelSpec.from_json(spec.to_json())
    assert stored.replace(**BIAS).graph == spec.replace(**BIAS).graph != spec.graph


def test_the_command_takes_it(shipped, capsys):
    flags = ["--cache-bias=0,0,0,0.5,0.5,0.5", "--cached-experts=2", "--max-tokens=32", "--json"]
    assert main(["divergence", "arch2_4_combined", "stories", *flags]) == 0
    model = shipped.replace(cache_bias=[0, 0, 0, 0.5, 0.5, 0.5], cached_experts=2)
    expected = cflow.divergence(model, shipped, "stories", max_tokens=32).kl
    assert json.loads(capsys.readouterr().out)["kl"] == expected > 0


def test_torch_and_gguf_refuse_it(tmp_path):
    shape = {"width": 32, "expert_width": 32, "dense_width": 0, "activation": "swiglu"}
    model = mixture(**shape, cache_bias=0.2)
    with pytest.raises(cflow.CflowError, match="only in the engine"):
        GraphModule(model.spec.graph)(torch.tensor([IDS[:2]]))
    with pytest.raises(cflow.CflowError, match="differs in cache_bias\\."):
        cflow.save(model, tmp_path / "biased.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cache_bias": -0.1}, "cache_bias must be a number of at least 0 and at most 1"),
        ({"cache_bias": [0, 0, float("nan")]}, r"cache_bias\[2\] must be"),
        ({"cache_bias": [0.1, 0.2]}, "there are 3 layers"),
        ({"cached_experts": 71}, "from 1 to 70"),
        ({"cache_bias": 0.1, "experts": 0}, "has no experts block"),
        (
            {"cache_bias": 0.1, "wiring": lambda n: n.head(n.experts(n.embedding(), cache_bias=0))},
            "ignores cache_bias",
        ),
    ],
)
def test_wrong_settings_are_refused(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        mixture(dense_width=0 if "wiring" in changes else 37).spec.replace(**changes)
