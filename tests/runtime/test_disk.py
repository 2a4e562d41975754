"""Weights from disk: the same logits, exactly the chosen bytes, and no hang when a read fails."""

import errno
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cflow
from cflow.host import direct_io
from cflow.plan.plan import Arena
from equations import decoded_logits, random_case


@pytest.mark.parametrize("seed", range(8))
def test_logits_are_bit_identical_from_disk(tmp_path, seed):
    case = random_case(3 * seed, layers=6, dense_delay=seed % 3, expert_delay=seed % 7)
    model = case.model.replace(quant="q4_0")
    with cflow.Engine(model) as engine:
        expected = engine.logits(case.ids)
    path = tmp_path / f"model{['.cflow', '.vflow'][seed // 2 % 2]}"
    cflow.save(model, path)
    for source, storage, stream, schedule in [
        (model, "disk", "experts", "dataflow"),
        (cflow.load(path), "disk", "experts", "barrier"),
        (cflow.load(path), "disk_blocking", "experts", "dataflow"),
        (cflow.load(path), "disk", "all", "dataflow"),
        (cflow.load(path), "disk_blocking", "all", "decoupled"),
    ]:
        with cflow.Engine(
            source, storage=storage, stream=stream, schedule=schedule, threads=case.threads
        ) as engine:
            np.testing.assert_array_equal(engine.logits(case.ids), expected)
            np.testing.assert_array_equal(decoded_logits(engine, case.ids[:9]), expected[:9])


def test_shared_blocks_can_be_streamed():
    model = cflow.load("arch5")
    with (
        cflow.Engine(model) as plain,
        cflow.Engine(model, storage="disk", stream="all") as streamed,
    ):
        np.testing.assert_array_equal(decoded_logits(streamed, [3, 4]), plain.logits([3, 4]))
        assert streamed.disk_bytes >= 2 * cflow.traffic(model.spec).layer_bytes
    with pytest.raises(cflow.CflowError, match="no experts to leave on disk"):
        cflow.Engine(model, storage="disk")


@pytest.mark.parametrize("storage", ["disk", "disk_blocking"])
def test_exactly_the_chosen_experts_are_fetched(monkeypatch, storage):
    reads, real = [], direct_io.DirectFile.read_into
    monkeypatch.setattr(
        direct_io.DirectFile,
        "read_into",
        lambda self, target, at: (reads.append((at, len(target))), real(self, target, at)),
    )
    spec = cflow.preset("arch2_4_combined", vocab_size=64, dense_width=64, top_k=3)
    expert_bytes = 3 * 512 * 512 * 18 // 32
    with cflow.Engine(cflow.random_model(spec), storage=storage) as engine:
        engine.logits([7])
        banks, chosen = engine.executor.packed.layout.banks, engine.executor.chosen_experts()
        assert sorted(reads) == sorted(
            (4096 + banks[node].offsets[e], expert_bytes) for node in chosen for e in chosen[node]
        )
        assert engine.disk_bytes == 6 * 3 * expert_bytes


@pytest.mark.parametrize(
    ("storage", "delay", "layers_ahead"), [("disk", 2, 3), ("disk", 0, 1), ("disk_blocking", 2, 1)]
)
def test_reads_stay_in_flight_for_the_delay(monkeypatch, shipped, storage, delay, layers_ahead):
    gate, real = threading.Event(), direct_io.DirectFile.read_into
    monkeypatch.setattr(
        direct_io.DirectFile, "read_into", lambda *arguments: (gate.wait(), real(*arguments))
    )
    with cflow.Engine(shipped.replace(expert_delay=delay), storage=storage, threads=1) as engine:
        program, requested = engine.executor.decoder, []
        real_run = engine.executor.workers._run

        class Watcher:
            address = real_run.address

            @staticmethod
            def ctypes(*arguments):
                status = real_run.ctypes(*arguments)  # it returns once it has run out of work
                requested.append(
                    sum(
                        bool(task.fetch and program.counters[n])
                        for n, task in enumerate(program.plan.tasks)
                    )
                )
                gate.set()
                return status

        engine.executor.workers._run = Watcher
        engine.logits([1])
    assert requested[0] == layers_ahead


def test_a_read_error_raises_and_the_next_run_works(monkeypatch, shipped):
    real, calls = direct_io.DirectFile.read_into, iter(range(10**6))

    def failing(*arguments):
        if next(calls) == 30:
            raise OSError(errno.EIO, "Input/output error")
        real(*arguments)

    with cflow.Engine(shipped, storage="disk", threads=2) as engine:
        expected = engine.logits(range(6))
        monkeypatch.setattr(direct_io.DirectFile, "read_into", failing)
        with pytest.raises(cflow.CflowError, match="Input/output error"):
            engine.logits(range(6))
        np.testing.assert_array_equal(engine.logits(range(6)), expected)


def test_a_file_that_loses_its_experts_raises(tmp_path, shipped):
    cflow.save(shipped, tmp_path / "model.cflow")
    with cflow.Engine(cflow.load(tmp_path / "model.cflow"), storage="disk") as engine:
        os.truncate(
            tmp_path / "model.cflow",
            4096 + engine.executor.packed.layout.banks["experts.3"].offsets[0],
        )
        with pytest.raises(cflow.CflowError, match="shorter"):
            engine.logits([1])


@pytest.mark.skipif(sys.platform != "linux", reason="the modes are Linux's")
def test_the_mode_in_effect_is_reported(monkeypatch, shipped):
    with cflow.Engine(shipped) as engine:
        expected = engine.logits([1, 2])
    monkeypatch.setattr(direct_io, "_open_direct", lambda _: None)
    monkeypatch.delattr(os, "preadv")  # as on Windows
    monkeypatch.delattr(os, "pread")
    with cflow.Engine(shipped, storage="disk", disk_gb_per_second=1) as engine:
        assert engine.storage_mode.endswith("RAM, capped at an emulated 1 GB/s")
        np.testing.assert_array_equal(engine.logits([1, 2]), expected)
    assert direct_io._file_system(Path("/dev/shm/anything")) == "tmpfs"


def test_even_a_small_pool_of_buffers_lies_on_whole_huge_pages(shipped):
    with cflow.Engine(shipped, storage="disk") as engine:
        pool = engine.executor.decoder.arenas[Arena.DISK_BUFFERS]
        assert (pool.ctypes.data % (2 << 20), len(pool)) == (0, 2 << 20)
