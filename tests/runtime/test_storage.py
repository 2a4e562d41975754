"""storage="auto" and ram_bytes: what is chosen, what is refused, and that a budget holds."""

import json
import re
import sys
import weakref

import numpy as np
import pytest

import cflow
from cflow.formats.hf.config import spec_from_config
from cflow.host import limits, promises
from cflow.host.promises import promised_bytes
from cflow.runtime import footprint, storage
from cflow.runtime.engine import options_of
from cflow.weights.timing_models import cloned_model

MB = 1_000_000
IDS = list(range(1, 21))
SPEC = cflow.preset("standard", size="tiny", experts=32, expert_width=256)  # 8.7 MB of experts
SHORT = {"context": 32}


@pytest.fixture(scope="module")
def mixture_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "mixture.cflow"
    cflow.save(cflow.random_model(SPEC), path)
    return path


@pytest.fixture
def mixture(mixture_file):
    return cflow.load(mixture_file)


@pytest.fixture
def leave_room(monkeypatch):
    monkeypatch.setattr(promises, "_holders", weakref.WeakSet())  # other tests leave engines open

    def leave(size_bytes):
        available = int(size_bytes) + limits._SPARE_BYTES
        monkeypatch.setattr(limits, "available_bytes", lambda: available)

    return leave


def test_a_model_that_fits_runs_from_ram_without_a_word_or_another_plan(
    monkeypatch, caplog, mixture
):
    with cflow.Engine(mixture, storage="ram") as asked:
        monkeypatch.setattr(footprint, "make_plan", None)
        with cflow.Engine(mixture) as chosen:
            assert (chosen.options, chosen.storage_mode) == (asked.options, "RAM")
    assert not caplog.messages


def test_a_mixture_that_does_not_fit_runs_from_disk_and_says_so(leave_room, caplog, mixture_file):
    with cflow.Engine(cflow.load(mixture_file), **SHORT) as engine:
        expected = engine.logits(IDS)
    leave_room(8.5 * MB)
    with cflow.Engine(cflow.load(mixture_file), **SHORT) as engine:
        np.testing.assert_array_equal(engine.logits(IDS), expected)
        options = options_of(engine)
    assert options["storage"] == "disk"
    assert 0 < options["expert_cache_bytes"] < 8.5 * MB
    (line,) = caplog.messages
    assert re.fullmatch(r".* not fit in the free memory.* on the disk, with a cache of .*", line)
    with cflow.Engine(cflow.load(mixture_file), **options) as again:
        assert options_of(again) == options


def test_weights_that_are_in_ram_already_are_not_counted_again(leave_room, mixture):
    cflow.Engine(mixture, **SHORT).close()
    leave_room(2 * MB)
    with cflow.Engine(mixture, **SHORT) as engine:
        assert engine.options.storage == "ram"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"expert_cache_bytes": "1 MB"}, ("disk", MB, 0)),
        ({"lookahead": 2}, ("disk", "all", 2)),
        ({"disk_gb_per_second": 2}, ("disk", "all", 1)),
        ({"expert_cache_bytes": 0, "lookahead": 0}, ("ram", 0, 0)),
        ({"storage": "disk"}, ("disk", 0, 0)),
        ({"storage": "disk_blocking", "ram_bytes": "1 TB"}, ("disk_blocking", "all", 1)),
        ({"ram_bytes": 1e12}, ("ram", 0, 0)),
    ],
)
def test_what_is_given_wins_and_the_rest_is_chosen(mixture, given, expected):
    where, cache_bytes, lookahead = expected
    cache_bytes = mixture.layout().bank_bytes if cache_bytes == "all" else cache_bytes
    with cflow.Engine(mixture, **SHORT, **given) as engine:
        options = engine.options
    assert (options.storage, options.expert_cache_bytes) == (where, cache_bytes)
    assert options.lookahead == lookahead


def test_fit_and_predict_place_a_mixture_as_the_engine_does(monkeypatch, leave_room):
    model = cflow.random_model(cflow.preset("standard", size="8b"))
    small = cflow.machine(cores=4, ghz=3, ram_gb=4, memory="DDR4-3200").replace(ram_bytes=4.9e9)
    answer = cflow.fit(model, machine=small, context=64)
    leave_room(64e9)
    monkeypatch.setattr(limits, "process_bytes", lambda: 0)  # a fresh one, with its kernels cached
    monkeypatch.setattr(storage, "needs_compiling", lambda _: False)
    chosen = storage.choose_storage(model, {"ram_bytes": answer.usable_bytes, "context": 64})
    placed = answer.on_disk.engine_options
    assert 0 < chosen.expert_cache_bytes == placed["expert_cache_bytes"]
    assert chosen.lookahead == placed["lookahead"]
    predicted = cflow.predict(model, machine=small, position=63, ram_bytes=answer.usable_bytes)
    assert predicted.tokens_per_second == answer.on_disk.tokens_per_second


