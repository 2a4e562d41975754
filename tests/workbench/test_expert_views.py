"""The views of routing, of the expert cache and of the timeline, against the engine itself."""

from dataclasses import dataclass

import pytest

import cflow
import cflow_lab
from cflow.measure.windows import windows_to_score
from lab import markup, words

SPLIT = {"expert_delay": 1, "on_time_experts": 1, "top_k": [2, 3, 4, 2, 3, 4]}


def test_the_marked_cache_hits_as_often_as_an_engine_with_that_cache():
    view = cflow_lab.view("expert_cache", preset="standard", storage="disk", expert_cache=0.3)
    (marked,) = view.data[view.data.is_current].itertuples()
    model, hits = cflow.load("standard"), []
    cache_bytes = 0.3 * model.layout().bank_bytes
    with cflow.Engine(model, storage="disk", expert_cache_bytes=cache_bytes) as engine:
        for ids in windows_to_score(model, "stories", 128, 256):
            sequence = engine.sequence()
            for token in ids[:-1]:
                sequence.append([token])
                hits.append(engine.expert_counts.hits)
    assert marked.hit_rate == pytest.approx((hits[255] - hits[127]) / (128 * 12), abs=0.01)
    assert f"This cache of 29% of the experts hits {marked.hit_rate:.0%}" in words(view)
    view.close()


def test_the_chart_sets_a_users_policy_beside_lru_and_the_optimum():
    view = cflow_lab.view("expert_cache", preset="standard", policy=lambda use: use.time)
    rates = view.data.set_index("share_of_experts")
    assert rates.your_hit_rate.equals(rates.lru_hit_rate)
    half = rates.loc[0.5]
    assert half.lru_hit_rate < half.hit_rate < half.optimal_hit_rate
    assert f"your policy hits {half.your_hit_rate:.1%}" in words(view)
    assert {"the optimum, a bound", "LRU", "your policy"} < {one.name for one in view.figure.data}
    view.close()
    with pytest.raises(cflow.CflowError, match="policy applies only to"):
        cflow_lab.view("traffic", policy="lru")
    with pytest.raises(cflow.CflowError, match="policy must be one of"):
        cflow_lab.view("expert_cache", policy=[1])


def test_the_recorded_chart_takes_a_policy_that_cannot_be_hashed():
    @dataclass
    class Latest:
        def __call__(self, use):
            return use.time

    view = cflow_lab.view("recorded_expert_cache", policy=Latest())
    assert view.data.your_hit_rate.equals(view.data.lru_hit_rate)
    view.close()


def test_the_routing_of_split_experts_is_what_a_trace_finds():
    view = cflow_lab.view("experts", "standard", prompt="Once upon a time", **SPLIT)
    traced = cflow.trace(cflow.load("standard").replace(**SPLIT), "Once upon a time").routing
    columns = ["position", "node", "rank", "expert"]
    shown = view.data[view.data.position <= traced.position.max()]
    assert shown[columns].values.tolist() == (
        traced.assign(rank=traced["rank"] + 1)[columns].values.tolist()
    )
    assert "A token reads 18 of the 48 experts" in words(view)
    assert "A cache of 50% of the experts would hit" in words(view)
    view.close()


def test_the_timeline_accounts_for_every_expert_of_a_token():
    disk = {"storage": "disk", "expert_cache": 0.5, "lookahead": 1}
    view = cflow_lab.view("timeline", "standard", **disk, **SPLIT)
    reads = view.data[view.data.kind == "read"]
    assert "It needed 18 experts" in words(view)
    assert f"{(reads.operator == 'hit').sum()} found in the cache" in words(view)
    assert reads.node.str.startswith("late_").any()
    view.close()


def test_a_guess_that_is_read_in_pieces_counts_as_one_expert(monkeypatch):
    monkeypatch.setattr("cflow.runtime.disk.pieces.PIECE_BYTES", 4096)
    view = cflow_lab.view("timeline", "standard", storage="disk", expert_cache=0.5, lookahead=1)
    assert "It needed 12 experts" in words(view)
    view.close()


@pytest.mark.parametrize("name", ["experts", "expert_cache"])
def test_a_model_without_experts_is_told_so_once(name):
    view = cflow_lab.view(name, preset="arch1")
    assert markup(view).count("has no experts") == 1
    view.close()
