"""Memory that an engine was admitted with, and has not touched yet, is not given away again."""

import sys
import weakref

import numpy as np
import pytest

import cflow
from cflow.host import limits, promises
from cflow.plan.plan import Arena

MB = 1_000_000
IDS = list(range(1, 40))
# 64 KiB of KV cache for each position, so 268 MB for this context
CONTEXT, WIDE = 4096, {"size": "tiny", "layers": 2, "width": 64, "heads": 64, "head_dim": 128}


@pytest.fixture
def leave_room(monkeypatch):
    """The system then says that so much is free, as it does while nothing has been touched."""
    monkeypatch.setattr(promises, "_holders", weakref.WeakSet())  # other tests leave engines open

    def leave(size_bytes):
        monkeypatch.setattr(limits, "available_bytes", lambda: size_bytes + limits._SPARE_BYTES)

    return leave


def wide_model(**settings):
    spec = cflow.preset("standard", **WIDE, **settings).replace(window=None)
    return cflow.random_model(spec, quant="q8_0")


def test_a_prompts_buffers_leave_room_for_the_kv_cache(leave_room):
    model = wide_model(experts=32, expert_width=2048)
    with cflow.Engine(model, context=64) as engine:
        expected = engine.logits(IDS)
    leave_room(290 * MB)
    with cflow.Engine(model, storage="disk", context=CONTEXT) as engine:
        np.testing.assert_array_equal(engine.logits(IDS), expected)
        sizes = engine.executor._prompt_program.plan.sizes
    assert sizes[Arena.KV_CACHE] > 268 * MB
    assert sum(sizes.values()) <= 290 * MB


def test_a_second_engine_does_not_get_the_first_ones_kv_cache(leave_room):
    model = wide_model()
    leave_room(400 * MB)
    first = cflow.Engine(model, context=CONTEXT)
    with pytest.raises(cflow.CflowError, match="open engines have yet to fill"):
        cflow.Engine(model, context=CONTEXT)
    first.close()
    cflow.Engine(model, context=CONTEXT).close()


def test_a_second_engine_does_not_get_the_first_ones_expert_cache(leave_room):
    model = wide_model(experts=32, expert_width=2048)
    options = {"storage": "disk", "context": 8, "expert_cache_bytes": 25 * MB}
    leave_room(50 * MB)
    with cflow.Engine(model, **options), pytest.raises(cflow.CflowError, match="yet to fill"):
        cflow.Engine(model, **options)


def test_a_draft_model_and_its_engine_keep_their_kv_caches_apart(leave_room):
    model = wide_model()
    with cflow.Engine(model, context=CONTEXT) as engine:
        leave_room(400 * MB)
        with pytest.raises(cflow.CflowError, match="yet to fill"):
            engine.generate(IDS, draft=model)
        leave_room(600 * MB)
        engine.generate(IDS, draft=model)
        engine.generate(IDS, draft=model.replace())  # it takes the place of the first
        with pytest.raises(cflow.CflowError, match="yet to fill"):
            cflow.Engine(model, context=CONTEXT)


@pytest.mark.skipif(sys.platform == "win32", reason="It cannot say which pages are in RAM.")
def test_a_kv_cache_that_has_been_filled_is_not_counted_twice(leave_room):
    model = wide_model()
    with cflow.Engine(model, context=CONTEXT // 4) as engine:
        engine.executor.kv_cache.fill(0)
        leave_room(100 * MB)  # for one more cache of 67 MB, and not for two
        cflow.Engine(model, context=CONTEXT // 4).close()


def test_with_no_room_left_a_few_tokens_are_computed_one_by_one(leave_room, shipped):
    with cflow.Engine(shipped) as engine:
        expected = engine.logits(IDS[:3])[-1]
    with cflow.Engine(shipped) as engine:
        leave_room(0)
        np.testing.assert_array_equal(engine.sequence().append(IDS[:3]), expected)


@pytest.mark.parametrize("is_saved", [False, True])
def test_another_models_weights_do_not_get_an_engines_kv_cache(leave_room, tmp_path, is_saved):
    other = wide_model()
    if is_saved:
        cflow.save(other, tmp_path / "other.cflow")
        other = cflow.load(tmp_path / "other.cflow")
    with cflow.Engine(wide_model(), context=CONTEXT):
        leave_room(250 * MB)
        with pytest.raises(cflow.CflowError, match=r"^This model .* yet to fill"):
            cflow.Engine(other, context=8)
    cflow.Engine(other, context=8).close()
