"""The workbench without a browser: its first screen, its controls and its public methods."""

import ast
import dataclasses
import gc
import html
import json
import re
import threading
import weakref
from contextlib import closing
from pathlib import Path

import ipywidgets
import pytest

import cflow
import cflow_lab
from cflow.host.caches import Cache
from cflow_lab.session import wall
from cflow_lab.session.live import conversation
from cflow_lab.session.scenarios import SCENARIOS
from cflow_lab.session.settings import DECLARATIONS, Settings
from cflow_lab.session.shelf import Shelf
from cflow_lab.views.tabs import TABS
from lab import (
    MARKUP,
    button,
    click,
    control,
    figures,
    markup,
    open_view,
    our_threads,
    press,
    settled,
    type_beside,
    until,
    words,
)
from slow_hub import slow_hub

SPEED = r"[\d,.]+ tokens/s"
TEMPLATE = "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"


@pytest.mark.slow
def test_the_memory_wall_opens_undelayed_and_each_knob_shows(workbench):
    bench = workbench(scenario="memory wall", start=True)
    text = words(bench)
    assert "emulated slow disk" in text
    assert "18 blocks in 18 steps" in text
    assert re.search(f"{SPEED} at the opening settings Measured live on 1 thread; random", text)
    assert "Measured on a small model trained with these delays" in text
    assert "Written by the small trained model Once upon a time" in text
    assert "δd 0 → 1" in settled(bench, dense_delay=1)
    assert "18 blocks in 12 steps" in words(bench)
    assert "2 blocks can run side by side" in words(bench)
    settled(bench, dense_delay=0, top_k=6)
    settled(bench, top_k=2, tile_rows=8, tile_columns=32)
    opening, delayed, more_experts, small_tiles = bench.results.itertuples()
    assert more_experts.l1_misses > 1.1 * opening.l1_misses < small_tiles.l1_misses
    assert delayed.perplexity != opening.perplexity == small_tiles.perplexity
    assert len(set(bench.results.disk_gb_per_second)) == 1  # nothing was timed on the first guess

    press(bench, "Try ordinary")
    assert "Ordinary conditions" in settled(bench)
    assert "emulated slow disk" not in words(bench)
    assert list(bench.results.iloc[-1][["storage", "activations"]]) == ["ram", "int8"]
    assert "at the opening settings" in words(bench) and bench.change is None
    settled(bench, dense_delay=1)  # a move is now judged in RAM, and not against the slow disk
    assert "δd 0 → 1" in words(bench) and "storage disk → ram" not in words(bench)
    press(bench, "Back to the slow disk")
    assert "emulated slow disk" in settled(bench)
    press(bench, "Reset")
    assert "at the opening settings" in settled(bench)


@pytest.mark.parametrize(("l1", "last"), [(32, 6), (48, 36), (128, 16), (32, 1152)])
def test_the_walls_geometry_follows_the_caches(monkeypatch, l1, last):
    caches = (Cache(l1 << 10, 8, False), Cache(last << 20, 16, True))
    monkeypatch.setattr(
        wall, "machine", lambda: dataclasses.replace(cflow.machine(), caches=caches)
    )
    spec = wall.preset_spec("standard", wall.WALL)
    assert 4 * spec.dense_width == 2 * (l1 << 10)
    assert min(last << 20, 40e6) < cflow.traffic(spec).streamed_bytes < 70e6


def test_a_plain_workbench_keeps_the_released_defaults(bench):
    released = {"preset": "arch2_4_combined", "size": "tiny", "chat": False, "threads": 0}
    released |= {"activations": "int8", "storage": "auto", "quant": "q4_0", "dense_delay": None}
    assert vars(bench._session.settings).items() >= released.items()
    assert len(TABS) <= 7


def test_a_stopped_workbench_shows_no_other_settings_speed_or_story(workbench):
    bench = workbench(start=True)
    open_view(bench, "machine")
    assert "the current settings" in markup(bench._views["machine"])  # the roofline's star
    open_view(bench, "overview")
    press(bench, "Stop")
    old_speed = re.search(SPEED, settled(bench))[0]
    text = settled(bench, size="paper", dense_delay=0)
    report = bench.report()
    assert "the current settings" not in str([one.data for one in figures(report)])
    for page in (text, words(re.sub("<script.*?</script>", "", report, flags=re.S))):
        assert old_speed not in page
        assert "– tokens/s Press Start" in page
    assert old_speed in settled(bench, size="tiny", dense_delay=None)


