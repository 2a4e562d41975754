"""Drafting in the workbench: real text, true figures, and speeds that are kept apart."""

import html
import re
from itertools import count
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

import cflow
from cflow.measure.timeline import Timeline
from cflow_lab.session.drafting import Drafting
from cflow_lab.session.live import writing
from cflow_lab.session.results import LIVE, DecodingSpeed, Results
from cflow_lab.session.scenarios import SCENARIOS
from cflow_lab.session.scores import Scores
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from cflow_lab.views.overview import live_chart as overview
from cflow_lab.views.overview.live_chart import live_chart
from cflow_lab.views.overview.sentence import move_sentence
from cflow_lab.views.overview.story import marked_text
from cflow_lab.views.results.tried import tried_answer
from lab import MARKUP, control, markup, open_view, press, settled, words

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 0}
ON_DISK = SCENARIOS["past the roof"].settings | {"disk_gb_per_second": 0.5}


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(writing, "TEXT_TOKENS", 40)


def subject_of(**settings):
    return Shelf().subject(Settings(**settings))


def scores_of(speed, ids=None, **settings):
    text = tuple(cflow.Token(n, "") for n in ids or ())
    configuration = subject_of(**settings).configuration
    drafting = Drafting(2.5, 0.6, configuration.sizes.kv_cache_bytes, text) if ids else None
    speed = DecodingSpeed(speed, speed, LIVE, "RAM", Timeline((), 1, 1), drafting=drafting)
    return Scores(configuration, speed, None, None)


def test_accepted_tokens_are_marked_and_stay_text():
    tokens = [cflow.Token(1, "a"), cflow.Token(2, MARKUP, drafted=True)]
    tokens += [cflow.Token(3, "b", drafted=True), cflow.Token(4, "<")]
    assert marked_text(tokens) == f'a<mark class="cf-drafted">{html.escape(MARKUP)}b</mark>&lt;'


def test_the_screen_shows_the_text_that_was_timed(workbench):
    bench = workbench(**ON_DISK, draft="model", prompt=f"One day {MARKUP}")
    assert "cf-drafted" not in markup(bench)
    row = bench.measure()
    with cflow.Engine(cflow.load("standard", quant="q4_0", top_k=8)) as engine:
        plain = engine.generate(f"One day {MARKUP}", max_tokens=40, **SAMPLING)
        expected = f"One day {MARKUP}" + "".join(token.text for token in plain)
    shown = re.search('class="cf-text"[^>]*><div>(.*?)</div>', markup(bench), re.S)[1]
    assert html.unescape(re.sub("<[^>]+>", "", shown)) == f"{expected}… (cut short) "
    assert "<mark" in shown
    assert (row["draft"], row["timed_tokens"]) == ("model", "written")
    assert row["tokens_per_step"] > 1 and 0 < row["accepted_share"] < 1
    assert f"yielded {row['tokens_per_step']:.1f} tokens" in words(bench)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_no_plan_is_made_while_the_text_is_timed(monkeypatch, draft):
    subject = subject_of(preset="arch1", size="tiny", draft=draft, prompt="Tom ran. Tom ran.")
    with writing.engine_for_writing(subject, lambda *_: None) as engine:
        # A clock on which only the model's own steps take time, so that guessing always pays.
        steps, run = [], engine.executor.run
        monkeypatch.setattr(engine.executor, "run", lambda *a: steps.append(a) or run(*a))
        decode = engine.executor.decode
        monkeypatch.setattr(engine.executor, "decode", lambda *a: steps.append(a) or decode(*a))
        engine._speculator.clock = lambda: len(steps)
        timer = writing.WritingTimer(subject, engine, lambda *_: None)
        bound, bind = [], engine.executor.bind
        monkeypatch.setattr(engine.executor, "bind", lambda plan: bound.append(plan) or bind(plan))
        timer.whole_text_speed()
        assert timer.drafting.accepted
    assert not [plan.tokens for plan in bound if plan.tokens <= 8]


def test_a_step_is_one_reading_of_the_disk():
    subject = subject_of(**ON_DISK, draft="model")
    with writing.engine_for_writing(subject, lambda *_: None) as engine:
        before = engine.disk_bytes
        engine.logits([1])
        one_pass = engine.disk_bytes - before
        timer = writing.WritingTimer(subject, engine, lambda *_: None)
        timer.whole_text_speed()
        readings = (engine.disk_bytes - before) / one_pass - 2  # that token, and the prompt
    drafting = timer.drafting
    assert len(drafting.text) == 40
    assert 39 / drafting.tokens_per_step == pytest.approx(readings)
    assert drafting.accepted == sum(token.drafted for token in drafting.text) / 39


def test_the_clock_runs_once_for_each_step(monkeypatch):
    monkeypatch.setattr("cflow.measure.timer.time", SimpleNamespace(perf_counter=count().__next__))
    subject = subject_of(**ON_DISK, draft="model")
    with writing.engine_for_writing(subject, lambda *_: None) as engine:
        timer = writing.WritingTimer(subject, engine, lambda *_: None)
        assert timer.whole_text_speed() == timer.drafting.tokens_per_step


