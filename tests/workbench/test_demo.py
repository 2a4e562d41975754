"""Making the demo, by the command and by the button. test_demo_page.py uses the page itself."""

import threading

import pytest

from cflow_lab.cli import main
from cflow_lab.demo import page, recording
from cflow_lab.demo.grid import Grid
from cflow_lab.session import questions
from cflow_lab.session.live import decoder
from cflow_lab.views.results import demo as demo_tab
from lab import PATIENCE, button, click, open_view, our_threads, press, settled, until, words

SMALLEST = ["--dense-delay=0", "--expert-delay=0", "--top-k=2", "--tile=128x256", "--rounds=1"]


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "demo.html"
    path.write_text("the last demo")
    yield path
    assert path.read_text() == "the last demo"
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(recording, "timer_for", lambda *_: pytest.fail("It began to time."))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-k=9"], "--top-k must be"),
        (["--dense-delay=-1"], "--dense-delay must be"),
        (["--tile=12x32"], "multiple of 8"),
        (["--rounds=0"], "rounds must be"),
        (["--dense-delay=1,2,3,4,5", "--expert-delay=1,2,3,4,5", "--top-k=1,3,4,5,6,7,8"], "8 MB"),
    ],
)
def test_a_bad_grid_is_refused_before_the_long_work(flags, message, old_file, no_timing, capsys):
    assert main(["demo", str(old_file), *SMALLEST, *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.ipynb", "must end in .html"), ("demo.html/a.html", "Cannot write")],
)
def test_a_bad_name_is_refused_before_the_long_work(name, message, old_file, no_timing, capsys):
    assert main(["demo", str(old_file.parent / name), *SMALLEST]) == 1
    assert message in capsys.readouterr().err


def test_ctrl_c_keeps_the_old_file(old_file, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(recording, "timer_for", interrupt)
    assert main(["demo", str(old_file), *SMALLEST]) == 130


def test_a_page_of_8_mb_is_not_written(old_file, monkeypatch, capsys):
    monkeypatch.setattr(page, "record", lambda *_: None)
    monkeypatch.setattr(page, "page_html", lambda _: "δ" * 4_000_000)  # of two bytes each
    assert main(["demo", str(old_file), *SMALLEST]) == 1
    assert "the limit is 8 MB" in capsys.readouterr().err


def test_a_grid_is_in_order_and_holds_the_opening_settings():
    grid = Grid(dense_delay=(3, 1, 1), top_k=(8,), tile=((1024, 4096), "row_major", (8, 32)))
    assert grid.steps("dense_delay") == [0, 1, 3]
    assert grid.steps("top_k") == [2, 8]
    assert grid.steps("tile") == ["row_major", (8, 32), (128, 256), (1024, 4096)]


@pytest.fixture
def held_recording(monkeypatch):
    """The button records the smallest grid, and its second sample waits for the event.

    The first two timers are those of the opening settings, on the disk and in RAM.
    """
    monkeypatch.setattr(demo_tab, "_GRID", Grid((), (), (), ()))
    monkeypatch.setattr(questions, "_QUALITY_WORK", 0)
    go_on, events = threading.Event(), []
    timer_for, live_sample = recording.timer_for, decoder.Decoder.sample

    def held(*arguments):
        events.append("demo")
        assert events.count("demo") != 4 or go_on.wait(PATIENCE)
        return timer_for(*arguments)

    monkeypatch.setattr(recording, "timer_for", held)
    monkeypatch.setattr(
        decoder.Decoder, "sample", lambda *given: events.append("live") or live_sample(*given)
    )
    yield go_on, events
    go_on.set()


def test_the_button_records_while_the_live_run_waits(workbench, held_recording):
    go_on, events = held_recording
    bench = workbench(start=True, top_k=3)
    view = open_view(bench, "demo")
    assert view._download.layout.display == "none"
    press(view, "Record a demo")
    until(lambda: events.count("demo") == 4)
    assert "Recording the demo (12%)" in words(view)
    assert button(view, "Record a demo").disabled
    bench.set(top_k=4)  # a knob does not cancel it
    until(lambda: not bench._session.is_opening)
    go_on.set()
    assert "The demo is ready" in settled(bench)
    assert view._download.layout.display is None
    assert view._download.content().startswith(b"<!doctype html>")

    first = events.index("demo")
    assert events[first - 1 : first + 11] == ["live", *["demo"] * 10, "live"]
    assert bench.results[["size", "top_k"]].to_numpy().tolist() == [["tiny", 3], ["tiny", 4]]
    assert bench._session.settings.top_k == 4


def test_the_button_can_be_cancelled(bench, held_recording):
    go_on, events = held_recording
    view = open_view(bench, "demo")
    press(view, "Record a demo")
    until(lambda: events.count("demo") == 4)
    click(bench, "cancel")
    go_on.set()
    until(lambda: not our_threads())
    assert events == ["demo"] * 4
    assert "Cancelled. Try again" in words(view)
    assert "Results wait" not in words(bench)
    assert not button(view, "Record a demo").disabled
    assert view._download.layout.display == "none"


def test_the_first_screen_says_what_it_is_waiting_for(bench, held_recording):
    go_on, events = held_recording
    press(open_view(bench, "demo"), "Record a demo")
    until(lambda: events.count("demo") == 4)
    bench._open_view("overview")  # without waiting for the recording
    overview = bench._views["overview"]
    assert "Stopped. Results wait while recording the demo" in words(bench)
    assert "Press Start" in words(overview)
    press(bench, "Start")
    assert "Paused while recording the demo" in words(bench)
    assert "Press Start" not in words(overview)
    press(bench, "Stop")
    go_on.set()
    assert "Results wait" not in settled(bench)