def test_the_report_is_whole_at_once_and_keeps_opened_views(workbench):
    bench = workbench(wait=False, size="paper", prompt=f"</div>{MARKUP}")
    assert "critical path carries 6.75 MiB" in bench.report()
    open_view(bench, "traffic")
    open_view(bench, "overview")
    bench.set(dense_delay=0, expert_delay=0)
    report = bench.report()
    assert "critical path carries 16.5 MiB" in report
    assert "A token reads 32.5 MiB of weights" in report
    assert "carries 6.75" not in report
    assert MARKUP not in report
    assert not re.search(r"<link|<script[^>]*\bsrc=", report)  # it needs no network


def test_measure_adds_a_row_with_every_setting(bench):
    assert bench.results.empty
    assert set(bench.results) >= {*DECLARATIONS, "tokens_per_second"}
    bench.set(top_k=3)
    row = bench.measure()
    bench.measure()
    results = bench.results
    assert list(results.method) == ["drawing paused"] * 2
    assert results.tokens_per_second[0] == row["tokens_per_second"] > 0
    assert (row["top_k"], row["dense_delay"], row["threads"]) == (3, 1, 1)  # as they took effect
    assert "Measured with drawing paused" in words(bench)
    bench.set(top_k=99)
    with pytest.raises(cflow.CflowError, match=r"Nothing was timed.*top_k"):
        bench.measure()


def test_a_click_on_a_row_or_a_point_goes_back(workbench):
    bench = workbench(start=True)
    settled(bench, dense_delay=2)
    settled(bench, top_k=4)
    view = open_view(bench, "tried")
    points = set(re.findall(r"go:\d+", str([one.data for one in figures(view)])))
    assert points == {"go:1", "go:2", "go:3"}
    bench._link._handle_custom_msg({"click": "go:2"}, [])
    assert "δd 2 (current)" in settled(bench)
    assert (control(bench, "dense_delay").value, control(bench, "top_k").value) == (2, 2)
    click(bench, "go:1:row")
    settled(bench)
    assert bench._session.settings == Settings()


def test_a_click_on_a_node_shows_its_shapes_bytes_misses_and_time(bench):
    click(bench, "node:dense.2")
    misses = cflow.misses(cflow.load("arch2_4_combined")).by_node["dense.2"][0]
    details = (
        r"dense.2 : gate 384×96, up 384×96, down 96×384. Reads 61.1 KiB of weights; "
        rf"{misses:,} L1 misses \(simulated\); [1-9][\d.]* [µm]s \(measured\)"
    )
    assert re.search(details, settled(bench))


def test_the_position_sets_the_kv_caches_bytes(bench):
    # 6 layers × keys and values × 96 wide × 2 bytes, for each position within the window of 256
    for position, kib in ((99, 100 * 2.25), (4096, 256 * 2.25)):
        assert f"of weights + {kib:.0f} KiB of KV" in settled(bench, position=position)


def test_the_stand_in_says_what_it_was_trained_for(bench):
    assert "trained with these delays and top-2" in settled(bench, top_k=1)
    assert "trained with other delays" in settled(bench, expert_delay=5)
    text = settled(bench, size="deep", expert_delay=9)
    assert "No trained model has this wiring" in text
    assert "There is no text" in text


def test_stop_ends_the_threads_and_start_works_again(workbench):
    bench = workbench(start=True, threads=2, storage="disk")
    press(bench, "Stop")
    until(lambda: not our_threads())
    assert "Stopped." in words(bench)
    samples = list(bench._session.live.samples)
    press(bench, "Start")
    until(lambda: list(bench._session.live.samples) != samples)
    assert "Measured live on 2 threads" in words(bench)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("model", MARKUP, "is unknown"), ("top_k", 99, "top-k must be"), ("tile_rows", 65, "of 8")],
)
def test_a_refusal_is_shown_and_the_last_good_settings_go_on(workbench, name, value, cause):
    bench = workbench(start=True)
    part = control(bench, name)
    before, part.value = part.value, value
    assert cause in settled(bench)
    assert bench._session.settings == Settings()
    assert part.value == (value if name == "model" else before)  # a name stays, to be mended
    assert MARKUP not in markup(bench)
    latest = bench._session.live.samples[-1]
    until(lambda: bench._session.live.samples[-1] is not latest)


