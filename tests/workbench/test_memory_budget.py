"""The workbench with a mixture that does not fit its budget."""

import pytest

import cflow
from cflow.runtime.executor import Executor
from cflow.weights.sources import Weights
from cflow_lab.session import memory
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from lab import control, open_view, settled

BUDGET = "20 GB"  # more than any process of these tests holds


@pytest.fixture
def nothing_fits(monkeypatch):
    monkeypatch.setattr(memory, "WORKBENCH_BYTES", 1e15)


def test_auto_is_ram_for_a_model_that_fits_and_changes_no_label():
    subject = Shelf().subject(Settings())
    assert (subject.settings.storage, subject.engine_options["storage"]) == ("auto", "ram")
    assert subject.configuration.label == "arch2_4_combined, tiny (trained)"
    assert subject.configuration.same_as(Shelf().subject(Settings(storage="ram")).configuration)


@pytest.mark.parametrize(("budget", "storage"), [(0, "ram"), ("2 GB", "disk")])
def test_random_weights_go_to_the_disk_only_for_a_budget(budget, storage):
    subject = Shelf().subject(Settings(preset="standard", size="31b", ram_bytes=budget))
    assert subject.configuration.values["storage"] == storage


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
