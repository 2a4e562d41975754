"""Chats in which a reply has channels, as gpt-oss's and Gemma 4's have."""

import pytest

import cflow
from cflow.text.chat_template import render
from vocabularies import CONTROL, byte_level, dictate, write_gguf

MARKS = ("<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|return|>", "<|call|>")
THOUGHT = "<|channel|>analysis<|message|>the girl<|end|><|start|>assistant"
ANSWER = "<|channel|>final<|message|>the end"
# It makes the same demand as gpt-oss's own, which test_llama_cpp_files.py runs.
TEMPLATE = (
    "{% for m in messages %}"
    "{% if '<|channel|>' in m.content %}{{ raise_exception('a header in the content') }}{% endif %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}<|start|>assistant"
)


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>"])
def test_a_reply_shows_its_reasoning_and_the_next_turn_leaves_it_out(tmp_path, monkeypatch, end):
    header = byte_level("gpt-4o", dict.fromkeys(MARKS, CONTROL), bos_token_id=None)
    header["tokenizer.chat_template"] = TEMPLATE
    model = cflow.load(write_gguf(tmp_path / "model.gguf", header))
    dictate(monkeypatch, model.tokenizer.encode(f"{THOUGHT}{ANSWER}{end}more<|stop|>").ids)
    with cflow.Engine(model, threads=1) as engine:
        sequence = engine.sequence()
        assert "".join(token.text for token in sequence.chat("x")) == THOUGHT + ANSWER
        assert sequence.messages[-1]["content"] == THOUGHT + ANSWER
        sequence.chat("x")
        user = "<|start|>user<|message|>x<|end|><|start|>assistant"
        expected = f"{user}<|message|>the end<|end|>{user}"
        assert sequence.ids == model.tokenizer.encode(expected).ids


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        (THOUGHT + ANSWER, "the girl|the end"),
        (ANSWER, "|the end"),
        ("no header", "|no header"),
        (THOUGHT + "<|channel|>final <|constrain|>json<|message|>{}", "the girl|{}"),
        (THOUGHT + "<|channel|>commentary<|message|>a<|end|>" + ANSWER, "the girl|a\nthe end"),
        ("<|channel|>analysis<|message|>cut sho", "cut sho|"),
        (THOUGHT + "<|channel|>fin", "the girl|"),
        (THOUGHT, "the girl|"),
    ],
)
def test_the_parts_of_a_reply(reply, parts):
    template = "{# <|channel|> #}{{ messages[0].thinking }}|{{ messages[0].content }}"
    assert render(template, [{"role": "assistant", "content": reply}], {}) == parts


@pytest.mark.parametrize(("role", "template"), [("user", "{# <|channel|> #}"), ("assistant", "")])
def test_other_messages_and_other_templates_keep_their_text(role, template):
    messages = [{"role": role, "content": ANSWER}]
    assert render(template + "{{ messages[0].content }}", messages, {}) == ANSWER
