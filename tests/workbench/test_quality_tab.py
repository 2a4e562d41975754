"""The Quality tab on the model that is loaded. Its numbers are held to the engine's own."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest

import cflow
import cflow_lab
from cflow.text.corpus import read_documents
from cflow_lab.session import questions
from cflow_lab.session.jobs import WORKER, Job
from cflow_lab.session.texts import Corpus, Texts
from cflow_lab.views.quality import against_original as views
from lab import MARKUP, button, click, markup, open_view, press, settled, until, words

QUICK = {"context": questions.SCORING_CONTEXT, "max_tokens": 128}


@pytest.fixture(autouse=True)
def _quick_and_elsewhere(monkeypatch, tmp_path):
    monkeypatch.setattr(questions, "_QUALITY_WORK", 0)  # the fewest tokens, 128
    monkeypatch.chdir(tmp_path)


def paste(view, text):
    view._text._box.value = text
    press(view, "Use this text")


def test_the_figures_are_the_engines_for_these_settings_and_this_text(workbench, story):
    bench = workbench("standard")
    view, original = open_view(bench, "divergence"), cflow.load("standard")
    assert "exactly the predictions of standard." in words(view)
    for text, documents in [("", "stories"), (story, [story.strip()])]:
        if text:
            paste(view, text)
        for delay in (1, 2):
            settled(bench, dense_delay=delay)
            wanted = cflow.divergence(
                original.replace(dense_delay=delay), original, documents, **QUICK
            )
            rows = view.data.set_index("settings")
            row = rows.loc[f"standard: δd {delay}"]
            assert (row.kl, row.kl_low, row.kl_high) == (wanted.kl, wanted.low, wanted.high)
            assert (row.same_argmax, row.perplexity) == (wanted.same_argmax, wanted.perplexity)
            assert rows.perplexity["the original model"] == wanted.reference_perplexity
    assert "tokens of your text" in words(view)
    assert "tokens of your text" in words(open_view(bench, "sensitivity"))
    assert "tokens of your text" in bench.report()


@pytest.mark.parametrize("settings", [{"dense_delay": 1}, {"skip_layers": [2]}])
def test_the_perplexity_is_the_first_screens(workbench, monkeypatch, settings):
    monkeypatch.setattr(questions, "_QUALITY_WORK", 2500 * cflow.load("standard").spec.parameters)
    bench = workbench("standard")
    overview = settled(bench, **settings)
    score = bench._session.results.get(questions.quality, bench._session.current.configuration)
    assert f"{score.perplexity:.2f} perplexity" in overview
    row = open_view(bench, "divergence").data.iloc[-1]
    assert (row.perplexity, row.tokens) == (score.perplexity, score.tokens)
    assert score.tokens == 2500


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def test_settings_that_were_timed_elsewhere_join_the_plot(workbench):
    bench = workbench("standard")
    for settings in ({}, {"top_k": 1}, {"top_k": 2, "quant": "ternary"}):
        settled(bench, **settings)
        bench.measure()
    settled(bench, quant="q4_0", expert_delay=1)
    view = open_view(bench, "divergence")
    data, original = view.data, cflow.load("standard")
    timed = data.dropna(subset="tokens_per_second")
    assert list(timed.tokens_per_second) == list(bench.results.tokens_per_second)
    assert timed.kl.iloc[1] == cflow.divergence(
        original.replace(top_k=1), original, "stories", **QUICK
    ).kl  # fmt: skip
    assert timed.kl.iloc[0] == 0 < timed.kl.iloc[1] < timed.kl.iloc[2]
    click(bench, "go:2")
    settled(bench)
    assert bench._session.subject.spec.top_k == 1


@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def test_rounding_counts_unless_two_copies_do_not_fit(workbench, monkeypatch):
    cflow.save(cflow.load("standard", quant="f32"), "float.cflow")
    bench = workbench("float.cflow", quant="ternary")
    view = open_view(bench, "divergence")
    assert view.data.kl.iloc[-1] > 0.1
    monkeypatch.setattr(views, "budget_bytes", lambda _: 1)
    assert view.data.kl.iloc[-1] == 0
    assert "Two copies do not fit" in words(view)
    assert view._rounding.disabled


def test_a_preset_says_what_stands_in_and_a_random_model_has_no_quality(workbench):
    bench = workbench(preset="standard", size="paper", dense_delay=1)
    shown = words(open_view(bench, "divergence"))
    assert "the small trained model stands in" in shown
    assert "another checkpoint, arch2_4_sync" in shown
    bench = workbench(cflow.preset("standard", size="tiny"))
    for name in ("divergence", "next_token", "sensitivity", "retrofit"):
        assert "There is no quality to measure" in words(open_view(bench, name))
    assert button(bench._shown, "Retrofit").disabled


def test_uploads_go_through_the_corpus_reader_and_stay_text(workbench, story):
    bench = workbench("standard", top_k=1)
    view, name = open_view(bench, "divergence"), f"={MARKUP}.csv"
    assert view._text._take(pandas.DataFrame({"text": [story]}).to_csv().encode(), name)
    assert bench._session.texts.chosen.documents == (story.strip(),)
    for content, why in [(b"%PDF-1.7", "a.pdf is not text"), (b" \n", "a.pdf is empty")]:
        assert not view._text._take(content, "a.pdf")
        assert why in settled(bench)
    assert name in settled(bench)
    view.save("view.csv")
    assert set(pandas.read_csv("view.csv").text) == {f"'{name}"}
    assert MARKUP not in markup(view) + bench.report()


def test_two_texts_of_one_name_are_both_kept():
    texts = Texts()
    for content in (b"One text.", b"Another.", b"One text."):
        texts.add_bytes(content, "a.txt")
    assert [one.name for one in texts.given] == ["a.txt", "a.txt (2)"]
    assert texts.chosen.name == "a.txt"


@pytest.mark.parametrize("count", [1, 4, 5, 23])
def test_held_out_text_is_never_fitted_on(count):
    documents = [" ".join(f"{n}:{word:03}" for word in range(50)) + " " for n in range(count)]
    to_fit, held_out = (" ".join(part).split() for part in Corpus.of("", 2 * documents).split())
    assert sorted(to_fit + held_out) == sorted(" ".join(documents).split())
    assert 0.15 < len(held_out) / (50 * count) <= 0.2


def test_the_next_tokens_probabilities_are_the_softmax_of_the_logits():
    prompt, original = f"Tom saw {MARKUP} and", cflow.load("standard")
    view = cflow_lab.view("next_token", "standard", dense_delay=2, prompt=prompt)
    data = view.data
    for column, model in [
        ("original_probability", original),
        ("probability", original.replace(dense_delay=2)),
    ]:
        with cflow.Engine(model) as engine:
            odds = np.exp(engine.sequence().append(prompt).astype(float))
        np.testing.assert_allclose(data[column], (odds / odds.sum())[data.token_id], rtol=1e-6)
        assert odds.argmax() in set(data.token_id)
    drawn = [list(trace.x) for trace in view.figure.data]
    assert drawn == [list(100 * data.original_probability), list(100 * data.probability)]
    assert MARKUP not in markup(view)
    view.close()


def test_each_layers_figure_is_the_engines(workbench):
    bench = workbench("standard", dense_delay=3)
    view = open_view(bench, "sensitivity")
    for change, keywords in [("δd = 1", {"dense_delay": 1}), ("top-1", {"top_k": 1})]:
        view._change.value = change
        wanted = cflow.sensitivity(cflow.load("standard"), "stories", **keywords, **QUICK)
        assert list(view.data.kl) == list(wanted.kl)
        dots = view.figure.data[0]
        assert np.add(dots.y, dots.error_y.array) == pytest.approx(list(wanted.high), abs=1e-4)
        assert f"layer {wanted.kl.idxmax()} most" in words(view)


def test_retrofit_says_why_it_does_not_apply(workbench):
    bench = workbench()
    view = open_view(bench, "retrofit")
    for settings, why in [
        ({"preset": "arch5", "dense_delay": 1}, "share their weights"),
        ({"preset": "standard"}, "those that the model was trained with"),
        ({"dense_delay": [1, 2, 0, 0, 0, 0]}, "δd to 1 in layer 0 and to 2 in layer 1. Make"),
        ({"dense_delay": 0, "expert_delay": 1, "on_time_experts": 1}, "experts are on time"),
    ]:
        assert why in settled(bench, **settings)
        assert button(view, "Retrofit").disabled
    view.pick(7)
    assert "only 6 layers" in settled(bench, on_time_experts=0)
    view.pick(2)
    assert "for δe = 1 in the 2 of its 6 layers" in words(view)
    assert not button(view, "Retrofit").disabled


@pytest.mark.slow
def test_a_retrofit_can_be_cancelled_outlives_the_knobs_and_opens(workbench):
    bench = workbench("standard", dense_delay=1)
    view, gate = open_view(bench, "retrofit"), []
    WORKER.submit(Job("Holding the worker", lambda _: until(lambda: gate)))
    press(view, "Retrofit")
    click(bench, "cancel")
    assert "Cancelled." in words(view)
    click(bench, "retry")
    bench.set(dense_delay=2)
    until(lambda: "δd = 2 in 6" in words(view))
    gate.append(True)
    assert re.search("Other repairs so far.*δd = 1 in 6 of 6", settled(bench))
    assert "the repair lowers the KL" in settled(bench, dense_delay=1)

    rows, original = view.data.set_index("model"), cflow.load("standard")
    path, held_out = Path(rows.file["repaired"]), read_documents("stories")[4::5]
    for name, model in [
        ("repaired", cflow.load(path)),
        ("untouched", original.replace(dense_delay=1)),
    ]:
        assert rows.kl[name] == cflow.divergence(model, original, held_out, **QUICK).kl
    first = path.read_bytes()
    assert view._download.content() == first

    press(view, "Open in the workbench")
    assert "the repair lowers the KL" in settled(bench)
    assert bench._session.subject.model.source == str(path)
    view.pick(2)
    press(view, "Retrofit")
    assert "δd = 1 in 2 of 6 layers" in settled(bench)
    assert path.read_bytes() == first
    assert len(list(path.parent.glob("*.cflow"))) == 2
    wanted = cflow.divergence(cflow.load(path), original, "stories", **QUICK)
    assert open_view(bench, "divergence").data.kl.iloc[-1] == wanted.kl


@pytest.mark.slow
def test_a_repair_of_rounded_weights_is_judged_against_the_exact_ones():
    exact = cflow.load("standard", quant="f32")
    cflow.save(exact, "float.cflow")
    view = cflow_lab.view("retrofit", "float.cflow", expert_delay=1, layers=2)
    repaired = view.data.set_index("model").loc["repaired"]
    model, held_out = cflow.load(repaired.file), read_documents("stories")[4::5]
    assert (model.quant, sum(model.spec.expert_delay)) == ("q4_0", 2)
    assert repaired.kl == cflow.divergence(model, exact, held_out, **QUICK).kl
    view.close()


def test_a_retrofits_error_goes_with_the_text_that_caused_it(workbench):
    bench = workbench("standard", dense_delay=1)
    view = open_view(bench, "retrofit")
    paste(view, "Much too little text to fit anything to.")
    press(view, "Retrofit")
    assert re.search("too few.*Try again", settled(bench))
    view.pick(2)
    assert "too few" in settled(bench) and "Try again" not in words(view)
    view._text._choice.index = 0
    assert "too few" not in settled(bench) and "Try again" not in words(view)


@pytest.mark.parametrize("cause", ["not a folder", "is free"])
def test_a_retrofit_that_could_not_be_saved_is_not_begun(monkeypatch, cause):
    monkeypatch.setattr(cflow, "retrofit", lambda *_, **__: 1 / 0)
    if cause == "is free":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        Path("runs").touch()
    with pytest.raises(cflow.CflowError, match=f"runs.*{cause}"):
        cflow_lab.view("retrofit", "standard", layers=2)


def test_in_a_script_a_retrofit_that_does_not_apply_raises():
    with pytest.raises(cflow.CflowError, match="share their weights"):
        cflow_lab.view("retrofit", "arch5", layers=1)


@pytest.mark.slow
def test_a_saved_retrofit_is_compared_with_its_original_in_a_later_session(story):
    def compared(path):
        view = cflow_lab.view("divergence", path, quant="stored")
        kl, shown = view.data.kl.iloc[-1], words(view)
        view.close()
        return kl, shown

    original = cflow.load("standard")
    cflow.save(original, "mine.cflow")
    view = cflow_lab.view("retrofit", "mine.cflow", layers=2, text=[story])
    path = Path(view.data.file.iloc[-1])
    view.close()
    kl, shown = compared(path)
    assert kl == cflow.divergence(cflow.load(path), original, "stories", **QUICK).kl > 0
    assert "The original is mine.cflow" in shown

    (note,) = path.parent.glob("*.json")
    whole = note.read_text()
    for broken in ("", "[]", "{}", whole.replace('"version": 1', '"version": 2'), whole):
        note.write_text(broken)
        if broken == whole:  # the note is sound, but the original has been replaced since
            cflow.save(cflow.load("arch1"), "mine.cflow")
        kl, shown = compared(path)
        assert kl == 0 and f"exactly the predictions of {path.name}" in shown


def test_opening_another_model_renames_no_result(workbench):
    cflow.save(cflow.load("standard", dense_delay=[0, 0, 1, 1, 1, 1]), "other.cflow")
    bench = workbench("standard")
    for delay in (0, 1):
        settled(bench, dense_delay=delay)
    settled(bench, model=str(Path("other.cflow").resolve()))
    settled(bench, top_k=1, threads=1)
    names = ["standard", "standard: δd 1", "other.cflow", "other.cflow: top-k 1, threads 1"]
    for page in (markup(open_view(bench, "tried")), bench.report()):
        assert all(re.search(rf"<td>{re.escape(name)}( \(\w+\))?</td>", page) for name in names)


@pytest.mark.filterwarnings("ignore:.*not trained ternary")
def test_what_load_warns_of_is_on_screen_for_as_long_as_it_holds(workbench):
    with pytest.warns(UserWarning) as warned:
        cflow.load("standard", quant="ternary")
    message, bench = str(warned[0].message), workbench("standard", quant="ternary")
    assert message in words(bench) and message in settled(bench, top_k=1)
    assert message not in settled(bench, quant="q8_0")


def test_text_and_layers_are_refused_where_they_mean_nothing():
    for name, keywords in [("dag", {"text": "stories"}), ("divergence", {"layers": 2})]:
        with pytest.raises(cflow.CflowError, match="applies only"):
            cflow_lab.view(name, **keywords)
