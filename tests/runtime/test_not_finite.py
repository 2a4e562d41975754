"""A number that leaves its type's range gives an error that names the cause, and never a result."""

import numpy as np
import pytest

import cflow
from cflow.model.isolated import only_blocks
from cflow.model.net import Net
from cflow.weights.model import Model
from cflow.weights.packing import Weights
from cflow.weights.sources import Arrays, Quantised

IDS = list(range(1, 13))
SPEC = only_blocks(Net.attention, width=64, layers=1, vocab_size=50, head_dim=32).replace(
    heads=2, kv_heads=2, qkv_bias=True
)
CALLS = {
    "logits": lambda engine: engine.logits(IDS),
    "append one": lambda engine: engine.sequence().append(IDS[:1]),
    "append many": lambda engine: engine.sequence().append(IDS),
    "batch": lambda engine: engine.batch_logits([IDS, IDS]),
    "generate": lambda engine: list(engine.generate(IDS)),
}


def edited(edit, quant="q8_0"):
    source = cflow.random_model(SPEC, quant="f32").weights.source
    values = {name: source.floats(tensor) for name, tensor in SPEC.graph.tensors.items()}
    edit(values)
    return Model(SPEC, Weights(Quantised(Arrays(values), quant)))


def constant(role, value):
    """One dimension of every key or value is this. RoPE hardly turns it."""

    def edit(values):
        values[f"attention.0.{role}"][15] = 0
        values[f"attention.0.{role}_bias"][15] = value

    return edit


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("role", "value"), [("value", 65_520), ("key", -70_000)])
def test_an_overflow_of_the_16_bit_cache_is_named(call, role, value):
    engine = cflow.Engine(edited(constant(role, value)), sequences=2)
    with engine, pytest.raises(cflow.CflowError, match=r"16-bit KV cache.*kv_cache='int8'"):
        call(engine)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_logit_that_is_not_finite_is_noticed(call, value, monkeypatch):
    with cflow.Engine(edited(lambda _: None), sequences=2) as engine:
        step = engine.executor.workers.step

        def spoiling(program):
            done = step(program)
            program.logits[0][:, 17] = value
            return done

        monkeypatch.setattr(engine.executor.workers, "step", spoiling)
        with pytest.raises(cflow.CflowError, match="NaN or infinite"):
            call(engine)


@pytest.mark.parametrize(("value", "kv_cache"), [(65_519, "float"), (1e6, "int8"), (1e15, "int8")])
def test_what_the_cache_can_hold_gives_the_logits_of_float32(value, kv_cache):
    with cflow.Engine(edited(constant("value", value), "f32")) as engine:
        expected = engine.logits(IDS)
    with cflow.Engine(edited(constant("value", value)), kv_cache=kv_cache) as engine:
        np.testing.assert_allclose(engine.logits(IDS), expected, atol=0.2 * expected.std())


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("kv_cache", ["float", "int8"])
@pytest.mark.parametrize("role", ["key_bias", "value_bias"])
def test_a_nan_is_not_blamed_on_the_cache_nor_lost_in_it(call, kv_cache, role):
    model = edited(lambda values: values[f"attention.0.{role}"].put(3, np.nan))
    engine = cflow.Engine(model, sequences=2, kv_cache=kv_cache)
    with engine, pytest.raises(cflow.CflowError, match="weights are damaged"):
        call(engine)


def only_token_9_overflows(values):
    values["embedding"][:, 0] = 0
    values["embedding"][9, 0] = 1
    values["attention.0.value"][0] = 0
    values["attention.0.value"][0, 0] = 1e5


def test_after_an_overflow_the_sequence_goes_on_as_before():
    with cflow.Engine(edited(only_token_9_overflows)) as engine:
        expected, sequence = engine.logits([1, 2, 3])[-1], engine.sequence()
        sequence.append([1, 2])
        with pytest.raises(cflow.CflowError, match="KV cache"):
            sequence.append([4, 9, 9])
        np.testing.assert_array_equal(sequence.append([3]), expected)


def test_a_wrong_guess_that_overflows_is_only_a_wrong_guess(monkeypatch):
    monkeypatch.setattr(
        "cflow.runtime.draft.prompt_lookup.Lookup.guess", lambda _, most: [9][:most]
    )
    with cflow.Engine(edited(only_token_9_overflows)) as engine:
        expected = list(engine.generate([1, 2], max_tokens=6))
        assert list(engine.generate([1, 2], max_tokens=6, draft="lookup")) == expected