@pytest.mark.slow
def test_a_model_too_large_to_run_shows_why_and_no_speed(workbench, monkeypatch):
    monkeypatch.setenv("MEM_LIMIT", str(12 << 30))
    bench = workbench(start=True)
    bench.set(size="31b")
    until(lambda: "iB of memory" in words(bench))
    assert "– tokens/s" in words(bench)
    assert "48 blocks" in words(bench)


def test_an_empty_prompt_stops_only_the_text(workbench):
    text = settled(workbench(start=True), prompt="", dense_delay=2)
    assert "The prompt is empty" in text
    assert "Once upon" not in text
    assert re.search(f"{SPEED}.*δd 1 → 2( took| left|: the computer was too busy)", text)


@pytest.mark.parametrize("text", ["0.5", "0,5", "-1", "1e1", "two", "", "nan", MARKUP])
def test_what_is_no_whole_number_is_refused_and_never_run(bench, text):
    type_beside(bench, "expert_delay", text)
    assert "δe must be a whole number" in settled(bench)
    assert bench._session.settings == Settings()
    knob = control(bench, "expert_delay")
    assert (knob.scale["texts"][knob.scale["index"]], knob.answered) == ("2", text)
    assert MARKUP not in markup(bench)


def test_a_move_is_answered_only_with_its_own_value(bench):
    knob, answers = control(bench, "top_k"), []
    knob.observe(
        lambda c: answers.append((c.new, knob.scale["texts"][knob.scale["index"]])), "answered"
    )
    for text in "2345456":
        type_beside(bench, "top_k", text)
    settled(bench)
    assert answers[-1] == ("6", "6")
    assert all(move == shown for move, shown in answers)


def test_one_knob_sets_the_tiles_rows_and_columns(bench):
    knob = control(bench, "tile")
    tiles = []
    for text in [*knob.scale["texts"][:3], "24 x 96"]:
        type_beside(bench, "tile", text)
        settled(bench)
        tiles.append(bench._session.subject.settings.tile)
    assert tiles == ["row_major", (8, 32), (16, 64), (24, 96)]
    for text, cause in (("64", "rows by columns"), ("9x32", "multiple of 8")):
        type_beside(bench, "tile", text)
        assert cause in settled(bench)
    assert knob.scale["texts"][knob.scale["index"]] == "24×96"


@pytest.mark.slow
def test_a_step_stays_until_it_is_done_and_then_stays_done(workbench):
    bench = workbench(scenario="memory wall")

    def next_after(**settings):
        settled(bench, **settings)
        return re.findall(r'data-next="(\w+)"', markup(bench))

    assert next_after() == next_after(top_k=3) == ["dense_delay"]
    assert next_after(dense_delay=1) == next_after(expert_delay=1) == ["expert_delay"]
    assert next_after(expert_delay=2) == ["tile"]
    press(bench, "Reset")
    assert next_after() == ["tile"]
    assert next_after(row_major=True) == ["conditions"]
    press(bench, "Try ordinary")
    assert next_after() == []
    assert markup(bench).count('class="cf-done"') == 5


def test_a_control_that_does_not_apply_says_why(bench):
    assert "This model has no experts." in settled(bench, preset="arch1", row_major=True)
    knobs = ("dense_delay", "expert_delay", "top_k", "tile_rows")
    assert [control(bench, name).disabled for name in knobs] == [False, True, True, True]
    settled(bench, preset="arch2_4_sync")
    assert [control(bench, name).value for name in knobs] == [1, 0, 2, 128]


def test_another_model_or_size_brings_what_it_needs():
    ternary = Settings(dense_delay=3, top_k=5).moved(preset="ssm_ternary_moe")
    assert ternary == Settings(preset="ssm_ternary_moe", quant="ternary")
    assert ternary.moved(model="other.cflow").quant == "q4_0"
    assert ternary.moved(preset="standard", top_k=3) == Settings(preset="standard", top_k=3)
    assert Settings(size="deep", expert_delay=20).moved(size="8b").expert_delay == 4
    assert ternary.replace(size="paper", top_k=30).moved(size="tiny").top_k == 16


@pytest.mark.parametrize(
    "pasted", [" a/b ", '"a/b"', "'a/b'\n", "“a/b”", '" a/b"', "https://huggingface.co/a/b"]
)
def test_a_pasted_name_loses_its_spaces_and_quotes(pasted):
    assert Settings().moved(model=pasted).model == "a/b"


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "real" not in name])
def test_a_scenarios_hint_lasts_only_while_it_is_true(bench, name):
    hint = html.escape(SCENARIOS[name].hints[0].text)
    for _ in range(2):
        bench._sidebar.scenario.value = name
        bench.stop()
        until(lambda: hint in markup(bench))
        bench.set(preset="arch1", size="tiny")
        assert hint not in markup(bench)
        until(lambda: "arch1, tiny" in words(bench))
    assert "cf-error" not in markup(bench)
    with pytest.raises(cflow.CflowError, match="memory wall"):
        cflow_lab.Workbench(scenario="wall")


