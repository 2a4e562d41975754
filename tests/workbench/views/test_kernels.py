"""The view of a user's kernels."""

import re

import ipywidgets
import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import cflow
import cflow_lab
from cflow.analysis.cache_walk import walk_kernel
from cflow.studies import own_kernels
from cflow_lab.session.jobs import WORKER
from cflow_lab.widgets.assembly import descendants
from lab import markup, words

ROWS, COLUMNS = 32, 2048
MACHINE = cflow.machine("xeon-e5-2650").replace(l1_bytes=8192)


@numba.njit
def plain(w, x, y):
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            y[i] += w[i, j] * x[j]


@numba.njit
def tiled(w, x, y):
    for start in range(0, w.shape[1], 256):
        for i in range(w.shape[0]):
            for j in range(start, min(start + 256, w.shape[1])):
                y[i] += w[i, j] * x[j]


@numba.njit
def faulty(w, x, y):
    """The number of rows chooses the fault, so that one compilation serves them all."""
    rows, columns = w.shape
    for i in range(rows):
        for j in range(columns - (rows == 2) + (rows == 3)):
            y[i] += w[i, j] * x[j]
    if rows == 4:
        w[1, 1] = 7
    y[0] += 0 // (rows - 5)
    while rows in (6, 16):
        y[0] += 1


def kernels_view(kernels, shape=(ROWS, COLUMNS), machine=MACHINE):
    return cflow_lab.view("kernels", kernels=kernels, shape=shape, machine=machine)


@pytest.fixture(scope="module")
def view():
    made = kernels_view({"plain": plain, "<b>tiled": tiled})
    yield made
    made.close()


def test_the_misses_are_those_that_the_loops_must_have(view):
    data = view.data.set_index("kernel")
    assert list(data.index) == ["plain", "<b>tiled", "NumPy", "the engine"]
    assert data.is_right.all() and (data.seconds > 0).all()
    w_lines, x_lines, y_lines = ROWS * COLUMNS // 16, COLUMNS // 16, ROWS // 16
    assert list(data.compulsory_misses[:2]) == [w_lines + x_lines + y_lines] * 2
    assert data.capacity_misses["plain"] == (ROWS - 1) * x_lines  # x and a row do not both fit
    assert data.l1_misses["<b>tiled"] == pytest.approx(w_lines + x_lines, rel=0.01)
    assert data.l1_misses["the engine"] == pytest.approx(w_lines + x_lines, rel=0.1)
    assert data.filter(like="misses").loc["NumPy"].isna().all()
    text = words(markup(view))
    assert "cannot be traced" in text and "E5-2650, changed (L1: 8 KiB, 8-way" in text
    assert "&lt;b&gt;tiled has" in markup(view) and "<b>tiled" not in markup(view)


def test_it_has_a_figure_and_can_be_saved(view, tmp_path):
    capacity = next(trace for trace in view.figure.data if trace.name == "capacity")
    assert capacity.x[0] == view.data.capacity_misses[0]
    view.save(tmp_path / "kernels.html")
    page = (tmp_path / "kernels.html").read_text(encoding="utf-8")
    assert "shape=(32, 2048)" in page and "In slow motion" in page


def test_the_animation_is_wide_enough_for_the_tiles_and_follows_the_slider(view):
    step = next(one for one in descendants(view) if isinstance(one, ipywidgets.IntSlider))
    counts = []
    for value in (0, step.max):
        step.value = value
        found = re.findall(r"([\d,]+) misses in all", markup(view))
        counts.append([int(count.replace(",", "")) for count in found])
    assert "16×1,024" in markup(view) and "(4 KiB, 8-way" in markup(view)
    assert counts[1] == [2 * 16 * 64, 17 * 64] and max(counts[0]) < 40


def test_a_walk_shows_the_lines_that_were_used_last():
    l1 = MACHINE.replace(l1_bytes=9 * 64, l1_ways=9).caches[0]  # one line of y, four of w and of x
    half, whole = walk_kernel(plain, (2, 128), l1, 2, lambda *_: None)
    latest = np.arange(8) >= 4
    assert np.array_equal(half.weights, [latest, [False] * 8])
    assert np.array_equal(whole.weights, [[False] * 8, latest])
    assert np.array_equal(half.activations, latest)
    assert half.done.sum(axis=1).tolist() == [8, 0] and whole.misses == (16, 16)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (2, r"y\[0\] is .* should be .* 2 of 2"),
        (3, "index 50 is out of range for the array w"),
        (4, "may write only to y"),
        (5, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_has_its_message_and_spoils_no_other(rows, message):
    data = kernels_view([faulty, plain.py_func, plain], (rows, 50)).data
    assert list(data.kernel[:3]) == ["faulty", "plain", "plain (2)"]
    assert re.search(message, data.message[0]) and "@numba.njit" in data.message[1]
    assert not data.is_right[:2].any() and data.seconds[:2].isna().all()
    assert data.is_right[2:].all() and data.seconds[2:].notna().all()


def test_an_endless_kernel_is_given_up(monkeypatch):
    monkeypatch.setattr(own_kernels, "_PATIENCE_SECONDS", 0.3)
    assert "never end" in kernels_view(faulty, (6, 50)).data.message[0]
    only_when_small = kernels_view(faulty, (17, 50))
    assert only_when_small.data.is_right.all()
    assert re.search("cannot be shown.*never end", markup(only_when_small))


def test_interrupting_the_cell_stops_an_endless_kernel(monkeypatch):
    def interrupted(view, seconds=None):
        assert not view._session.wait(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(own_kernels, "_PATIENCE_SECONDS", 600)
    monkeypatch.setattr("cflow_lab.widgets.view.View.wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kernels_view(faulty, (6, 50))
    assert WORKER.wait(60)


def test_the_roof_is_the_best_way_to_read_the_matrixs_bytes(monkeypatch):
    def ways(size_bytes):
        return [lambda: size_bytes / 1e9, lambda: size_bytes / 4e9]

    monkeypatch.setattr(own_kernels, "ways_to_read", ways)
    data = kernels_view(plain, (8, 64)).data
    assert list(data.share_of_roof) == pytest.approx(list(8 * 64 * 4 / data.seconds / 4e9))


def test_numpy_is_timed_on_one_thread(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before, seen = threads(), set()
    monkeypatch.setattr(own_kernels, "_turn", lambda call, _: seen.update(threads()) or call())
    kernels_view(plain, (8, 64))
    assert seen == ({1} if before else set()) and threads() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": None}, "kernels must be"),
        ({"kernels": [plain, 3]}, "kernels must be"),
        ({"shape": 1024}, r"\(rows, columns\)"),
        ({"shape": (0, 8)}, "rows"),
        ({"shape": (10**6, 10**6)}, "memory"),
        ({"machine": "pentium"}, "The machine must be"),
        ({"quant": "q4_0"}, "no settings"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow_lab.view("kernels", **{"kernels": [plain]} | options)
