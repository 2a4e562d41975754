"""LFM2, whose short convolutions have a state, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import cflow
from family_checks import assert_close

RNG = np.random.default_rng(0)
IDS = RNG.integers(3, 90, size=80).tolist()
SHAPE = {"model_type": "lfm2", "vocab_size": 90, "num_hidden_layers": 4, "intermediate_size": 100}
CONFIGS = {
    "as first published": {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"full_attn_idxs": [2], "block_ff_dim": 130, "block_multiple_of": 32, "rope_theta": 900.0},
    "odd sizes and biases": {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1}
    | {"layer_types": ["conv", "full_attention", "conv", "conv"], "conv_L_cache": 5}
    | {"conv_bias": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 7}
    | {"tie_embedding": False, "norm_eps": 0.01},
    "no attention": {"hidden_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"full_attn_idxs": [], "conv_L_cache": 2, "block_auto_adjust_ff_dim": False},
}


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, tmp_path_factory):
    """Our model, and a function that gives transformers' logits."""
    folder, config = tmp_path_factory.mktemp("lfm2"), json.dumps(SHAPE | CONFIGS[request.param])
    (folder / "config.json").write_text(config)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for name, weight in theirs.eval().requires_grad_(False).named_parameters():
        weight.normal_(float(name.endswith("norm.weight")), 0.2)  # so that any slip shows
    theirs.save_pretrained(folder)
    saved = cflow.load_spec(folder)
    (folder / "config.json").write_text(config)  # with only the keys above
    assert cflow.load_spec(folder) == saved
    return cflow.load(
        folder
    ), lambda ids: theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def test_a_prompt_and_single_tokens(pair):
    model, theirs = pair
    expected = theirs(IDS)
    assert_close(cflow.reference_logits(model, IDS), expected)
    with cflow.Engine(model, context=100, threads=2) as engine:
        whole, sequence = engine.logits(IDS), engine.sequence()
        assert_close(whole, expected)
        np.testing.assert_array_equal([sequence.append([token]) for token in IDS], whole)


@pytest.mark.parametrize(("back", "computed"), [(1, 2), (16, 2), (17, 65), (80, 2)])
def test_truncate_computes_again_only_when_the_state_cannot_go_back(pair, back, computed):
    model, theirs = pair
    with cflow.Engine(model, context=100) as engine:
        sequence = engine.sequence()
        sequence.append(IDS)
        sequence.truncate(len(IDS) - back)
        logits = sequence.append([7, 8], all_logits=True)
        assert_close(logits, theirs([*IDS[:-back], 7, 8])[-2:])
        assert sequence.computed_tokens == len(IDS) + computed


def test_a_batch(pair):
    model, theirs = pair
    prompts = [IDS[:30], IDS[30:35], IDS[35:]]
    with cflow.Engine(model, context=100, sequences=3, threads=2) as engine:
        for ids, logits in zip(prompts, engine.batch_logits(prompts), strict=True):
            assert_close(logits, theirs(ids))


@pytest.mark.parametrize("draft", ["lookup", "a rounded copy"])
def test_guesses_are_made_and_taken_back(pair, draft):
    model, theirs = pair
    draft = draft if draft == "lookup" else model.replace(quant="q4_0")
    prompt = [*range(90), *IDS[:4]]  # whatever comes next has come before, so lookup guesses
    with cflow.Engine(model, context=200) as engine:
        sequence = engine.sequence()
        sequence.append(prompt)
        steps = set()  # on this clock every step costs the same, and a guess nothing
        engine._speculator.clock = lambda: steps.add(sequence.computed_tokens) or len(steps)
        tokens = list(
            sequence.generate(max_tokens=60, temperature=0, stop_at_eos=False, draft=draft)
        )
        expected = theirs(list(sequence.ids))[len(prompt) - 1 :]
        assert [token.id for token in tokens] == expected[:-1].argmax(1).tolist()
        assert_close(sequence.append([5]), theirs(list(sequence.ids))[-1])
        assert sequence.computed_tokens > len(sequence.ids)  # so some guesses were wrong


def test_rounded_weights_give_the_same_bits_from_any_file_and_storage(pair, tmp_path):
    model = pair[0].replace(quant="q8_0", dense_delay=1)
    with cflow.Engine(model, context=80, threads=1) as engine:
        expected = engine.logits(IDS)
    assert np.corrcoef(expected.ravel(), cflow.reference_logits(model, IDS).ravel())[0, 1] > 0.98
    for name in ("a.cflow", "a.vflow", "a.safetensors"):
        cflow.save(model, tmp_path / name)
        again = cflow.load(tmp_path / name)
        with cflow.Engine(again, context=80, threads=3, storage="disk", stream="all") as engine:
            np.testing.assert_array_equal(engine.logits(IDS), expected)


def test_the_instruments_count_a_convolution(pair):
    spec, machine = pair[0].spec, "r6i.8xlarge"
    without = spec.replace(skip_layers=[0])
    assert cflow.misses(spec, machine=machine, warm=False).by_operator["short_conv gate"][0] > 0
    assert cflow.traffic(spec).layer_bytes > cflow.traffic(without).layer_bytes
    seconds = [cflow.predict(each, machine=machine).seconds for each in (spec, without)]
    assert seconds[0] > seconds[1]
