"""The instruments with an expert cache and lookahead, held to what an engine really counts."""

import json
from itertools import pairwise

import numpy as np
import pytest

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.analysis.routings import random_routing, typical_routing
from cflow.studies.pretrained.recorded_routing import as_record, from_record
from cflow_lab.cli import main

LAPTOP = cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")
SPEC = cflow.preset("standard", size="large").replace(dense_width=1024, vocab_size=2048, top_k=4)
BANK_BYTES = cflow.random_model(SPEC).layout().bank_bytes
KNOBS = [
    {},
    {"expert_delay": 1},
    {"expert_delay": 1, "on_time_experts": 1},
    {"expert_delay": [0, 2, 0, 1, 0, 0], "top_k": [1, 2, 3, 2, 1, 2]},
    {"skip_layers": [1, 4]},
]


def from_disk(spec=SPEC, share=0.0, **options):
    options = {"storage": "disk", "expert_cache_bytes": share * BANK_BYTES} | options
    return cflow.predict(spec, machine=LAPTOP, **options)


@pytest.fixture(scope="module")
def plain(shipped):
    return shipped.replace(expert_delay=0)


@pytest.fixture(scope="module")
def ids(shipped, story):
    return shipped.tokenizer.encode(story).ids[:96]


def decoded(model, ids, **options):
    """The routing, and the engine's counts and bytes for the second half of the tokens."""
    with cflow.Engine(model, storage="disk", threads=1, context=len(ids), **options) as engine:
        sequence, routing = engine.sequence(), []
        for place, token in enumerate(ids):
            if place == len(ids) // 2:
                hits, size_bytes = engine.expert_counts.hits, engine.disk_bytes
            sequence.append([token])
            routing.append(engine.executor.chosen_experts())
        return routing, engine.expert_counts.hits - hits, engine.disk_bytes - size_bytes


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize("knobs", [{}, {"skip_layers": [2]}, {"top_k": 3}])
def test_a_replay_and_a_prediction_give_the_engines_own_counts(plain, ids, share, knobs):
    model, cache_bytes = plain.replace(**knobs), int(share * plain.layout().bank_bytes)
    routing, hits, size_bytes = decoded(model, ids, expert_cache_bytes=cache_bytes)
    replayed = ExpertHits.of(model, routing)
    needed = sum(len(experts) for token in routing[48:] for experts in token.values())
    assert replayed.hit_rate(cache_bytes) == hits / needed
    predicted = from_disk(model, expert_cache_bytes=cache_bytes, hit_rate=replayed)
    assert 48 * predicted.disk_bytes == pytest.approx(size_bytes)


@pytest.mark.parametrize("knobs", KNOBS[1:4])
def test_with_late_experts_the_predicted_bytes_are_near_the_counted_ones(plain, ids, knobs):
    """The engine holds a late expert's frame for longer than a replay does."""
    model, half = plain.replace(**knobs), plain.layout().bank_bytes // 2
    routing, _, size_bytes = decoded(model, ids, expert_cache_bytes=half)
    predicted = from_disk(model, expert_cache_bytes=half, hit_rate=ExpertHits.of(model, routing))
    assert 48 * predicted.disk_bytes == pytest.approx(size_bytes, rel=0.1)


@pytest.mark.parametrize("sequences", [3, 16])
def test_a_batch_reads_each_expert_once(sequences):
    model = cflow.random_model(cflow.preset("standard", size="tiny"))
    with cflow.Engine(model, storage="disk", sequences=sequences, context=16) as engine:
        engine.batch_logits(np.random.default_rng(0).integers(2048, size=(sequences, 16)))
        counted = engine.disk_bytes / (16 * sequences)
    predicted = from_disk(model, sequences=sequences).disk_bytes
    assert predicted == pytest.approx(counted, rel=0.2)


def test_under_uniform_routing_a_cache_hits_nearly_its_share():
    generator = np.random.default_rng(0)
    spec = SPEC.replace(experts=32)
    routing = [random_routing(spec.graph, generator) for _ in range(200)]
    for point in ExpertHits.of(cflow.random_model(spec), routing).curve([0, 0.25, 0.5, 0.75, 1]):
        assert point.share - 0.05 < point.hit_rate < point.share + 0.01


