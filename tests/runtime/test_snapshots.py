"""A state that cannot go back far is restored from a snapshot, and gives the same bits."""

import dataclasses
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cflow
from cflow.runtime.executor import Executor
from cflow.runtime.snapshots import StateCopier

STATES = {
    "scan": {"layer_kinds": ("scan", "attention")},
    "convolution": {"layer_kinds": ("short_conv", "attention")},
    "window": {"window": 20, "global_layers": (1,)},
}
# Like Qwen3.5's, this ends a prompt with <think>, and leaves that and the reasoning out later.
REWRITING = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}:{{ m.content[-8:] if m.role == 'assistant' "
    "else m.content }}{% endfor %}<|endoftext|>assistant:<think>"
)
QUESTION = "Once upon a time there was a little girl who liked to play outside in the sun."


@pytest.fixture(scope="module", params=STATES)
def model(request, shipped):
    sizes = {"width": 64, "layers": 2, "heads": 2, "dense_width": 64, "vocab_size": 2048}
    random = cflow.random_model(cflow.ModelSpec(**sizes, **STATES[request.param]), quant="f32")
    made = cflow.Model(random.spec, random.weights, shipped.tokenizer)
    made.card = dataclasses.replace(made.card, chat_template=REWRITING)
    return made


def chat(sequence, **options):
    reply = sequence.chat(QUESTION, max_tokens=400, stop_at_eos=False, temperature=1, **options)
    return [token.id for token in reply]


def test_a_turn_costs_the_same_however_long_the_chat_is(model):
    with cflow.Engine(model, context=900, sequences=2) as engine:
        other, sequence, costs = engine.sequence(), engine.sequence(), []
        other.append([1, 2])  # so the chat gets the second slot
        for turn in range(8):
            before = sequence.computed_tokens
            reply = chat(sequence, seed=turn)
            costs.append(sequence.computed_tokens - before - len(reply))
        history = len(sequence.ids) - len(reply)
        assert max(costs) < 2 * history / 8
        logits = sequence.append([5])
        assert_array_equal(logits, engine.logits(sequence.ids)[-1])


@pytest.mark.parametrize("lengthen", ["generate", "append"])
def test_a_reply_that_was_lengthened_does_not_cost_the_whole_history(model, lengthen):
    with cflow.Engine(model, context=1200) as engine:
        sequence = engine.sequence()
        for turn in range(6):
            chat(sequence, seed=turn)
        if lengthen == "generate":
            list(sequence.generate(max_tokens=300, stop_at_eos=False, temperature=1, seed=0))
        else:
            sequence.append(list(range(300, 600)))
        before = sequence.computed_tokens
        list(sequence.chat(QUESTION, max_tokens=1))
        assert sequence.computed_tokens - before < len(sequence.ids) / 3
        assert_array_equal(sequence.append([5]), engine.logits(sequence.ids)[-1])


def test_a_sequence_that_loses_its_slot_frees_its_snapshot(model, monkeypatch):
    buffers, new_buffer = [], StateCopier.new_buffer

    def watched(copier):
        buffer = new_buffer(copier)
        buffers.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(StateCopier, "new_buffer", watched)
    with cflow.Engine(model, context=900) as engine:
        sequences = [engine.sequence() for _ in range(3)]
        for sequence in sequences:
            sequence.append([1] * 100)
            sequence.append([2] * 500)
        assert [buffer() is not None for buffer in buffers] == [False, False, True]
        cflow.timeline(engine)  # which displaces every sequence
        assert buffers[-1]() is None


def test_without_room_for_a_snapshot_a_chat_is_only_slower(model, monkeypatch):
    with cflow.Engine(model, context=900) as engine:
        roomy = engine.sequence()
        expected = [chat(roomy, seed=turn) for turn in range(3)]
        monkeypatch.setattr(Executor, "room_bytes", lambda self: 0)
        tight = engine.sequence()
        assert [chat(tight, seed=turn) for turn in range(3)] == expected
        assert tight.computed_tokens > roomy.computed_tokens


@pytest.mark.parametrize("layout", ["blocks", "strided"])
def test_any_mixture_of_calls_gives_the_bits_of_one_pass(model, layout):
    rng = np.random.default_rng(0)
    with (
        cflow.Engine(model, context=900, sequences=2, kv_layout=layout) as engine,
        cflow.Engine(model, context=900, kv_layout=layout) as judge,
    ):
        sequences, lengths = [engine.sequence(), engine.sequence()], [[0], [0]]
        for _ in range(60):
            which = rng.integers(2)
            sequence, earlier = sequences[which], lengths[which]
            count = int(rng.choice([1, 3, 20, 70, 290]))
            if rng.random() < 0.4 or len(sequence.ids) + count > 800:
                back = rng.choice(earlier[-3:]) - rng.choice([0, 0, 1, 5])
                sequence.truncate(int(np.clip(back, 0, min(len(sequence.ids), 500))))
            earlier.append(len(sequence.ids))
            if sequence.ids and rng.random() < 0.3:
                list(sequence.generate(max_tokens=count, temperature=1, seed=0))
                count = 1
            logits = sequence.append(rng.integers(2048, size=count).tolist())
            assert_array_equal(logits, judge.sequence().append(sequence.ids))
