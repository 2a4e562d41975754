"""The torch reader of the graph, and the training loop around it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import cflow
from cflow.formats.checkpoint import load_optimiser_state, save_checkpoint
from cflow.text.corpus import read_documents
from cflow.training.module import GraphModule
from equations import logits_by_equations, random_case

SMALL = cflow.preset(
    "arch2_4_combined",
    size="tiny",
    layers=2,
    vocab_size=300,
    width=32,
    heads=2,
    dense_width=64,
    expert_width=32,
    experts=4,
)
BRIEF = {"tokens": 12 * 128, "batch": 4, "sequence": 32}


def weights_of(model):
    return {
        name: model.weights.source.floats(tensor)
        for name, tensor in model.spec.graph.tensors.items()
    }


@pytest.mark.parametrize("seed", range(4))
def test_the_module_matches_the_equations(seed):
    case = random_case(seed)
    module = GraphModule(case.spec.graph).requires_grad_(False)
    module.load_weights(case.weights)
    expected, clear = logits_by_equations(case.spec, case.weights, case.ids)
    np.testing.assert_allclose(
        module(torch.tensor([case.ids]))[0][0, :clear], expected[:clear], atol=1e-3
    )


def test_a_top_1_router_gets_a_gradient():
    module = GraphModule(SMALL.replace(top_k=1).graph)
    module(torch.arange(20)[None])[0].square().sum().backward()
    assert module.named_weights()["experts.0.router"].grad.abs().max() > 1e-3


@pytest.mark.slow
def test_a_custom_wiring_trains_and_decodes_in_a_fresh_process(tmp_path, story_file, run_python):
    def delayed_attention(net):
        x = [net.embedding()]
        for l in net.layers():
            late = net.attention(x[max(l - 1, 0)])
            x.append(
                net.sum(
                    x[l],
                    late,
                    net.dense(x[l], hidden=40 + l),
                    net.experts(x[l]) / 2,
                    x[0],
                    scale=0.9,
                )
            )
        return net.head(x[-1])

    spec = SMALL.replace(wiring=delayed_attention, layers=3, dense_delay=0, expert_delay=0)
    losses = []
    model = cflow.train(
        spec,
        story_file,
        tmp_path / "own.safetensors",
        **BRIEF | {"tokens": 40 * 128},
        on_step=lambda step: losses.append(step.loss),
    )
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 1
    cflow.save(model, tmp_path / "own.cflow")
    run_python(
        "import cflow, numpy; numpy.save('logits', "
        "cflow.Engine(cflow.load('own.cflow')).logits(range(30)))"
    )
    with cflow.Engine(model) as engine:
        np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), engine.logits(range(30)))
    module = GraphModule(spec.graph).requires_grad_(False)
    module.load_weights(weights_of(model))
    np.testing.assert_allclose(
        np.load(tmp_path / "logits.npy"), module(torch.arange(30)[None])[0][0], atol=1e-3
    )
    assert cflow.misses(model).l1 > 0


@pytest.mark.slow
def test_a_stopped_or_killed_run_resumes_exactly(tmp_path, story_file):
    whole = cflow.train(SMALL, story_file, tmp_path / "whole.safetensors", **BRIEF)
    path, steps = tmp_path / "parts.safetensors", []
    stopped = cflow.train(SMALL, story_file, path, **BRIEF, on_step=lambda step: step.step < 3)
    assert stopped.card.training["step"] == 3
    assert stopped.source == str(path)
    program = f"""
import os, cflow, cflow.training.run
cflow.training.run.SAVE_SECONDS = 0
path = {str(path)!r}
die = lambda step: step.step < 8 or os._exit(9)
cflow.train(cflow.load_spec(path), {str(story_file)!r}, path, **{BRIEF}, on_step=die)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    resumed = cflow.train(
        SMALL, story_file, path, **BRIEF, on_step=lambda step: steps.append(step.step)
    )
    assert steps == [8, 9, 10, 11, 12]
    np.testing.assert_equal(weights_of(resumed), weights_of(whole))
    assert resumed.card.training == whole.card.training
    assert not load_optimiser_state(path)
    before = path.read_bytes()
    with pytest.raises(cflow.CflowError, match=r"another run \(it differs in seed"):
        cflow.train(SMALL, story_file, path, **BRIEF, seed=1)
    assert path.read_bytes() == before


