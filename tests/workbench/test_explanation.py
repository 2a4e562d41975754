"""The sentence under the large figures follows from the numbers that it is given."""

import pytest

from cflow.analysis.misses import Misses
from cflow_lab.session.results import LIVE, Speed
from cflow_lab.session.scores import Scores
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from cflow_lab.views.overview.explanation import explanation
from cflow_lab.views.overview.speed import sentence_html

DISK = Settings(preset="standard", size="paper", storage="disk", threads=1)


def scores(computing_ms, waiting_ms, l1=1000, **changes):
    total = computing_ms + waiting_ms
    speed = Speed(1e3 / total, 1e3 / total, LIVE, "", waiting_ms / total, {}, {}) if total else None
    misses = Misses(l1, None, None, {}, {}, (), "", False)
    return Scores(Shelf().subject(DISK.replace(**changes)).configuration, speed, misses, None)


@pytest.mark.parametrize(
    ("now", "sentence"),
    [
        (
            scores(10, 2, dense_delay=1),
            "δd 0 → 1 took it from 50.0 to 83.3 tokens/s: "
            "the next dense FFN can now be computed while experts "
            "are being read, so the wait for the disk fell from 10 ms to 2.0 ms.",
        ),
        (
            scores(12, 30, top_k=6),
            "Top-k 2 → 6 took it from 50.0 to 23.8 tokens/s: "
            "a token reads 15.3 MiB from disk, not 5.17 MiB, so "
            "the wait for the disk rose from 10 ms to 30 ms.",
        ),
        (
            scores(30, 10, 1200, tile_rows=8),
            "Tile rows 128 → 8 took it from 50.0 to 25.0 tokens/s: "
            "a token has to start 29.5 k tiles, not "
            "1,842, and L1 misses rose by 20%, so computing rose from 10 ms to 30 ms.",
        ),
        (scores(15, 10, position=4096), "a token reads 48 MiB of KV cache, not 780 KiB, so"),
        (scores(10, 0, storage="ram"), "nothing is read from disk, so the wait"),
        (scores(10, 0, preset="arch1"), "nothing is read from disk, so the wait"),
        (
            scores(20, 0.1, storage="ram", activations="f32", top_k=1, position=0),
            "Several changes at once left the speed about the same",
        ),
        (scores(30, 20, top_k=3, activations="f32"), "to 20 ms; f32 activations take more"),
        (scores(10, 10, expert_delay=1, expert_cache=0.5), "the same: the cache held"),
        (scores(15, 10, expert_delay=1), "It may be noise"),
        (scores(5, 10, tile_rows=8), "It may be noise"),
        (scores(0, 0, dense_delay=1), "the critical path went from 16.5 MiB to 9 MiB."),
    ],
)
def test_the_cause_is_found_in_the_numbers(now, sentence):
    assert sentence in explanation(now, scores(10, 10))


def test_a_cause_must_point_the_way_that_the_speed_went():
    assert "It may be noise" in explanation(scores(10, 2), scores(10, 10, expert_delay=2))
    barrier = scores(10, 0, storage="ram", schedule="barrier")
    assert "It may be noise" in explanation(barrier, scores(5, 0, storage="ram"))


def test_in_ram_a_delay_is_said_to_buy_nothing():
    before, now = scores(10, 0, storage="ram"), scores(10.3, 0, storage="ram", expert_delay=2)
    assert "left the speed about the same" in explanation(now, before)
    assert "no disk to wait for" in explanation(now, before)


def test_a_line_cannot_break_between_a_number_and_its_unit():
    shown = sentence_html("376.8 k tiles, 8.8 ms and 5.12 MiB in 2 steps")
    assert "376.8~k tiles, 8.8~ms and 5.12~MiB in 2 steps" in shown.replace("\xa0", "~")