def test_the_readers_buffers_for_a_gguf_are_counted_by_fit_too(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "vocab_size": 96, "num_hidden_layers": 2}
    config = {"model_type": "mixtral", "num_attention_heads": 2, "num_key_value_heads": 2} | sizes
    config |= {"num_local_experts": 6, "num_experts_per_tok": 2}
    mixture = cflow.random_model(spec_from_config(config, "mixtral", to_run=True))
    cflow.save(mixture, tmp_path / "mixture.cflow")
    cflow.save(mixture, tmp_path / "mixture.gguf")
    model, options = cflow.load(tmp_path / "mixture.gguf"), SHORT | {"storage": "disk"}
    counted = storage.place_within(model, 1e9, **options).reader_bytes
    with cflow.Engine(model, **options) as engine:
        readers = len(engine.executor.reader.threads) - 1  # the dispatcher has no buffer
        assert 0 < readers * engine.executor._disk.staging_bytes <= counted
    asked = SHORT | {"machine": "xeon-e5-2650", "expert_cache_bytes": 0}
    sources = tmp_path / "mixture.gguf", model, tmp_path / "mixture.cflow"
    header, rows, tiles = (cflow.fit(one, **asked).on_disk.buffer_bytes for one in sources)
    assert header == rows == tiles + counted


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"context": 32768}, r"context=(\d+)"),
        ({"context": 32, "storage": "ram", "ram_bytes": "1 TB"}, r"storage='(auto)'"),
    ],
)
def test_a_refusal_names_an_option_that_does_fit(leave_room, given, advice):
    model = cflow.random_model(SPEC.replace(window=None))
    leave_room(6 * MB)
    with pytest.raises(cflow.CflowError, match="This model needs") as caught:
        cflow.Engine(model, progress=lambda *_: pytest.fail("It began to load."), **given)
    value = re.search(advice, str(caught.value))[1]
    mended = {advice.partition("=")[0]: int(value) if value.isdigit() else value}
    cflow.Engine(model, **given | mended).close()


def test_a_budget_that_is_too_small_is_told_one_that_is_enough(mixture):
    with pytest.raises(cflow.CflowError, match="left of ram_bytes") as caught:
        cflow.Engine(mixture, ram_bytes="100 MB")
    cflow.Engine(mixture, ram_bytes=re.search("ram_bytes='(.*?)'", str(caught.value))[1]).close()


@pytest.mark.parametrize("budget", [8, 0, -1, "8 GX", True, float("nan")])
def test_a_budget_must_be_a_size(shipped, budget):
    with pytest.raises(cflow.CflowError, match="ram_bytes must be"):
        cflow.Engine(shipped, ram_bytes=budget)


def test_two_engines_side_by_side_share_the_room(leave_room, caplog, shipped, mixture_file):
    def loaded(**knobs):
        model = cflow.load(mixture_file, **knobs)
        return cflow.Model(model.spec, model.weights, shipped.tokenizer)

    def kl():
        return cflow.divergence(loaded(top_k=1), loaded(), "stories", max_tokens=16).kl

    expected = kl()
    leave_room(16 * MB)  # for either of them whole, but not for both
    assert kl() == expected > 0
    assert "on the disk" in caplog.messages[0]


@pytest.mark.skipif(sys.platform == "win32", reason="Its peak memory cannot be read there")
def test_the_whole_process_stays_within_its_budget(run_python, tmp_path):
    spec = cflow.preset("standard", size="tiny", experts=128, expert_width=2048)
    cflow.save(cloned_model(spec, "q4_0", 1), tmp_path / "large.cflow")  # 255 MB
    program = """
        import json, cflow
        from cflow.host.limits import peak_resident_bytes
        with cflow.Engine(cflow.load("large.cflow"), ram_bytes="380 MB") as engine:
            list(engine.generate(range(256), max_tokens=8, stop_at_eos=False))
            sizes = engine.options.expert_cache_bytes, engine.disk_bytes, peak_resident_bytes()
        print(json.dumps(sizes))
    """
    cache_bytes, read_bytes, peak_bytes = json.loads(run_python(program))
    assert read_bytes > cache_bytes > 30 * MB  # so the cache was full
    assert peak_bytes <= 380 * MB


@pytest.mark.skipif(sys.platform == "win32", reason="Its peak memory cannot be read there")
@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "cflow.trace(model, list(range(40)), ram_bytes=budget)",
        "cflow.divergence(model.replace(top_k=1), model, 'stories', max_tokens=256, "
        "ram_bytes=budget)",
    ],
    ids=["trace", "divergence"],
)
def test_an_instrument_stays_within_the_budget_beside_a_full_cache(run_python, tmp_path, call):
    shape = {"experts": 256, "expert_width": 2048, "vocab_size": 131072}
    model = cloned_model(cflow.preset("standard", size="tiny", **shape), "q4_0", 1)
    with_text = cflow.Model(model.spec, model.weights, cflow.load("standard").tokenizer)
    cflow.save(with_text, tmp_path / "large.cflow")  # 520 MB
    program = f"""
        import cflow
        from cflow.host.limits import peak_resident_bytes
        model, budget = cflow.load("large.cflow"), 700e6
        {call}
        print(peak_resident_bytes())
    """
    assert int(run_python(program)) <= 700 * MB


def test_a_budgets_room_for_logits_is_kept_until_they_are_scored():
    spec = cflow.preset("standard", size="tiny", vocab_size=65536)
    model = cflow.Model(spec, cflow.random_model(spec).weights, cflow.load("standard").tokenizer)
    before, meanwhile = promised_bytes(), []

    def note(*_):
        meanwhile.append(promised_bytes() - before)

    options = {"max_tokens": 128, "ram_bytes": 1e12, "progress": note}
    cflow.divergence(model.replace(top_k=1), model, "stories", **options)
    step_bytes = 64 * 4 * spec.vocab_size  # each engine may hold four copies of a step's logits
    assert min(meanwhile) >= 7 * step_bytes and promised_bytes() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux frees such pages at once")
def test_a_closed_engine_gives_back_the_weights_that_it_kept_beside_the_disk(mixture):
    with cflow.Engine(mixture, storage="disk") as engine:
        expected = engine.logits(IDS)
        assert promises.resident_bytes(engine.executor.packed.data) > 0
    assert promises.resident_bytes(engine.executor.packed.data) == 0
    with cflow.Engine(mixture, storage="disk") as again:
        np.testing.assert_array_equal(again.logits(IDS), expected)
