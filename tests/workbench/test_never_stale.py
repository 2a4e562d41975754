"""Whatever a user does, a figure is that of the current settings, or is marked as not current.

The expected figures come from the engine's public functions, not from the workbench's store. A
real speed cannot be foreseen, so the clock is replaced by a fingerprint of the timed engine.
"""

import dataclasses
import functools
import gc
import random
import re
import time
import zlib

import ipywidgets
import pytest

import cflow
import cflow_lab
from cflow.formats.shipped import nearest_shipped
from cflow.host.files import bundled_folder
from cflow.host.units import size_text
from cflow.measure.steps import StepTimer
from cflow_lab.drawing.markup import count_text
from cflow_lab.session.settings import Settings
from cflow_lab.session.wiring import SPEC_KNOBS
from cflow_lab.widgets.knob import Knob
from lab import button, click, control, markup, open_view, settled, type_beside, words

MOVES = {
    "dense_delay": [0, 1, 2, 4, 99],
    "expert_delay": [0, 2],
    "layer_range": ["", "1-3", "4"],
    "top_k": [1, 2, 8, 99],
    "on_time_experts": [0, 1, 99],
    "skip_layers": ["", "2", "1, 4-5", "9", "two"],
    "routing": ["post_dense", "layer_input"],
    "wiring": ["delayed", "parallel"],
    "expert_cache": [0.0, 0.25, 1.0],
    "lookahead": [0, 1],
    "tile": [(8, 32), (128, 256), (128, 32), (65, 256)],
    "position": [0, 200],
    "row_major": [False, False, True],
    "activations": ["int8", "f32"],
    "storage": ["auto", "ram", "disk", "disk"],
    "preset": ["standard", "arch2_4_combined", "arch1"],
    "prompt": ["", "Once upon a time", "The dog"],
}
VIEWS = ["overview", "overview", "tried", "traffic", "misses", "share", "quality", "compare"]


def fingerprint(spec, position, tile, activations, storage, expert_cache_bytes=0, lookahead=0):
    facts = spec.graph.nodes, position, tile, activations, storage, expert_cache_bytes, lookahead
    return 1000 + zlib.crc32(repr(facts).encode()) % 100_000


