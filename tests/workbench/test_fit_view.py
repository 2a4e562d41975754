"""The view "Will it fit?". Its numbers are held to `cflow.fit`, and its picture to its numbers."""

import html
import json
import re

import pytest

import cflow
import cflow_lab
from cflow_lab.views.hardware.will_it_fit import fit_answer
from lab import MARKUP, figures, markup, open_view, settled, words
from slow_hub import slow_hub

SHEET = {"cores": 4, "ghz": 3.0, "ram_gb": 8.0, "memory_gb_per_second": 51.2}
SERVER = "r6i.8xlarge"


def sizes(view):
    return dict(zip(view.data.part, view.data.size_bytes, strict=True))


@pytest.fixture
def on_a_server(bench):
    """The view in its tab, on a machine that does not have to be measured first."""
    with bench._session.lock:
        bench._open_view("fit")
        view = bench._views["fit"]
        view._machine.choice.value = SERVER
        bench._session.agenda.keep_only(None)
        view.redraw()
    settled(bench)
    return view


def test_a_hub_id_is_answered_without_its_weights_and_the_page_reproduces_it(tmp_path):
    with slow_hub(tmp_path) as hub:
        hub.release()
        view = cflow_lab.view("fit", hub.repository, context=3000, machine=SERVER)
        assert not list(tmp_path.rglob("*.safetensors"))
        view.save(tmp_path / "fit.html")
        code = html.unescape(
            re.search("<pre>(.*?)</pre>", (tmp_path / "fit.html").read_text("utf-8"), re.S)[1]
        )
        printed = []
        exec(code, {"print": printed.append})
        (fit,) = printed
        assert (fit.model, fit.context, fit.quant) == (hub.repository, 3000, "f32")
        assert sizes(view)["weights"] == fit.weight_bytes
        assert sizes(view)["KV cache"] == fit.kv_bytes
        assert sum(sizes(view).values()) == fit.total_bytes
        assert set(view.data.predicted_tokens_per_second) == {fit.tokens_per_second}
    assert f"Yes, {hub.repository} fits on {SERVER}" in words(view)
    assert all(sentence in words(view) for sentence in fit.assumptions)
    view.close()


def test_the_answer_follows_the_knobs_and_its_own_controls(bench, on_a_server):
    view = on_a_server
    for knobs in ({}, {"top_k": 6}, {"quant": "q8_0"}):
        settled(bench, **knobs)
        fit = cflow.fit(bench._session.subject.model, machine=SERVER)
        assert set(view.data.predicted_tokens_per_second) == {fit.tokens_per_second}
        assert sizes(view)["weights"] == fit.weight_bytes
    in_q8 = sizes(view)["weights"]
    view._quant.value = "f32"
    assert sizes(view)["weights"] > 3 * in_q8
    assert bench._session.settings.quant == "q8_0"
    view._machine.choice.value = "a data sheet…"
    view._machine._numbers["ram_gb"].value = "0.1"
    assert "No, " in settled(bench)
    assert "– tokens/s" in words(view)
    view._machine._numbers["cores"].value = "0"
    assert "cores must be" in words(view)
    assert "No, " not in words(view)


def test_a_machines_file_is_read_again_and_a_missing_one_is_named(bench, on_a_server, tmp_path):
    view, path = on_a_server, tmp_path / "my laptop.json"
    view._machine.choice.value = "a JSON file…"
    assert "Type the path" in words(view)
    view._machine._file.value = f'"{path}"'
    assert "Cannot read" in words(view)
    for ram_gb in (4, 32):
        path.write_text(json.dumps(SHEET | {"ram_gb": ram_gb, "name": MARKUP}))
        assert set(view.data.ram_bytes) == {ram_gb << 30}
    view.redraw()
    assert MARKUP in words(view)
    assert MARKUP not in markup(view)
    view._model.value = str(tmp_path / "nothing.gguf")
    assert "is unknown" in settled(bench)


@pytest.mark.parametrize(
    ("ram_gb", "title", "bars"),
    [(64, "Yes, ", 1), (1.5, "Only with its experts on disk", 2), (0.1, "No, ", 2)],
)
def test_the_title_answers_and_the_bar_passes_the_limit_only_if_it_says_so(ram_gb, title, bars):
    spec = cflow.preset("standard", size="paper", layers=2, experts=64, expert_width=16384)
    fit = cflow.fit(spec, machine=cflow.machine(**SHEET | {"ram_gb": ram_gb}))
    answer = fit_answer(fit, "it")
    assert answer.title.startswith(title)
    *parts, usable = figures(answer.html())[0].data
    ends = [sum(sizes) for sizes in zip(*(part.x for part in parts), strict=True)]
    limit = usable.x[0]
    assert ends[0] / limit == pytest.approx(fit.total_bytes / fit.usable_bytes)
    assert [end <= limit for end in ends] == [one.fits for one in (fit, fit.on_disk)[:bars]]


@pytest.mark.parametrize(
    ("name", "model", "arguments", "cause"),
    [
        ("fit", "nothing.gguf", {"machine": SERVER}, "is unknown"),
        ("fit", None, {"machine": "laptop"}, "The machine must be"),
        ("fit", None, {"context": 0}, "context must be"),
        ("fit", "standard", {"quant": "q9"}, "quant must be"),
        ("fit", "standard", {"top_k": 1}, "top_k cannot apply"),
        ("dag", None, {"context": 64}, 'only to the "fit" view'),
    ],
)
def test_bad_arguments_are_refused(name, model, arguments, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow_lab.view(name, model, **arguments)


@pytest.mark.slow
def test_this_computer_is_measured_first(bench):
    assert "fits on this computer" in words(open_view(bench, "fit"))
