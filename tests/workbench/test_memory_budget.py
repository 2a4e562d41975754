"""The workbench with a mixture that does not fit its budget."""

import weakref

import pytest

import cflow
from cflow.host import limits, promises
from cflow.runtime.executor import Executor
from cflow.runtime.storage import choose_storage
from cflow.weights.packing import Weights
from cflow_lab.session import memory
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from lab import control, open_view, settled

BUDGET = "20 GB"  # more than any process of these tests holds
# 1.4 GB of weights, nearly all of them experts. They are never made.
MIXTURE = cflow.preset("standard", size="tiny", experts=128, expert_width=11264)


@pytest.fixture
def nothing_fits(monkeypatch):
    monkeypatch.setattr(memory, "budget_bytes", lambda _: 0)


@pytest.fixture
def hold(monkeypatch):
    """Sets what the process holds of a computer that has 4 GB."""

    def set_held(size_bytes):
        for module in (limits, memory):
            monkeypatch.setattr(module, "process_bytes", lambda: int(size_bytes))
        monkeypatch.setattr(limits, "available_bytes", lambda: int(4e9 - size_bytes))

    monkeypatch.setattr(promises, "_holders", weakref.WeakSet())  # other tests leave engines open
    monkeypatch.setattr(memory, "total_bytes", lambda: 4 * 10**9)
    return set_held


def test_auto_is_ram_for_a_model_that_fits_and_changes_no_label():
    subject = Shelf().subject(Settings())
    assert (subject.settings.storage, subject.engine_options["storage"]) == ("auto", "ram")
    assert subject.configuration.label == "arch2_4_combined, tiny (trained)"
    assert subject.configuration.same_as(Shelf().subject(Settings(storage="ram")).configuration)


@pytest.mark.parametrize(("budget", "storage"), [(0, "ram"), ("2 GB", "disk")])
def test_random_weights_go_to_the_disk_only_for_a_budget(budget, storage):
    subject = Shelf().subject(Settings(preset="standard", size="31b", ram_bytes=budget))
    assert subject.configuration.values["storage"] == storage


def subject_of(shelf, **settings):
    return shelf.subject(shelf.first_settings(MIXTURE, Settings(), settings))


@pytest.mark.parametrize("budget", ["4 GB", "100 GB"])
@pytest.mark.parametrize(("data_bytes", "storage"), [(1e9, "ram"), (2.8e9, "disk")])
def test_a_notebooks_own_data_is_not_free_memory(hold, budget, data_bytes, storage):
    shelf = Shelf()
    hold(0.3e9)
    assert not shelf.subject(Settings()).fills_memory
    hold(data_bytes)
    subject = subject_of(shelf, ram_bytes=budget)
    assert choose_storage(subject.model, subject.engine_options).storage == storage


def test_what_the_earlier_settings_hold_is_free_memory(hold):
    shelf = Shelf()
    hold(1.5e9)
    assert not subject_of(shelf, ram_bytes="4 GB").fills_memory
    hold(2.9e9)
    assert not subject_of(shelf, ram_bytes="4 GB", tile_rows=64).fills_memory
    assert subject_of(shelf, ram_bytes="2 GB").fills_memory


def test_a_budget_must_be_a_size():
    with pytest.raises(cflow.CflowError, match="ram_bytes must be"):
        Settings(ram_bytes=4)


def test_a_mixture_that_does_not_fit_is_never_whole_in_ram_nor_open_twice(
    workbench, nothing_fits, monkeypatch
):
    executors, open_before, make = [], [], Executor.__init__

    def counted(self, *arguments, **keywords):
        open_before.append(sum(not other.crew.closed for other in executors))
        make(self, *arguments, **keywords)
        executors.append(self)

    loaded_whole = []
    monkeypatch.setattr(Executor, "__init__", counted)
    monkeypatch.setattr(Weights, "packed", lambda *arguments: loaded_whole.append(arguments))
    bench = workbench("standard", ram_bytes=BUDGET, start=True)
    text = settled(bench)
    assert "It does not fit in 20 GB" in text and "cache hits" in text
    assert control(bench, "expert_cache").disabled
    open_view(bench, "timeline")
    assert len(executors) > 2 and not any(open_before) and not loaded_whole
    assert bench.results.expert_cache_bytes[0] == cflow.load("standard").layout().bank_bytes
