import dataclasses
import re

import numpy as np
import pytest

from cflow_lab.views.hardware.machine import roofline_answer
from cflow_lab.views.hardware.what_if import what_if_answer
from lab import figures, open_view, press, settled, words
from made_up import KERNELS, PLAIN, machine_report


def kernel_dots(figure):
    """By the name with which each one's hover text begins."""
    return {
        text.partition(":")[0]: (x, y)
        for trace in figure.data
        if "kernel" in trace.name
        for text, x, y in zip(trace.hovertext, trace.x, trace.y, strict=True)
    }


def test_the_roofline_has_a_dot_for_each_kernel_under_the_name_of_its_format():
    (figure,) = figures(roofline_answer(machine_report(), ("q4_0", 9.0)).html())
    dots = kernel_dots(figure)
    assert {name: y / x for name, (x, y) in dots.items()} == pytest.approx(KERNELS)
    assert dots["q4_0 × int8"][0] == pytest.approx(2 * 32 / 18)
    labels = {label.text: 10**label.x for label in figure.layout.annotations}
    assert labels == pytest.approx({name.split()[0]: x for name, (x, _) in dots.items()})


def test_the_roofline_draws_the_roof_of_the_cache_that_fed_its_dots():
    report = dataclasses.replace(machine_report(), sweep=((1 << 18, 50.0), (1 << 28, 11.0)))
    (figure,) = figures(roofline_answer(report, None).html())

    def dots_above(name):
        (roof,) = figure.select_traces({"name": name})
        return sum(
            y > 1.001 * np.interp(x, roof.x, roof.y) for x, y in kernel_dots(figure).values()
        )

    assert dots_above("RAM roof") == sum(rate > 11 for rate in KERNELS.values())
    assert dots_above("cache roof") == 0


@pytest.mark.parametrize(
    ("gains", "has_dense", "unspoken", "named"),
    [
        ([[1, 1.4, 1.41]], True, "xpert|δe", "δd = 1"),
        ([[1], [1.1], [1.6]], False, "dense|δd", "δe = 2"),
    ],
)
def test_what_if_names_only_the_blocks_that_the_model_has(gains, has_dense, unspoken, named):
    kinds = {"has_dense": has_dense, "has_experts": not has_dense}
    answer = what_if_answer(gains, PLAIN, 2, disk="a disk of 0.5 GB/s", **kinds)
    assert not re.search(unspoken, answer.html() + str(answer.rows))
    assert named in answer.title and len(answer.rows) == 3


@pytest.mark.slow
def test_what_if_takes_its_own_disk_and_the_latest_measurement(workbench):
    bench = workbench(size="paper", storage="disk", disk_gb_per_second=0.05)
    view = open_view(bench, "what_if")

    def speed():
        return float(re.search(r"the speed is ([\d,.]+)", settled(bench))[1].replace(",", ""))

    capped = speed()
    assert capped < 0.05e9 / 5.3e6  # the experts that a token reads are 5.3 MB
    view._disk.value = 7.0
    assert speed() > 3 * capped
    assert "a disk of 7 GB/s" in words(view)
    before = view.data
    press(open_view(bench, "machine"), "Measure again")
    settled(bench)
    assert not open_view(bench, "what_if").data.equals(before)
    settled(bench, preset="arch1")
    assert not re.search("expert|δe|disk", words(view))
    assert view._disk.disabled
