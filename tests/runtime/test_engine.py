"""The Engine as its users meet it."""

import gc
import signal
import threading
import time

import numpy as np
import pytest

import cflow
from cflow.runtime.generation_options import GenerationOptions
from cflow.runtime.sampling import Sampler


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("cflow-")]


def test_greedy_text_follows_the_logits(shipped):
    with cflow.Engine(shipped) as engine:
        prompt = [0, *shipped.tokenizer.encode("Once upon a time").ids]
        tokens = list(engine.generate("Once upon a time", max_tokens=30))
        ids = [token.id for token in tokens]
        assert ids == engine.logits(prompt + ids)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert "".join(token.text for token in tokens) == shipped.tokenizer.decode(ids)


def test_generation_ends_at_the_end_token_or_a_full_context(shipped):
    with cflow.Engine(shipped, context=600) as engine:
        options = {"max_tokens": 9999, "temperature": 0.8, "seed": 0}
        story = [token.id for token in engine.generate([0], **options)]
        endless = [token.id for token in engine.generate([0], stop_at_eos=False, **options)]
        assert list(engine.generate([0], max_tokens=0)) == []
    assert len(endless) == 600
    assert story == endless[: endless.index(0)]


def test_characters_are_not_split_between_tokens(shipped):
    from cflow.text.stream import TextStream

    text = " naïve 猫 🐈 ok"
    stream = TextStream(shipped, shipped.tokenizer.encode("A").ids)
    pieces = [stream.text_of(token) for token in shipped.tokenizer.encode(text).ids]
    assert "".join(pieces) == text
    assert "" in pieces


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.0, 0.7), (3.0, 0.999)]
)
def test_sampling_follows_the_distribution(temperature, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 300).astype(np.float32)
    p = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    order = np.argsort(-p)
    p[order[np.searchsorted(np.cumsum(p[order]), top_p) + 1 :]] = 0
    sampler = Sampler(GenerationOptions(temperature=temperature, top_p=top_p, seed=1))
    counts = np.bincount([sampler(logits) for _ in range(8000)], minlength=300)
    assert not counts[p == 0].any()
    assert np.abs(counts / 8000 - p / p.sum()).max() < 0.02


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tile": (12, 256)}, "multiple of 8"),
        ({"tile": (128, 100)}, "multiple of 32"),
        ({"tile": (0, 32)}, "rows"),
        ({"tile": "square"}, "tile must be"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"schedule": "fast"}, "schedule"),
        ({"storage": "tape"}, "storage"),
        ({"storage": "ram", "stream": "all"}, "only to the disk"),
        ({"activations": "int4"}, "activations"),
        ({"context": 0}, "context"),
    ],
)
def test_impossible_options(shipped, options, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.Engine(shipped, **options)
    assert not our_threads()


def test_a_kv_cache_that_is_too_large_is_refused(shipped):
    model = cflow.random_model(shipped.spec.replace(window=None))  # a window's cache is small
    with pytest.raises(cflow.CflowError, match="iB of memory"):
        cflow.Engine(model, context=1 << 24, sequences=64)
    assert not our_threads()


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([2048], {}, "2048 is out of range"),
        ([-1], {}, "-1 is out of range"),
        ([1.5], {}, "whole token ids"),
        ([[1]], {}, "flat list"),
        (None, {}, "text or"),
        ([1] * 17, {}, "too long"),
        ("\ud800", {}, "Unicode"),
        ("Hi", {"chat": True}, "no chat template"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"top_p": 0}, "top_p"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
    ],
)
def test_bad_prompts_are_refused_at_the_call(shipped, prompt, options, cause):
    with cflow.Engine(shipped, context=16) as engine:
        with pytest.raises(cflow.CflowError, match=cause):
            engine.generate(prompt, **options)
        assert engine.logits(np.arange(16)).shape == (16, 2048)


def test_a_model_too_big_for_the_memory_allowed(monkeypatch):
    monkeypatch.setenv("MEM_LIMIT", str(4 << 30))
    with pytest.raises(cflow.CflowError, match=r"This model needs 1\d\.?\d* GiB of memory"):
        cflow.Engine(cflow.random_model(cflow.preset("standard", size="31b")))


def test_a_superseded_or_closed_engine_says_so(shipped):
    engine = cflow.Engine(shipped)
    first = engine.generate("One")
    next(first)
    second = engine.generate("Two")
    with pytest.raises(cflow.CflowError, match="later call"):
        next(first)
    engine.close()
    engine.close()
    for attempt in (lambda: next(second), lambda: engine.logits([1])):
        with pytest.raises(cflow.CflowError, match="closed"):
            attempt()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize(
    "options", [{"threads": 3}, {"storage": "disk", "disk_gb_per_second": 0.002}]
)
def test_ctrl_c_leaves_the_engine_usable(shipped, options):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with cflow.Engine(shipped, **options) as engine:
            expected = engine.logits([5, 6])
            for delay in (0.003, 0.011, 0.05):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while True:
                        engine.logits(range(2000))
                np.testing.assert_array_equal(engine.logits([5, 6]), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_idle_workers_sleep_and_a_dropped_engine_ends_them(shipped):
    engine = cflow.Engine(shipped, threads=4)
    engine.logits(range(100))
    workers = engine.executor.workers
    deadline = time.monotonic() + 60
    while len(workers.parked) < 3 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers.parked) == 3
    assert len(our_threads()) == 3
    del engine
    gc.collect()
    assert not our_threads()


def test_it_runs_uncached_where_no_folder_is_writable(run_python, tmp_path):
    (tmp_path / "file").touch()
    program = """
        import numpy as np
        from cflow.quants.formats import quantise
        print(quantise(np.full((1, 32), 8, np.float32), "q4_0").scales[0, 0])
    """
    assert run_python(program, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache")).strip() == "-1.0"


def test_the_public_names_are_all_there_and_importing_is_light(run_python):
    program = """
        import sys, cflow
        assert "numba" not in sys.modules
        assert {"CflowError", "Engine", "load"} <= set(cflow.__all__) == set(dir(cflow))
        assert all(callable(getattr(cflow, name)) for name in cflow.__all__)
        print({"torch", "transformers", "pandas", "ipywidgets"} & sys.modules.keys())
    """
    assert run_python(program).strip() == "set()"
