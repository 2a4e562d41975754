"""Verdicts on a move. The speeds are made up, so that the right verdict is known."""

import itertools
import math
import re
import statistics
import time

import numpy as np
import pytest

import cflow
from cflow.measure.ratios import FASTER, NO_DIFFERENCE, SLOWER
from cflow.measure.steps import StepTimer
from cflow_lab.session import questions
from cflow_lab.session.live import live_run
from cflow_lab.session.subject import Subject
from cflow_lab.session.verdict import LOOKS, TOO_BUSY, Verdict
from cflow_lab.views.overview.sentence import sentence_html
from cflow_lab.views.overview.speed import speed_card, token_answer, verdict_line
from lab import figures, open_view, settled, until, words

SPEEDS = {2: 100.0, 1: 150.0, 3: 100.0, 4: 50.0, 5: 150.0}  # by top-k. It opens on 2


@pytest.fixture
def timed(monkeypatch):
    """Every turn gives the speed of its top-k, times the `noise` of the moment."""

    class Computer:
        def __init__(self):
            self.turns, self.noise = [], lambda _: 1

        def speed(self, timer):
            time.sleep(0.001)
            self.turns.append(top_k := timer.engine.model.spec.top_k)
            return SPEEDS[top_k] * self.noise(top_k)

    computer = Computer()
    monkeypatch.setattr(StepTimer, "speed", lambda timer, _: computer.speed(timer))
    return computer


def card(bench):
    with bench._session.lock:
        return speed_card(bench._session, str)


def colour(bench):
    return "".join(re.findall("cf-(better|worse)", card(bench)))


def judged(gain, noise, generator):
    verdict = Verdict()
    while not verdict.outcome:
        verdict = verdict.after((100, 100 * gain * generator.lognormal(0, noise)), 0.1)
    return verdict


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.5])
def test_looking_again_and_again_breeds_no_false_alarms(noise):
    generator = np.random.default_rng(0)
    verdicts = [judged(1, noise, generator) for _ in range(600)]
    assert sum(one.outcome in (FASTER, SLOWER) for one in verdicts) <= 6
    ratios = [one.comparison.ratio for one in verdicts]
    assert statistics.fmean(ratio.low < 1 < ratio.high for ratio in ratios) > 0.98


@pytest.mark.parametrize(
    ("gain", "noise", "outcome", "most_blocks"),
    [
        (1.7, 0.03, FASTER, LOOKS[0]),
        (0.5, 0.03, SLOWER, LOOKS[0]),
        (1.7, 0.3, FASTER, LOOKS[3]),
        (1.02, 0.001, NO_DIFFERENCE, LOOKS[0]),  # as two copies in other memory may differ
        (1, 0.6, TOO_BUSY, LOOKS[-1]),
    ],
)
def test_a_verdict_comes_as_soon_as_the_noise_allows(gain, noise, outcome, most_blocks):
    verdict = judged(gain, noise, np.random.default_rng(1))
    assert verdict.outcome == outcome
    assert len(verdict.blocks) <= most_blocks


@pytest.mark.parametrize(("top_k", "mood"), [(1, "better"), (3, ""), (4, "worse")])
def test_a_slow_spell_after_the_move_falls_on_both_sides(workbench, timed, top_k, mood):
    bench = workbench(start=True)
    assert bench.change is None
    timed.noise = lambda _: 0.4
    settled(bench, top_k=top_k)
    assert bench.change.value == pytest.approx(SPEEDS[top_k] / 100)
    assert colour(bench) == mood
    now, ratio, before = re.search(
        r"([\d.]+) tokens/s .*?([\d.]+)× \(.*\) the opening's ([\d.]+)", words(card(bench))
    ).groups()
    assert (float(before), float(now)) == (40, 40 * float(ratio))
    row = bench.results.iloc[-1]
    assert (row.baseline_row, row.ratio, row.ratio_low) == (0, bench.change.value, bench.change.low)
    assert row.tokens_per_second / row.baseline_tokens_per_second == pytest.approx(row.ratio)
    settled(bench, top_k=2)
    assert bench.change is None


def test_one_move_gets_one_verdict(workbench, timed):
    bench = workbench(start=True, storage="disk")
    settled(bench, top_k=1)
    shown = card(bench), verdict_line(bench._session), token_answer(bench._session)
    timed.turns.clear()
    timed.noise = lambda _: 0.1
    until(lambda: len(timed.turns) > 100 and "(now 15.0)" in card(bench))
    assert set(timed.turns) == {1}
    assert card(bench) == shown[0].replace("(now 150)", "(now 15.0)")  # only that follows the run
    assert (verdict_line(bench._session), token_answer(bench._session)) == shown[1:]
    rows = figures(shown[2].html())[0].layout.yaxis.ticktext
    assert [row.strip() for row in rows] == ["opening", "disk", "now", "disk"]