@pytest.mark.slow
def test_the_training_loss_is_thinned_and_an_older_checkpoint_resumes_without_it(
    tmp_path, story_file, monkeypatch
):
    monkeypatch.setattr("cflow.training.run.RECORDED_LOSSES", 3)
    path, losses = tmp_path / "run.safetensors", {}

    def stop_at_5(step):
        losses[step.step] = round(step.loss, 4)
        return step.step != 5

    stopped = cflow.train(SMALL, story_file, path, **BRIEF, on_step=stop_at_5)
    assert stopped.card.training.pop("training_loss") == [[n, losses[n]] for n in (1, 4)]
    save_checkpoint(stopped, path, load_optimiser_state(path))
    resumed = cflow.train(SMALL, story_file, path, **BRIEF, on_step=stop_at_5)
    assert resumed.card.training["training_loss"] == [[n, losses[n]] for n in (8, 12)]


@pytest.mark.slow
def test_two_processes_under_torchrun_train_as_one_does(tmp_path, story_file):
    spec = SMALL.replace(experts=0)  # a router's balance loss depends on how the batch is split
    cflow.save(cflow.random_model(spec), tmp_path / "spec.cflow")
    alone = cflow.train(spec, story_file, tmp_path / "alone.safetensors", **BRIEF)
    flags = [f"--{name}={value}" for name, value in BRIEF.items()]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [
        *torchrun,
        "-m",
        "cflow_lab",
        "train",
        "spec.cflow",
        f"--corpus={story_file}",
        "--out=team.safetensors",
        *flags,
    ]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.stdout.count("after 12 of 12 steps") == 1, done.stderr
    team = cflow.load(tmp_path / "team.safetensors")
    np.testing.assert_allclose(
        team.card.training["validation_loss"], alone.card.training["validation_loss"], atol=0.02
    )
    assert np.abs(weights_of(team)["embedding"] - weights_of(alone)["embedding"]).mean() < 5e-4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b" \n<|endoftext|>\n", "empty"),
        ("a.txt", b"Too short.", "too small"),
        ("a.txt", b"x", "too small"),
        ("a.txt", "one\nこんにちは、".encode("shift-jis") * 99, r"not UTF-8 text \(see line 2\)"),
        ("a.jsonl", b'{"text": "fine"}\n{"body": "not"}', "Line 2"),
    ],
)
def test_a_bad_corpus_gets_a_clear_message(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.train(SMALL, tmp_path / name, tmp_path / "out.safetensors", **BRIEF)


def test_a_loss_gone_nan_gets_a_clear_message(tmp_path, story_file):
    with pytest.raises(cflow.CflowError, match=r"NaN.*lower\s+learning_rate"):
        cflow.train(SMALL, story_file, tmp_path / "out.safetensors", **BRIEF, learning_rate=1e30)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_corpus_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    documents = ["Zoë’s cat\nsat.", "The\u2028end"]
    texts = {
        "a.txt": "\n<|endoftext|>\n".join(documents),
        "b.JSONL": "\n\n".join(json.dumps({"text": d}, ensure_ascii=False) for d in documents),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert read_documents(tmp_path / name) == documents


@pytest.mark.slow
def test_the_offline_corpus_is_labelled_as_sampled(tmp_path, monkeypatch):
    monkeypatch.setenv("CFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr("cflow.training.sampled._CHARACTERS", 5000)
    model = cflow.train(SMALL, "sampled", tmp_path / "out.safetensors", **BRIEF)
    assert model.card.training["corpus"] == "text sampled from a shipped model"


@pytest.mark.parametrize(("window", "expected"), [(None, 32), (33, 32), (32, None)])
def test_a_checkpoint_records_how_far_it_was_trained_to_see(tmp_path, story_file, window, expected):
    spec, out = SMALL.replace(window=window, trained_context=999), tmp_path / "a.safetensors"
    cflow.train(spec, story_file, out, on_step=lambda _: False, **BRIEF)
    model = cflow.train(spec, story_file, out, on_step=lambda _: False, **BRIEF)
    assert (model.card.training["step"], model.spec.trained_context) == (2, expected)
    with cflow.Engine(model, threads=1) as engine:
        assert engine.options.context == (expected or 2048)


def test_a_run_on_the_start_of_a_long_corpus_resumes_only_on_that_start(story_file, tmp_path):
    limit, path = story_file.stat().st_size // 2, tmp_path / "model.safetensors"
    cflow.train(SMALL, story_file, path, **BRIEF, limit_bytes=limit, on_step=lambda _: False)
    with pytest.raises(cflow.CflowError, match=r"another run \(it differs in corpus_sha256\)"):
        cflow.train(SMALL, story_file, path, **BRIEF)
    steps = []
    cflow.train(SMALL, story_file, path, **BRIEF, limit_bytes=limit, on_step=steps.append)
    assert [step.step for step in steps] == list(range(2, 13))