def fingerprint_for_speed(timer, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        timer.step()
    options = timer.engine.options
    names = "tile", "activations", "storage", "expert_cache_bytes", "lookahead"
    facts = (getattr(options, name) for name in names)
    return fingerprint(timer.engine.model.spec, options.context - 1, *facts)


def spec_for(settings):
    knobs = {knob: getattr(settings, knob) for knob in (*SPEC_KNOBS, "wiring")}
    knobs = {knob: value for knob, value in knobs.items() if value is not None}
    spec = cflow.preset(settings.preset, size="tiny", **knobs)
    first, last = settings.layer_range or (0, 5)
    for knob in ("dense_delay", "expert_delay"):
        if not isinstance(getattr(settings, knob), tuple):
            delays = [0] * first + [getattr(spec, knob)] * (last + 1 - first) + [0] * (5 - last)
            spec = spec.replace(**{knob: delays})
    return spec


@functools.cache
def model_for(spec):
    name, changes = nearest_shipped(spec)
    return cflow.load(name, **changes)


@functools.cache
def perplexity(spec, activations):
    stories = bundled_folder("data") / "stories.txt"
    options = {"context": 256, "max_tokens": 128, "activations": activations}
    return cflow.perplexity(model_for(spec), stories, **options).perplexity


@functools.cache
def story(spec, activations, prompt):
    with cflow.Engine(model_for(spec), activations=activations) as engine:
        tokens = engine.generate(prompt, max_tokens=12, temperature=0.7, top_p=0.9, seed=0)
        return "".join(token.text for token in tokens)


@functools.cache
def expected(settings):
    """Pattern on screen -> what its group must be."""
    spec = spec_for(settings)
    storage = settings.storage if spec.experts and settings.storage != "auto" else "ram"
    options = {"tile": settings.tile, "activations": settings.activations, "storage": storage}
    if storage != "ram":
        cache_bytes = settings.expert_cache * model_for(spec).layout(settings.tile).bank_bytes
        options |= {"expert_cache_bytes": int(cache_bytes), "lookahead": settings.lookahead}
    misses = count_text(cflow.misses(spec, position=settings.position, **options).l1)
    speed = f"{fingerprint(spec, settings.position, **options):,}"
    traffic = cflow.traffic(spec)
    return spec, {
        r"([\d,.]+) tokens/s (?:at the|about|▲|▼|no |taking|unpaired)": speed,
        r"([\d,.]+(?: [kM])?) L1 misses (?:at the|the same|▲|▼|no opening)": misses,
        r"([\d.]+) perplexity (?:at the|the same|▲|▼|no|[+-])": (
            f"{perplexity(spec, settings.activations):.2f}"
        ),
        r"\(current\) ([\d,.]+)": speed,
        r"of a token's (.*?) L1 misses": misses,
        r"critical path carries ([\d.]+ \w+)": size_text(traffic.path_bytes),
        r"A token reads ([\d.]+ \w+) of weights and, at": size_text(traffic.streamed_bytes),
        r"([\d.]+ \w+) of weights \+": size_text(traffic.streamed_bytes),
        r"position=(\d+)": str(settings.position),
    }


def check(settings, page, seen):
    text = words(page)
    if not re.search("critical path|L1 misses|tokens/s|position=|Written by", text):
        return  # all is marked, perhaps because these settings are about to be refused
    spec, figures = expected(settings)
    for pattern, value in figures.items():
        for found in re.findall(pattern, text):
            assert found == value, (settings, pattern, text)
            seen.add(pattern)
    for prompt, rest in re.findall(
        r'class="cf-text"[^>]*><div><b>(.*?)</b>(.*?)</div>', page, re.S
    ):
        start, rest = words(story(spec, settings.activations, settings.prompt)), words(rest)
        assert prompt == settings.prompt
        assert rest[: len(start)] == start[: len(rest)]
        seen.add("story")


def act(bench, dice, states, reports):
    kinds = ["knob"] * 11 + ["view"] * 3 + ["node"] * 2
    kind = dice.choice([*kinds, "Start", "Start", "Stop", "cancel", "load"])
    if kind == "knob":
        name = dice.choice(list(MOVES))
        part = control(bench, name)
        if not part.disabled:
            part.value = dice.choice(MOVES[name])
    elif kind == "node":
        node = f"{dice.choice(['dense', 'experts'])}.{dice.choice([1, 4])}"
        for _ in range(dice.choice([1, 2, 2, 3])):
            bench._shown.click("node", node)
    elif kind == "view":
        bench._open_view(dice.choice(VIEWS))
    elif kind == "load":
        bench.load(dice.choice(states))
    elif kind == "cancel":
        with bench._session.lock:
            if re.search('data-click="(cancel|retry)', markup(bench._shown)):
                click(bench, "(?:cancel|retry)")
    else:
        button(bench, kind).click()
    if dice.random() < 0.05:
        page = bench.report()
        reports.append((bench._session.settings, page))
    time.sleep(dice.choice([0, 0, 0.01, 0.05, 0.15]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_every_figure_is_current_or_marked(workbench, monkeypatch, tmp_path, seed):
    monkeypatch.setattr(StepTimer, "speed", fingerprint_for_speed)
    bench, dice = workbench(start=True), random.Random(seed)
    session, states, moments = bench._session, [], []
    finer = {"expert_delay": [0, 1, 2, 0, 0, 1], "on_time_experts": 1, "storage": "disk"}
    finer |= {"expert_cache": 0.5, "lookahead": 1}
    for number, changes in enumerate(
        [{"top_k": 3}, {"preset": "standard", "tile_rows": 16}, finer]
    ):
        settled(bench, **changes)
        states.append(tmp_path / f"{number}.json")
        bench.save(states[-1])

    def photograph(_=None):
        with session.lock:
            moments.append((session.settings, markup(bench._tabs)))

    session.listeners.append(photograph)  # after each redraw, on whichever thread it happens
    for _ in range(120):
        act(bench, dice, states, moments)
        photograph()
    bench.start()
    settled(bench, prompt="The end")
    for name in VIEWS:  # the walk may have left one too quickly for its figures to come
        open_view(bench, name)
    moments.append((session.settings, bench.report()))
    bench.stop()
    seen = set()
    for settings, page in dict.fromkeys(moments):
        check(settings, page, seen)
    assert seen == {*expected(Settings())[1], "story"}  # so no pattern has gone blind
    assert "unexpected went wrong" not in " ".join(page for _, page in moments)


def test_the_check_notices_a_stale_figure(bench):
    page = markup(bench._tabs)
    check(Settings(), page, set())
    with pytest.raises(AssertionError):
        check(Settings(top_k=8), page, set())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def test_hundreds_of_changes_end_where_a_fresh_workbench_starts(workbench):
    bench, dice = workbench(start=True), random.Random(0)
    controls = bench._sidebar.controls.by_name
    widgets_before = len(ipywidgets.widgets.widget._instances)
    for _ in range(500):
        name = dice.choice([n for n in controls if n not in ("model", "prompt", "size", "chat")])
        part = controls[name]
        with bench._session.lock:
            if part.disabled:
                continue
            if isinstance(part, Knob):
                type_beside(bench, name, dice.choice(part.scale["texts"]))
            elif name == "layer_range":
                part.value = "{}-{}".format(*sorted(dice.choices(range(6), k=2)))
            elif name == "skip_layers":
                part.value = dice.choice(["", "1", "2-3"])
            else:
                part.value = dice.choice(part.options)[1] if name != "row_major" else not part.value
        time.sleep(dice.choice([0, 0, 0, 0.02]))
    settled(bench)
    settled(bench, disk_gb_per_second=0.0)
    assert "cf-error" not in markup(bench)
    fresh = cflow_lab.Workbench(start=False, **dataclasses.asdict(bench._session.settings))
    settled(fresh)

    def shown(one):
        values = {n: c.value for n, c in one._sidebar.controls.by_name.items()}
        panels = [panel.value for panel in one._shown._panels if not panel.live]
        return values, panels

    assert shown(bench) == shown(fresh)
    fresh.close()
    gc.collect()
    assert len(ipywidgets.widgets.widget._instances) <= widgets_before + 10
