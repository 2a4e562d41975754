"""Machines that come from a file or from a data sheet, and machines in a sweep."""

import json
from pathlib import Path

import pytest

import cflow
from cflow.host import limits

RELEASED = Path(__file__).parents[1] / "fixtures" / "version1_machine.json"
SHEET = {"cores": 4, "ghz": 3, "ram_gb": 8, "memory": "DDR4-3200"}
LAPTOP = cflow.machine("laptop", **SHEET)
SPEC = cflow.preset("standard", size="tiny")


def machine_in(tmp_path, data):
    (path := tmp_path / "laptop.json").write_text(json.dumps(data))
    return cflow.machine(path)


def test_a_machine_survives_its_file(tmp_path):
    LAPTOP.save(path := tmp_path / "saved.json")
    assert cflow.machine(str(path)) == LAPTOP
    assert cflow.predict(SPEC, machine=path) == cflow.predict(SPEC, machine=LAPTOP)
    with pytest.raises(cflow.CflowError, match="measure_machine"):
        cflow.machine().save(path)


def test_a_file_without_a_ram_size_loads_and_says_what_fit_lacks(tmp_path):
    stored = json.loads(RELEASED.read_text())
    old = cflow.machine(RELEASED)
    assert old.speeds.shared_gb_per_second == stored["machine"]["speeds"]["shared_gb_per_second"]
    assert not cflow.predict(SPEC, machine=old).extrapolated
    with pytest.raises(cflow.CflowError, match='"ram_bytes"'):
        cflow.fit(SPEC, machine=old)
    mended = machine_in(tmp_path, stored | {"ram_bytes": 16e9})
    assert mended == old.replace(ram_bytes=16_000_000_000)
    assert cflow.fit(SPEC, machine=mended).fits


def test_a_data_sheet_is_labelled_as_assumed(tmp_path):
    assert machine_in(tmp_path, SHEET) == machine_in(tmp_path, SHEET | {"cores": 4.0}) == LAPTOP
    assert cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory_gb_per_second=51.2) == LAPTOP
    assert LAPTOP.ram_bytes == 8 * 2**30
    assert "assumed" in repr(LAPTOP)
    assert "assumed" in str(cflow.fit(SPEC, machine=LAPTOP))
    single = cflow.machine(**SHEET, channels=1)
    assert single.speeds.shared_gb_per_second == LAPTOP.speeds.shared_gb_per_second / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chanels": 1}, "has no 'chanels'"),
        ({"ghz": 3200}, "ghz must be"),
        ({"ram_gb": 8e9}, "ram_gb must be"),
        ({"ram_gb": "8 GB"}, "ram_gb must be"),
        ({"memory": "DDR4"}, "with its speed"),
        ({"memory_gb_per_second": 50}, "either"),
        ({"cores": 2.5}, "cores must be"),
    ],
)
def test_a_doubtful_data_sheet_is_refused(tmp_path, changes, message):
    with pytest.raises(cflow.CflowError, match=message):
        machine_in(tmp_path, SHEET | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ram_bytes": 16}, "bytes, not GB"),
        ({"name": None}, "name must be"),
        ({"ram": 16}, "has no 'ram'"),
        ({"speeds": None}, "no speeds"),
        ({"speeds": {"basis": "measured"}}, "needs core_gb_per_second"),
        ({"caches": [{"size_bytes": 32768, "ways": 8, "shared": False}]}, "each level"),
        ({"caches": [{"size_bytes": 32768, "ways": 8, "shared": "no"}]}, "shared must be"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, changes, message):
    with pytest.raises(cflow.CflowError, match=message):
        machine_in(tmp_path, json.loads(RELEASED.read_text())["machine"] | changes)


def test_ram_and_cores_alone_change_this_computer(tmp_path):
    here = cflow.machine()
    assert cflow.machine(ram_gb=8) == here.replace(ram_bytes=8 * 2**30)
    assert cflow.machine(ram_gb=0.5, cores=64) == here.replace(ram_bytes=2**29, cores=64)
    # This computer's speeds must never stand in for those of another.
    with pytest.raises(cflow.CflowError, match="needs cores and ghz"):
        cflow.machine("laptop", ram_gb=8)
    with pytest.raises(cflow.CflowError, match="needs cores and ghz"):
        cflow.machine(ram_gb=8, memory="DDR4-3200")
    with pytest.raises(cflow.CflowError, match="needs cores and ghz"):
        machine_in(tmp_path, {"ram_gb": 8})


def test_a_memory_limit_is_this_computers_ram(monkeypatch):
    monkeypatch.setenv("MEM_LIMIT", str(2**28))
    assert limits.total_bytes() == 2**28


def test_machines_in_a_sweep_that_is_resumed(tmp_path):
    small, out = LAPTOP.replace(ram_bytes=2**26), tmp_path / "sweep.jsonl"
    LAPTOP.replace(cores=1).save(path := tmp_path / "slow.json")
    cflow.sweep(SPEC, {"machine": [LAPTOP, path]}, measure="fit", out=out)
    calls = []
    grid = {"machine": [LAPTOP, path, small, "r6i.8xlarge"]}
    table = cflow.sweep(SPEC, grid, measure="fit", out=out, progress=lambda *at: calls.append(at))
    assert calls[0] == (2, 4)
    assert table.fits.tolist() == [True, True, False, True]
    assert table.tokens_per_second[1] == cflow.fit(SPEC, machine=path).tokens_per_second
    labels = [f"laptop, ram_bytes={2**33}", str(path), f"laptop, ram_bytes={2**26}", "r6i.8xlarge"]
    assert table.machine.tolist() == cflow.load_sweep(out).machine.tolist() == labels
    small.save(path)
    with pytest.raises(cflow.CflowError, match="have changed"):
        cflow.sweep(SPEC, grid, measure="fit", out=out)


def test_machines_in_a_sweep_of_misses():
    machines = [cflow.machine().replace(l1_bytes=size) for size in (16384, 65536)]
    table = cflow.sweep(SPEC, {"machine": machines}, measure="misses")
    assert table.l1.tolist() == [cflow.misses(SPEC, machine=machine).l1 for machine in machines]
    assert table.machine[0].endswith("l1_bytes=16384")


def test_a_new_name_leaves_the_speeds_as_they_were_measured():
    measured = cflow.machine(RELEASED)
    renamed = measured.replace(name="Mine")
    assert (renamed.name, renamed.speeds, renamed.basis) == (
        "Mine",
        measured.speeds,
        measured.basis,
    )