@pytest.mark.parametrize(
    ("arguments", "opening"),
    [
        ({}, ("standard", "wall", "disk")),
        ({"scenario": "memory wall", "top_k": 3}, ("standard", "wall", "disk")),
        ({"size": "paper"}, ("arch2_4_combined", "paper", "auto")),
        ({"top_k": 3}, ("arch2_4_combined", "tiny", "auto")),
    ],
)
def test_only_a_bare_workbench_opens_on_the_memory_wall_by_itself(tmp_path, arguments, opening):
    with closing(cflow_lab.Workbench(start=False, **arguments)) as bench:
        bench.save(tmp_path / "state.json")
    until(lambda: not our_threads())
    saved = json.loads((tmp_path / "state.json").read_text())["settings"]
    assert (saved["preset"], saved["size"], saved["storage"]) == opening


@pytest.fixture
def model(shipped):
    """One that can chat."""
    card = dataclasses.replace(shipped.card, chat_template=TEMPLATE)
    return cflow.Model(shipped.spec, shipped.weights, shipped.tokenizer, card)


def test_a_reply_that_is_cut_short_says_so_and_goes_on(workbench, model, monkeypatch):
    monkeypatch.setattr(conversation, "TEXT_TOKENS", 7)
    bench = workbench(model, prompt="Who is Tim?")
    for length in (7, 14, 21):
        with cflow.Engine(model) as engine:
            reply = engine.sequence().chat("Who is Tim?", max_tokens=length)
            expected = words("".join(token.text for token in reply))
        assert f"Who is Tim? {expected}… (cut short) Go on" in settled(bench)
        click(bench, "go-on")


def test_reset_keeps_the_chat(workbench, model):
    bench = workbench(model)
    settled(bench, prompt="Who is Sue?")
    bench._shown._next_question.value = "And her dog?"
    chat = re.search(r"Who is Sue\?.*And her dog\?.{20}", settled(bench))[0]
    settled(bench, top_k=1)
    press(bench, "Reset")
    assert chat in settled(bench)
    assert bench._session.settings.top_k is None


def test_a_follow_up_question_continues_the_chat(workbench, model):
    bench = workbench(model, prompt="Who is Tim?")
    box = bench._shown._next_question
    box.value = MARKUP
    with cflow.Engine(model, context=4096) as engine:
        chat = engine.sequence()
        first, second = (
            "".join(token.text for token in chat.chat(asked, max_tokens=200))
            for asked in ("Who is Tim?", MARKUP)
        )
    shown = settled(bench).replace("… (cut short)", "")
    assert " ".join(f"Who is Tim? {first} {MARKUP} {second}".split()) in shown
    assert box.value == ""
    assert MARKUP not in markup(bench)
    assert MARKUP in settled(bench, top_k=1)  # the same questions, put to the changed model
    assert MARKUP not in settled(bench, prompt="Who is Sue?")
    settled(bench, chat=False)
    assert box.layout.display == "none"


def test_an_instruction_model_answers_and_the_answer_stays(workbench, hub_model):
    name = hub_model().spec.name
    bench = workbench(start=True)
    control(bench, "model").value = name
    control(bench, "prompt").value = "What is the capital of France?"
    answer = re.search(r"France\? (.*Paris[^<]*)", settled(bench))[0]
    samples = bench._session.live.samples
    latest = samples[-1]
    until(lambda: len(samples) > 3 and latest not in list(samples)[-3:])
    assert answer in words(bench)
    settled(bench, dense_delay=1)
    assert "which was not trained for this wiring" in words(bench)
    perplexity = bench.results.perplexity
    assert perplexity.iloc[-1] > 100 * perplexity.iloc[-2]  # its own, not the tiny model's
    assert "this setting" not in words(open_view(bench, "quality"))