def test_a_busy_computer_is_said_to_be_so_and_start_tries_again(workbench, timed):
    # Random noise would, by design, pass for a change once in a hundred times. These swings cannot.
    bench, swings = workbench(start=True), itertools.cycle([3, 3, 3, 1 / 3, 1 / 3, 1 / 3])
    timed.noise = lambda top_k: next(swings) if top_k == 3 else 1
    assert TOO_BUSY in settled(bench, top_k=3)
    assert not colour(bench)
    timed.noise = lambda _: 1
    bench.stop()
    bench.start()
    assert TOO_BUSY not in settled(bench)
    assert bench.change.high == pytest.approx(1)


def test_misses_and_perplexity_do_not_hold_up_a_verdict(workbench, timed):
    bench, seen = workbench(start=True), []
    session = bench._session

    def note(_):
        scores = questions.scores(session.results, session.current.configuration)
        if session.verdict and not session.verdict.outcome:
            seen.append(scores.misses or scores.quality)

    session.listeners.append(note)
    settled(bench, top_k=1)
    assert seen and not any(seen)


def test_without_a_page_it_rests_after_the_verdict(workbench, timed):
    bench = workbench(start=True)
    bench._session.set_watched(False)
    settled(bench, top_k=1)
    assert bench.change.value == pytest.approx(1.5)
    assert not bench._session.agenda.pending


def test_samples_without_news_are_not_drawn(workbench, timed, monkeypatch):
    monkeypatch.setattr(live_run, "_DRAWING_SECONDS", math.inf)
    bench, drawn = workbench(start=True), []
    assert "1.50×" in settled(bench, top_k=1)  # but a verdict is
    bench._session.listeners.append(drawn.append)
    timed.turns.clear()
    until(lambda: len(timed.turns) > 100)
    assert not drawn


def test_without_room_for_two_engines_the_ratio_is_unpaired(workbench, timed, monkeypatch):
    bench = workbench(start=True)
    monkeypatch.setattr("cflow_lab.session.history.available_bytes", lambda: 1000)
    assert "unpaired because two engines do not fit" in settled(bench, top_k=1, tile_rows=8)
    assert 2 not in timed.turns[timed.turns.index(1) :]
    assert (bench.change.value, bench.change.low, bench.change.high) == (1.5, 0, math.inf)
    assert not colour(bench)
    assert "none is called the fastest" in words(open_view(bench, "tried"))


def test_an_opening_that_cannot_run_does_not_stop_other_settings(workbench, timed, monkeypatch):
    bench, engine = workbench(), Subject.engine

    def refusing(subject, *arguments):
        if subject.spec.top_k == 2:
            raise cflow.CflowError("No room on the disk.")
        return engine(subject, *arguments)

    monkeypatch.setattr(Subject, "engine", refusing)
    settled(bench, top_k=1)
    bench.start()
    assert "150 tokens/s" in settled(bench)
    assert bench.change is None


def test_the_fastest_setting_is_named_only_if_the_intervals_are_apart(workbench, timed):
    bench = workbench(start=True)
    view = open_view(bench, "tried")
    assert "No setting is clearly the fastest" in settled(bench, top_k=3)
    assert "Setting 3 is the fastest" in settled(bench, top_k=1)
    generator = np.random.default_rng(0)
    timed.noise = lambda _: generator.lognormal(0, 0.02)
    assert "No setting is clearly the fastest" in settled(bench, top_k=5)
    dots, ratio = view.figure.data[0], bench.change
    assert dots.x == pytest.approx([1, 1, 1.5, ratio.value])
    assert dots.error_x.array[-1] == pytest.approx(ratio.high - ratio.value)
    assert f"({ratio.low:.2f} to {ratio.high:.2f})" in words(view)


@pytest.mark.parametrize(("tokens", "context"), [(128, 256), (2000, 50)])
def test_the_interval_of_two_perplexities_is_the_engines(workbench, monkeypatch, tokens, context):
    """Within one story, and over a dozen stories of several windows each."""
    monkeypatch.setattr(questions, "affordable_tokens", lambda _: tokens)
    monkeypatch.setattr(questions, "SCORING_CONTEXT", context)
    bench, ours, theirs = workbench(), [], []
    for top_k in (1, 2):
        settled(bench, top_k=top_k)
        subject = bench._session.current
        ours.append(bench._session.results.get(questions.quality, subject.configuration))
        model = subject.model
        theirs.append(cflow.perplexity(model, "stories", context=context, max_tokens=tokens))
    ratio = ours[0].over(ours[1])
    assert ratio == theirs[0].over(theirs[1])
    assert ratio.low < ratio.value < ratio.high


def test_a_line_cannot_break_between_a_number_and_its_unit():
    shown = sentence_html("8.8 ms and 5.12 MiB in 2 steps")
    assert "8.8\xa0ms and 5.12\xa0MiB in 2 steps" in shown