def test_expert_hits_notes_the_routing_of_a_text(plain, story):
    hits = cflow.expert_hits(plain, [story], max_tokens=40)
    assert (len(hits.routings), hits.counted_tokens) == (40, 20)
    assert hits.expert_bytes == plain.layout().bank_bytes
    assert 0 == hits.hit_rate(0) < hits.hit_rate(hits.expert_bytes / 2) < hits.hit_rate(1e12)
    assert from_record(json.loads(json.dumps(as_record(hits)))) == hits
    assert "simulated on the measured routing of 20 tokens" in str(hits)
    with pytest.raises(cflow.CflowError, match="other layers, experts or top_k"):
        from_disk(plain.replace(top_k=1), 0.5, hit_rate=hits)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("knobs", KNOBS)
def test_more_cache_is_never_slower_and_a_full_one_is_near_ram(knobs, lookahead):
    spec = SPEC.replace(**knobs)
    results = [from_disk(spec, eighths / 8, lookahead=lookahead) for eighths in range(9)]
    for less, more in pairwise(results):
        assert more.seconds <= less.seconds * (1 + 1e-9)
    assert results[-1].disk_bytes == 0
    in_ram = cflow.predict(spec, machine=LAPTOP)
    lookups = 2 * spec.layers * LAPTOP.speeds.disk_latency_seconds
    assert in_ram.seconds <= results[-1].seconds < 1.1 * in_ram.seconds + lookups


def test_guesses_fill_only_the_disks_idle_time():
    without = from_disk(share=0.5, threads=1)
    right, wrong = (from_disk(share=0.5, threads=1, lookahead=1, guess_rate=g) for g in (1, 0))
    assert right.disk_bytes == pytest.approx(without.disk_bytes)
    assert right.disk_bytes / (1e9 * LAPTOP.speeds.disk_gb_per_second) < right.seconds
    assert right.seconds < without.seconds < wrong.seconds
    assert without.disk_bytes < wrong.disk_bytes < 2 * without.disk_bytes


def test_a_prediction_says_what_it_assumes():
    assumed, given = from_disk(share=0.5, lookahead=1), from_disk(share=0.5, hit_rate=0.75)
    assert "hit 50% of the time, as it would if routers chose at random" in str(assumed)
    assert "are taken to be right, which is an assumption" in str(assumed)
    assert "hit 75% of the time, as was given" in str(given)
    assert given.disk_bytes == from_disk().disk_bytes / 4
    assert not from_disk().assumptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0.5, "hit_rate": 72}, "hit_rate"),
        ({"share": 0.5, "hit_rate": [0.5]}, "expert_hits"),
        ({"hit_rate": 0.5}, "Add expert_cache_bytes"),
        ({"lookahead": 1, "guess_rate": -1}, "guess_rate"),
        ({"share": 0.5, "sockets": 2}, "read no disk"),
        ({"spec": cflow.preset("arch1", size="tiny"), "share": 0.5}, "has no experts"),
    ],
)
def test_what_cannot_be_predicted_is_refused(options, message):
    with pytest.raises(cflow.CflowError, match=message):
        from_disk(**options)


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("missing_share", [0.1, 0.4, 0.7])
def test_fit_spends_the_ram_that_is_left_on_a_cache(missing_share, lookahead):
    asked = {"context": 8, "lookahead": lookahead}
    whole = cflow.fit(SPEC, machine=LAPTOP, context=8)
    small = LAPTOP.replace(ram_bytes=int((whole.total_bytes - missing_share * BANK_BYTES) / 0.9))
    answer = cflow.fit(SPEC, machine=small, **asked)
    placed = answer.on_disk
    assert placed.fits
    assert placed.hit_rate == pytest.approx(placed.expert_cache_bytes / BANK_BYTES)
    larger = placed.expert_cache_bytes + BANK_BYTES // 48
    more = cflow.fit(SPEC, machine=small, expert_cache_bytes=larger, **asked)
    assert not more.on_disk.fits or "up to 256 tokens" not in str(more)
    expected = cflow.predict(SPEC, machine=small, position=7, **placed.engine_options)
    assert placed.tokens_per_second == expected.tokens_per_second < whole.tokens_per_second
    assert f"expert_cache_bytes={placed.expert_cache_bytes}" in str(answer)