def test_a_slow_download_blocks_nothing_and_can_be_cancelled(workbench, tmp_path):
    with slow_hub(tmp_path) as hub:
        bench = workbench()
        control(bench, "model").value = f' "{hub.repository}" '
        settled(bench)
        press(bench._notices, "Download")
        assert hub.stalled.wait(120)
        control(bench, "tile_rows").value = 8
        until(lambda: "Tile rows 128 → 8" in words(bench))
        control(bench, "top_k").value = 99
        until(lambda: "top-k must be" in words(bench))
        assert f"Fetching {hub.repository}" in words(bench)
        assert not bench.wait(0.1)
        press(bench, "Cancel the download")
        assert "Fetching" not in settled(bench)
        assert bench._session.settings == Settings(tile_rows=8)
        assert button(bench, "Cancel the download").layout.display == "none"

        bench.set(model=hub.repository)
        bench.set(dense_delay=1)
        control(bench, "expert_delay").value = 1  # for the model in sight; the new one has none
        hub.release()
        assert "2 blocks in 1 step" in settled(bench)


def test_a_failed_first_download_keeps_the_other_arguments(workbench, tmp_path):
    with slow_hub(tmp_path):
        bench = workbench("nobody/nothing", tile_rows=64)
    assert "is unknown" in words(bench)
    settled(bench, model="")
    assert bench._session.settings == Settings(tile_rows=64)


def test_close_frees_the_weights(workbench):
    bench = workbench(start=True, size="paper")
    press(open_view(bench, "compare"), "Pin")
    weights = weakref.ref(bench._session.subject.model.weights)
    bench.close()
    until(lambda: not our_threads())
    gc.collect()
    assert weights() is None
    assert "size='paper'" in words(bench.report())


def test_close_leaves_no_widget_behind(workbench):
    """One that refers to a closed widget stops all of them from coming back after a reload."""
    before = set(ipywidgets.widgets.widget._instances)
    bench = workbench(wait=False)
    for tab in TABS:
        for name in tab.views:
            bench._open_view(name)
    bench.close()
    assert set(ipywidgets.widgets.widget._instances) <= before


def test_a_failing_observer_does_not_end_the_worker(bench, caplog):
    bench._session.listeners.append(lambda _: 1 / ("worker" not in threading.current_thread().name))
    settled(bench, top_k=3)
    assert "ZeroDivisionError" in caplog.text
    bench._session.listeners.pop()
    assert "A token reads" in words(open_view(bench, "traffic"))
    assert bench.measure()["top_k"] == 3


def test_a_file_that_has_changed_is_loaded_again(tmp_path):
    shelf, settings = Shelf(), Settings(model=str(tmp_path / "model.safetensors"))
    subjects = []
    for name in ("standard", "dense0_expert1"):
        cflow.save(cflow.load(name), settings.model)
        subjects.append(shelf.subject(settings.replace(expert_delay=0)))
        assert subjects[-1].spec.name == name
    old, new = (subject.configuration for subject in subjects)
    assert not new.same_as(old)
    assert "another version of its file" in new.changes(old)


@pytest.mark.slow
def test_running_a_cell_again_replaces_its_workbench_and_two_cells_keep_two(workbench, monkeypatch):
    from cflow_lab.widgets import replacing

    request = {}
    monkeypatch.setattr(
        "IPython.get_ipython", lambda: type("Shell", (), {"get_parent": lambda _: request})()
    )
    monkeypatch.setattr(replacing, "_made", {})
    made = []
    for run, cell in enumerate(["other", *["same"] * 20]):
        request |= {"metadata": {"cellId": cell}, "header": {"msg_id": run}}
        made.append(workbench(start=True, wait=False))
    assert all(re.search(SPEED, settled(bench)) for bench in (made[0], made[-1]))
    assert [bench._session.live.running for bench in made] == [True, *[False] * 19, True]


@pytest.mark.slow
def test_opening_the_workbench_never_imports_torch(run_python):
    program = """
        import sys, cflow_lab
        bench = cflow_lab.Workbench()
        bench._open_view("train")
        bench.wait()
        print(list(bench._views), {"torch", "transformers"} & sys.modules.keys())
    """
    assert run_python(program).strip() == "['overview', 'train'] set()"


def test_the_command_would_run_the_first_notebooks_own_code():
    """JupyterLab runs that cell by itself only if it holds the code that the extension expects."""
    script = Path(cflow_lab.__file__).parent / "cli/labextensions/cflow-lab-opener/opener.js"
    code = ast.literal_eval(re.search("const CODE = ('.*');", script.read_text("utf-8"))[1])
    notebook = Path(__file__).parents[2] / "notebooks/00_workbench.ipynb"
    assert "".join(json.loads(notebook.read_text("utf-8"))["cells"][0]["source"]) == code