def test_the_chart_counts_bytes_by_the_step_and_keeps_the_plain_roof(workbench):
    bench = workbench(**ON_DISK, draft="model")
    bench.measure()
    now = bench._session.current.configuration
    speed = bench._session.results.speed(now)
    steps = speed.tokens_per_second / speed.drafting.tokens_per_step
    rate = float(re.search(r"at ([\d.]+) GB/s", words(bench))[1])
    assert rate == pytest.approx(
        steps * (now.sizes.weight_bytes + speed.drafting.kv_cache_bytes) / 1e9,
        abs=0.051 if rate >= 1 else 0.0051,
    )
    assert overview._limit(bench._session, speed)[1] == 0.5e9 / now.disk_bytes


def test_a_roof_that_steps_pass_is_measured_again(workbench, monkeypatch):
    rates = iter([1e-6, 5000.0])
    monkeypatch.setattr(overview, "read_speed", lambda *_, **__: next(rates))
    bench = workbench(draft="lookup")
    bench.measure()
    now = bench._session.current.configuration
    speed = bench._session.results.speed(now)
    assert overview._limit(bench._session, speed)[1] == 5000e9 / speed.step_bytes(now)


def test_the_roof_is_drawn_over_the_plain_run_too():
    def roof_start(first):
        now = subject_of(draft="lookup").configuration
        samples = [(subject_of(**first).configuration, 90)] * 5 + [(now, 200)] * 5
        return live_chart(samples, 1, now, ("roof", 100), None).data[-1]["x"][0]

    assert (roof_start({}), roof_start({"top_k": 4})) == (0, 5)


def test_a_speed_with_drafting_belongs_to_its_prompt(workbench):
    bench = workbench(start=True)
    settled(bench, draft="lookup")
    settled(bench, prompt="Tim had a ball")
    bench.stop()
    rows = bench.results
    assert list(rows["draft"]) == ["off", "lookup", "lookup"]
    assert list(rows["prompt"][1:]) == ["Once upon a time", "Tim had a ball"]
    assert "Press Start to measure" in settled(bench, prompt="Sue")
    assert "Measured earlier" in settled(bench, draft=None)
    assert control(bench, "draft").value == "off"


def test_speeds_with_drafting_are_kept_apart():
    plain, drafted = scores_of(100), scores_of(250, range(50), draft="lookup")
    results = Results()
    for one in (plain, drafted):
        results.note_tried(one.configuration)
        results.put_speed(one.configuration, one.speed)
    answer = tried_answer(results, drafted.configuration, drafted.configuration)
    assert answer.title == "Only setting 1 has been timed without drafting, at 100 tokens/s"
    above, below = words(answer.table_html).split("With drafting")
    assert "250" not in above
    assert "draft lookup, prompt “Once upon a time”; 2.5 tokens a step" in below


def test_the_sentence_owns_up_to_a_loop():
    def sentence(ids):
        now = scores_of(250, ids, draft="lookup")
        return move_sentence(now.configuration, subject_of().configuration, now.speed, None)

    assert "repeats itself" not in sentence(range(50))
    assert "repeats itself" in sentence([1, 2, 3] * 9)


def test_a_ratio_with_drafting_is_unpaired_and_has_no_colour(workbench):
    bench = workbench(start=True)
    assert "unpaired because drafting" in settled(bench, draft="lookup")
    assert (bench.change.low, bench.change.high) == (0, float("inf"))
    assert not re.search("cf-better|cf-worse", markup(bench))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"size": "paper"}, "Random weights"),
        ({"preset": "ssm_ternary_moe"}, "state cannot take back"),
    ],
)
def test_where_it_does_not_apply_it_says_why_and_times_plain_steps(settings, reason):
    subject = subject_of(draft="lookup", **settings)
    assert reason in subject.why_disabled["draft"]
    assert subject.draft is None
    assert subject.configuration.same_as(subject_of(**settings).configuration)


def test_another_tokenizer_is_refused_for_the_draft_model(workbench, shipped):
    tokenizer = Tokenizer.from_str(shipped.tokenizer.to_str().replace('"<|endoftext|>"', '"<end>"'))
    bench = workbench(cflow.Model(shipped.spec, shipped.weights, tokenizer, shipped.card))
    assert "Set draft to lookup" in settled(bench, draft="model")
    assert control(bench, "draft").value == "off"
    assert Settings(draft="model").moved(model="a/b").draft == "off"


def test_an_empty_prompt_is_not_timed(workbench):
    with pytest.raises(cflow.CflowError, match="The prompt is empty"):
        workbench(draft="lookup", prompt=" ").measure()


def test_compare_lets_both_sides_write(workbench):
    bench = workbench(**ON_DISK)
    compare = open_view(bench, "compare")
    press(compare, "Pin these")
    settled(bench, draft="model")
    press(compare, "Compare with")
    assert "with drafting against" in settled(bench)
    rows = bench.results
    assert list(rows["draft"]) == ["off", "model"]
    assert list(rows["timed_tokens"]) == ["written", "written"]
    assert rows["tokens_per_step"][0] == 1 < rows["tokens_per_step"][1]


@pytest.mark.parametrize(("draft", "code"), [("lookup", "'lookup'"), ("model", "cflow.load(")])
def test_the_shared_python_drafts_too(workbench, draft, code, capsys):
    report = workbench(draft=draft).report()
    python = html.unescape(re.search("<pre>(.*?)</pre>", report, re.S)[1])
    assert f"draft={code}" in python
    exec(python, {})
    assert "there was" in capsys.readouterr().out