def test_a_prompt_from_disk_reads_each_expert_once_a_step():
    slow = LAPTOP.replace(disk_gb_per_second=1e-4)

    def passes(prompt_tokens, share):
        asked = {"context": prompt_tokens, "expert_cache_bytes": share * BANK_BYTES}
        return cflow.fit(SPEC, machine=slow, **asked).on_disk.first_token_seconds * 1e5 / BANK_BYTES

    counted = [passes(1, 0), passes(256, 0), passes(1024, 0), passes(1024, 0.5), passes(1024, 1)]
    assert counted == pytest.approx([0.5, 1, 4, 2.5, 1], rel=0.02)


def test_fit_counts_no_layer_that_is_left_out(shipped):
    skipping = {"skip_layers": [1, 4]}
    shared, alone = shipped.replace(**skipping), shipped.spec.replace(**skipping)
    sizes = [
        cflow.fit(source, machine=LAPTOP, quant="q4_0", expert_cache_bytes=1e9).on_disk
        for source in (shared, alone)
    ]
    assert sizes[0].weight_bytes == sizes[1].weight_bytes
    assert sizes[0].disk_bytes == sizes[0].expert_cache_bytes == shipped.layout().bank_bytes * 4 / 6


def test_the_command_takes_a_cache(tmp_path, capsys):
    LAPTOP.save(path := tmp_path / "laptop.json")
    flags = ["--expert-cache-bytes=5e5", "--lookahead=1", "--hit-rate=0.7", "--guess-rate=0.9"]
    assert main(["fit", "standard", f"--machine={path}", "--json", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)["on_disk"]
    assert (printed["hit_rate"], printed["engine_options"]["lookahead"]) == (0.7, 1)
    assert 0 < printed["expert_cache_bytes"] <= 5e5
    assert "90% of its guesses" in str(printed["assumptions"])


def test_nodes_that_divide_a_routers_choice_share_no_expert():
    graph = SPEC.replace(expert_delay=1, on_time_experts=3, top_k=8).graph
    generator = np.random.default_rng(0)
    for routing in (random_routing(graph, generator), typical_routing(graph, [], generator)):
        assert sorted(routing["experts.2"] + routing["late_experts.2"]) == list(range(8))


def test_misses_refuses_an_expert_that_is_both_on_time_and_late(plain):
    model = plain.replace(expert_delay=1, on_time_experts=1)
    for routing in ({"experts.0": [1]}, {"experts.0": [1], "late_experts.0": [1]}):
        with pytest.raises(cflow.CflowError, match="none in common"):
            cflow.misses(model, routing=routing)


@pytest.mark.parametrize("knobs", [KNOBS[0], KNOBS[2], KNOBS[4]])
def test_an_expert_that_is_kept_can_stay_in_the_cpus_cache(plain, knobs):
    model = plain.replace(**knobs)

    def missed(**options):
        return cflow.misses(model, machine=LAPTOP, threads=1, **options).by_cause["weights"][-1]

    lines = from_disk(model).disk_bytes / 64
    assert missed(storage="disk") == pytest.approx(lines, rel=0.25)  # records are padded to pages
    assert missed(storage="disk", expert_cache_bytes=1e9, lookahead=1) == missed() == 0
    half = missed(storage="disk", expert_cache_bytes=plain.layout().bank_bytes / 2)
    assert 0.15 * lines < half < 0.7 * lines
    assert missed(storage="disk", expert_cache_bytes=1e9, warm=False) == missed(warm=False)


def test_timed_tokens_do_not_repeat_under_an_expert_cache(plain):
    """Two tokens' experts fit in this cache, so the same two again and again would always hit."""
    options = {"storage": "disk", "expert_cache_bytes": plain.layout().bank_bytes / 2, "threads": 1}
    timed = cflow.bench(plain, tokens=2, rounds=20, **options)
    assert 0.3 < timed.hit_rate < 0.9
    assert "new random tokens" in str(timed)
    assert timed.logits_sha256 == cflow.bench(plain, tokens=2, rounds=2).logits_sha256
    compared = cflow.compare(plain, {"model": plain, **options}, seconds=0.05)
    assert compared.hit_rates[0] is None
    assert 0.3 < compared.hit_rates[1] < 0.9
    assert "% in b" in str(compared)
