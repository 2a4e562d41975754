"""The figures that the first lessons lean on say what their prose says."""

from xml.etree import ElementTree

import pytest

import cflow
import cflow_lab
from cflow.measure.estimate import Ratio
from cflow.studies import small_studies as study
from cflow_lab.views.caches.panels_and_tiles import panels_and_tiles_answer


def test_the_sketch_of_a_token_counts_what_the_shapes_give():
    near, far = (cflow_lab.view("one_token", "standard", position=n).data for n in (10, 200))
    assert list(near.part) == ["embedding", "attention", "dense FFN", "experts", "output head"]
    assert near.weight_bytes[0] == 96 // 32 * 18  # one row in Q4_0
    assert near.weight_bytes.sum() == cflow.traffic(cflow.load("standard").spec).streamed_bytes
    assert list(far.weight_bytes) == list(near.weight_bytes)
    # Each further position adds a key and a value of 96 f16 numbers in each of 6 layers.
    assert list(far.kv_cache_bytes - near.kv_cache_bytes) == [0, 190 * 6 * 2 * 96 * 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("preset", "blocks"),
    [
        ("standard", {"attention", "dense FFN", "experts"}),
        ("arch1", {"attention", "dense FFN"}),
        ("ssm_ternary_moe", {"attention", "scan", "experts"}),
    ],
)
def test_the_sketch_has_only_the_blocks_of_its_model(preset, blocks, tmp_path):
    cflow_lab.view("one_token", preset=preset).save(tmp_path / "sketch.svg")
    drawn = set(ElementTree.parse(tmp_path / "sketch.svg").getroot().itertext())
    assert drawn & {"attention", "scan", "dense FFN", "experts"} == blocks


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (Ratio(0.8, 0.75, 0.85), "as well makes it 0.80× as fast"),
        (Ratio(1.1, 0.9, 1.3), "as well makes no clear difference"),
    ],
)
def test_each_change_of_layout_is_credited_with_its_own_gain(gain, words):
    gains = None, Ratio(2, 1.9, 2.1), gain
    results = list(map(study.LayoutResult, study.LAYOUTS, (900, 200, 100), gains))
    answer = panels_and_tiles_answer(results, "q4_0", "f32", cflow.machine())
    assert answer.title.startswith("Interleaving the rows makes it 2.00× as fast")
    assert answer.title.endswith(words)
    assert [row["relative_speed"] for row in answer.rows] == [1, 2, 2 * gain.value]


def test_panels_save_most_of_the_misses_and_tiles_some_more():
    xeon = {"activations": "f32", "machine": "xeon-e5-2650"}
    rows, panels, tiles = (
        cflow.matvec_misses(study.ROWS, study.COLUMNS, tile=tile, **xeon).l1
        for tile in study.LAYOUTS.values()
    )
    assert rows / 2 > panels > tiles


def test_the_sketch_of_a_hybrid_says_that_a_layer_has_one_mixer():
    spec = cflow.preset("standard", size="tiny", layer_kinds=["short_conv", "attention"] * 3)
    page = cflow_lab.view("one_token", model=cflow.random_model(spec))._answer().html()
    assert "6 layers like this, each with attention or convolution" in page
    assert "of KV cache and state" in page
