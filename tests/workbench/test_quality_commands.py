"""The commands divergence and sensitivity, and the flags of the finer knobs."""

import dataclasses
import json

import pandas
import pytest

import cflow
from cflow_lab.cli import main

SHORT = "stories --max-tokens 16"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--dense-delay 0,0,1,1,0,2", {"dense_delay": [0, 0, 1, 1, 0, 2]}),
        ("--expert-delay 1 --on-time-experts 1", {"expert_delay": 1, "on_time_experts": 1}),
        ("--skip-layers 1,3-4", {"skip_layers": [1, 3, 4]}),
        ("--wiring parallel --dense-delay 1", {"wiring": "parallel", "dense_delay": 1}),
        ("--routing layer_input --quant f32", {"routing": "layer_input", "quant": "f32"}),
    ],
)
def test_divergence_takes_every_knob(run, flags, changes):
    original = cflow.load("standard")
    expected = cflow.divergence(original.replace(**changes), original, "stories", max_tokens=16)
    printed = json.loads(run(f"divergence standard {SHORT} {flags} --json"))
    assert printed == dataclasses.asdict(expected)
    assert printed["kl"] > 0


def test_divergence_from_another_model(run):
    models = cflow.load("arch1"), cflow.load("standard")
    expected = cflow.divergence(*models, "stories", max_tokens=16)
    assert run(f"divergence arch1 {SHORT} --reference standard") == f"{expected}\n"
    assert "compared with itself" in run(f"divergence standard {SHORT}", status=1)
    one_token = run("divergence standard stories --max-tokens 1 --top-k 1 --json")
    assert json.loads(one_token)["high"] is None


def test_sensitivity(run):
    expected = cflow.sensitivity(
        cflow.load("standard"), "stories", dense_delay=1, layers=[2, 3], max_tokens=16
    )
    printed = run(f"sensitivity standard {SHORT} --dense-delay 1 --layers 2-3 --csv table.csv")
    assert f"{expected.kl[1]:.4g}" in printed
    pandas.testing.assert_frame_equal(pandas.read_csv("table.csv"), expected)
    rows = json.loads(run(f"sensitivity standard {SHORT} --skip-layers --json"))
    assert [row["layer"] for row in rows] == list(range(6))


def test_a_sweep_takes_lists_in_brackets(run):
    axes = "top_k=2,[1,1,1,2,2,2] skip_layers=[],[4,5] wiring=parallel max_tokens=8 tokens=1"
    assert "kl_high" in run(f"sweep standard {axes} --measure quality --text stories")
    table = cflow.load_sweep("sweep.jsonl")
    assert list(table.top_k) == [2, 2, (1, 1, 1, 2, 2, 2), (1, 1, 1, 2, 2, 2)]
    assert list(table.skip_layers) == [(), (4, 5)] * 2
    assert table.kl.nunique() == 4


@pytest.mark.parametrize(
    "flag", ["--dense-delay=0,,1", "--top-k=two", "--skip-layers=4-2", "--skip-layers=-1"]
)
def test_a_list_that_cannot_be_read_shows_how_to_write_one(capsys, flag):
    with pytest.raises(SystemExit):
        main(["divergence", "standard", "stories", flag])
    assert ("Write it as 2,5-7" if "skip" in flag else "as in 0,0,1,1") in capsys.readouterr().err


def test_recommend_gives_one_speed_if_both_ends_read_the_same(monkeypatch, capsys):
    row = {"slowest": 12.31, "kl": float("nan"), "resident_bytes": 1, "command": "", "basis": ""}
    table = pandas.DataFrame([row | {"fastest": 12.34}, row | {"fastest": 20}])
    monkeypatch.setattr(cflow, "recommend", lambda *_, **__: table)
    assert main(["recommend", "standard"]) == 0
    printed = capsys.readouterr().out
    assert "1. 12.3 tok/s, KL unknown" in printed and "2. 12.3 to 20.0 tok/s" in printed
