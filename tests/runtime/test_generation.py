"""The options of generation, and what its tokens and its iterator tell."""

import dataclasses
import inspect
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer, processors

import cflow
from cflow.runtime.generation_options import GenerationOptions
from cflow.runtime.sampling import Sampler
from cflow.text.prompts import chat_text, document_ids, piece_ids
from vocabularies import CONTROL, byte_level, dictate, sentence_piece, with_text

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"
WARM = {"temperature": 0.9, "seed": 1, "max_tokens": 40}
STORY = {"temperature": 0.8, "seed": 0, "max_tokens": 999}  # reaches the end token


def with_card(model, **changes):
    card = dataclasses.replace(model.card, **changes)
    return cflow.Model(model.spec, model.weights, model.tokenizer, card)


def text_of(tokens):
    return "".join(token.text for token in tokens)


@pytest.fixture(scope="module")
def engine(shipped):
    with cflow.Engine(with_card(shipped, chat_template=TEMPLATE), threads=1, sequences=4) as engine:
        yield engine


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_the_text_ends_just_before_the_stop_string(engine, draft):
    whole, choose = text_of(engine.generate("Tom had", **WARM)), random.Random(0)
    for _ in range(25):
        start = choose.randrange(len(whole))
        stop = whole[start : start + choose.randint(1, 14)]
        reply = engine.generate("Tom had", stop=["never", stop], draft=draft, **WARM)
        assert text_of(reply) == whole[: whole.index(stop)]
        assert reply.finish_reason == "stop"


def test_what_only_begins_like_a_stop_string_is_not_lost(engine, monkeypatch):
    ids = engine.model.tokenizer.encode(" the 猫 ran").ids
    dictate(monkeypatch, [*ids, *engine.model.card.eos_ids])
    for options in ({}, {"max_tokens": len(ids)}):
        tokens = list(engine.generate("A", stop=" the 猫 ran off", **options))
        assert ([token.id for token in tokens], text_of(tokens)) == (ids, " the 猫 ran")
    sequence = engine.sequence()
    sequence.append([5])
    assert text_of(sequence.generate(stop="猫")) == " the "
    assert engine.model.tokenizer.decode(sequence.ids[1:]) == " the "


def test_a_chat_stores_the_reply_that_was_shown(engine):
    whole = text_of(engine.generate("Hi", chat=True, **WARM))
    for start in range(5, 25):
        sequence = engine.sequence()
        stop = whole[start : start + 9]
        shown = text_of(sequence.chat("Hi", stop=stop, **WARM))
        assert sequence.messages[-1]["content"] == shown == whole[: whole.index(stop)]
        list(sequence.chat("Why?", max_tokens=0))
        spelt = engine.model.tokenizer.decode(sequence.ids)
        assert spelt == f"user:Hi\nassistant:{shown}\nuser:Why?\nassistant:"


def test_tokens_that_were_held_back_are_not_left_in_a_sequence(engine):
    tokens = list(engine.generate([5, 6], **WARM))
    sequence = engine.sequence()
    sequence.append([5, 6])
    reply = sequence.generate(stop=text_of(tokens[:6]) + "never", **WARM)
    assert next(reply) == tokens[0]
    assert sequence.ids == [5, 6, tokens[0].id]
    np.testing.assert_array_equal(sequence.append([7]), engine.logits([5, 6, tokens[0].id, 7])[-1])
    with pytest.raises(cflow.CflowError, match="later call"):
        next(reply)


def test_the_configs_stop_strings_hold_unless_the_caller_gives_others(shipped):
    with cflow.Engine(with_card(shipped, generation={"stop_strings": ["."]}), threads=1) as engine:
        assert (
            text_of(engine.generate("Tom"))
            == text_of(engine.generate("Tom", stop=[])).split(".")[0]
        )
        reply = engine.generate([0], stop="<|endoftext|>", stop_at_eos=False, **STORY)
        assert "." in text_of(reply)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_a_reply_says_why_it_ended(shipped, draft):
    with cflow.Engine(shipped, threads=1, context=600) as engine:
        for reason, options in [
            ("max_tokens", {"max_tokens": 0}),
            ("max_tokens", {"max_tokens": 3}),
            ("end_token", STORY),
            ("context_full", {"max_tokens": 999, "stop_at_eos": False}),
        ]:
            reply = engine.generate([0], draft=draft, **options)
            assert {reply.finish_reason, *(reply.finish_reason for _ in reply)} == {None}
            assert reply.finish_reason == reason
        reply = engine.generate([0], draft=draft)
        next(reply)
        reply.close()
        assert (list(reply), reply.finish_reason) == ([], None)


