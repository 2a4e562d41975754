"""The range of hit rates and of speeds that `fit` and `predict` give without a measured routing."""

import json

import pytest

import cflow
from cflow_lab.cli import main
from cflow_lab.views.hardware.will_it_fit import fit_answer

LAPTOP = cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")
SPEC = cflow.preset("standard", size="paper").replace(layers=2, experts=128, top_k=8)


def options_for(share, spec=SPEC):
    cache_bytes = share * cflow.random_model(spec).layout().bank_bytes
    return {"machine": LAPTOP, "expert_cache_bytes": cache_bytes}


def predicted(share, spec=SPEC, **more):
    return cflow.predict(spec, storage="disk", **options_for(share, spec), **more)


@pytest.mark.parametrize(
    ("share", "reported"), [(0.119, 0.53), (0.238, 0.76), (0.138, 0.58), (0.277, 0.82)]
)
def test_the_high_end_is_near_what_is_reported_for_large_models(share, reported):
    low, high = predicted(share).hit_rate_range
    assert low == pytest.approx(share, abs=0.005)
    assert high == pytest.approx(reported, abs=0.05)


def test_a_cache_cannot_hit_more_experts_than_it_holds():
    assert predicted(0.5, SPEC.replace(experts=8)).hit_rate_range == (0.5, 0.5)


@pytest.mark.parametrize("more", [{}, {"lookahead": 1}, {"draft_tokens": 2, "acceptance": 0.5}])
def test_each_end_has_the_speed_of_its_own_hit_rate(more):
    unknown = predicted(0.25, **more)
    low, high = (predicted(0.25, hit_rate=rate, **more) for rate in unknown.hit_rate_range)
    assert unknown.tokens_per_second == low.tokens_per_second < high.tokens_per_second
    assert unknown.tokens_per_second_range == (low.tokens_per_second, high.tokens_per_second)
    assert high.tokens_per_second_range == pytest.approx(2 * [high.tokens_per_second])
    assert f"{low.tokens_per_second:,.1f} to {high.tokens_per_second:,.1f} tok/s" in str(unknown)
    assert "BigMoeOnEdge" in str(unknown)
    assert "high end" not in str(high)


def test_fit_and_its_view_show_the_range():
    answer = cflow.fit(SPEC, context=33, **options_for(0.25))
    placed, expected = (
        answer.on_disk,
        predicted(0.25, lookahead=answer.on_disk.engine_options["lookahead"]),
    )
    assert placed.tokens_per_second_range == expected.tokens_per_second_range
    assert answer.tokens_per_second_range == (answer.tokens_per_second, answer.tokens_per_second)
    view = fit_answer(answer, "the laptop")
    for text in (str(answer), view.table_html):
        assert "25% to 82%" in text
        assert "routers chose at random" in text
        assert "BigMoeOnEdge" in text


def test_the_command_gives_the_range(tmp_path, capsys):
    LAPTOP.save(path := tmp_path / "laptop.json")
    assert main(["fit", "standard", f"--machine={path}", "--json", "--expert-cache-bytes=6e5"]) == 0
    placed = json.loads(capsys.readouterr().out)["on_disk"]
    for name in ("hit_rate", "tokens_per_second", "first_tokens_per_second"):
        low, high = placed[f"{name}_range"]
        assert placed[name] == low < high
