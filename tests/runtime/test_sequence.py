"""A sequence gives the bits of one pass over its ids, whatever happened to it on the way."""

import dataclasses
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer, normalizers
from tokenizers.models import BPE

import cflow
from cflow.model.presets import PRESETS
from cflow.text.prompts import chat_text, piece_ids

IDS = np.random.default_rng(0).integers(2048, size=80).tolist()  # more than one step of a prompt
BOTH_KINDS = ["arch2_4_combined", "ssm_ternary_moe"]
TEMPLATE = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}:{{ m.content }}{% endfor %}"
    "<|endoftext|>assistant:"
)
WILD = {"temperature": 5.0, "seed": 1, "max_tokens": 60}  # spells words in unusual tokens


def talker(name="arch2_4_combined", template=TEMPLATE):
    model = cflow.load(name)
    model.card = dataclasses.replace(model.card, chat_template=template)
    return model


def ids_of(tokens):
    return [token.id for token in tokens]


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def count_tokens(monkeypatch):
    """Counts at the executor, so as not to take the sequence's word for it."""

    def watch(engine):
        counts, step = [], engine.executor.workers.step

        def counting(program):
            counts.append(sum(port.tokens for port in program.steps))
            return step(program)

        monkeypatch.setattr(engine.executor.workers, "step", counting)
        return counts

    return watch


@pytest.mark.parametrize("name", PRESETS)
def test_appending_and_truncating_give_the_bits_of_one_pass(name):
    with cflow.Engine(cflow.load(name), context=80) as engine:
        expected = engine.logits(IDS)
        sequence = engine.sequence()
        assert_array_equal([sequence.append([token]) for token in IDS], expected)
        for kept in (79, 66, 3, 0):
            sequence.truncate(kept)
            sequence.append([7] * (80 - kept))
            sequence.truncate(kept)
            assert sequence.ids == IDS[:kept]
            assert_array_equal(sequence.append(IDS[kept:], all_logits=True), expected[kept:])
        sequence.truncate(40)
        assert ids_of(sequence.generate(max_tokens=1, stop_at_eos=False)) == [expected[39].argmax()]


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_generating_in_parts_computes_each_token_once(name, count_tokens):
    with cflow.Engine(cflow.load(name)) as engine:
        expected = list(engine.generate("Once upon a time", max_tokens=12))
        counts, sequence = count_tokens(engine), engine.sequence()
        sequence.append("Once upon")
        sequence.append(" a time")[:] = 0  # the caller's own copy
        prompt, abandoned = sequence.ids, sequence.generate()
        tokens = [next(abandoned), next(abandoned), *sequence.generate(max_tokens=10)]
        assert tokens == expected
        assert sequence.ids == prompt + ids_of(tokens)
        assert sum(counts) == sequence.computed_tokens == len(sequence.ids) - 1
        with pytest.raises(cflow.CflowError, match="later call has changed"):
            next(abandoned)


@pytest.mark.parametrize("name", BOTH_KINDS)
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_a_sequence_that_loses_its_slot_computes_its_tokens_again(name, slots):
    with cflow.Engine(cflow.load(name), sequences=slots) as engine:
        forwards, backwards = engine.logits(IDS[:8]), engine.logits(IDS[::-1][:8])
        a, b = engine.sequence(), engine.sequence()
        for at in range(8):
            assert_array_equal(a.append([IDS[at]]), forwards[at])
            assert_array_equal(b.append([IDS[-1 - at]]), backwards[at])
            engine.logits([1, 2, 3])
        assert a.computed_tokens == (8 if slots == 3 else sum(range(9)))


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_batches_and_instruments_do_not_spoil_a_sequence(name):
    with cflow.Engine(cflow.load(name), sequences=3) as engine:
        expected, sequence = engine.logits(IDS[:12]), engine.sequence()
        alone = [ids_of(engine.generate([n], max_tokens=5)) for n in (5, 6)]
        sequence.append(IDS[:10])
        batch = list(engine.generate_batch([[5], [6]], max_tokens=5))  # in the other two slots
        assert [ids_of(t for t in batch if t.sequence == n) for n in (0, 1)] == alone
        assert_array_equal(sequence.append([IDS[10]]), expected[10])
        assert sequence.computed_tokens == 11
        cflow.timeline(engine)
        assert_array_equal(sequence.append([IDS[11]]), expected[11])


@pytest.mark.parametrize("name", BOTH_KINDS)
@pytest.mark.parametrize("count", [1, 5])
def test_an_interrupted_append_adds_nothing(name, count, monkeypatch):
    with cflow.Engine(cflow.load(name)) as engine:
        expected, sequence = engine.logits(IDS[:11]), engine.sequence()
        sequence.append(IDS[:10])
        step = engine.executor.workers.step

        def interrupted(program):
            step(program)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.executor.workers, "step", interrupted)
            sequence.append([9] * count)
        assert sequence.ids == IDS[:10]
        assert_array_equal(sequence.append([IDS[10]]), expected[10])


def test_a_sequence_keeps_its_engine_open_until_that_is_closed(shipped):
    sequence = cflow.Engine(shipped).sequence()
    gc.collect()
    assert sequence.append([1]).shape == (2048,)
    with cflow.Engine(shipped) as engine:
        sequence = engine.sequence()
        sequence.append([1])
    for attempt in (engine.sequence, sequence.generate, lambda: sequence.append([1])):
        with pytest.raises(cflow.CflowError, match="closed"):
            attempt()


