"""Training that continues from a model's weights, and distillation from a teacher."""

import dataclasses

import numpy as np
import pytest
import torch

import cflow
from cflow.formats.checkpoint import load_optimiser_state, save_checkpoint
from cflow.text.corpus import read_documents
from cflow.training.data import batch_at, model_stream, train_tokenizer
from cflow.training.pruning import feed_forward_bytes
from cflow.training.recipe import Recipe
from cflow.weights.sources import Arrays
from cflow_lab.cli import main

BRIEF = {"tokens": 4 * 64, "batch": 2, "sequence": 32}
ONE_STEP = BRIEF | {"tokens": 64}


@pytest.fixture(scope="module")
def teacher():
    return cflow.load("standard", quant="f32")


@pytest.fixture(scope="module")
def rewired(teacher):
    return teacher.replace(dense_delay=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def weights_of(model):
    return {n: model.weights.source.floats(t) for n, t in model.spec.graph.tensors.items()}


def changed(before, after):
    old, new = weights_of(before), weights_of(after)
    return {name for name in old if not np.array_equal(old[name], new[name])}


def log_probabilities(model, rows):
    """[row, time, vocab], through the engine."""
    with cflow.Engine(model) as engine:
        logits = np.array([engine.logits(list(map(int, row))) for row in rows], np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def kl(teacher, student, rows):
    p, q = log_probabilities(teacher, rows), log_probabilities(student, rows)
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.mark.parametrize("distils", [True, False])
def test_the_first_loss_is_what_the_engine_and_numpy_give(
    distils, teacher, rewired, story_file, out, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False, raising=False)
    steps = []
    options = {"teacher": teacher if distils else None, "validation": story_file}
    cflow.train(rewired, story_file, out, **ONE_STEP, **options, on_step=steps.append)
    stream = model_stream(read_documents(story_file), teacher)
    ids = batch_at(stream, 0, batch=2, sequence=32, seed=0)
    if distils:
        expected = kl(teacher, rewired, ids[:, :-1])
    else:
        guesses = log_probabilities(rewired, ids[:, :-1])
        expected = -np.take_along_axis(guesses, ids[:, 1:, None], -1).mean()
    assert steps[0].loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_distilling_lowers_the_kl_on_unseen_text(teacher, rewired, story, out):
    student = cflow.train(rewired, "stories", out, teacher=teacher, tokens=30 * 256, sequence=64)
    rows = [teacher.tokenizer.encode(story).ids[:200]]
    assert kl(teacher, student, rows) < 0.7 * kl(teacher, rewired, rows)
    assert rewired.origin == "trained for another wiring"
    assert student.origin == "trained for this wiring"


@pytest.mark.parametrize(
    ("quant", "pattern"),
    [
        ("f32", "dense.[2-3].*"),
        ("bf16", "dense.2.gate"),
        ("q4_0", "dense.2.gate"),
        ("q8_0", "experts.1.down"),
    ],
)
def test_frozen_tensors_stay_as_they_were(quant, pattern, story_file, out, tmp_path):
    start = cflow.load("standard", quant=quant)
    model = cflow.train(start, story_file, out, tensors=pattern, **BRIEF, on_step=lambda _: False)
    expected = {pattern}
    if quant == "f32":
        expected = {f"dense.{l}.{role}" for l in (2, 3) for role in ("norm", "gate", "up", "down")}
    assert changed(start, model) == expected
    assert {name.split("/")[1] for name in load_optimiser_state(out)} == expected
    assert model.weights.source.quant_of(model.spec.graph.tensors["dense.0.up"]) == quant
    cflow.save(model, tmp_path / "mixed.cflow")
    assert kl(start, cflow.load(tmp_path / "mixed.cflow"), [range(30)]) < 0.01


def test_frozen_tensors_need_no_room_for_gradients_or_moments(teacher):
    everything, one = (Recipe.of(teacher, None, t).memory_bytes(64) for t in (None, "dense.0.up"))
    frozen = teacher.spec.parameters - weights_of(teacher)["dense.0.up"].size
    assert everything - one == 3 * 4 * frozen


@pytest.mark.parametrize("tensors", [None, "embedding"])
def test_ternary_weights_continue_from_where_they_are(tensors, story_file, out):
    start = cflow.load("ssm_ternary_moe")
    model = cflow.train(start, story_file, out, **ONE_STEP, tensors=tensors, learning_rate=1e-9)
    after = weights_of(model)
    for name, before in weights_of(start).items():
        np.testing.assert_allclose(after[name], before, atol=1e-6, err_msg=name)


def test_a_pruned_model_with_a_layer_left_out_continues(story_file, out):
    whole = cflow.load("standard", quant="q8_0", skip_layers=[2])
    budget = feed_forward_bytes(whole.spec.graph, "q8_0") * 6 // 10
    pruned = cflow.prune(whole, story_file, budget_bytes=budget, method="magnitude")
    model = cflow.train(pruned, story_file, out, teacher=whole, **ONE_STEP)
    assert model.spec.graph == pruned.spec.graph
    assert 0 < kl(pruned, model, [range(30)]) < 0.1


def test_an_imported_model_keeps_its_card_and_stays_imported(teacher, story_file, tmp_path):
    kept = {"eos_ids": (7, 9), "chat_template": "{{ bos }}", "special_tokens": {"bos": "a"}}
    card = dataclasses.replace(teacher.card, training={}, start_id=None, **kept)
    model = cflow.Model(teacher.spec, teacher.weights, teacher.tokenizer, card)
    for name in ("once", "twice"):
        path = tmp_path / f"{name}.safetensors"
        model = cflow.train(spec=model, corpus=story_file, out=path, **ONE_STEP)
    assert dataclasses.replace(model.card, training={}) == card
    assert model.tokenizer.to_str() == teacher.tokenizer.to_str()
    assert model.replace(quant="q4_0").quant == "q4_0+q8_0"
    ours = cflow.train(teacher, story_file, tmp_path / "ours.safetensors", **ONE_STEP)
    assert ours.replace(quant="q4_0").quant == "q4_0"


def test_a_spec_takes_its_teachers_tokenizer(teacher, story_file, out):
    student = cflow.train(teacher.spec.replace(layers=1), story_file, out, teacher=teacher, **BRIEF)
    assert student.tokenizer.to_str() == teacher.tokenizer.to_str()


@pytest.mark.slow
def test_a_continued_run_resumes_exactly_and_only_as_it_began(
    teacher, rewired, story_file, out, tmp_path
):
    call = {"spec": rewired, "corpus": story_file, "teacher": teacher, "tensors": ["dense.*"]}
    call |= BRIEF | {"learning_rate": 0.001}
    whole = cflow.train(**call, out=tmp_path / "whole.safetensors")
    cflow.train(**call, out=out, on_step=lambda step: step.step < 2)
    before, nudged = out.read_bytes(), weights_of(rewired)
    nudged["embedding"][5, 5] += 0.001
    for cause, change in [
        ("start model", {"spec": rewired.with_weights(Arrays(nudged))}),
        ("teacher", {"teacher": rewired}),
        ("teacher", {"teacher": None}),
        ("tensors", {"tensors": "dense.1.*"}),
        ("tensors", {"tensors": None}),
        (".*start model", {"spec": rewired.spec, "teacher": None, "tensors": None}),
    ]:
        with pytest.raises(cflow.CflowError, match=f"differs in {cause}"):
            cflow.train(**call | change, out=out)
    assert out.read_bytes() == before
    steps = []
    again = {"spec": cflow.load("standard", quant="f32", dense_delay=1)}
    resumed = cflow.train(**call | again, out=out, on_step=lambda step: steps.append(step.step))
    assert steps == [3, 4]
    assert not changed(whole, resumed)
    assert resumed.card == whole.card


def test_out_is_never_the_start_or_the_teacher(teacher, story_file, out, tmp_path):
    cflow.save(teacher, out)
    before, stored = out.read_bytes(), cflow.load(out)
    (link := tmp_path / "link.safetensors").symlink_to(out)
    with pytest.raises(cflow.CflowError, match="is the model to start from"):
        cflow.train(stored.replace(dense_delay=1), story_file, link, **BRIEF)
    with pytest.raises(cflow.CflowError, match="is the teacher"):
        cflow.train(teacher, story_file, out, teacher=stored, **BRIEF)
    with pytest.raises(cflow.CflowError, match="another run"):  # it no longer knows its file
        cflow.train(stored.with_weights(stored.weights.source), story_file, out, **BRIEF)
    assert out.read_bytes() == before


def test_bad_arguments_get_a_clear_message(teacher, story, story_file, out):
    other = train_tokenizer([story], 300)
    small = cflow.random_model(teacher.spec.replace(vocab_size=300))
    for cause, change in [
        ("another tokenizer", {"teacher": cflow.Model(teacher.spec, teacher.weights, other)}),
        ("vocabulary of 300", {"teacher": cflow.Model(small.spec, small.weights, other)}),
        ("teacher must be a Model", {"teacher": "standard"}),
        ("no tokenizer", {"teacher": small}),
        ("no tokenizer", {"spec": small}),
        ("a ModelSpec or a Model", {"spec": "standard"}),
        (r"'mlp\.\*' matches no tensor.*dense\.5\.gate", {"tensors": ["dense.*", "mlp.*"]}),
        ("must be a pattern", {"tensors": []}),
        ("must be a pattern", {"tensors": [3]}),
        ("others random", {"spec": teacher.spec, "tensors": "dense.*"}),
    ]:
        with pytest.raises(cflow.CflowError, match=cause):
            cflow.train(**{"spec": teacher} | change, corpus=story_file, out=out, **BRIEF)
    assert not out.exists()


def test_the_command_continues_only_when_asked_to(story_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["train", "standard", f"--corpus={story_file}", "--dense-delay=1"]
    command += [f"--{name}={value}" for name, value in ONE_STEP.items()]
    command += ["--teacher=standard", "--tensors=dense.1.up", "--tensors=dense.2.up"]
    assert main(command)
    assert "Add --continue" in capsys.readouterr().err
    assert not main([*command, "--continue"])
    assert "KL from the teacher" in capsys.readouterr().out
    model = cflow.load("runs/standard-continued.safetensors")
    assert changed(cflow.load("standard"), model) == {"dense.1.up", "dense.2.up"}
    assert (model.spec.dense_delay, model.card.training["learning_rate"]) == (1, 0.0005)


@pytest.mark.parametrize(("known", "expected"), [(None, None), (16, 32), (100, 100)])
def test_fine_tuning_never_lowers_the_trained_length(teacher, story_file, out, known, expected):
    start = teacher.replace(trained_context=known)
    model = cflow.train(start, story_file, out, **BRIEF | {"tokens": 1})
    assert model.spec.trained_context == expected


def test_every_window_begins_with_a_start_token_that_is_no_separator(teacher, story_file, out):
    card = dataclasses.replace(teacher.card, start_id=7)
    model, losses = cflow.Model(teacher.spec, teacher.weights, teacher.tokenizer, card), []
    cflow.train(model, story_file, out, validation=story_file, on_step=losses.append, **BRIEF)
    ids = batch_at(model_stream(read_documents(story_file), model), 0, batch=2, sequence=32, seed=0)
    with cflow.Engine(model, threads=1) as engine:
        logits = np.array([engine.logits([7, *row[1:-1]]) for row in ids], float)
    right = np.take_along_axis(logits, ids[:, 1:, None], axis=2)[..., 0]
    expected = (np.logaddexp.reduce(logits, axis=2) - right).mean()
    assert losses[0].loss == pytest.approx(expected, rel=0.01)


def test_the_optimisers_state_comes_back_and_a_flipped_bit_in_it_is_noticed(tmp_path, shipped):
    path = tmp_path / "model.safetensors"
    state = {"moment": np.arange(2000, dtype=np.float32).reshape(40, 50).T}
    save_checkpoint(shipped, path, state)
    np.testing.assert_equal(load_optimiser_state(path), state)
    data = bytearray(path.read_bytes())
    data[data.index(state["moment"].tobytes()) + 100] ^= 1
    (tmp_path / "bad.safetensors").write_bytes(data)
    for read in (cflow.load, load_optimiser_state):
        with pytest.raises(cflow.CflowError):
            read(tmp_path / "bad.safetensors")
