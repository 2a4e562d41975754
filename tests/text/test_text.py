"""Streamed text is the continuation alone, and templates render as they do in transformers."""

import random

import pytest

import cflow
from cflow.text.prompts import chat_text, continuation_ids
from cflow.text.stream import TextStream
from cflow.weights.model import Card
from vocabularies import (
    USER_DEFINED,
    awkward_texts,
    byte_level,
    dictate,
    sentence_piece,
    with_text,
)

ADDED = {"<é>": USER_DEFINED}
KINDS = {
    "bytes": lambda: byte_level("llama-bpe", ADDED),
    "Llama 2": lambda: sentence_piece(),
    "Gemma 3": lambda: sentence_piece(ADDED, add_space_prefix=False),
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, shipped):
    template = "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}{{ bos_token }}"
    return with_text(shipped, KINDS[request.param]() | {"tokenizer.chat_template": template})


def streamed(model, prompt, ids):
    stream = TextStream(model, prompt)
    return "".join(map(stream.text_of, ids))


def test_a_text_cut_at_any_token_comes_out_once(model):
    for text in awkward_texts(150, ADDED):
        text = "x" + text.replace("\ufffd", "")
        ids = model.tokenizer.encode(text).ids
        for cut in range(len(ids)):
            assert streamed(model, [], ids[:cut]) + streamed(model, ids[:cut], ids[cut:]) == text


def test_whatever_came_before_a_continuation_is_itself(model):
    """The prompts are random ids, so some end in special tokens or in half a character."""
    choose, tokenizer = random.Random(0), model.tokenizer
    first = tokenizer.encode("x").ids
    for text in awkward_texts(300):
        noise = choose.choices(range(tokenizer.get_vocab_size() + 9), k=choose.randint(0, 12))
        prompt = first + noise + first[:1] * choose.choice([0, 1, 20])
        assert streamed(model, prompt, continuation_ids(model, f" {text}", 999)) == f" {text}"


def test_a_stray_byte_spoils_only_itself(shipped):
    model = with_text(shipped, sentence_piece())
    ids = [model.tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in b"\xc3\xa9\xff\xc3\xa9\n"]
    assert streamed(model, [1], ids) == "é\ufffdé\n"


@pytest.mark.parametrize("prompt", ["hello", "괜찮죠", "🎉🎉\n"])
def test_generate_chat_and_sequences_give_the_continuation(model, monkeypatch, prompt):
    def text(tokens):
        return "".join(token.text for token in tokens)

    reply = " the 猫🎉"
    dictate(monkeypatch, [*continuation_ids(model, reply, 999), model.card.eos_ids[0]])
    with cflow.Engine(model, threads=1) as engine:
        assert text(engine.generate(prompt)) == reply
        assert text(engine.generate(prompt, chat=True)) == reply
        sequence = engine.sequence()
        sequence.append(prompt)
        assert [text(sequence.generate()) for _ in range(2)] == [reply, reply]
        chat = engine.sequence()
        assert [text(chat.chat(prompt)) for _ in range(2)] == [reply, reply]
        assert [message["content"] for message in chat.messages] == [prompt, reply] * 2


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.role }}{% endgeneration %}{% endfor %}",
        "{% set x = 1 %}{%- generation -%} {% set x = 2 %}{{ x }} {%- endgeneration -%} {{ x }}",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{{ 'é' | tojson(ensure_ascii=true) }}{{ [1, 2] | tojson(separators=(',', ':')) }}",
        "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
        "{{ strftime_now('%Y') | length }} {{ strftime_now is defined }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
        "{% break %}{% endfor %}",
        "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}"
        "{{ n.k }}{{ pad_token }}{{ unk_token }}{{ 'tool_calls' in messages[1] }}",
    ],
)
def test_a_template_renders_as_in_transformers(shipped, template):
    from transformers import PreTrainedTokenizerFast

    messages = [
        {"role": "user", "content": "<b>é & 猫</b>"},
        {"role": "assistant", "content": "'Yes'", "tool_calls": None},
        {"role": "user", "content": "{{ why }}"},
    ]
    tokens = {"pad_token": "<pad>"}
    judge = PreTrainedTokenizerFast(tokenizer_object=shipped.tokenizer, **tokens)
    expected = judge.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    card = Card(chat_template=template, special_tokens=tokens)
    assert chat_text(cflow.Model(shipped.spec, shipped.weights, None, card), messages) == expected
