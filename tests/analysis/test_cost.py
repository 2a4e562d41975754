"""The cost model's rules, held to sums done by hand, and what its microbenchmarks time."""

import pytest

import cflow
from cflow.analysis.beliefs import HitRates
from cflow.analysis.disk import Disk
from cflow.analysis.dry_run import decode_plan
from cflow.measure.machine import microbenchmarks
from cflow.model.isolated import one_matrix
from cflow.quants.formats import QUANTS

SERVER = cflow.machine("r6i.8xlarge")
MICROSECOND = 1e-6


def disk(*, spare_core=True):
    """A request takes 100 µs, a read 30 µs to start, and 1,000 bytes arrive in 1 µs."""
    speeds = SERVER.replace(
        disk_latency_seconds=100e-6, disk_read_seconds=30e-6, disk_gb_per_second=1
    ).speeds
    return Disk(speeds, None, HitRates(), spare_core=spare_core)


@pytest.mark.parametrize(
    ("reads", "size_bytes", "microseconds"),
    [(1, 10_000, 100 + 30 + 10), (4, 10_000, 100 + 4 * 30 + 10), (4, 500_000, 100 + 30 + 4 * 500)],
)
def test_one_read_is_started_while_another_arrives(reads, size_bytes, microseconds):
    done = disk().read_experts(0, "a", reads, size_bytes)
    assert done == pytest.approx(microseconds * MICROSECOND)


@pytest.mark.parametrize(
    ("size_bytes", "spare_core", "microseconds"),
    [(1000, True, 2 * 130 + 1), (500_000, True, 100 + 2 * 530), (500_000, False, 2 * 630)],
)
def test_a_requests_latency_hides_only_behind_bytes_and_only_with_a_spare_core(
    size_bytes, spare_core, microseconds
):
    device = disk(spare_core=spare_core)
    device.read_experts(0, "a", 1, size_bytes)
    assert device.read_experts(0, "b", 1, size_bytes) == pytest.approx(microseconds * MICROSECOND)


def test_a_delay_hides_the_disk_less_well_when_the_workers_take_every_core():
    spec = cflow.preset("arch2_4_combined")
    spare, crowded = (
        cflow.predict(spec, machine=SERVER.replace(cores=cores), threads=2, storage="disk").seconds
        for cores in (3, 2)
    )
    assert crowded - spare == pytest.approx(5 * SERVER.speeds.disk_latency_seconds, rel=0.05)


@pytest.mark.parametrize(("streams", "gb_per_second"), [(1, 3), (2, 6)])
def test_one_read_stream_gets_only_its_share_of_ram(streams, gb_per_second):
    machine = SERVER.replace(core_gb_per_second=6, one_stream_share=0.5)
    spec = cflow.preset("standard", size="8b")
    predicted = cflow.predict(spec, machine=machine, threads=1, read_streams=streams)
    expected = cflow.traffic(spec).streamed_bytes / (1e9 * gb_per_second)
    assert predicted.seconds == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("columns", "tile", "field", "further_rows"),
    [
        (1024, (128, 1024), "tile_row_seconds", 0),
        (1024, (128, 128), "tile_row_seconds", 256 * 7),
        (256, "row_major", "row_seconds", 256 * 3 / 4),
    ],
)
def test_short_rows_cost_more_than_those_that_were_timed(columns, tile, field, further_rows):
    once, twice = (
        cflow.predict(
            one_matrix(256, columns), machine=SERVER.replace(**{field: each}), threads=1, tile=tile
        ).seconds
        for each in (MICROSECOND, 2 * MICROSECOND)
    )
    assert twice - once == pytest.approx(further_rows * MICROSECOND)


@pytest.mark.parametrize("quant", QUANTS)
def test_a_kernel_is_timed_on_a_matrix_in_its_own_format(quant):
    plan = decode_plan(microbenchmarks.matrix_model(256, 1024, quant), SERVER, 0, {})
    assert [task.quant for task in plan.tasks if task.weight_bytes] == [quant]


def test_a_steps_fixed_time_is_not_charged_to_the_kernel(monkeypatch):
    def step_seconds(executor, times):
        size_bytes = sum(task.weight_bytes for task in executor.decoder.plan.tasks)
        return 5e-6 + size_bytes / 20e9

    monkeypatch.setattr(microbenchmarks, "_step_seconds", step_seconds)
    assert microbenchmarks._digest_rate("q4_0", "int8") == pytest.approx(20)


def test_a_rows_cost_comes_from_a_narrow_matrix_and_is_left_out_if_it_is_noise(monkeypatch):
    def digest_rate(quant, activations, row_major, columns):
        row_bytes = columns * 18 / 32
        return row_bytes / (row_bytes / 20 + (4 if row_major else -0.1))  # bytes a nanosecond

    monkeypatch.setattr(microbenchmarks, "_digest_rate", digest_rate)
    assert microbenchmarks.row_overheads() == {"row_seconds": pytest.approx(4e-9)}


def test_a_model_that_does_not_fit_has_no_speed():
    spec, small = cflow.preset("standard", size="8b"), SERVER.replace(ram_bytes=4.5e9)
    assert not cflow.fit(spec, machine=small, context=33).fits
    with pytest.raises(cflow.CflowError, match=r"does not fit on .* storage='disk'"):
        cflow.predict(spec, machine=small)
    for options in ({"storage": "disk"}, {"sockets": 2}):
        roomy = cflow.predict(spec, machine=SERVER, **options)
        assert cflow.predict(spec, machine=small, **options) == roomy
    with pytest.raises(cflow.CflowError, match="Lower expert_cache_bytes"):
        cflow.predict(spec, machine=small, storage="disk", expert_cache_bytes=4e9)
    with pytest.raises(cflow.CflowError, match="or context"):
        cflow.predict(spec, machine=small, storage="disk", position=100_000)


@pytest.mark.parametrize("experts", [0, 8])
def test_a_budget_that_the_engine_would_refuse_has_no_speed(experts):
    spec = cflow.preset("standard", size="paper", experts=experts, top_k=experts // 4)
    with pytest.raises(cflow.CflowError, match="no speed within ram_bytes"):
        cflow.predict(spec, machine="xeon-e5-2650", ram_bytes="10MB")