def test_a_batch_says_why_each_reply_ended(shipped):
    with cflow.Engine(shipped, threads=1, context=12, sequences=3) as engine:
        replies = engine.generate_batch(
            ["Once upon a", [5] * 12, "Once"], max_tokens=2, stop="time"
        )
        assert replies.finish_reasons == [None] * 3
        list(replies)
        assert replies.finish_reasons == ["stop", "context_full", "max_tokens"]


def test_copies_of_a_prompt_in_a_seeded_batch_differ(engine):
    def texts():
        tokens = list(engine.generate_batch(["Once", "Once", "Tom", "Once"], **WARM))
        return [text_of(token for token in tokens if token.sequence == n) for n in range(4)]

    first = texts()
    assert len(set(first)) == 4
    assert texts() == first
    assert first[::2] == [text_of(engine.generate(prompt, **WARM)) for prompt in ("Once", "Tom")]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(5, 1.0, 0.0), (999, 1.0, 0.2), (8, 0.8, 0.0), (40, 0.9, 0.3)]
)
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p, min_p):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)
    scores = torch.tensor(logits[None] / 1.3)
    for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    p = scores.softmax(-1)[0].numpy()
    limits = {"sample_top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampler = Sampler(GenerationOptions(temperature=1.3, seed=0, **limits))
    counts = np.bincount([sampler(logits) for _ in range(4000)], minlength=300)
    assert ((counts > 0) == (p > 0)).all()
    assert np.abs(counts / 4000 - p).max() < 0.03


def test_speculation_changes_nothing_whatever_the_options(engine, shipped):
    options = WARM | {"min_p": 0.2, "sample_top_k": 9, "repetition_penalty": 1.1, "stop": "a big!"}
    plain = list(engine.generate("Tom had a red ball. Tom had", **options))
    for draft in ("lookup", shipped):
        tokens = list(engine.generate("Tom had a red ball. Tom had", draft=draft, **options))
        assert tokens == plain
        assert [t.log_probability for t in tokens] == [t.log_probability for t in plain]


def test_log_probabilities_are_the_models_own(engine):
    tokens = list(engine.generate([5, 6], repetition_penalty=1.5, sample_top_k=3, **WARM))
    ids = [token.id for token in tokens]
    logits = engine.logits([5, 6, *ids])[1:-1].astype(float)
    expected = logits[range(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)
    stored = pickle.dumps(tokens)
    assert len(stored) < 200 * len(tokens)
    for copies in (tokens, pickle.loads(stored)):
        np.testing.assert_allclose([t.log_probability for t in copies], expected, atol=1e-5)


def test_tokens_that_are_kept_do_not_keep_all_their_logits():
    spec = cflow.preset("standard", layers=1, vocab_size=65_536)
    with cflow.Engine(cflow.random_model(spec, quant="q4_0"), threads=1) as engine:
        first = next(engine.generate([1])).log_probability
        tracemalloc.start()
        tokens = [token for _ in range(30) for token in engine.generate([1], max_tokens=10)]
        kept_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert kept_bytes < len(tokens) * 4 * spec.vocab_size / 3
    assert tokens[0].log_probability == first


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_k": 40}, "use sample_top_k"),
        ({"max_token": 4}, "Did you mean 'max_tokens'"),
        ({"stop": ""}, "stop must be"),
        ({"stop": [3]}, "stop must be"),
        ({"min_p": 2}, "min_p"),
        ({"sample_top_k": 0}, "sample_top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"template_options": "no"}, "template_options must be"),
        ({"template_options": {"messages": []}}, "template_options must be"),
    ],
)
def test_every_call_refuses_bad_options(engine, options, cause):
    sequence = engine.sequence()
    for call, *arguments in [
        (engine.generate, "Hi"),
        (engine.generate_batch, ["Hi"]),
        (sequence.generate,),
        (sequence.chat, "Hi"),
    ]:
        assert {"stop", "min_p", "max_tokens"} < set(inspect.signature(call).parameters)
        assert "sample_top_k: " in call.__doc__
        with pytest.raises(cflow.CflowError, match=cause):
            call(*arguments, **options)


def test_template_options_reach_the_template(shipped):
    template = TEMPLATE + "{% if enable_thinking is false %} No.{% endif %}"
    options = {"template_options": {"enable_thinking": False}, "max_tokens": np.int64(5)}
    with cflow.Engine(with_card(shipped, chat_template=template), threads=1) as engine:
        sequence = engine.sequence()
        reply = list(sequence.chat("Hi", **options))
        assert shipped.tokenizer.decode(sequence.ids[:-5]) == "user:Hi\nassistant: No."
        assert list(engine.generate("Hi", chat=True, **options)) == reply
        with pytest.raises(cflow.CflowError, match="chat=True"):
            engine.generate("Hi", **options)


@pytest.mark.parametrize("vocabulary", [sentence_piece, lambda added: byte_level("gpt-2", added)])
@pytest.mark.parametrize("marks", [("[THINK]", "[/THINK]"), ("<|channel|>", "<|message|>")])
def test_the_marks_around_reasoning_are_kept(shipped, monkeypatch, vocabulary, marks):
    template = TEMPLATE.replace("m.content", f"m.content.split('{marks[1]}')[-1]")
    header = vocabulary(dict.fromkeys(marks, CONTROL)) | {"tokenizer.chat_template": template}
    model = with_text(shipped, header)
    ids = piece_ids(model, f"{marks[0]}hmm{marks[1]}yes", 99)
    dictate(monkeypatch, [*ids, model.card.eos_ids[0]])
    with cflow.Engine(model, threads=1) as engine:
        sequence = engine.sequence()
        shown = text_of(sequence.chat("Hi"))
        assert shown.replace(" ", "") == f"{marks[0]}hmm{marks[1]}yes"
        assert sequence.messages[-1]["content"] == shown
        list(sequence.chat("Why?", max_tokens=0))
        assert "hmm" not in model.tokenizer.decode(sequence.ids)
        assert text_of(engine.generate("Hi", stop_at_eos=False, max_tokens=len(ids) + 1)) == shown


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, TEMPLATE + "<think>", TEMPLATE.replace("m.content", "m.content | upper")],
    ids=["plain", "with an ending that goes", "rewriting"],
)
def test_a_late_turn_of_a_chat_costs_what_an_early_one_does(shipped, monkeypatch, template):
    model, tokenised, sizes = with_card(shipped, chat_template=template), [], []

    def counting(model, text, context):
        tokenised[-1] += len(text)
        return piece_ids(model, text, context)

    monkeypatch.setattr("cflow.text.chat.piece_ids", counting)
    with cflow.Engine(model, threads=1, context=4096) as engine:
        sequence = engine.sequence()
        for _ in range(60):
            tokenised.append(0)
            sequence.chat("Lily found a shiny apple in the park.", max_tokens=0)
            sizes.append(
                len(pickle.dumps([sequence._conversation._turns, sequence._conversation._latest]))
            )
        assert sequence.ids == piece_ids(model, chat_text(model, sequence.messages[:-1]), 4096)
    assert tokenised[59] <= tokenised[14]
    assert sizes[59] < 2.5 * sizes[29]  # the square would give 4


@pytest.mark.parametrize(("in_card", "in_tokenizer"), [(True, False), (False, True), (True, True)])
def test_a_text_gets_one_start_token(shipped, in_card, in_tokenizer):
    start, tokenizer = "<|endoftext|>", Tokenizer.from_str(shipped.tokenizer.to_str())
    if in_tokenizer:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, 0)]
        )
    card = dataclasses.replace(shipped.card, start_id=0 if in_card else None)
    model = cflow.Model(shipped.spec, shipped.weights, tokenizer, card)
    expected = [0, *shipped.tokenizer.encode("Tom ran").ids]
    with cflow.Engine(model, threads=1) as engine:
        for text in ("Tom ran", f"{start}Tom ran"):
            sequence = engine.sequence()
            sequence.append(text)
            assert sequence.ids == list(document_ids(model, text)) == expected