def test_what_is_refused_leaves_the_sequence_as_it_was():
    with cflow.Engine(talker(), context=16) as engine:
        sequence = engine.sequence()
        with pytest.raises(cflow.CflowError, match="empty"):
            sequence.generate()
        sequence.append(IDS[:10])
        for attempt, cause in [
            (lambda: sequence.append(IDS[:7]), "context is full"),
            (lambda: sequence.append([2048]), "out of range"),
            (lambda: sequence.append(""), "empty"),
            (lambda: sequence.append([said("user", "Hi")]), "chat"),
            (lambda: sequence.truncate(11), "from 0 to 10"),
            (lambda: sequence.truncate(-1), "from 0 to 10"),
            (lambda: sequence.generate(top_p=0), "top_p"),
            (lambda: sequence.chat("Hi"), "not a chat"),
        ]:
            with pytest.raises(cflow.CflowError, match=cause):
                attempt()
            assert sequence.ids == IDS[:10]
        assert len(list(sequence.generate(stop_at_eos=False))) == 7
        with pytest.raises(cflow.CflowError, match="context is full"):
            sequence.generate()


@pytest.mark.parametrize("name", BOTH_KINDS)
@pytest.mark.parametrize("abandon", [False, True])
def test_a_later_turn_of_a_chat_computes_only_its_new_tokens(name, abandon, count_tokens):
    model = talker(name)
    with cflow.Engine(model) as engine:
        counts, sequence, messages = count_tokens(engine), engine.sequence(), []
        for question in ("Who is Lily?", "And why?", "And then?"):
            before, reply = sequence.ids, sequence.chat(question, **WILD)
            assert sequence.ids[: len(before)] == before
            tokens = [next(reply) for _ in range(50)] if abandon else list(reply)
            text = "".join(token.text for token in tokens)
            messages += [said("user", question), said("assistant", text)]
            assert sequence.messages == messages
            assert sum(counts) == len(sequence.ids) - 1
        rendered = chat_text(model, messages[:-1]) + text
        assert model.tokenizer.decode(sequence.ids, skip_special_tokens=False) == rendered
        assert piece_ids(model, rendered, 2048) != sequence.ids  # or this test would be too easy
        assert_array_equal(sequence.append([5]), engine.logits(sequence.ids)[-1])


def test_a_template_that_rewrites_the_reply_is_followed():
    model = talker(template=TEMPLATE.replace("m.content", "m.content | upper"))
    with cflow.Engine(model) as engine:
        sequence = engine.sequence()
        list(sequence.chat("Who is Lily?", max_tokens=8))
        messages = [*sequence.messages, said("user", "And why?")]
        reply = ids_of(sequence.chat("And why?", max_tokens=8))
        assert sequence.ids == piece_ids(model, chat_text(model, messages), 2048) + reply
        assert reply == ids_of(engine.generate(messages, chat=True, max_tokens=8))


def test_truncating_a_chat_takes_a_turn_back():
    with cflow.Engine(talker()) as engine:
        sequence = engine.sequence()
        list(sequence.chat([said("system", "Be kind."), said("user", "Hi")], max_tokens=5))
        length, messages = len(sequence.ids), sequence.messages
        assert [message["role"] for message in messages] == ["system", "user", "assistant"]
        first = list(sequence.chat("And why?", max_tokens=5))
        sequence.truncate(length + 2)
        with pytest.raises(cflow.CflowError, match="middle of a message"):
            sequence.chat("And why?")
        sequence.truncate(length)
        assert sequence.messages == messages
        assert list(sequence.chat("And why?", max_tokens=5)) == first
        sequence.truncate(0)
        assert list(sequence.chat("Hi")) == list(engine.generate("Hi", chat=True))


@pytest.mark.parametrize(
    ("prompt", "chat", "cause"),
    [
        ([said("user", "Hi")], False, "need chat=True"),
        ([1, 2], True, "not ids"),
        ([], True, "list of messages"),
        ([{"role": "user"}], True, "list of messages"),
        ([said("user", 3)], True, "list of messages"),
        ("", True, "empty"),
    ],
)
def test_bad_messages_are_refused(prompt, chat, cause):
    with cflow.Engine(talker()) as engine, pytest.raises(cflow.CflowError, match=cause):
        engine.generate(prompt, chat=chat)


@pytest.mark.slow
def test_a_real_chat_model_keeps_its_cache_between_turns(hub_model):
    with cflow.Engine(hub_model().replace(quant="q8_0"), context=256) as engine:
        sequence = engine.sequence()
        list(sequence.chat("My name is Ada. Say hello.", max_tokens=20))
        messages = [*sequence.messages, said("user", "What is my name?")]
        reply = list(sequence.chat("What is my name?", max_tokens=20))
        assert sequence.computed_tokens <= len(sequence.ids)
        assert reply == list(engine.generate(messages, chat=True, max_tokens=20))


def test_appended_text_gets_no_space_of_its_own(shipped):
    """SentencePiece tokenizers, such as Llama 2's, put a space before whatever starts a text."""
    tokenizer = Tokenizer(BPE({letter: n for n, letter in enumerate("▁\nab,")}, []))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    with cflow.Engine(cflow.Model(shipped.spec, shipped.weights, tokenizer)) as engine:
        sequence = engine.sequence()
        for piece in ("a", ",", " b", "\na"):
            sequence.append(piece)
    assert sequence.ids == tokenizer.encode("a, b\na").ids
