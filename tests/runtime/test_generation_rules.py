"""A generation config gives the greedy text that it gives in transformers."""

import dataclasses
import json

import pytest

import cflow
from cflow.text.generation_config import rules_of

END = 3
PROMPTS = [[1], [1, 9, 4, 9], [7, 7, 12, 5, 2, 20]]
CONFIGS = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.7},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"suppress_tokens": list(range(10, 40))},
    {"begin_suppress_tokens": list(range(20))},
    {"bad_words_ids": [[END], *([a, b] for a in range(24) for b in range(a % 2, 24, 2)), [5]]},
    {"sequence_bias": [[[6], 9.0], [[6, 8], 30.0], [[6, 8, 6], -50.0]], "repetition_penalty": 1.2},
    {"sequence_bias": [[[END], 50.0]], "min_new_tokens": 4, "min_length": 12},
    {"sequence_bias": [[[END], 50.0]], "min_length": 5},
    {"forced_bos_token_id": 11, "begin_suppress_tokens": list(range(20))},
    {"forced_eos_token_id": END, "min_new_tokens": 16},
    {"exponential_decay_length_penalty": [2, 1.8]},
    {"max_new_tokens": 70, "max_length": 9, "suppress_tokens": [END]},
    {"max_length": 9},
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A small Llama in transformers, and the same one here."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=1, initializer_range=0.3, eos_token_id=END)
    judge, folder = LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    judge.save_pretrained(folder)
    return judge, cflow.load(folder)


def with_rules(model, config):
    card = dataclasses.replace(model.card, generation=json.loads(json.dumps(rules_of(config))))
    return cflow.Model(model.spec, model.weights, model.tokenizer, card)


def written(model, **options):
    with cflow.Engine(model, threads=1) as engine:
        return [[token.id for token in engine.generate(ids, **options)] for ids in PROMPTS]


@pytest.mark.parametrize("config", CONFIGS, ids="+".join)
def test_greedy_text_is_that_of_transformers(pair, config):
    import torch

    judge, model = pair
    has_limit = "max_length" in config
    expected = []
    for ids in PROMPTS:
        limit = {} if has_limit else {"max_new_tokens": 16}
        reply = judge.generate(torch.tensor([ids]), do_sample=False, **config, **limit)
        expected.append([token for token in reply[0, len(ids) :].tolist() if token != END])
    options = {} if has_limit else {"max_tokens": 16}
    assert written(model, **options) != expected  # so the rule matters
    assert written(with_rules(model, config), **options) == expected
    assert written(with_rules(model, config), draft="lookup", **options) == expected


def test_an_argument_overrides_the_config(pair):
    _, model = pair
    ruled = with_rules(model, {"repetition_penalty": 1.6, "max_length": 9})
    assert written(ruled, repetition_penalty=1, max_tokens=30) == written(model, max_tokens=30)
    assert written(ruled, max_tokens=30) == written(model, repetition_penalty=1.6, max_tokens=30)


def test_defaults_and_sampling_settings_are_left_out():
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "num_beams": 4, "max_length": 20}
    config |= {"repetition_penalty": 1.0, "min_length": 0, "bad_words_ids": None}
    config |= {"suppress_tokens": [], "guidance_scale": 1.0, "stop_strings": "\n"}
    assert rules_of(config) == {"stop_strings": ["\n"]}


@pytest.mark.parametrize(
    "config",
    [
        {"guidance_scale": 2},
        {"token_healing": True},
        {"watermarking_config": {"bias": 2}},
        {"repetition_penalty": 0},
        {"repetition_penalty": "1.1"},
        {"suppress_tokens": [-1]},
        {"bad_words_ids": [1, 2]},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[[1], float("nan")]]},
        {"sequence_bias": {"(1,)": 2.0}},
        {"stop_strings": [""]},
        {"exponential_decay_length_penalty": [1]},
    ],
    ids=str,
)
def test_what_cannot_be_obeyed_is_refused_by_name(config):
    with pytest.raises(cflow.CflowError, match=next(iter(config))):
        rules_of(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"suppress_tokens": list(range(24))}, "allows no token"), ({"max_length": 3}, "max_tokens")],
)
def test_rules_that_leave_nothing_to_write_say_so(pair, config, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        written(with_rules(pair[1], config))
