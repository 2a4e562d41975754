import dataclasses
import re
from itertools import combinations, product
from xml.etree import ElementTree

import pytest

from cflow.analysis.cost import Prediction
from cflow.host.machine import Speeds, check_machine
from cflow.measure.machine.cliffs import Cliff
from cflow.measure.machine.this_machine import MachineReport
from cflow_lab.drawing.colours import RED, colour
from cflow_lab.views.hardware.machine_figure import roofline_answer
from cflow_lab.views.hardware.what_if_figure import what_if_answer
from lab import open_view, press, settled, words

PLAIN = Prediction(100.0, 0.01, 1.0, "a computer", False)


KERNELS = {
    "q4_0 × int8": 20.0,
    "q4_0 × f32": 6.0,
    "q8_0 × int8": 38.0,
    "q8_0 × f32": 12.0,
    "ternary × int8": 11.0,
    "f32 × f32": 45.0,
}


def svg(picture):
    return ElementTree.fromstring(picture.html())


def dots(picture, tint):
    """Their centres. Those in the key are drawn around (0, 0), and are left out."""
    circles = [one for one in svg(picture).iter("circle") if tint in one.attrib.values()]
    centres = [(float(one.get("cx")), float(one.get("cy"))) for one in circles]
    return [centre for centre in centres if centre != (0, 0)]


def label_boxes(picture, labels):
    """At 6.5 px a letter, and not by the estimate that placed them."""
    return [
        (float(text.get("x")), float(text.get("y")) - 4, 3.25 * len(text.text), 6)
        for text in svg(picture).iter("text")
        if text.text in labels
    ]


def assert_nothing_overlaps(picture, labels, centres):
    boxes = label_boxes(picture, labels)
    for a, b in [*combinations(boxes, 2), *product(boxes, [(x, y, 4, 4) for x, y in centres])]:
        assert abs(a[0] - b[0]) >= a[2] + b[2] or abs(a[1] - b[1]) >= a[3] + b[3]
    for x, y, across, up in boxes:
        assert across <= x <= picture.width - across and up <= y <= picture.height - up


def machine_report():
    speeds = Speeds(11, 20, (90, 60, 30), 1, 1, KERNELS, 1, 1, 1, 1, 1, 1, 1, "measured")
    xeon = check_machine("xeon-e5-2650")
    machine = dataclasses.replace(xeon, speeds=speeds)
    sweep = ((1 << 14, 90.0), (1 << 20, 30.0), (1 << 28, 10.0))
    return MachineReport(machine, "avx2", sweep, (Cliff(1 << 24, 30, 10),), 90.0, 250.0, None)


def test_the_roofline_names_its_kernels_without_overlap():
    (picture,) = roofline_answer(machine_report(), ("q4_0", 9.0)).pictures
    assert len(label_boxes(picture, KERNELS)) == len(KERNELS)
    assert_nothing_overlaps(picture, KERNELS, dots(picture, RED) + dots(picture, colour("other")))


def test_the_roofline_draws_the_roof_of_the_cache_that_fed_its_dots():
    report = dataclasses.replace(machine_report(), sweep=((1 << 18, 50.0), (1 << 28, 11.0)))
    (picture,) = roofline_answer(report, None).pictures
    roofs = {one.findtext("title"): one.get("points") for one in svg(picture).iter("polyline")}

    def dots_above(name):
        (x0, y0), (x1, y1) = (map(float, corner.split(",")) for corner in roofs[name].split())
        centres = dots(picture, RED) + dots(picture, colour("other"))
        return sum(y < y0 + (y1 - y0) * (x - x0) / (x1 - x0) - 1 for x, y in centres)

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
